"""Write recordings in the long format, which has one row for each sample.

The `valid` column tells the reader not to treat any value as an error code. Only `build_long_table` needs the
`files` extra.
"""

import csv
from collections.abc import Mapping
from typing import TYPE_CHECKING, TextIO

import numpy as np

from steadfuse.files.formula_escaping import escape_formula
from steadfuse.recording import Signal

if TYPE_CHECKING:
    import pyarrow as pa

LONG_COLUMN_NAMES = ("time", "sensor", "value", "unit", "valid")


def build_long_table(recording: Mapping[str, Signal], schema: "pa.Schema | None" = None) -> "pa.Table":
    """Return the samples of `recording` as an Arrow table, grouped by sensor, with invalid values as null.

    `schema` selects the columns and their types. The default is every column, with text dictionary-encoded.
    """
    import pyarrow as pa

    signals = recording.values()
    sensor_indices = np.repeat(np.arange(len(signals), dtype=np.int32), [len(signal.time) for signal in signals])
    times_us = np.concatenate([np.empty(0, np.int64), *(signal.time for signal in signals)])
    values = np.concatenate([np.empty(0), *(signal.value for signal in signals)])
    is_valid = np.isfinite(values)
    columns = [
        pa.array(times_us, pa.timestamp("us", "UTC")),
        pa.DictionaryArray.from_arrays(sensor_indices, pa.array(list(recording), pa.string())),
        pa.array(values, mask=~is_valid),
        pa.array([signal.unit for signal in signals], pa.string()).dictionary_encode().take(sensor_indices),
        pa.array(is_valid),
    ]
    table = pa.table(columns, names=LONG_COLUMN_NAMES)
    return table if schema is None else table.select(schema.names).cast(schema)


class LongCsvWriter:
    """Write the header to `file`, then append signals as they arrive."""

    def __init__(self, file: TextIO) -> None:
        self._writer = csv.writer(file, lineterminator="\n")
        self._writer.writerow(LONG_COLUMN_NAMES)

    def write_signal(self, sensor: str, signal: Signal) -> None:
        """Append one row for each sample of `signal`, under the name `sensor`."""
        name = escape_formula(sensor)
        unit = escape_formula(signal.unit)
        timestamps = np.datetime_as_string(signal.time.astype("datetime64[us]"), timezone="UTC").tolist()
        samples = zip(timestamps, signal.value.tolist(), np.isfinite(signal.value).tolist(), strict=True)
        self._writer.writerows(
            (timestamp, name, value if is_valid else "", unit, "true" if is_valid else "false")
            for timestamp, value, is_valid in samples
        )
