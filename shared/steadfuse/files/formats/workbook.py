"""Read Excel and OpenDocument workbooks."""

import datetime
import re
from pathlib import Path

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from steadfuse.errors import SteadfuseError
from steadfuse.files.formats.table import MAX_SERIES, MAX_WORKBOOK_BYTES, Table, check_limit
from steadfuse.files.options import ReadOptions
from steadfuse.files.schema.header_detection import HEAD_ROW_COUNT, detect_header, is_data_cell


def read_workbook(path: Path, options: ReadOptions) -> Table:
    check_limit(path.stat().st_size, MAX_WORKBOOK_BYTES, "bytes in a workbook")
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheet = _choose_sheet(workbook, options.sheet)
            cells = workbook.get_sheet_by_name(sheet, load_merged_cells=False).to_python()
    except CalamineError as error:
        raise SteadfuseError(
            f"the file is an archive or a damaged workbook ({error}); unpack an archive first"
        ) from error
    names, units, first_data_row = detect_header([list(map(_format_cell, row)) for row in cells[:HEAD_ROW_COUNT]])
    check_limit(len(names), MAX_SERIES, "columns")
    columns = [
        pa.array([_format_cell(row[index]) or None for row in cells[first_data_row:]], pa.string())
        for index in range(len(names))
    ]
    return Table(f"workbook, sheet {sheet!r}", names, units, iter([columns]))


def _choose_sheet(workbook: CalamineWorkbook, requested_name: str | None) -> str:
    if requested_name is not None:
        if requested_name not in workbook.sheet_names:
            raise SteadfuseError(
                f"the workbook has no sheet {requested_name!r}, only {', '.join(map(repr, workbook.sheet_names))}"
            )
        return requested_name
    candidates = [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
    ]
    if len(candidates) > 1:
        candidates = [
            name for name in candidates if _has_table(workbook.get_sheet_by_name(name, load_merged_cells=False))
        ]
    if len(candidates) > 1:
        raise SteadfuseError(f"the sheets {', '.join(map(repr, candidates))} all hold data: choose one with --sheet")
    if not candidates:
        raise SteadfuseError("no sheet holds a table of readings")
    return candidates[0]


def _has_table(sheet: CalamineSheet) -> bool:
    return (
        sum(sum(is_data_cell(_format_cell(cell)) for cell in row) > 1 for row in sheet.to_python(nrows=HEAD_ROW_COUNT))
        > 1
    )


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        text = repr(cell).removesuffix(".0")
        # A fourth decimal prevents the point from being read as a thousands separator beside decimal commas.
        return f"{text}0" if re.fullmatch(r"-?\d+\.\d{3}", text) else text
    if isinstance(cell, datetime.timedelta):
        minutes, seconds = divmod(round(cell.total_seconds(), 3), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
    return str(cell)
