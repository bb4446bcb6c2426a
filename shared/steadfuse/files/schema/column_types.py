"""Infer each column's type from a sample of the first batch."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

import pyarrow as pa

from steadfuse.errors import SteadfuseError
from steadfuse.files.formats.arrow_arrays import is_text
from steadfuse.files.formats.table import Table
from steadfuse.files.options import ReadOptions
from steadfuse.files.schema.header_patterns import TIME_HEADER, extract_unit, normalise_header
from steadfuse.files.time.date_parsing import TIME_OF_DAY_PATTERN, TIMESTAMP_PATTERN
from steadfuse.files.values.number_parsing import infer_decimal_separators, parse_any_number

SAMPLE_ROW_COUNT = 1000


class ColumnKind(Enum):
    TIMESTAMP = auto()  # a date, with or without a time of day
    TIME_OF_DAY = auto()
    DURATION = auto()
    NUMBER = auto()  # or empty so far
    TEXT = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Column:
    index: int
    name: str
    normalised_name: str  # for matching against the header patterns
    unit: str
    kind: ColumnKind
    sample_cells: list[str]  # a sample, as text and without the empty ones

    @property
    def sample_numbers(self) -> list[float]:
        return [
            number for cell in self.sample_cells if (number := parse_any_number(cell)) is not None and number == number
        ]

    @property
    def is_mostly_monotonic(self) -> bool:
        """Whether the numbers mostly rise or mostly fall, as times do."""
        steps = [later - earlier for earlier, later in pairwise(self.sample_numbers)]
        return 10 * min(sum(step > 0 for step in steps), sum(step < 0 for step in steps)) <= len(steps)


def describe_columns(table: Table, batch: list[pa.Array]) -> list[Column]:
    columns = []
    for index, (name, unit, array) in enumerate(zip(table.names, table.units, batch, strict=True)):
        kind = _classify_arrow_type(array)
        cells = []
        normalised_name = normalise_header(name)
        if kind is not ColumnKind.OTHER:
            # Sample the whole batch, since the first rows may all belong to one sensor.
            step = max(len(array) // 10, SAMPLE_ROW_COUNT // 10)
            sample = pa.concat_arrays(
                [array[start : start + SAMPLE_ROW_COUNT // 10] for start in range(0, len(array), step)]
            )
            if pa.types.is_timestamp(sample.type):
                sample = sample.cast(pa.timestamp(sample.type.unit))
            cells = [cell.strip() for cell in sample.cast(pa.string()).to_pylist() if cell and not cell.isspace()]
        if table.names[:3] == ["time", "sensor", "value"] and name in ("sensor", "unit"):
            kind = ColumnKind.TEXT  # These are labels even if they look like numbers or dates.
        elif kind is ColumnKind.TEXT or (kind is ColumnKind.NUMBER and TIME_HEADER.fullmatch(normalised_name)):
            kind = _classify_cells(cells, has_time_header=bool(TIME_HEADER.fullmatch(normalised_name)))
        columns.append(Column(index, name, normalised_name, unit or extract_unit(name), kind, cells))
    return columns


def find_column(columns: list[Column], name: str, option: str) -> Column:
    for column in columns:
        if column.name == name:
            return column
    column_names = ", ".join(repr(column.name) for column in columns[:30])
    raise SteadfuseError(f"{option} {name!r} is not among the columns: {column_names}")


def get_decimal_separators(columns: list[Column], table: Table, options: ReadOptions) -> dict[int, str]:
    """Return the decimal separator of each of `columns`, by column index."""
    if options.decimal or not table.is_from_text:
        return {column.index: "," if options.decimal == "comma" else "." for column in columns}
    return infer_decimal_separators(
        {column.index: column.sample_cells for column in columns}, table.names, table.separator
    )


def _classify_arrow_type(array: pa.Array) -> ColumnKind:
    data_type = array.type
    if is_text(array):
        return ColumnKind.TEXT
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return ColumnKind.TIMESTAMP
    if pa.types.is_time(data_type):
        return ColumnKind.TIME_OF_DAY
    if pa.types.is_duration(data_type):
        return ColumnKind.DURATION
    data_type = data_type.value_type if pa.types.is_dictionary(data_type) else data_type
    numeric_predicates = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return ColumnKind.NUMBER if any(predicate(data_type) for predicate in numeric_predicates) else ColumnKind.OTHER


def _classify_cells(cells: list[str], has_time_header: bool) -> ColumnKind:
    cells = cells[:: len(cells) // 100 + 1]
    if not cells:
        return ColumnKind.NUMBER
    if 2 * sum(":" in cell and bool(re.match(TIME_OF_DAY_PATTERN, cell)) for cell in cells) > len(cells):
        return ColumnKind.TIME_OF_DAY
    if 2 * sum(_is_timestamp(cell, has_time_header) for cell in cells) >= len(cells):
        return ColumnKind.TIMESTAMP
    return (
        ColumnKind.NUMBER
        if 5 * sum(parse_any_number(cell) is not None for cell in cells) >= len(cells)
        else ColumnKind.TEXT
    )


def _is_timestamp(cell: str, has_time_header: bool) -> bool:
    if re.fullmatch(r"\d+(\.\d*)?", cell):
        return has_time_header and bool(re.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?", cell))
    return bool(re.match(TIMESTAMP_PATTERN, cell))
