"""Parse dates and times of day from text to µs, under each order of day, month and year that they allow."""

import datetime
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from steadfuse.files.formats.arrow_arrays import factorize_text, fill_nulls, to_bool_array
from steadfuse.files.options import DateOrder
from steadfuse.recording import Bools, Ints
from steadfuse.timestamps import SECOND_US

MINUTE_US = 60 * SECOND_US
HOUR_US = 3600 * SECOND_US
DAY_US = 86_400 * SECOND_US
NO_TIME = -(2**60)  # A sum of a few parts that includes this sentinel is still out of range.
MIN_FILE_TIME_US = -70 * 365 * DAY_US  # about 1900
MAX_FILE_TIME_US = 230 * 365 * DAY_US  # about 2200

# English, then the German, Spanish, French and Italian forms that differ.
_MONTH_PATTERNS = (
    "jan|ene|gen", "feb|f[eé]v", "mar|mär|mrz", "apr|abr|avr", "may|mai|mag", "jun|juin|giu",
    "jul|juil|lug", "aug|ago|ao[uû]", "sep|set", "oct|okt|ott", "nov", "dec|dez|dic|déc",
)  # fmt: skip
_MONTH = f"(?:{'|'.join(_MONTH_PATTERNS)})[a-zéû]*"
_DATE = (
    r"(?:\d{4}[-/.年] ?\d{1,2}[-/.月] ?\d{1,2}日?|\d{1,2}[-/.] ?\d{1,2}[-/.] ?(?:\d{4}|\d{2})"
    rf"|\d{{1,2}}[-/. ]*{_MONTH}[-/., ]*(?:\d{{4}}|\d{{2}})|{_MONTH}[-/. ]+\d{{1,2}}(?:st|nd|rd|th)?[-/, ]+\d{{4}}"
    rf"|\d{{4}}[-/ ]{_MONTH}[-/ ]\d{{1,2}}|(?:19|20)\d{{6}})"
)
_FRACTION_AND_SUFFIX = r"(?:[.,:](?P<fraction>\d{1,6})\d*)?\s*(?P<suffix>[a-z+-][a-z\d:.+/_\[\] -]*)?"
# Both Python's `re` and Arrow's RE2 compile these two patterns.
TIMESTAMP_PATTERN = (
    rf"(?i)^\s*(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>{_DATE})"
    rf"(?:[T_,:\s-]*(?P<clock>\d{{1,2}}[:.]\d{{1,2}}(?:[:.]\d{{1,2}})?|\d{{2}}-\d{{2}}-\d{{2}}|\d{{6}}|\d{{4}})"
    rf"{_FRACTION_AND_SUFFIX})?\s*$"
)
TIME_OF_DAY_PATTERN = (
    r"(?i)^\s*(?:1899-12-3[01][T ])?"  # a spreadsheet's day zero
    rf"(?P<clock>\d{{1,4}}[:.]\d{{1,2}}(?:[:.]\d{{1,2}})?|\d{{6}}){_FRACTION_AND_SUFFIX}\s*$"
)

# Hours east of UTC, for the abbreviations that have one meaning.
_ZONE_OFFSETS_H = {"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2, "mez": 1, "mesz": 2}
_ZONE_OFFSETS_H |= {"eet": 2, "eest": 3, "est": -5, "edt": -4, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7, "jst": 9}


class ParsedTimestamps(NamedTuple):
    """The times under each date order, or under the single key None if the order does not matter."""

    time_us_by_order: dict[DateOrder | None, Ints]
    is_local: Bools  # the row states no zone


def parse_timestamps(cells: pa.Array) -> ParsedTimestamps:
    for zone in ("UTC", None):
        try:
            cells[:1].cast(pa.timestamp("ns", zone))  # A cast is slow to fail on many cells.
            time_us = fill_nulls(cells.cast(pa.timestamp("ns", zone)), np.int64, 0) // 1000
        except pa.ArrowInvalid:
            continue
        return ParsedTimestamps(
            {None: np.where(to_bool_array(cells.is_null()), NO_TIME, time_us)}, np.full(len(cells), zone is None)
        )
    encoded = cells.dictionary_encode(null_encoding="encode")
    row_indices = fill_nulls(encoded.indices, np.int32, 0)
    parts = pc.extract_regex(encoded.dictionary, TIMESTAMP_PATTERN)
    clock_us, is_local = _parse_clock_parts(parts, max_time_us=DAY_US)
    dates, indices = factorize_text(pc.struct_field(parts, "date"))
    midnights_us = np.array([_parse_date_us(date) for date in dates])
    orders = [None] if (midnights_us == midnights_us[:, :1]).all() else get_args(DateOrder)
    return ParsedTimestamps(
        {order: (midnights_us[indices, index] + clock_us)[row_indices] for index, order in enumerate(orders)},
        is_local[row_indices],
    )


def parse_times_of_day(cells: pa.Array) -> tuple[Ints, Bools]:
    """Return the µs since midnight of `cells`, and which of them state no zone. Hours may exceed 24."""
    return _parse_clock_parts(pc.extract_regex(cells, TIME_OF_DAY_PATTERN), max_time_us=MAX_FILE_TIME_US)


def parse_utc_offset(text: str) -> int | None:
    """Return the µs east of UTC for `text` such as `Z`, `CET`, `+02:00` or `GMT-5`, or None."""
    if match := re.search(r"([+-])(\d{1,2}):?(\d{2})?(?!\d)", text):
        return int(f"{match[1]}1") * (int(match[2]) * HOUR_US + int(match[3] or 0) * MINUTE_US)
    return next(
        (_ZONE_OFFSETS_H[word] * HOUR_US for word in re.findall("[a-z]+", text.lower()) if word in _ZONE_OFFSETS_H),
        None,
    )


def format_iso_time(time_us: int) -> str:
    timestamp = datetime.datetime(1970, 1, 1) + datetime.timedelta(microseconds=int(time_us))
    return timestamp.isoformat(timespec="milliseconds" if time_us % SECOND_US and not time_us % 1000 else "auto")


def _parse_clock_parts(parts: pa.Array, max_time_us: int) -> tuple[Ints, Bools]:
    def parse_field(name: str, parse: Callable[[str], int]) -> Ints:
        texts, indices = factorize_text(pc.struct_field(parts, name))
        return np.array([parse(text) for text in texts])[indices]

    clock_us = parse_field("clock", _parse_clock_us)
    half_day_index = parse_field("suffix", _parse_am_pm)
    clock_us = np.where(
        (half_day_index >= 0) & (clock_us >= 0) & (clock_us < 13 * HOUR_US),
        clock_us % (12 * HOUR_US) + half_day_index * 12 * HOUR_US,
        clock_us,
    )
    fraction_us = fill_nulls(
        pc.utf8_rpad(pc.struct_field(parts, "fraction"), 6, "0").cast(pa.int64()), np.int64, NO_TIME
    )
    offset_us = parse_field(
        "suffix", lambda text: NO_TIME if (offset_us := parse_utc_offset(text)) is None else offset_us
    )
    is_local = offset_us == NO_TIME
    return np.where(
        clock_us > max_time_us, NO_TIME, clock_us + fraction_us - np.where(is_local, 0, offset_us)
    ), is_local


def _parse_am_pm(suffix: str) -> int:
    """Return 0 if `suffix` starts with AM, 1 for PM, and -1 otherwise."""
    match = re.match(r"([ap])\.? ?m\b", suffix.lower())
    return "ap".index(match[1]) if match else -1


@lru_cache(maxsize=100_000)
def _parse_clock_us(clock: str) -> int:
    fields = re.findall(r"\d\d" if clock.isdigit() else r"\d+", clock)
    hours, minutes, seconds = [*map(int, fields), 0, 0, 0][:3]
    return hours * HOUR_US + minutes * MINUTE_US + seconds * SECOND_US if minutes < 60 and seconds <= 60 else NO_TIME


def _parse_date_us(date: str) -> tuple[int, int, int]:
    """Return midnight of `date` read as dmy, mdy and ymd. An unambiguous `date` gives the same time for all three."""
    fields = [date[:4], date[4:6], date[6:]] if date.isdigit() else re.findall(r"\d+", date)
    month = next(
        (number for number, name in enumerate(_MONTH_PATTERNS, 1) if re.search(f"(?<![a-z])(?:{name})", date.lower())),
        None,
    )
    if not date:
        midnight_us = NO_TIME
    elif month:
        year, day = fields if len(fields[0]) == 4 else fields[::-1]
        midnight_us = _compute_midnight_us(year, str(month), day)
    elif len(fields[0]) == 4:
        midnight_us = _compute_midnight_us(*fields)
    else:
        first, second, third = fields
        year_first = _compute_midnight_us(*fields) if len(first) == len(third) == 2 else NO_TIME
        return _compute_midnight_us(third, second, first), _compute_midnight_us(third, first, second), year_first
    return midnight_us, midnight_us, midnight_us


def _compute_midnight_us(year: str, month: str, day: str) -> int:
    century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
    try:
        return (datetime.date(century + int(year), int(month), int(day)) - datetime.date(1970, 1, 1)).days * DAY_US
    except ValueError:
        return NO_TIME
