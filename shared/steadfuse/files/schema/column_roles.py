"""Detect the role of each column: time, value, quality, unit, or key."""

import re
from collections.abc import Container
from dataclasses import dataclass, field

from steadfuse.errors import SteadfuseError
from steadfuse.files.options import ReadOptions
from steadfuse.files.schema.column_types import Column, ColumnKind, find_column
from steadfuse.files.schema.header_patterns import (
    DEVICE_HEADER,
    QUALITY_HEADER,
    SENSOR_HEADER,
    STATUS_HEADER,
    UNIT_HEADER,
    VALIDITY_HEADER,
    VALUE_HEADER,
)
from steadfuse.files.time.time_columns import TimeColumns, detect_time_columns, is_time_column
from steadfuse.files.values.quality import is_quality_column

MAX_STATE_LABEL_COUNT = 5  # A text column with more distinct cells than this is not a value column.
AMBIGUOUS_VALUE_NAMES = ("state", "v")  # Each may also name one sensor of a wide table.


@dataclass(frozen=True)
class ColumnLayout:
    """Columns that share their times. A wide table has no key columns, and a long table has one value column."""

    time: TimeColumns
    values: list[Column]
    sensor: Column | None = None  # holds the sensor's name
    key_columns: list[Column] = field(default_factory=list)  # identify the device or location
    candidate_key_columns: list[Column] = field(default_factory=list)  # become keys if times repeat without them
    unit: Column | None = None
    quality: dict[int, Column] = field(default_factory=dict)  # by the index of the value column


def detect_layouts(columns: list[Column], options: ReadOptions) -> list[ColumnLayout]:
    """Return one layout for `columns`, or one for each sensor if each has its own time column."""
    columns = [
        column for column in columns if column.name not in options.ignore and column.kind is not ColumnKind.OTHER
    ]
    if not options.time_column and (groups := _group_by_time_column(columns)):
        return [_detect_layout(group, options) for group in groups]
    return [_detect_layout(columns, options)]


def _group_by_time_column(columns: list[Column]) -> list[list[Column]]:
    """Split a trend export's `columns` (time, value, time, value) by sensor. Return [] for any other table."""
    groups: list[list[Column]] = []
    for column in columns:
        if column.kind is ColumnKind.TIMESTAMP:
            groups.append([])
        if not groups:
            return []
        groups[-1].append(column)
    is_uniform = len({len(group) for group in groups}) == 1 and all(
        len(group) > 1 and group[1].kind is ColumnKind.NUMBER for group in groups
    )
    return groups if len(groups) > 1 and is_uniform else []


def _detect_layout(columns: list[Column], options: ReadOptions) -> ColumnLayout:
    """Assign the roles in this order: time, keys, unit, quality, values. Each step sees the remaining columns."""
    explicit_keys = [find_column(columns, name, "--sensor-column") for name in options.sensor_column]
    time = detect_time_columns(columns, options)
    remaining = [
        column for column in _exclude_columns(columns, *time.columns, *explicit_keys) if not is_time_column(column)
    ]
    if explicit_keys:
        sensor: Column | None = explicit_keys[-1]
        key_columns = explicit_keys[:-1]
    elif any(column.name in ("_field", "_measurement") for column in remaining):
        return _build_influx_layout(time, remaining)
    else:
        sensor = _find_sensor_column(remaining)
        key_columns = _find_key_columns(remaining, DEVICE_HEADER)
    remaining = _exclude_columns(remaining, sensor, *key_columns)

    unit = _find_unit_column(remaining)
    long_value = _find_long_value_column(remaining) if sensor else None
    quality = _pair_quality_columns(remaining, long_value, options)
    remaining = _exclude_columns(remaining, unit, *quality.values())

    values = [long_value] if long_value else _find_wide_value_columns(remaining)
    candidate_keys = [] if explicit_keys else _find_candidate_keys(_exclude_columns(remaining, long_value))
    return ColumnLayout(time, values, sensor, key_columns, candidate_keys, unit if len(values) == 1 else None, quality)


def _exclude_columns(columns: list[Column], *excluded: Column | None) -> list[Column]:
    indices = {column.index for column in excluded if column}
    return [column for column in columns if column.index not in indices]


def _build_influx_layout(time: TimeColumns, columns: list[Column]) -> ColumnLayout:
    """Lay out an InfluxDB export, where each column without a reserved name is a tag or, if pivoted, a field."""
    reserved = {column.name: column for column in columns if column.name in ("_field", "_value")}
    remaining = [column for column in columns if column.name not in (*reserved, "result", "table", "column 1")]
    if "_value" in reserved:
        return ColumnLayout(time, [reserved["_value"]], reserved.get("_field"), remaining)
    fields = [column for column in remaining if column.kind is ColumnKind.NUMBER]
    return ColumnLayout(time, fields, key_columns=_exclude_columns(remaining, *fields))


def _find_key_columns(columns: list[Column], header: re.Pattern[str]) -> list[Column]:
    return [column for column in columns if header.fullmatch(column.normalised_name) and _can_be_key(column, columns)]


def _find_sensor_column(columns: list[Column]) -> Column | None:
    """Return the column of sensor names that has the most distinct cells. A column called `name` loses a tie."""
    return min(
        _find_key_columns(columns, SENSOR_HEADER),
        key=lambda column: (-len(set(column.sample_cells)), column.normalised_name == "name"),
        default=None,
    )


def _can_be_key(column: Column, columns: list[Column]) -> bool:
    """Return whether `column` holds labels. Numbers are labels only under an id's header or beside a value column."""
    if column.kind is ColumnKind.TEXT:
        return True
    if not column.sample_cells or not all(
        re.fullmatch(r"\d+|[^\d].*", cell) and cell[0] != "-" for cell in column.sample_cells
    ):
        return False
    return _is_id_column(column) or (
        bool(SENSOR_HEADER.fullmatch(column.normalised_name))
        and any(VALUE_HEADER.fullmatch(other.normalised_name) for other in columns)
    )


def _is_id_column(column: Column) -> bool:
    return column.normalised_name.split()[-1:] in (["id"], ["unit"])


def _find_candidate_keys(columns: list[Column]) -> list[Column]:
    return [column for column in columns if column.kind is ColumnKind.TEXT or _is_id_column(column)]


def _find_unit_column(columns: list[Column]) -> Column | None:
    named = (column for column in columns if UNIT_HEADER.fullmatch(column.normalised_name))
    return next((column for column in named if column.kind is ColumnKind.TEXT or not column.sample_numbers), None)


def _find_long_value_column(columns: list[Column]) -> Column | None:
    """Return the value column of a long table, or None if the table is wide."""
    value = min(
        (column for column in columns if VALUE_HEADER.fullmatch(column.normalised_name)),
        key=lambda column: (column.kind is not ColumnKind.NUMBER, column.normalised_name in AMBIGUOUS_VALUE_NAMES),
        default=None,
    )
    if (
        value
        and value.normalised_name in AMBIGUOUS_VALUE_NAMES
        and any(map(_has_readings, _exclude_columns(columns, value)))
    ):
        return None
    return value


def _has_readings(column: Column) -> bool:
    return column.kind is ColumnKind.NUMBER and bool(column.sample_numbers) and not _is_id_column(column)


def _find_wide_value_columns(columns: list[Column]) -> list[Column]:
    # A column with few distinct texts may be a sensor that is in an error state at the start of the file.
    values = [
        column
        for column in columns
        if column.kind is ColumnKind.NUMBER or len(set(column.sample_cells)) <= MAX_STATE_LABEL_COUNT
    ]
    if not values:
        raise SteadfuseError("the table has no column of numbers beside the time")
    return values


def _pair_quality_columns(columns: list[Column], long_value: Column | None, options: ReadOptions) -> dict[int, Column]:
    """Return the quality column for each value column's index.

    `flow quality` applies to `flow`. One unprefixed `quality` applies to every column, and each of several applies to
    the column on its left. `long_value` is the value column of a long table, or None.
    """
    columns_by_stem = {re.sub(r" value( y)?$", "", column.normalised_name): column for column in columns}
    is_long = long_value is not None
    prefixed = {}
    unprefixed = []
    for column in columns:
        stem = _match_quality_header(column, columns_by_stem, columns, is_long, options)
        if stem:
            prefixed[columns_by_stem[stem].index] = column
        elif stem is not None:
            unprefixed.append(column)
    if long_value:
        unprefixed.sort(key=lambda column: not is_quality_column(column.sample_cells, is_per_reading=True))
        return {long_value.index: unprefixed[0]} if unprefixed else {}
    if len(unprefixed) > 1:
        return {column.index - 1: column for column in unprefixed} | prefixed
    return {column.index: unprefixed[0] for column in columns if unprefixed} | prefixed


def _match_quality_header(
    column: Column, stems: Container[str], columns: list[Column], is_long: bool, options: ReadOptions
) -> str | None:
    """Return the one of `stems` whose quality `column` holds, "" if it has no prefix, or None if it is no quality."""
    words = re.sub(r" \d+$", "", column.normalised_name).split()
    for split_index in range(max(len(words) - 2, 0), len(words)):
        stem = " ".join(words[:split_index])
        suffix = " ".join(words[split_index:])
        is_explicit = bool(VALIDITY_HEADER.fullmatch(suffix) or QUALITY_HEADER.fullmatch(suffix))
        if not (is_explicit or STATUS_HEADER.fullmatch(suffix)):
            continue
        has_quality_cells = bool(options.good_quality) or is_quality_column(
            column.sample_cells, is_per_reading=bool(is_long or stem or is_explicit)
        )
        if stem:
            if stem in stems and (has_quality_cells or is_explicit):
                return stem
        elif (
            has_quality_cells
            or VALIDITY_HEADER.fullmatch(suffix)
            or (is_explicit and (is_long or any(other.normalised_name == "value" for other in columns)))
        ):
            return ""
    return None
