"""Format quantities, durations, lists and untrusted text for display."""

import math
from collections.abc import Sequence


def round_significant(value: float, digits: int = 3) -> float:
    """Round `value` to `digits` significant digits."""
    return float(f"{value:.{digits}g}")


def format_quantity(value: float | None, unit: str = "", digits: int = 2) -> str:
    if value is None or not math.isfinite(value):
        return "–"
    return f"{round_significant(value, digits):.12g} {unit}".strip()


def format_reading(value: float | None, unit: str, scale: float) -> str:
    """Format `value` to a hundredth of `scale`, its usual range, so that a changing value keeps its width."""
    if value is None or not math.isfinite(value) or abs(value) > 1e12:
        return format_quantity(value, unit, 4)
    return f"{value:z.{min(max(2 - round(math.log10(scale or 1)), 0), 9)}f} {unit}".strip()


def format_duration(seconds: float) -> str:
    for unit, unit_s in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_s or (seconds == unit_s and unit != "days"):
            return format_quantity(seconds / unit_s, unit, 3)
    return format_quantity(seconds, "s", 3)


def format_list(names: Sequence[str]) -> str:
    return " and ".join([", ".join(names[:-1]), names[-1]]) if len(names) > 1 else "".join(names)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def replace_unprintable(text: str, max_length: int) -> str:
    """Truncate untrusted `text` to `max_length` characters, and replace each unprintable one with `?`."""
    return "".join(char if char.isprintable() else "?" for char in text[:max_length])
