"""The summary that `inspect` prints, and the selection of the series that are usable for training."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from steadfuse.files.reader import FileContents
from steadfuse.files.time.date_parsing import format_iso_time
from steadfuse.recording import Floats, Signal, get_time_range
from steadfuse.timestamps import SECOND_US

COUNTER_NAME_PATTERN = re.compile(
    r"^(record|rec|row|index|id|no|nr|#|seq\w*|sample|epoch|scan)$|counter|totali[sz]er", re.I
)
LABEL_NAME_PATTERN = re.compile(r"(is_)?(anomaly|changepoint|label)", re.I)
MIN_COUNTER_STEPS = 20  # Fewer consecutive rises occur by chance.


def left_out(recording: Mapping[str, Signal]) -> dict[str, str]:
    """Return the sensors of `recording` that training should exclude, each with the reason."""
    return {name: reason for name, signal in recording.items() if (reason := _find_exclusion_reason(name, signal))}


def _find_exclusion_reason(name: str, signal: Signal) -> str | None:
    is_valid = np.isfinite(signal.value)
    values = signal.value if is_valid.all() else signal.value[is_valid]
    if not len(values):
        return "no valid reading"
    if values.min() == values.max():
        return "constant"
    if LABEL_NAME_PATTERN.fullmatch(name) and np.isin(values, (0, 1)).all():
        return "label"
    return "counter" if _is_counter(values, has_counter_name=bool(COUNTER_NAME_PATTERN.search(name))) else None


def _is_counter(values: Floats, has_counter_name: bool) -> bool:
    """Return whether `values` only rise, except for rare resets to near their minimum."""
    rise_count = np.count_nonzero(values[1:] > values[:-1])
    is_fall = values[1:] < values[:-1]
    if np.count_nonzero(is_fall) * MIN_COUNTER_STEPS > rise_count:
        return False
    low = values.min()
    high = values.max()
    if (values[1:][is_fall] - low > 0.1 * (values[:-1][is_fall] - low)).any():
        return False
    # A total that changed only a few times is far larger than its growth within the file, unlike a set point.
    is_integral = bool((values == np.rint(values)).all())
    is_large_total = is_integral and low > 1e6 and high - low < 0.01 * low
    # A smooth reading, such as a rising temperature, has longer chance runs of rises than an integer does.
    return bool(
        has_counter_name
        or is_large_total
        or rise_count >= (MIN_COUNTER_STEPS if is_integral else 10 * MIN_COUNTER_STEPS)
    )


def summarise_file(contents: FileContents) -> dict[str, Any]:
    start_us, end_us = get_time_range(contents.recording)
    return {
        "format": contents.format,
        "layout": contents.layout,
        "rows": contents.row_count,
        "start": f"{format_iso_time(start_us)}Z",
        "end": f"{format_iso_time(end_us)}Z",
        "sensors": {name: _summarise_signal(signal) for name, signal in contents.recording.items()},
        "left_out": left_out(contents.recording),
        "notes": contents.notes,
    }


def _summarise_signal(signal: Signal) -> dict[str, Any]:
    is_valid = ~np.isnan(signal.value)
    valid_count = int(np.count_nonzero(is_valid))
    return {
        "count": valid_count,
        "first": float(signal.value[is_valid.argmax()]) if valid_count else None,
        "invalid": len(is_valid) - valid_count,
        "min": float(np.fmin.reduce(signal.value)) if valid_count else None,
        "max": float(np.fmax.reduce(signal.value)) if valid_count else None,
        "interval": float(np.median(np.diff(signal.time), overwrite_input=True)) / SECOND_US
        if len(is_valid) > 1
        else None,
        "unit": signal.unit,
    }
