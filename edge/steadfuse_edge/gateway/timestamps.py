"""Parse device timestamps, assign a time to each reading, and group the readings into blocks."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal, InvalidOperation
from zoneinfo import ZoneInfo

from steadfuse.messages.samples import MAX_BLOCK_SAMPLES, SampleBlock
from steadfuse.timestamps import MAX_TIME_US, SECOND_US, to_datetime, to_microseconds
from steadfuse_edge.gateway.values import Reading
from steadfuse_edge.preprocess.offsets import OffsetEstimator
from steadfuse_edge.preprocess.tick_scheduler import CLOCK_TOLERANCE_US

MAX_BACKLOG_AGE_US = 366 * 86400 * SECOND_US  # an older timestamp means that the device's clock is unset
MAX_SAMPLE_INTERVAL_US = 86400 * SECOND_US  # within a block
MAX_ARRIVAL_LEAD_US = 10_000  # a previous arrival time further ahead means that the clock was set back
UNSET_CLOCK_PERIOD_US = SECOND_US // 10  # sets the tolerance of an unset clock's offset

# For dates from 1973 to the year 5000, the magnitude of a Unix time identifies its unit.
MICROSECONDS_PER_UNIT = ((10**11, SECOND_US), (10**14, 1000), (10**17, 1), (10**20, Decimal("0.001")))


def find_clock_error(readings: Sequence[Reading], now_us: int) -> str | None:
    """Return a description if `readings` show an unset device clock, or None. `preprocess` corrects a fast clock."""
    newest_us = max((reading.time_us for reading in readings if reading.time_us is not None), default=now_us)
    if newest_us >= now_us - MAX_BACKLOG_AGE_US:
        return None
    return f"the newest timestamp is {to_datetime(max(newest_us, 0)):%Y-%m-%d}"


def select_dated_readings(readings: Sequence[Reading], now_us: int) -> list[Reading]:
    """Return the retained `readings` whose age is known: they state a time that is plausible at `now_us`."""
    return [
        reading
        for reading in readings
        if reading.time_us is not None and now_us - MAX_BACKLOG_AGE_US <= reading.time_us <= now_us + CLOCK_TOLERANCE_US
    ]


class Timestamper:
    """Assign times to one sensor's readings."""

    def __init__(self) -> None:
        self._last_arrival_us = 0
        self._unset_clock: OffsetEstimator | None = None
        self._last_device_time_us = 0

    def correct_unset_clock(self, readings: Sequence[Reading], now_us: int) -> list[Reading]:
        """Shift `readings` to their arrival by one steady offset, so that consecutive blocks stay contiguous."""
        self._unset_clock = self._unset_clock or OffsetEstimator(UNSET_CLOCK_PERIOD_US, counts_from_arrival=True)
        times_us = [reading.time_us for reading in readings if reading.time_us is not None]
        offset_us = self._unset_clock.update_offset(min(times_us), max(times_us), now_us)
        # An unset clock may also stop, or restart with its device.
        if offset_us is None or max(times_us) <= self._last_device_time_us:
            offset_us = max(times_us) - now_us
        self._last_device_time_us = max(times_us)
        return [
            reading if reading.time_us is None else reading._replace(time_us=reading.time_us - offset_us)
            for reading in readings
        ]

    def handle_clock_step(self, step_us: int) -> None:
        self._last_arrival_us += step_us
        if self._unset_clock:
            self._unset_clock.handle_clock_step(step_us)

    def create_blocks(self, readings: Sequence[Reading], now_us: int) -> Iterator[SampleBlock]:
        # Two messages may arrive within a microsecond, and are still two readings.
        arrival_us = self._last_arrival_us + 1 if 0 <= self._last_arrival_us - now_us < MAX_ARRIVAL_LEAD_US else now_us
        self._last_arrival_us = arrival_us
        samples = {
            arrival_us - reading.age_us if reading.time_us is None else reading.time_us: reading.value
            for reading in readings
        }
        times_us = sorted(time_us for time_us in samples if 0 <= time_us <= MAX_TIME_US)
        return split_into_blocks(times_us, [samples[time_us] for time_us in times_us])


def split_into_blocks(times_us: list[int], values: Sequence[float]) -> Iterator[SampleBlock]:
    """Yield the fewest blocks that reproduce the increasing `times_us` exactly."""
    start = 0
    while start < len(times_us):
        count, interval_us = _find_uniform_run(times_us, start)
        yield SampleBlock(t=times_us[start], dt=interval_us, values=list(values[start : start + count]))
        start += count


def _find_uniform_run(times_us: list[int], start: int) -> tuple[int, float]:
    """Return how many of `times_us` from `start` share one interval, and that interval. At 3 kHz it is fractional."""
    count = 1
    min_interval_us = 1.0
    max_interval_us = float(MAX_SAMPLE_INTERVAL_US)
    while count < min(len(times_us) - start, MAX_BLOCK_SAMPLES):
        elapsed_us = times_us[start + count] - times_us[start]
        low_us = max(min_interval_us, (elapsed_us - 0.499) / count)
        high_us = min(max_interval_us, (elapsed_us + 0.499) / count)
        if low_us > high_us:
            break
        count += 1
        min_interval_us = low_us
        max_interval_us = high_us
    return count, (min_interval_us + max_interval_us) / 2 if count > 1 else 0


def parse_device_time(raw: object, timezone: str | None, now_us: int) -> int | None:
    """Return `raw` in µs, from ISO 8601 or Unix time in s, ms, µs or ns.

    Return None for anything else, and for a local time if `timezone` is None.
    """
    if isinstance(raw, bool) or not isinstance(raw, str | int | float):
        return None
    try:
        unix_time = Decimal(str(raw))
        return next(
            (int(unix_time * factor) for limit, factor in MICROSECONDS_PER_UNIT if 0 <= unix_time < limit), None
        )
    except InvalidOperation:
        pass
    try:
        parsed = datetime.fromisoformat(str(raw).strip())
        if parsed.tzinfo:
            return to_microseconds(parsed)
        if timezone is None:
            return None
        # When daylight saving ends, an hour repeats. A live message is from the occurrence nearest to `now_us`.
        candidates_us = (to_microseconds(parsed.replace(tzinfo=ZoneInfo(timezone), fold=fold)) for fold in (0, 1))
        return min(candidates_us, key=lambda time_us: abs(time_us - now_us))
    except (ValueError, OverflowError):
        return None
