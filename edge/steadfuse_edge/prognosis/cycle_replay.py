"""Computes the cycles of a recorded life, as the live service would have counted them."""

from collections.abc import Iterable

import numpy as np

from steadfuse.errors import SteadfuseError
from steadfuse.formatting import format_list
from steadfuse.recording import Recording, Signal, get_time_range
from steadfuse.timestamps import to_tick
from steadfuse_edge.model import Model
from steadfuse_edge.prognosis.cycle_aggregation import Cycle, CycleAggregator
from steadfuse_edge.stream import Stream

CHUNK_TICKS = 30_000
MAX_GAP_TICKS = 2000  # a longer gap, such as months of standstill, is skipped and restarts the stream


class CycleReplay:
    """Processes one unit's recordings one at a time, so that a long life need not fit in memory."""

    def __init__(self, model: Model, aggregator: CycleAggregator) -> None:
        self.model = model
        self.aggregator = aggregator
        self._partial_cycle = aggregator.create_state()
        self._stream = Stream(model)
        self._cycles: list[Cycle] = []
        self._output = Signal(np.zeros(0, np.int64), np.zeros(0))
        self._processed_until_us = np.iinfo(np.int64).min // 2

    def add_recording(self, recording: Recording) -> None:
        """Process `recording`, which may overlap the previous one."""
        aggregator = self.aggregator
        max_gap_us = MAX_GAP_TICKS * aggregator.period_us
        chunk_us = CHUNK_TICKS * aggregator.period_us
        signals = {
            name: recording[name] for name in aggregator.channels if name in recording and len(recording[name].time)
        }
        if not signals.keys() & aggregator.sensor_names:
            raise SteadfuseError(
                f"the recording has none of the model's sensors, {format_list(aggregator.sensor_names)}"
            )
        if get_time_range(signals)[1] <= self._processed_until_us:
            raise SteadfuseError(
                "the recording ends no later than the previous file; name a unit's files in the order of time"
            )
        signals = {name: signal.split_at(self._processed_until_us)[1] for name, signal in signals.items()}
        if output := signals.pop(aggregator.config.output or "", None):
            self._output = Signal(self._output.time[-1:], self._output.value[-1:]).concatenate(output)
        for first_us, last_us in _find_sampled_intervals(signals.values(), max_gap_us):
            if first_us - self._processed_until_us > max_gap_us:
                self._finish_tick()
                self._stream = Stream(self.model)
            for after_us in range(first_us - 1, last_us, chunk_us):
                until_us = min(after_us + chunk_us, last_us)
                chunk = {name: signal.slice_time(after_us, until_us) for name, signal in signals.items()}
                self._process_samples(chunk, until_us)

    def finish_cycles(self) -> list[Cycle]:
        """Return all cycles. An unfinished run counts, since the unit failed in it; part of a duration does not."""
        self._finish_tick()
        is_in_run = not self.aggregator.cycle_ticks and self._partial_cycle.tick_count >= self.aggregator.min_run_ticks
        return [*self._cycles, self._partial_cycle.close_cycle()] if is_in_run else self._cycles

    def _finish_tick(self) -> None:
        period_us = self.aggregator.period_us
        self._process_samples({}, to_tick(self._processed_until_us, period_us) * period_us)

    def _process_samples(self, samples: Recording, until_us: int) -> None:
        self._processed_until_us = until_us
        if columns := self._stream.step(samples, until_us):
            times_us = columns["time"].astype(np.int64)
            # An output that is commanded at one tick acts during the next.
            output = np.append(np.nan, self._output.value)[self._output.time.searchsorted(times_us)]
            self._cycles += self.aggregator.step(self._partial_cycle, times_us, columns, output)


def _find_sampled_intervals(signals: Iterable[Signal], max_gap_us: int) -> list[tuple[int, int]]:
    """Return the first and last sample time of each interval in which `signals` have no gap over `max_gap_us`."""
    starts_us: list[int] = []
    ends_us: list[int] = []
    for times_us in (signal.time for signal in signals if len(signal.time)):
        gap_indexes = np.flatnonzero(np.diff(times_us) > max_gap_us)
        starts_us += times_us[np.append(0, gap_indexes + 1)].tolist()
        ends_us += times_us[np.append(gap_indexes, -1)].tolist()
    intervals: list[tuple[int, int]] = []
    for start_us, end_us in zip(sorted(starts_us), sorted(ends_us), strict=True):
        is_continuation = intervals and start_us - intervals[-1][1] <= max_gap_us
        intervals.append((intervals.pop()[0] if is_continuation else start_us, end_us))
    return intervals
