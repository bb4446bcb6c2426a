"""Sort one sensor's rows by time, and keep one row for each time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadfuse.errors import SteadfuseError
from steadfuse.files.time.date_parsing import DAY_US, HOUR_US
from steadfuse.files.time.row_times import RowTimes
from steadfuse.files.time.timezones import to_utc
from steadfuse.recording import Floats, Ints
from steadfuse.timestamps import SECOND_US

RowIndexes = Ints | None  # None stands for every row, in the file's order


def select_rows(values: NDArray[Any], rows: RowIndexes) -> NDArray[Any]:
    return values if rows is None else values.take(rows)


def sort_by_time(
    times: RowTimes, rows: RowIndexes, is_time_of_day: bool, interval_s: float | None
) -> tuple[Ints, RowIndexes]:
    """Return the UTC times of `rows` in ascending order, and the rows in that order."""
    time_us = select_rows(times.time_us, rows)
    decrease_count = np.count_nonzero(time_us[1:] < time_us[:-1])
    if decrease_count and decrease_count > np.count_nonzero(time_us[1:] > time_us[:-1]):
        time_us = time_us[::-1].copy()
        rows = np.arange(len(time_us))[::-1] if rows is None else rows[::-1]
    if interval_s is not None:
        start_us = time_us[:1] if times.is_local is None else to_utc(time_us[:1], times.zone)
        return start_us + np.rint(np.arange(len(time_us)) * (interval_s * SECOND_US)).astype(np.int64), rows
    if is_time_of_day:
        time_us = time_us + DAY_US * np.cumsum(np.diff(time_us, prepend=time_us[:1]) < -12 * HOUR_US)
    elif times.is_elapsed and decrease_count:
        _check_no_restart(time_us)
    if times.is_local is not None:
        is_local = select_rows(times.is_local, rows)
        time_us = time_us.copy()
        time_us[is_local] = to_utc(time_us[is_local], times.zone)
    if (decrease_count or times.is_local is not None) and (time_us[1:] < time_us[:-1]).any():
        order = np.argsort(time_us, kind="stable")
        time_us = time_us[order]
        rows = order if rows is None else rows[order]
    return time_us, rows


def drop_duplicate_times(time_us: Ints, value: Floats) -> tuple[Ints, Floats, int]:
    """Keep the last valid `value` at each of the sorted `time_us`, and count the dropped values that differ."""
    is_repeat = time_us[1:] == time_us[:-1]
    if not is_repeat.any():
        return time_us, value, 0
    is_valid = ~np.isnan(value)
    last_indices = np.flatnonzero(np.append(~is_repeat, True))
    last_valid_indices = np.maximum.accumulate(np.where(is_valid, np.arange(len(time_us)), -1))[last_indices]
    kept_indices = np.where(
        (last_valid_indices >= 0) & (time_us[last_valid_indices] == time_us[last_indices]),
        last_valid_indices,
        last_indices,
    )
    is_conflict = is_valid & (value != np.repeat(value[kept_indices], np.diff(last_indices, prepend=-1)))
    return time_us[last_indices], value[kept_indices], int(is_conflict.sum())


def _check_no_restart(time_us: Ints) -> None:
    """Reject elapsed times that restart, since sorting would interleave two runs. Late or shuffled rows pass."""
    decrease_indices = np.flatnonzero(np.diff(time_us) < 0)
    if 20 * len(decrease_indices) > len(time_us):
        return
    for row in decrease_indices:
        following_us = time_us[row + 1 : row + 11]
        if (
            len(following_us) == 10
            and (following_us < time_us[row]).all()
            and 2 * (time_us[row] - following_us[0]) > time_us[row] - time_us[0]
        ):
            raise SteadfuseError(
                f"the elapsed time starts again after {time_us[row] / SECOND_US:g} s: "
                "split the file there, or give the seconds between rows with --interval"
            )
