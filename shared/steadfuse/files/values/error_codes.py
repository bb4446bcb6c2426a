"""Detect the numbers that devices write in place of a reading, such as -9999."""

from collections import Counter
from collections.abc import MutableMapping

import numpy as np

from steadfuse.files.options import ReadOptions
from steadfuse.recording import Floats, Signal

# These are almost never true readings.
_STRONG_CODES = (
    *(-999, -999.9, -999.99, -999.25, -9999, -9999.9, -9999.99, -99999, -999999, 9999.9, 99999, 999999),
    *(-6999, -7999, -8888, 888.8, -88.8, -888.8),
    *(-32768, -32767, -3276.8, 2**31 - 1, -(2**31), 2**32 - 1),
)
# These are also plausible readings, set points or full-scale values.
_WEAK_CODES = (-99, -99.9, -99.99, -127, -200, 999, 999.9, 9999, 7999, 32767, 65535, 3276.7, 6553.5, 655.35, -327.68)
_MIN_OVERFLOW_MAGNITUDE = 1e30  # Instruments write 9.9e37, and programs the largest float.

# Many devices hold a code as float32. Keying by float32 matches both its exact and its rounded form.
_IS_STRONG_BY_CODE = {np.float32(code): code in _STRONG_CODES for code in (*_STRONG_CODES, *_WEAK_CODES)}


def mask_error_codes(
    recording: MutableMapping[str, Signal], names_to_scan: list[str], options: ReadOptions
) -> list[str]:
    """Replace error codes in `recording` with NaN, in place, and return a note on those found.

    `options.missing` applies to every sensor. The common codes are detected only in `names_to_scan`.
    """
    for name in recording if options.missing else ():
        _mask_codes(recording, name, [*options.missing, *np.array(options.missing, np.float32).tolist()])
    if options.keep_codes:
        return []
    candidates_by_sensor = {}
    for name in names_to_scan:
        values = recording[name].value
        if max(-np.fmin.reduce(values), np.fmax.reduce(values)) >= _MIN_OVERFLOW_MAGNITUDE:
            values = _mask_codes(recording, name, np.unique(values[np.abs(values) >= _MIN_OVERFLOW_MAGNITUDE]).tolist())
        candidates_by_sensor[name] = _find_candidate_codes(values)
        del values
    confident_counts: Counter[np.float32] = Counter()
    for candidates in candidates_by_sensor.values():
        confident_counts.update({np.float32(code): count for code, count, is_confident in candidates if is_confident})
    masked_counts: Counter[str] = Counter()
    for name, candidates in candidates_by_sensor.items():
        for code, count, _ in candidates:
            # A code that occurs once and could be a reading is treated as a spike.
            if confident_counts[np.float32(code)] > 1 or (code <= -999 and _IS_STRONG_BY_CODE.get(np.float32(code))):
                _mask_codes(recording, name, [code])
                masked_counts[f"{code:.7g}"] += count
    summary = ", ".join(f"{code} ({count:,} times)" for code, count in masked_counts.items())
    return [f"Taken as error codes, not readings: {summary} (--keep-codes, --missing)."] if masked_counts else []


def _mask_codes(recording: MutableMapping[str, Signal], name: str, codes: list[float]) -> Floats:
    signal = recording[name]
    signal.value[np.isin(signal.value, codes)] = np.nan
    recording[name] = signal
    return signal.value


def _is_error_code(value: float) -> bool:
    with np.errstate(over="ignore"):
        float32_value = np.float32(value)
    return float32_value in _IS_STRONG_BY_CODE and value in (float(float32_value), round(value, 2))


def _find_candidate_codes(values: Floats) -> list[tuple[float, int, bool]]:
    """Return the codes that lie far outside the other `values`, each as (code, count, is_confident)."""
    low = np.fmin.reduce(values)
    high = np.fmax.reduce(values)
    if not (_is_error_code(low) or _is_error_code(high)):
        return []
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    start_index = 0
    end_index = len(levels)
    while start_index < end_index and _is_error_code(levels[start_index]):
        start_index += 1
    while start_index < end_index and _is_error_code(levels[end_index - 1]):
        end_index -= 1
    readings = levels[start_index:end_index]
    candidates = []
    for index in (*range(start_index), *range(end_index, len(levels))):
        code = float(levels[index])
        is_strong = _IS_STRONG_BY_CODE[np.float32(code)]
        gap = np.abs(readings - code).min(initial=np.inf)
        if gap > (0.25 if is_strong else 0.5) * abs(code):
            # A set point jumps between a few levels, as far apart from each other as from the code.
            is_isolated = len(readings) > 2 and gap > 10 * np.median(np.diff(readings))
            candidates.append((code, int(counts[index]), bool(is_strong or is_isolated)))
    return candidates
