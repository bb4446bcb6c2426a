"""Write tables and recordings atomically, as Parquet or CSV."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from steadfuse.atomic_write import write_file_atomically
from steadfuse.errors import SteadfuseError
from steadfuse.files.formula_escaping import escape_formula
from steadfuse.files.long_format import build_long_table
from steadfuse.recording import Recording

UTC_TIMESTAMP_TYPE = pa.timestamp("us", "UTC")
OUTPUT_SUFFIXES = (".parquet", ".pq", ".csv", ".csv.gz")


def write_table(columns: Mapping[str, NDArray[Any]], path: str | os.PathLike[str]) -> None:
    """Write `columns`, arrays of equal length by name, to `path`, whose suffix selects Parquet or CSV.

    Times are written as UTC, and NaN becomes null.
    """
    _write_arrow_table(pa.table({name: _to_arrow_array(values) for name, values in columns.items()}), Path(path))


def write_recording(recording: Recording, path: str | os.PathLike[str]) -> None:
    """Write `recording` in the long format to `path`, whose suffix selects Parquet or CSV."""
    _write_arrow_table(build_long_table(recording), Path(path))


def _to_arrow_array(values: NDArray[Any]) -> pa.Array:
    if values.dtype.kind == "M":
        return pa.array(values.astype("datetime64[us]"), UTC_TIMESTAMP_TYPE)
    if values.dtype.kind == "f":
        return pa.array(values, mask=np.isnan(values))
    return pa.array(values.tolist(), pa.string()) if values.dtype.kind == "T" else pa.array(values)


def check_suffix(path: Path) -> None:
    if not path.name.lower().endswith(OUTPUT_SUFFIXES):
        raise SteadfuseError(f"cannot write {path}: the name must end in .parquet, .csv or .csv.gz")


def check_output_path(path: Path, sources: Iterable[Path]) -> None:
    """Reject a `path` that has an unsupported suffix or is one of `sources`. Call this before the work starts."""
    if source := next((file for file in sources if path.exists() and file.exists() and path.samefile(file)), None):
        raise SteadfuseError(f"--out would overwrite the recording {source}")
    check_suffix(path)


def _write_arrow_table(table: pa.Table, path: Path) -> None:
    check_suffix(path)
    with write_file_atomically(path) as temporary_path:
        if temporary_path.suffix in (".parquet", ".pq"):
            pq.write_table(table, temporary_path)
        else:
            _write_csv(table, temporary_path)


def _write_csv(table: pa.Table, path: Path) -> None:
    columns = [_format_csv_column(column.combine_chunks()) for column in table.columns]
    with pa.output_stream(path) as stream:
        pyarrow.csv.write_csv(pa.table(columns, names=[escape_formula(name) for name in table.column_names]), stream)


def _format_csv_column(column: pa.Array) -> pa.Array:
    """Return `column` with timestamps as ISO 8601 text and with formulas escaped."""
    if column.type == UTC_TIMESTAMP_TYPE:
        text = column.cast(pa.timestamp("us")).cast(pa.string())
        return pc.binary_join_element_wise(pc.replace_substring(text, " ", "T"), "Z", "")
    if pa.types.is_string(column.type) or pa.types.is_dictionary(column.type):
        encoded = column.dictionary_encode()
        escaped = pa.array([escape_formula(text) for text in encoded.dictionary.to_pylist()], pa.string())
        return escaped.take(encoded.indices)
    return column
