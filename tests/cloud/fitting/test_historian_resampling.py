import numpy as np
import pytest

from steadfuse.config.sensors import SensorConfig
from steadfuse.recording import Signal
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.fitting.historian_resampling import detect_compression
from steadfuse_cloud.fitting.sensor_spec import prepare_sensors
from tests.support import historian

PLANT = historian.simulate_plant(12_000, seed=0)


def simulate_export(history):
    live_transform, storage_transform = historian.COMPRESSION_CASES[history]
    live = historian.transform_recording(live_transform, PLANT)
    return live, historian.transform_recording(storage_transform, live)


@pytest.mark.parametrize(
    ("history", "kind"),
    [
        ("on change", "on change"),
        ("deadband", "within a deadband"),
        ("deadband, repeated", "within a deadband"),
        ("swinging door", "as straight lines"),
        ("swinging door, interpolated", "as straight lines"),
    ],
)
def test_resampled_history_is_close_to_live_signal(history, kind):
    live, export = simulate_export(history)
    recording, _, sensors = prepare_sensors(export, None, None, {})
    for sensor in sensors:
        time, value, _ = recording[sensor.name]
        live_signal = live[sensor.name]
        assert (sensor.historian_compression, sensor.is_regular) == (kind, False)
        assert len(time) > 0.5 * 12_000 * SECOND_US / sensor.interval_us
        assert (
            np.std(value - np.interp(time, live_signal.time, live_signal.value))
            < 1.5 * historian.DEADBAND_FRACTION * live_signal.value.std()
        )
        # The live sensor may have gaps as long as those of its history.
        assert sensor.dropout_timeout_us >= np.diff(export[sensor.name].time).max()


def test_on_change_history_is_held_exactly():
    live, export = simulate_export("on change")
    time, value, _ = prepare_sensors(export, None, None, {})[0]["flow"]
    np.testing.assert_array_equal(value, live["flow"].value[live["flow"].time.searchsorted(time)])


@pytest.mark.parametrize("kept_fraction", [1, 0.7, 0.3, 0.02])
@pytest.mark.parametrize("transform", [historian.keep_all_samples, historian.quantise_signal])
def test_detect_compression_ignores_random_loss_and_quantisation(kept_fraction, transform):
    rng = np.random.default_rng(1)
    for time, value, _ in historian.transform_recording(transform, PLANT).values():
        is_kept = rng.random(len(time)) < kept_fraction
        assert detect_compression(Signal(time[is_kept], value[is_kept])) is None


def test_sparse_setpoint_is_held_between_changes():
    changes = Signal(historian.START_US + SECOND_US * np.array([0, 900, 5000, 5600]), np.array([1.0, 2.0, 1.5, 3.0]))
    recording, _, sensors = prepare_sensors(PLANT | {"set": changes}, None, None, {"set": SensorConfig(is_input=True)})
    time, value, _ = recording["set"]
    np.testing.assert_array_equal(value, changes.value[changes.time.searchsorted(time, "right") - 1])
    assert time[-1] > historian.START_US + 11_000 * SECOND_US
    assert sensors[-1].is_input


def test_resampling_skips_outages_and_invalid_readings():
    _, export = simulate_export("deadband")
    outage_us = historian.START_US + 6000 * SECOND_US
    week_us = 7 * 86400 * SECOND_US
    export = {
        name: signal._replace(time=signal.time + week_us * (signal.time > outage_us), value=signal.value.copy())
        for name, signal in export.items()
    }
    flow = export["flow"]
    invalid_index = int(np.diff(flow.time[:200]).argmax())
    flow.value[invalid_index] = np.nan
    time = prepare_sensors(export, None, None, {})[0]["flow"].time
    assert not ((time > outage_us) & (time < outage_us + week_us)).any()
    assert not ((time >= flow.time[invalid_index]) & (time < flow.time[invalid_index + 1])).any()


def test_detect_compression_ignores_coarse_sensor_with_noisy_last_digit():
    rng = np.random.default_rng(0)
    runs = [[32.0] * rng.integers(2, 15) + [31.98, 31.02] + [32.0] * 3 + [32.021, 32.98] for _ in range(40)]
    values = np.concatenate(runs)
    assert detect_compression(Signal(np.arange(len(values)) * SECOND_US, values)) is None
