"""The common form of every file format: named columns that arrive in batches, within size limits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from steadfuse.errors import SteadfuseError

MAX_TEXT_BYTES = 4 * 10**9
MAX_WORKBOOK_BYTES = 50 * 10**6
MAX_CELLS = 500 * 10**6
MAX_SERIES = 10_000

ProgressCallback = Callable[[float], None]  # receives the fraction of the file that has been read


@dataclass
class Table:
    format: str
    names: list[str]
    units: list[str]
    batches: Iterator[list[pa.Array]]
    is_from_text: bool = True  # as opposed to typed columns
    separator: str = ""
    notes: list[str] = field(default_factory=list)


def check_limit(count: int, limit: int, description: str) -> None:
    if count > limit:
        raise SteadfuseError(f"the table has {count:,} {description} and the limit is {limit:,}: export less at a time")
