"""The reading that every payload format is decoded to, and the parsing and scaling of its value."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from steadfuse.config.sources import SourceConfig
from steadfuse.quality import MISSING_VALUE_PATTERN

BOOLEAN_WORD_PAIRS = (("on", "off"), ("true", "false"), ("open", "closed"), ("yes", "no"), ("high", "low"))
BOOLEAN_WORDS = {
    word: float(word == true_word) for true_word, false_word in BOOLEAN_WORD_PAIRS for word in (true_word, false_word)
}
# A comma before three digits could be a thousands separator as well as a decimal separator.
DECIMAL_COMMA = re.compile(r"[+-]?(\d+,(?!\d{3}$)|0,)\d+")


class Reading(NamedTuple):
    value: float  # NaN where the device reports an invalid value
    time_us: int | None = None  # as the device states it
    age_us: int = 0  # before its arrival, where `time_us` is None


def parse_value(raw: object, words: Mapping[str, float]) -> float:
    """Return `raw` as a number, using `words` for text, or NaN for a missing value. Otherwise raise ValueError."""
    if isinstance(raw, int | float):
        return float(raw) if abs(raw) < 1e308 else math.nan
    if raw is None:
        return math.nan
    if not isinstance(raw, str):
        raise ValueError(f"the value is {'a list' if isinstance(raw, list) else 'an object'}, not a number")
    text = raw.strip()
    if (word_value := words.get(text, BOOLEAN_WORDS.get(text.lower()))) is not None:
        return word_value
    try:
        return float(text.replace(",", ".") if DECIMAL_COMMA.fullmatch(text) else text)
    except ValueError:
        if not text or MISSING_VALUE_PATTERN.fullmatch(text):
            return math.nan
        raise ValueError(f"{text[:40]!r} is not a number; if it represents one, list it under `words`") from None


def scale_value(raw: float, source: SourceConfig, scale: float | None = None) -> float:
    """Apply the scale and offset of `source` to `raw`. Return NaN for an error code or a value out of range."""
    if scale is None:
        scale = float(source.scale)
    value = raw * scale + source.offset
    (low, high) = source.valid_range or (-math.inf, math.inf)
    # A device that works in single precision sends -999.9 as -999.900024.
    is_error_code = any(math.isclose(raw, code, rel_tol=1e-7) for code in source.error_codes)
    return value if math.isfinite(value) and low <= value <= high and not is_error_code else math.nan


def unpack_values(data: bytes, number_type: str) -> list[float]:
    name = number_type.removesuffix("le")
    dtype = np.dtype(name).newbyteorder(">" if name == number_type else "<")
    if len(data) % dtype.itemsize:
        raise ValueError(f"{len(data)} bytes are not a whole number of {number_type} values")
    return np.frombuffer(data, dtype).tolist()


def build_spaced_readings(values: list[float], start_us: int | None, rate_hz: float | None) -> list[Reading]:
    """Space `values` at `rate_hz`. The first is at `start_us` or, if that is None, the last is at its arrival."""
    if len(values) > 1 and not (rate_hz and 1e-8 <= rate_hz <= 1e6):
        raise ValueError("a list of samples needs a `rate`, of at most 1 MHz")
    offsets_us = [round(index * 1e6 / (rate_hz or 1)) for index in range(len(values))]
    if start_us is None:
        return [
            Reading(value, None, offsets_us[-1] - offset_us)
            for value, offset_us in zip(values, offsets_us, strict=True)
        ]
    return [Reading(value, start_us + offset_us) for value, offset_us in zip(values, offsets_us, strict=True)]
