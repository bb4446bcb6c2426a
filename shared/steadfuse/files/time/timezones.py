"""Convert local times to UTC, across daylight saving transitions."""

import datetime
import re
import zoneinfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from steadfuse.errors import SteadfuseError
from steadfuse.files.formats.arrow_arrays import view_as_numpy
from steadfuse.files.time.date_parsing import DAY_US, HOUR_US, MINUTE_US, format_iso_time, parse_utc_offset
from steadfuse.recording import Ints

TimeZone = str | int  # a name in the IANA database, or µs east of UTC


def parse_timezone(text: str) -> TimeZone:
    if re.fullmatch(r"(?i)(?:utc|gmt)?(?:[+-](?:0?\d|1[0-4])(?::?[0-5]\d)?)?|z", text) and text:
        return parse_utc_offset(text) or 0
    try:
        return zoneinfo.ZoneInfo(text).key
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise SteadfuseError(
            f"--timezone {text!r} is neither a zone like Europe/Rome nor an offset like +01:00"
        ) from None


def to_utc(local_us: Ints, zone: TimeZone | None) -> Ints:
    """Convert one sensor's `local_us`, given in the order of recording. If `zone` is None, they are taken as UTC."""
    if zone is None:
        _check_no_repeated_hour(local_us)
        return local_us
    if isinstance(zone, int):
        return local_us - zone
    timestamps = pa.array(local_us, pa.timestamp("us"))
    earliest_us, latest_us = (
        view_as_numpy(pc.assume_timezone(timestamps, zone, ambiguous=policy, nonexistent=policy), np.int64)
        for policy in ("earliest", "latest")
    )
    is_nonexistent = latest_us - earliest_us == 1  # Arrow maps a nonexistent time to either side of the transition.
    if is_nonexistent.any():
        raise SteadfuseError(
            f"{format_iso_time(local_us[is_nonexistent][0])} does not exist in {zone}, whose clocks went forward then. "
            "If the logger keeps one time all year, give its offset instead, such as --timezone +01:00"
        )
    utc_us = earliest_us.copy()
    ambiguous_rows = np.flatnonzero(earliest_us != latest_us)
    for day in np.unique(local_us[ambiguous_rows] // DAY_US):
        rows = ambiguous_rows[local_us[ambiguous_rows] // DAY_US == day]
        repeated_rows = rows[_find_repeated_hour_rows(local_us[rows])]
        utc_us[repeated_rows] = latest_us[repeated_rows]
    return utc_us


def _find_repeated_hour_rows(local_us: Ints) -> Ints:
    """Return the indices of the times in a repeated hour that come after the end of daylight saving."""
    steps_us = np.diff(local_us)
    if (steps_us < 0).any():
        return np.arange(steps_us.argmin() + 1, len(local_us))
    return np.flatnonzero(steps_us == 0) + 1  # hourly rows, or rows sorted by local time


def _check_no_repeated_hour(local_us: Ints) -> None:
    steps_us = np.diff(local_us)
    backward_rows = np.flatnonzero(steps_us <= 0)
    if (
        not len(backward_rows)
        or not (steps_us > 0).any()
        or np.count_nonzero(steps_us < 0) > max(3, len(steps_us) // 100)
    ):
        return
    median_step_us = np.median(steps_us[steps_us > 0][:10_000])
    for row in backward_rows[(steps_us[backward_rows] < -5 * MINUTE_US) | (median_step_us >= HOUR_US - 10 * MINUTE_US)]:
        if -steps_us[row] <= HOUR_US and _may_be_dst_end(int(local_us[row + 1])):
            raise SteadfuseError(
                f"the hour from {format_iso_time(local_us[row + 1] // HOUR_US * HOUR_US)} comes twice, "
                "as when daylight saving ends: "
                "give the zone, such as --timezone Europe/Rome, or --timezone UTC to keep the later rows only"
            )


def _may_be_dst_end(local_us: int) -> bool:
    """Return whether `local_us` is in a night from Saturday to Sunday in the autumn of either hemisphere."""
    timestamp = datetime.datetime(1970, 1, 1) + datetime.timedelta(microseconds=local_us + HOUR_US)
    return timestamp.month in (3, 4, 9, 10, 11) and timestamp.weekday() == 6 and timestamp.hour <= 4
