"""The detection of a stuck sensor whose healthy readings are often constant."""

from dataclasses import replace

import numpy as np

from steadfuse.recording import Signal
from steadfuse.simulation import pump
from steadfuse_edge import replay
from steadfuse_edge.preprocess.frames import FLAT_S
from tests.support.service_harness import START_US


def test_coarse_sensor_is_stuck_only_after_other_sensors_move(pump_model):
    sensor_index = pump_model.description.sensor_names.index("temperature")
    scale = pump_model.tables.scale.copy()
    scale[sensor_index, FLAT_S] = 25  # The healthy sensor was constant for up to 25 s.
    model = replace(pump_model, tables=replace(pump_model.tables, scale=scale))
    simulated_pump = pump.Pump(START_US, np.random.default_rng(1))
    parts = []
    simulated_pump._process_sigmas *= 0  # This removes the disturbances.
    for drive in [0.0] * 1500 + [1.5] * 300:
        parts.append(simulated_pump.step(drive, 1))
    recording = {
        name: Signal(*(np.concatenate([part[name][i] for part in parts]) for i in (0, 1))) for name in parts[0]
    }
    recording["temperature"].value[:] = np.median(recording["temperature"].value[:150])
    faults = replay(model, recording)["temperature.fault"]
    assert set(faults[100:1490]) == {"ok"}
    assert faults[-1] != "ok"
