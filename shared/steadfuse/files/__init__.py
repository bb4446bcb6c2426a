"""Read and write recordings as CSV, other delimited text, Parquet and spreadsheets.

The functions load on first use, so that `ReadOptions` can be imported without numpy or the `files` extra.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from steadfuse.files.options import ReadOptions

if TYPE_CHECKING:
    from steadfuse.files.inspection import left_out
    from steadfuse.files.reader import read_recording
    from steadfuse.files.writer import write_recording, write_table

__all__ = ["ReadOptions", "left_out", "read_recording", "write_recording", "write_table"]

_MODULES_BY_FUNCTION = {
    "left_out": "inspection",
    "read_recording": "reader",
    "write_recording": "writer",
    "write_table": "writer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_FUNCTION:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_FUNCTION[name]}"), name)
