"""Generates the input files. `size` is 1 for a typical input. No test or tuning uses these plants or seeds."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from steadfuse.files import write_recording, write_table
from steadfuse.recording import Recording, Signal
from steadfuse.simulation import fault_scenarios, pump
from steadfuse.simulation.fault_injection import inject_faults
from steadfuse.timestamps import SECOND_US

START_US = 1_790_000_000 * SECOND_US
SEED = 7411
PUMP_DURATION_S = 360
FAULT_INTERVAL_S = 120
FAULT_DURATION_S = 25
MILL_DURATION_S = 10_000
MILL_SENSOR_COUNT = 6
WIDE_BASE_SENSOR_COUNT = 3
MIN_PUMP_DURATION_S = 150  # Retraining needs this much data.
EXPORT_ROW_COUNT = 100_000
UNIT_COUNT = 20
CHANNEL_COUNT = 12


def simulate_mill(duration_s: float, sensor_count: int) -> Recording:
    """Simulate sensors at 1 Hz that each measure a mix of three loads, with their own lag and curvature."""
    sensor_rng = np.random.default_rng(SEED)
    rng = np.random.default_rng(SEED + 1)
    sample_count = round(duration_s)
    loads = lfilter(
        [0.05], [1, -0.95], rng.uniform(-2, 2, (3, sample_count // 150 + 1)).repeat(150, axis=1)[:, :sample_count]
    )
    time_us = START_US + SECOND_US * np.arange(sample_count)
    recording = {}
    for index in range(sensor_count):
        decay = sensor_rng.uniform(0, 0.8)
        load_weights = sensor_rng.dirichlet([4, 1, 0.5])
        curvature = sensor_rng.normal(0, 0.05)
        lagged_load = lfilter([1 - decay], [1, -decay], load_weights @ loads)
        value = 10 * (index + 5) + 4 * (
            lagged_load + curvature * lagged_load**2 + 0.03 * rng.standard_normal(sample_count)
        )
        recording[f"TT{index:03}"] = Signal(time_us, value.round(2))
    return recording


def simulate_healthy_pump(size: float) -> Recording:
    return pump.simulate_recording(
        max(PUMP_DURATION_S * size, MIN_PUMP_DURATION_S), START_US, np.random.default_rng(SEED)
    )


def simulate_faulty_pump(size: float) -> Recording:
    rng = np.random.default_rng(SEED)
    faults = []
    for start_s in range(FAULT_INTERVAL_S // 6, round(PUMP_DURATION_S * size), FAULT_INTERVAL_S):
        interval_us = START_US + start_s * SECOND_US, START_US + (start_s + FAULT_DURATION_S) * SECOND_US
        sensors = rng.permutation([*pump.PUMP_SENSORS]).tolist()[:2]
        faults += fault_scenarios.plan_injections(
            rng.choice(fault_scenarios.SINGLE_SCENARIOS),
            sensors,
            interval_us,
            pump.HEALTHY_MOMENTS,
            pump.PUMP_PERIOD_US,
            rng,
        )
    healthy = simulate_healthy_pump(size)
    return {name: inject_faults(name, healthy[name], faults) for name in pump.PUMP_SENSORS}


def write_export(path: Path, size: float) -> None:
    recording = simulate_mill(EXPORT_ROW_COUNT * size, 2 * MILL_SENSOR_COUNT)
    time_us = next(iter(recording.values())).time.astype("datetime64[us]")
    write_table({"time": time_us} | {name: signal.value for name, signal in recording.items()}, path)


def write_fleet(path: Path, size: float) -> None:
    """Write a fleet whose channels drift in different directions, exponentially faster until failure."""
    rng = np.random.default_rng(SEED)
    drifts = rng.normal(size=CHANNEL_COUNT)
    lives = rng.integers(120, 280, max(round(UNIT_COUNT * size), 10))
    cycle = np.concatenate([np.arange(1, life + 1) for life in lives])
    wear = 3 * np.exp((cycle - lives.repeat(lives)) / 45)
    readings = {f"c{index}": drift * wear + rng.normal(20, 0.3, len(wear)) for index, drift in enumerate(drifts)}
    write_table({"unit": np.arange(len(lives)).repeat(lives), "cycle": cycle} | readings, path)


WRITERS: dict[str, Callable[[Path, float], None]] = {
    "export.csv": write_export,
    "fleet.csv": write_fleet,
    "healthy.parquet": lambda path, size: write_recording(simulate_healthy_pump(size), path),
    "faulty.parquet": lambda path, size: write_recording(simulate_faulty_pump(size), path),
    "long.parquet": lambda path, size: write_recording(simulate_mill(MILL_DURATION_S * size, MILL_SENSOR_COUNT), path),
    "wide.parquet": lambda path, size: write_recording(
        simulate_mill(MILL_DURATION_S, max(round(WIDE_BASE_SENSOR_COUNT * size), 3)), path
    ),
}


def write_input(size: float, name: str) -> None:
    WRITERS[name](Path(name), size)
