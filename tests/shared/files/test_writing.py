import csv

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from steadfuse.errors import SteadfuseError
from steadfuse.files import read_recording, write_recording, write_table
from steadfuse.recording import Signal

COLUMNS = {
    "time": np.array(["2024-01-15T10:00:00.5", "2024-01-15T10:00:01"], "datetime64[us]"),
    "=a/b #1.value": np.array([-1.5, np.nan]),
    "fault": np.array(["ok", '@"é", x']),
}
NAME_STRATEGY = st.text("ab1 ,;/#'\"=+-@é温\t", min_size=1, max_size=6) | st.sampled_from(
    ["NaN", "time", "007", "2024-01-15", "p [bar]"]
)
READING_STRATEGY = st.floats(allow_infinity=False) | st.sampled_from([-9999.0, 888.8, 1.234, 955.0])
SIGNAL_STRATEGY = st.builds(
    lambda samples, unit: Signal(
        np.array(sorted(samples)), np.array([samples[time_us] for time_us in sorted(samples)]), unit
    ),
    st.dictionaries(st.integers(0, 2 * 10**15), READING_STRATEGY, min_size=1, max_size=6),
    st.sampled_from(["", "°C", "m³/h", "%", "1", "-"]),
)


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.csv.gz"])
@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck), database=None)
@given(recording=st.dictionaries(NAME_STRATEGY, SIGNAL_STRATEGY, min_size=1, max_size=3))
def test_write_recording_round_trips(tmp_path, name, recording):
    write_recording(recording, tmp_path / name)
    actual = read_recording(tmp_path / name)
    assert list(actual) == list(recording)
    for sensor, signal in recording.items():
        assert np.array_equal(actual[sensor].time, signal.time)
        assert np.array_equal(actual[sensor].value, signal.value, equal_nan=True)
        assert actual[sensor].unit == signal.unit


def test_csv_has_iso_times_and_escaped_formulas(tmp_path):
    write_table(COLUMNS, tmp_path / "out.CSV")
    assert list(csv.reader((tmp_path / "out.CSV").read_text("utf-8").splitlines())) == [
        ["time", "'=a/b #1.value", "fault"],
        ["2024-01-15T10:00:00.500000Z", "-1.5", "ok"],
        ["2024-01-15T10:00:01.000000Z", "", '\'@"é", x'],
    ]


def test_parquet_has_utc_times_nulls_and_unescaped_names(tmp_path):
    write_table(COLUMNS, tmp_path / "out.parquet")
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.schema.types == [pa.timestamp("us", "UTC"), pa.float64(), pa.string()]
    assert table["=a/b #1.value"].to_pylist() == [-1.5, None]


def test_failed_write_preserves_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(table, path):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    (tmp_path / "out.parquet").write_text("old")
    monkeypatch.setattr(pq, "write_table", raise_disk_full)
    with pytest.raises(SteadfuseError, match="No space left"):
        write_table(COLUMNS, tmp_path / "out.parquet")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_unknown_suffix_is_rejected(tmp_path):
    with pytest.raises(SteadfuseError, match=r"\.parquet, \.csv"):
        write_table(COLUMNS, tmp_path / "out.xlsx")
