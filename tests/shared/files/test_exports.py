"""Tests on real exports, which are stored outside the repository because their licences differ."""

from pathlib import Path

import numpy as np
import pytest

from steadfuse.errors import SteadfuseError
from steadfuse.files import ReadOptions, left_out, read_recording
from steadfuse.recording import get_time_range
from steadfuse.timestamps import SECOND_US

DATA_DIRECTORY = Path(__file__).parents[4] / "shared" / "data"
pytestmark = pytest.mark.skipif(
    not DATA_DIRECTORY.is_dir(), reason="the public data sets are not beside the repository"
)

EXPORTS = {
    "AirQualityUCI.csv": ("2004-03-10 18:00", "2005-04-04 14:00", 13, "CO(GT)", 2.6, 7674),
    "annotated_influxdb_data.csv": ("2025-05-08 12:17", "2025-05-08 13:56", 6, "indoor.temperature", 21.1, 21),
    "home_assistant_temperature_history.csv": (
        "2024-09-18 21:00", "2025-05-18 14:18:05.223", 1, "sensor.lounge_airq_sen55_temperature", 26.67741, 8296,
    ),
    "solar_controller_20170614.csv": (
        "2017-06-14 00:00", "2017-06-14 23:59", 26, "Temperatur Sensor 1 [ °C]", 17.8, 1440,
    ),
    "toa5_SkiSF_MetData.dat": ("2024-04-06 13:30", "2024-06-19 16:00", 14, "AirTF_Avg", 10.78, 7115),
    "wincc_ir_test.csv": ("2025-11-10 00:00:57", "2025-11-11 12:42:57", 9, "E_FIR, lect., [W/m2]_RCEa", 286, 425),
}  # fmt: skip


@pytest.mark.parametrize("file", EXPORTS)
def test_read_recording_matches_export_description(file):
    start, end, series_count, sensor, first_value, valid_count = EXPORTS[file]
    recording = read_recording(DATA_DIRECTORY / "exports" / file)
    valid_values = recording[sensor].value[~np.isnan(recording[sensor].value)]
    assert get_time_range(recording) == tuple(np.array([start, end], "datetime64[us]").astype(int))
    assert (len(recording), valid_values[0], len(valid_values)) == (
        series_count,
        pytest.approx(first_value),
        valid_count,
    )


def test_left_out_keeps_only_real_sensors_of_controller():
    recording = read_recording(DATA_DIRECTORY / "exports" / "solar_controller_20170614.csv")
    training_sensors = [name.partition(" [")[0] for name in recording if name not in left_out(recording)]
    temperatures = [f"Temperatur Sensor {number}" for number in (1, 2, 3, 4)]
    assert training_sensors == [*temperatures, "PWM 1", "Drehzahl Relais 1", "Drehzahl Relais 3"]


def test_toa5_export_has_units_and_counter():
    recording = read_recording(DATA_DIRECTORY / "exports" / "toa5_SkiSF_MetData.dat")
    assert (recording["AirTF_Avg"].unit, left_out(recording)) == ("°F", {"RECORD": "counter"})


def test_read_recording_parses_elapsed_times():
    assert get_time_range(read_recording(DATA_DIRECTORY / "drone.csv")) == (11_460_000, 235_613_000)
    assert get_time_range(read_recording(DATA_DIRECTORY / "engine" / "healthy_a.csv.gz"))[0] == 100_013


def test_failed_sensor_readings_are_not_masked():
    temperature = read_recording(DATA_DIRECTORY / "motes" / "Node04.txt.gz")["column 5"].value
    assert (temperature.min(), temperature.max()) == (pytest.approx(-38.4), pytest.approx(122.15, abs=0.01))


def test_file_without_times_requires_interval():
    with pytest.raises(SteadfuseError, match="--interval"):
        read_recording(DATA_DIRECTORY / "turbine.csv")
    assert get_time_range(read_recording(DATA_DIRECTORY / "turbine.csv", ReadOptions(interval=3600))) == (
        0,
        7410 * 3600 * SECOND_US,
    )
