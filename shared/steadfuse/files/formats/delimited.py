"""Read CSV and other delimited text, plain or gzipped, block by block."""

import csv
import gzip
import io
import math
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from pathlib import Path
from statistics import mode
from typing import TextIO

import charset_normalizer
import pyarrow as pa
import pyarrow.csv

from steadfuse.errors import SteadfuseError
from steadfuse.files.formats.table import MAX_SERIES, MAX_TEXT_BYTES, ProgressCallback, Table, check_limit
from steadfuse.files.options import ReadOptions
from steadfuse.files.schema.header_detection import HEAD_ROW_COUNT, Row, detect_header, is_data_cell, sample_data_rows

BLOCK_LENGTH = 4 * 2**20  # characters; also the maximum length of a line
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars", " ": "spaces"}
# One line, or several if a quoted cell holds a line break. A quote within a cell, as in `2" pipe`, is literal.
RECORD_PATTERN = re.compile(r'((?:(?<![^\n,;\t|])"(?:[^"]|""){0,1000}+"(?![^\n,;\t|])|[^"\n]++|")*+)(?:\n|\Z)')


@contextmanager
def open_delimited(path: Path, options: ReadOptions, progress: ProgressCallback, is_gzipped: bool) -> Iterator[Table]:
    size_bytes = path.stat().st_size
    check_limit(size_bytes, MAX_TEXT_BYTES, "bytes")
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if is_gzipped else file
        try:
            encoding = options.encoding or _detect_encoding(stream.read(BLOCK_LENGTH))
            stream.seek(0)

            def report_progress() -> None:
                check_limit(stream.tell(), MAX_TEXT_BYTES, "or more bytes of text")
                progress(file.tell() / max(size_bytes, 1))

            yield _build_table(_read_blocks(_open_text(stream, encoding), report_progress), encoding)
        except UnicodeError as error:
            raise SteadfuseError(
                f"the file is not valid {encoding} text: give another --encoding, such as cp1252"
            ) from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise SteadfuseError(f"the gzip data is damaged or truncated: {error}") from error


def _detect_encoding(sample: bytes) -> str:
    """Return the first of `ENCODINGS` that decodes `sample`, the first block of the file."""
    if len(sample) == BLOCK_LENGTH:
        sample = sample.rstrip(bytes(range(128, 256)))  # The block may end within a multi-byte character.
    # These arguments turn off the library's scoring, which is made for prose and takes `Δp` in UTF-8 for cp1252.
    match = charset_normalizer.from_bytes(
        sample, cp_isolation=ENCODINGS, steps=1, chunk_size=1, threshold=math.inf
    ).best()
    if match is None or "\0\0" in str(match)[:200]:
        raise SteadfuseError("the file is not CSV, Parquet or a workbook; if it is text, give its --encoding")
    return match.encoding.replace("_", "-")


def _open_text(stream: io.BufferedReader | gzip.GzipFile, encoding: str) -> TextIO:
    try:
        return io.TextIOWrapper(stream, encoding)
    except LookupError:
        raise SteadfuseError(f"--encoding {encoding!r} is not a known text encoding") from None


def _read_blocks(text: TextIO, report_progress: Callable[[], None]) -> Iterator[str]:
    """Yield about `BLOCK_LENGTH` characters of `text` at a time, ending at the end of a row."""
    while block := text.read(BLOCK_LENGTH):
        line_remainder = text.readline(BLOCK_LENGTH)
        check_limit(len(line_remainder), BLOCK_LENGTH - 1, "or more characters in one line")
        block += line_remainder
        if '"' in block and block.count('"') % 2:  # A quoted cell may continue on the next lines.
            for line in islice(iter(lambda: text.readline(BLOCK_LENGTH), ""), 100):
                block += line
                if line.count('"') % 2:
                    break
        report_progress()
        yield block


def _build_table(blocks: Iterator[str], encoding: str) -> Table:
    first_block = next(blocks, "").removeprefix("\ufeff")
    records = list(islice(RECORD_PATTERN.finditer(first_block), HEAD_ROW_COUNT))
    head_lines = [record[1].replace(" \n", "\n").replace("\n", " ") for record in records]
    if head_lines[0].lstrip()[:2] in ('{"', "[{", "<?", "<!", "{", "["):
        raise SteadfuseError("the file is JSON, XML or HTML: export it as CSV, Parquet or a workbook")
    separator = _detect_separator(head_lines)
    rows = [_split_cells(line, separator) for line in head_lines]
    check_limit(max(map(len, rows)), MAX_SERIES, "columns")
    names, units, first_data_row = detect_header(rows)
    table = Table(f"{encoding} text, separated by {SEPARATORS[separator]}", names, units, iter(()), separator=separator)
    data_offset = records[first_data_row].start()
    parser = _BlockParser(
        table,
        field_count=mode(map(len, sample_data_rows(rows))),
        line_number=first_block.count("\n", 0, data_offset) + 1,
    )
    table.batches = parser.parse_blocks(chain([first_block[data_offset:]], blocks))
    return table


def _split_cells(line: str, separator: str) -> Row:
    try:
        return next(
            csv.reader([line.strip() if separator == " " else line], delimiter=separator, skipinitialspace=True)
        )
    except csv.Error as error:
        raise SteadfuseError(f"the text is not a delimited table: {error}") from error


def _detect_separator(lines: list[str]) -> str:
    """Return the separator that yields the most numbers and times from the last of `lines`."""
    lines = [line for line in lines if any(map(str.isdigit, line))][-40:]

    def rank_separator(separator: str) -> tuple[bool, int, int]:
        rows = [_split_cells(line, separator) for line in lines]
        data_cell_counts = [sum(map(is_data_cell, row)) for row in rows if len(row) > 1]
        # A space also separates date and time, and a comma precedes decimals, so both lose a tie.
        splits_most_rows = 2 * sum(count > 0 for count in data_cell_counts) >= len(rows) and separator != " "
        return splits_most_rows, sum(data_cell_counts), -sum(map(len, rows))

    return max(SEPARATORS, key=rank_separator)


class _BlockParser:
    """Parse a block with Arrow if every row has `field_count` fields, and otherwise with `csv`."""

    def __init__(self, table: Table, field_count: int, line_number: int) -> None:
        self._table = table
        self._column_count = len(table.names)
        self._line_number = line_number
        self._field_names = [str(column) for column in range(field_count)]
        self._overlong_line_numbers: list[int] = []

    def parse_blocks(self, blocks: Iterator[str]) -> Iterator[list[pa.Array]]:
        for block in blocks:
            columns = self._parse_with_arrow(block) or self._parse_with_csv(block)
            self._line_number += block.count("\n")
            if columns:
                yield columns + [pa.nulls(len(columns[0]), pa.string())] * (self._column_count - len(columns))
        if self._overlong_line_numbers:
            self._table.notes.append(
                f"Rows with too many cells are skipped: {len(self._overlong_line_numbers):,}, "
                f"from line {self._overlong_line_numbers[0]}."
            )

    def _parse_with_arrow(self, block: str) -> list[pa.Array] | None:
        separator = self._table.separator
        if '"' in block and (separator == " " or f'{separator} "' in block or block.count('"') % 2):
            return None
        if separator == " " and "  " in block:
            return None
        try:
            parsed = pyarrow.csv.read_csv(
                pa.BufferReader(block.encode()),
                pyarrow.csv.ReadOptions(
                    column_names=self._field_names, block_size=16 * BLOCK_LENGTH, use_threads=False
                ),
                pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(self._field_names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            return None
        columns = [column.combine_chunks() for column in parsed.columns]
        if (separator == " " and columns[0].null_count) or any(
            column.null_count < len(column) for column in columns[self._column_count :]
        ):
            return None
        return columns[: self._column_count]

    def _parse_with_csv(self, block: str) -> list[pa.Array]:
        separator = self._table.separator
        lines = map(str.strip, io.StringIO(block)) if separator == " " else io.StringIO(block)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        rows = []
        overlong_line_numbers = []
        line_number = self._line_number
        try:
            for row in reader:
                if "".join(row[self._column_count :]).strip():
                    overlong_line_numbers.append(line_number)
                elif "".join(row).strip():
                    rows.append(row[: self._column_count])
                line_number = self._line_number + reader.line_num
        except csv.Error as error:
            raise SteadfuseError(f"the quotes in line {line_number} are unbalanced: {error}") from error
        if len(overlong_line_numbers) > max(2, len(rows) // 100):
            raise SteadfuseError(
                f"line {overlong_line_numbers[0]} and others have more cells "
                f"than the {self._column_count} of the header"
            )
        self._overlong_line_numbers += overlong_line_numbers
        if len(rows) > 1 and not block.endswith("\n") and len(rows[-1]) < min(map(len, rows[-20:-1])):
            self._table.notes.append("The last line is truncated and is skipped.")
            rows.pop()
        columns = zip_longest(*rows, fillvalue="")
        return [pa.array([cell or None for cell in column], pa.string()) for column in columns]
