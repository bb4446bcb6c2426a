"""Infer the order of day, month and year, such as whether 01/02/2024 is in February or in January."""

from collections.abc import Callable, Mapping

import numpy as np

from steadfuse.errors import SteadfuseError
from steadfuse.files.options import DateOrder
from steadfuse.files.time.date_parsing import DAY_US, MIN_FILE_TIME_US
from steadfuse.recording import Floats, Ints

_ORDER_DESCRIPTIONS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


def infer_date_order(
    times: Mapping[DateOrder, Ints], example: str, secondary_time: Floats | None, notes: list[str]
) -> DateOrder:
    """Return the order that `times` support, and append the reason to `notes` if a heuristic decided.

    `example` is one cell of the column. `secondary_time` is a second time column, in any unit, for the first rows.
    """
    is_readable = {order: time_us > MIN_FILE_TIME_US for order, time_us in times.items()}
    max_readable_count = max(mask.sum() for mask in is_readable.values())
    orders = [order for order in times if is_readable[order].sum() == max_readable_count]
    if orders != ["ymd"] and max_readable_count < (is_readable["dmy"] | is_readable["mdy"]).sum():
        raise SteadfuseError("some dates can only be day first and others only month first: export them in one order")
    if all(np.array_equal(times[orders[0]], times[order]) for order in orders[1:]):
        return orders[0]
    tie_breakers: dict[str, Callable[[DateOrder], int]] = {
        "a second time column agrees": lambda order: (
            secondary_time is not None and _is_proportional(times[order], secondary_time)
        ),
        "only then is sampling continuous through midnight": lambda order: _count_midnight_crossings(times[order]),
        "that is the custom where dates have dots": lambda order: order == "dmy" and example[:6].count(".") == 2,
    }
    for reason, compute_score in tie_breakers.items():
        scores = {order: compute_score(order) for order in orders}
        orders = [order for order in orders if scores[order] == max(scores.values())]
        if len(orders) == 1:
            notes.append(f"Dates are read {_ORDER_DESCRIPTIONS[orders[0]]}, since {reason} (--date-order).")
            return orders[0]
    raise SteadfuseError(
        f"the date in {example!r} may be {' or '.join(_ORDER_DESCRIPTIONS[order] for order in orders)}: "
        f"give {' or '.join(f'--date-order {order}' for order in orders)}"
    )


def _is_proportional(time_us: Ints, secondary_time: Floats) -> bool:
    time_us = time_us[: len(secondary_time)]
    is_known = (time_us > MIN_FILE_TIME_US) & np.isfinite(secondary_time)
    time_us = time_us[is_known]
    secondary_time = secondary_time[is_known]
    if len(time_us) < 3 or not np.ptp(time_us) or not np.ptp(secondary_time):
        return False
    return bool(
        np.abs(
            (time_us - time_us.min()) / np.ptp(time_us)
            - (secondary_time - secondary_time.min()) / np.ptp(secondary_time)
        ).max()
        < 0.01
    )


def _count_midnight_crossings(time_us: Ints) -> int:
    """Count the changes of date in `time_us` that take at most three times the median step within a day."""
    time_us = np.sort(time_us[time_us > MIN_FILE_TIME_US])
    steps_us = np.diff(time_us)
    is_new_day = np.diff(time_us // DAY_US) > 0
    within_day_steps_us = steps_us[~is_new_day & (steps_us > 0)]
    return int((steps_us[is_new_day] <= 3 * np.median(within_day_steps_us)).sum()) if len(within_day_steps_us) else 0
