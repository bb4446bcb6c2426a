"""Find the names, the units and the first data row below an export's preamble."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from steadfuse.errors import SteadfuseError
from steadfuse.files.formula_escaping import unescape_formula
from steadfuse.files.schema.header_patterns import TIME_HEADER, UNIT_PATTERN, normalise_header
from steadfuse.files.time.date_parsing import TIME_OF_DAY_PATTERN, TIMESTAMP_PATTERN
from steadfuse.files.values.number_parsing import parse_any_number
from steadfuse.quality import MISSING_VALUE_PATTERN

HEAD_ROW_COUNT = 400  # The data must begin in the first half of these rows.

Row = list[str]


class Header(NamedTuple):
    names: list[str]
    units: list[str]
    first_data_row: int


@lru_cache(maxsize=10_000)
def is_time(cell: str) -> bool:
    return not cell.strip().isdigit() and bool(
        re.match(TIMESTAMP_PATTERN, cell) or (":" in cell and re.match(TIME_OF_DAY_PATTERN, cell))
    )


@lru_cache(maxsize=10_000)
def is_data_cell(cell: str) -> bool:
    return is_time(cell) or (any(map(str.isdigit, cell)) and parse_any_number(cell) is not None)


def sample_data_rows(rows: list[Row]) -> list[Row]:
    """Return up to 40 of the last `rows` that hold a number or a time, since those are most likely data."""
    data_rows = [row for row in rows if any(map(is_data_cell, row))]
    return data_rows[len(data_rows) // 2 :][-40:]


def detect_header(rows: list[Row]) -> Header:
    body = sample_data_rows(rows)
    if not body:
        raise SteadfuseError("the table has no rows of data" if any(map(any, rows)) else "the file is empty")
    column_count = max(map(len, rows))
    rows, body = (
        [[cell.strip() for cell in row] + [""] * (column_count - len(row)) for row in part] for part in (rows, body)
    )
    used_columns = [
        column for column in range(column_count) if 2 * sum(bool(row[column]) for row in body) >= len(body)
    ] or [0]
    time_columns = [column for column in used_columns if 2 * sum(is_time(row[column]) for row in body) >= len(body)]
    number_columns = [
        column for column in used_columns if 2 * sum(is_data_cell(row[column]) for row in body) >= len(body)
    ]
    first_data_row = _find_first_data_row(rows, used_columns, time_columns, number_columns or used_columns)
    header_candidates = [index for index in range(first_data_row) if _can_be_header(rows[index], used_columns)]
    if not header_candidates:
        if 2 * len(number_columns) < len(used_columns):
            raise SteadfuseError("the table has no rows of data")
        return Header(
            _disambiguate_names([""] * (max(used_columns) + 1), []), [""] * (max(used_columns) + 1), first_data_row
        )
    header_index = max(
        header_candidates,
        key=lambda index: (*_rank_header_row(rows[index], (time_columns or number_columns or used_columns)[0]), index),
    )
    names = [unescape_formula(cell) for cell in rows[header_index]]
    names[0] = re.sub(r"^(?:#|//)\s+(?=\S)", "", names[0])
    named_count = max(column for column, name in enumerate(names) if name) + 1
    if max(used_columns) >= named_count and max(used_columns) in number_columns:
        raise SteadfuseError(
            f"the header names {named_count} columns, but the rows fill {max(used_columns) + 1}. "
            "A decimal comma needs another separator or quotes, and each column needs a name"
        )
    units = max(rows[header_index + 1 : first_data_row], key=_count_units, default=[""] * column_count)
    units = [_strip_unit_brackets(cell) if _count_units(units) else "" for cell in units]
    return Header(
        _disambiguate_names(names[:named_count], rows[header_index - 1] if header_index else []),
        units[:named_count],
        first_data_row,
    )


def _find_first_data_row(
    rows: list[Row], used_columns: list[int], time_columns: list[int], number_columns: list[int]
) -> int:
    def is_data_row(row: Row) -> bool:
        if time_columns:
            return is_time(row[time_columns[0]])
        first_cell = row[number_columns[0]]
        return any(is_data_cell(row[column]) for column in number_columns) and (
            is_data_cell(first_cell) or not first_cell or bool(MISSING_VALUE_PATTERN.fullmatch(first_cell))
        )

    data_row_indices = [index for index, row in enumerate(rows) if is_data_row(row)]
    if not data_row_indices:
        raise SteadfuseError("the table has no rows of data")
    # A preamble row, such as `Exported, 2024-05-01`, can look like data. The header then follows it.
    for index in range(data_row_indices[0], data_row_indices[len(data_row_indices) // 2]):
        row = rows[index]
        if all(
            row[column] and parse_any_number(row[column]) is None and not is_time(row[column])
            for column in number_columns
        ):
            is_first_header = not any(
                _can_be_header(earlier, used_columns) and set(earlier) & set(row) - {""} for earlier in rows[:index]
            )
            if is_first_header and len(number_columns) > 1:
                return next(later for later in data_row_indices if later > index)
    return data_row_indices[0]


def _can_be_header(row: Row, used_columns: list[int]) -> bool:
    return 2 * sum(bool(row[column]) for column in used_columns) >= len(used_columns) and not any(map(is_time, row))


def _rank_header_row(row: Row, time_column: int) -> tuple[bool, bool, int]:
    cells = [cell for cell in row if cell]
    words = {cell for cell in cells if not is_data_cell(cell)}
    has_time_header = bool(TIME_HEADER.fullmatch(normalise_header(row[time_column]))) and row[time_column] not in (
        "TS",
        "ms",
        "us",
        "sec",
    )
    return has_time_header, 2 * _count_units(row) < len(cells), len(words)


def _strip_unit_brackets(cell: str) -> str:
    return cell[1:-1].strip() if cell[:1] + cell[-1:] in ("[]", "()") else cell


def _count_units(row: Row) -> int:
    return sum(
        bool(UNIT_PATTERN.fullmatch(_strip_unit_brackets(cell))) or cell != _strip_unit_brackets(cell) for cell in row
    )


def _disambiguate_names(names: Row, groups: Row) -> Row:
    """Prefix each repeated name with its group from the row above, `groups`, or else append a number."""
    if sum(map(bool, groups)) > 1:
        counts = Counter(names)
        filled_groups: Iterator[str] = accumulate(groups, lambda left, cell: cell or left)
        names = [
            f"{group} {name}".strip() if counts[name] > 1 else name
            for group, name in zip(filled_groups, names, strict=False)
        ]
    return deduplicate_names(names)


def deduplicate_names(names: Row) -> Row:
    unique_names: dict[str, None] = {}
    for column, name in enumerate(names, 1):
        candidate = name or f"column {column}"
        count = 1
        while candidate in unique_names:
            count += 1
            candidate = f"{name} ({count})"
        unique_names[candidate] = None
    return list(unique_names)
