"""CSV export of the event log, with times in UTC and with names and notes escaped against formula injection."""

import csv
import io
import math
from collections.abc import Iterable, Sequence

import numpy as np

from steadfuse.files.formula_escaping import escape_formula
from steadfuse_edge.result_columns import ResultColumns
from steadfuse_services.dashboard.event_log import LoggedEvent
from steadfuse_services.pages.charts import round_for_json

EVENT_COLUMNS = ("time", "asset", "kind", "sensor", "state", "text", "evidence", "id")


def encode_csv_rows(rows: Iterable[Sequence[object]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return buffer.getvalue().encode()


def encode_event_rows(events: Iterable[LoggedEvent]) -> bytes:
    records = (event.model_dump(mode="json") | {"asset": asset} for asset, event in events)
    return encode_csv_rows([record[name] for name in EVENT_COLUMNS] for record in records)


def encode_tick_rows(columns: ResultColumns) -> bytes:
    times, *numeric_columns = columns.values()
    cells = [[None if math.isnan(value) else value for value in _round_values(column)] for column in numeric_columns]
    return encode_csv_rows(
        [list(columns), *zip(np.datetime_as_string(times, timezone="UTC").tolist(), *cells, strict=True)]
    )


def _round_values(column: np.ndarray) -> list[float]:
    """Return `column` without the spurious digits that 32-bit storage has added."""
    return [int(value) if value.is_integer() else value for value in round_for_json(column)]
