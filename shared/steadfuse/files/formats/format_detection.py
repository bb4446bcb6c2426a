"""Open a file in the format that its first bytes indicate, or a table in memory."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from steadfuse.errors import SteadfuseError
from steadfuse.files.formats.table import MAX_CELLS, MAX_SERIES, ProgressCallback, Table, check_limit
from steadfuse.files.options import ReadOptions
from steadfuse.files.schema.header_detection import deduplicate_names

BATCH_CELL_COUNT = 2**20


@contextmanager
def open_table(source: Any, options: ReadOptions, progress: ProgressCallback) -> Iterator[Table]:
    if not isinstance(source, str | os.PathLike):
        table = _to_arrow_table(source)
        yield _build_typed_table(
            "table in memory", table.schema, table.to_batches(BATCH_CELL_COUNT), table.num_rows, progress
        )
        return
    path = Path(source)
    if path.exists() and not path.is_file():
        raise SteadfuseError("the path is a directory or a stream, not a file")
    with path.open("rb") as file:
        magic = file.read(4)
    # Each reader is imported only for its format, which keeps Parquet quick to open.
    if magic == b"PAR1":
        with pq.ParquetFile(path) as parquet:
            batches = parquet.iter_batches(max(BATCH_CELL_COUNT // max(parquet.metadata.num_columns, 1), 10_000))
            yield _build_typed_table("Parquet", parquet.schema_arrow, batches, parquet.metadata.num_rows, progress)
    elif magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        from steadfuse.files.formats.workbook import read_workbook

        yield read_workbook(path, options)
    else:
        from steadfuse.files.formats.delimited import open_delimited

        with open_delimited(path, options, progress, is_gzipped=magic.startswith(b"\x1f\x8b")) as table:
            yield table


def _to_arrow_table(source: Any) -> pa.Table:
    try:
        return pa.table(source)
    except (TypeError, ValueError) as error:
        raise SteadfuseError(f"a {type(source).__name__} is neither a path nor a usable table: {error}") from error


def _build_typed_table(
    format_name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch], row_count: int, progress: ProgressCallback
) -> Table:
    check_limit(len(schema), MAX_SERIES, "columns")
    check_limit(row_count * len(schema), MAX_CELLS, "cells")

    def read_batches() -> Iterator[list[pa.Array]]:
        rows_read_count = 0
        for batch in batches:
            if batch.num_rows:
                rows_read_count += batch.num_rows
                progress(rows_read_count / row_count)
                yield batch.columns

    units = [(field.metadata or {}).get(b"unit", b"").decode(errors="replace") for field in schema]
    return Table(format_name, deduplicate_names(schema.names), units, read_batches(), is_from_text=False)
