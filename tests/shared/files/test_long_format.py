import numpy as np
import pyarrow as pa

from steadfuse.files import read_recording
from steadfuse.files.long_format import LongCsvWriter, build_long_table
from steadfuse.recording import Signal

RECORDING = {
    "=flow": Signal(np.array([1, 2, 3]), np.array([1.5, np.nan, -9999.0]), "m³/h"),
    "speed": Signal(np.array([2]), np.array([3.0])),
}


def test_long_table_follows_schema():
    schema = pa.schema({"sensor": pa.string(), "value": pa.float64(), "valid": pa.bool_()})
    table = build_long_table(RECORDING, schema)
    assert table.schema == schema
    assert table.to_pydict() == {
        "sensor": ["=flow", "=flow", "=flow", "speed"],
        "value": [1.5, None, -9999.0, 3.0],
        "valid": [True, False, True, True],
    }


def test_long_csv_writer_round_trips(tmp_path):
    with (tmp_path / "out.csv").open("w", encoding="utf-8", newline="") as file:
        writer = LongCsvWriter(file)
        for sensor, signal in RECORDING.items():
            writer.write_signal(sensor, signal)
    np.testing.assert_equal(read_recording(tmp_path / "out.csv"), RECORDING)
