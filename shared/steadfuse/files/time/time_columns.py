"""Detect which columns give a row's time, and in what unit."""

import re
from dataclasses import dataclass, field
from statistics import median

from steadfuse.errors import SteadfuseError
from steadfuse.files.options import ReadOptions, TimeUnit
from steadfuse.files.schema.column_types import Column, ColumnKind, find_column
from steadfuse.files.schema.header_patterns import (
    DATE_HEADER,
    MILLISECOND_HEADER,
    TIME_HEADER,
    TIME_PART_HEADERS,
    normalise_header,
)
from steadfuse.files.time.date_parsing import TIME_OF_DAY_PATTERN, TIMESTAMP_PATTERN, parse_utc_offset

_UNIT_PATTERNS: dict[TimeUnit, str] = {
    "ns": "ns|nanos(econds)?",
    "us": "us|micros(econds)?",
    "ms": "ms|msec|millis(econds)?",
    "s": "s|secs?|seconds",
    "min": "min|minutes",
    "h": "h|hours",
    "days": "days",
}
_EPOCH_UNITS_PER_SECOND: dict[TimeUnit, float] = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_EPOCH_RANGE_S = (3e8, 7e9)  # 1979 to 2191
_SERIAL_DATE_RANGE_DAYS = (32_874, 54_789)  # 1990 to 2050


@dataclass(frozen=True)
class TimeColumns:
    """The columns whose sum is a row's time. If none is set, the rows are evenly spaced."""

    timestamp: Column | None = None
    time_of_day: Column | None = None
    number: Column | None = None
    unit: TimeUnit = "s"
    parts: dict[str, Column] = field(default_factory=dict)  # year to second
    secondary_time: Column | None = None  # may determine the order of day and month

    @property
    def columns(self) -> list[Column]:
        return [column for column in (self.timestamp, self.time_of_day, self.number, *self.parts.values()) if column]


def is_time_column(column: Column) -> bool:
    if column.kind in (ColumnKind.TIMESTAMP, ColumnKind.TIME_OF_DAY, ColumnKind.DURATION):
        return True
    # `TS` or `temps` may also name a temperature.
    return bool(
        TIME_HEADER.fullmatch(column.normalised_name)
        and ("time" in column.normalised_name or column.is_mostly_monotonic or _infer_epoch_unit(column))
    )


def detect_time_columns(columns: list[Column], options: ReadOptions) -> TimeColumns:
    """Return the first source of time in `columns`: timestamp, date parts, number, time of day, `options.interval`."""
    if options.time_column:
        columns = [find_column(columns, name, "--time-column") for name in options.time_column]
    times_of_day = [column for column in columns if column.kind is ColumnKind.TIME_OF_DAY]
    numeric = [
        column for column in columns if column.kind in (ColumnKind.NUMBER, ColumnKind.DURATION) and column.sample_cells
    ]
    time_columns = (
        _detect_from_timestamp(columns, times_of_day, numeric)
        or _detect_from_date_parts(times_of_day, numeric)
        or _detect_from_number(numeric, bool(times_of_day), options)
    )
    if time_columns:
        return time_columns
    if times_of_day:
        return TimeColumns(time_of_day=times_of_day[0])
    if options.interval is not None and not options.time_column:
        return TimeColumns()
    raise SteadfuseError(_describe_missing_time(columns, options))


def _detect_from_timestamp(
    columns: list[Column], times_of_day: list[Column], numeric: list[Column]
) -> TimeColumns | None:
    timestamps = [column for column in columns if column.kind is ColumnKind.TIMESTAMP]
    if not timestamps:
        return None
    colonless = [column for column in columns if _is_time_of_day_without_colons(column)]
    timestamp = max([column for column in timestamps if column not in colonless] or timestamps, key=_rank_timestamp)
    time_of_day = None
    if not _has_time_of_day(timestamp):
        time_of_day = _find_time_of_day(times_of_day + [column for column in colonless if column is not timestamp])
        if time_of_day is None and (time_columns := _detect_numeric_time_of_day(timestamp, numeric)):
            return time_columns
    if milliseconds := _find_bounded_column(numeric, MILLISECOND_HEADER, 1000):
        return TimeColumns(timestamp, time_of_day, milliseconds, "ms")
    return TimeColumns(timestamp, time_of_day, secondary_time=next(filter(is_time_column, numeric), None))


def _detect_numeric_time_of_day(date: Column, numeric: list[Column]) -> TimeColumns | None:
    """Combine `date` with columns for the hour, minute and second, or with a spreadsheet's fraction of a day."""
    parts = _find_time_parts(numeric)
    if "hour" in parts:
        return TimeColumns(date, parts={part: parts[part] for part in ("hour", "minute", "second") if part in parts})
    day_fraction = _find_bounded_column(numeric, TIME_HEADER, 1)
    return TimeColumns(date, number=day_fraction, unit="days") if day_fraction else None


def _detect_from_date_parts(times_of_day: list[Column], numeric: list[Column]) -> TimeColumns | None:
    parts = _find_time_parts(numeric)
    if not {"year", "month", "day"} <= parts.keys():
        return None
    if times_of_day:
        return TimeColumns(time_of_day=times_of_day[0], parts={part: parts[part] for part in ("year", "month", "day")})
    return TimeColumns(parts=parts)


def _detect_from_number(numeric: list[Column], has_time_of_day: bool, options: ReadOptions) -> TimeColumns | None:
    """Select a column of Unix or elapsed times. If `has_time_of_day`, only Unix times take precedence."""
    candidates = [column for column in numeric if is_time_column(column) or options.time_column]
    candidates = candidates or [column for column in numeric if _is_unnamed_time_column(column)]
    if not candidates or (has_time_of_day and not _infer_epoch_unit(candidates[0])):
        return None
    number = max(candidates, key=lambda column: _infer_epoch_unit(column) is not None)
    return TimeColumns(number=number, unit=options.time_unit or _infer_time_unit(number))


def _describe_missing_time(columns: list[Column], options: ReadOptions) -> str:
    for column in columns:
        if column.sample_cells and (options.time_column or is_time_column(column)):
            return (
                f"column {column.name!r} holds {column.sample_cells[0]!r}, which is no known form of time: "
                "export times as 2024-01-31 13:45:00, or give the seconds between rows with --interval"
            )
    return (
        "the table has no time column: "
        "give the seconds between rows with --interval, or name the column with --time-column"
    )


def _find_time_parts(numeric: list[Column]) -> dict[str, Column]:
    return {
        part: column
        for part, header in TIME_PART_HEADERS.items()
        for column in numeric
        if header.fullmatch(column.normalised_name)
    }


def _find_time_of_day(columns: list[Column]) -> Column | None:
    filled = (column for column in columns if column.sample_cells)
    return next((column for column in filled if re.match(TIME_OF_DAY_PATTERN, column.sample_cells[0])), None)


def _find_bounded_column(numeric: list[Column], header: re.Pattern[str], upper_bound: float) -> Column | None:
    """Return the first column whose name matches `header` and whose numbers lie in [0, `upper_bound`)."""
    named = (column for column in numeric if header.fullmatch(column.normalised_name))
    return next((column for column in named if all(0 <= value < upper_bound for value in column.sample_numbers)), None)


def _rank_timestamp(timestamp: Column) -> tuple[bool, bool, bool, bool]:
    """Return a sort key that prefers varying times (a query's bounds are constant) and, last, a stated zone."""
    match = re.match(TIMESTAMP_PATTERN, timestamp.sample_cells[0]) if timestamp.sample_cells else None
    has_timezone = "utc" in timestamp.normalised_name or bool(
        match and parse_utc_offset(match["suffix"] or "") is not None
    )
    return (
        len(set(timestamp.sample_cells)) > 1,
        bool(TIME_HEADER.fullmatch(timestamp.normalised_name)),
        _has_time_of_day(timestamp),
        has_timezone,
    )


def _has_time_of_day(timestamp: Column) -> bool:
    matches = (re.match(TIMESTAMP_PATTERN, cell) for cell in timestamp.sample_cells)
    return any(match and (match["clock"] or "").strip("0:.") for match in matches)


def _is_time_of_day_without_colons(column: Column) -> bool:
    """Return whether `column` holds times such as 18.00.00, 18.00 or 180000, which resemble dates or numbers."""
    if (
        not TIME_HEADER.fullmatch(column.normalised_name)
        or DATE_HEADER.search(column.normalised_name)
        or not column.sample_cells
    ):
        return False
    pattern = r"[0-2]?\d\.[0-5]\d(\.[0-5]\d([.,]\d+)?)?|[0-2]\d[0-5]\d[0-5]\d"
    return all(re.fullmatch(pattern, cell) for cell in column.sample_cells[:20])


def _is_unnamed_time_column(column: Column) -> bool:
    """Return whether `column` is monotonic, and either named `t` or a first column in the range of Unix times."""
    if column.normalised_name != "t" and not (column.index == 0 and _infer_epoch_unit(column)):
        return False
    numbers = column.sample_numbers
    return len(set(numbers)) > 1 and numbers in (sorted(numbers), sorted(numbers, reverse=True))


def _infer_epoch_unit(column: Column) -> TimeUnit | None:
    magnitude = median(column.sample_numbers or [0])
    return next(
        (
            unit
            for unit, scale in _EPOCH_UNITS_PER_SECOND.items()
            if _EPOCH_RANGE_S[0] < magnitude / scale < _EPOCH_RANGE_S[1]
        ),
        None,
    )


def _has_whole_seconds_as_days(numbers: list[float]) -> bool:
    """Return whether `numbers` are whole seconds when read as days, as 45388.5729167 is 13:45:00."""
    fractional = {number for number in numbers if round(number, 4) != number}
    return len(fractional) >= 5 and all(abs(days * 86_400 - round(days * 86_400)) < 0.01 for days in fractional)


def _infer_time_unit(column: Column) -> TimeUnit:
    if column.kind is ColumnKind.DURATION:
        return "us"
    for unit, unit_pattern in _UNIT_PATTERNS.items():
        if re.search(rf"\b({unit_pattern})\b", f"{column.normalised_name} {normalise_header(column.unit)}"):
            return unit
    if epoch_unit := _infer_epoch_unit(column):
        return epoch_unit
    numbers = column.sample_numbers
    if numbers and _SERIAL_DATE_RANGE_DAYS[0] < min(numbers) and max(numbers) < _SERIAL_DATE_RANGE_DAYS[1]:
        if DATE_HEADER.search(column.normalised_name) or _has_whole_seconds_as_days(numbers):
            return "excel"
        raise SteadfuseError(
            f"{column.sample_cells[0]!r} in column {column.name!r} may be a spreadsheet's date or an elapsed time: "
            "give --time-unit excel, or --time-unit s or ms"
        )
    return "s"
