"""The demo's pump, in the operating regime of its model's training data and in others."""

import numpy as np

from steadfuse.recording import Recording, Signal
from steadfuse.simulation import pump
from steadfuse.timestamps import SECOND_US

# The (low, high) demand of each regime.
USUAL_DEMAND = (-2, 2)
HEAVY_DEMAND = (3, 6)
START_US = 1_773_480_600 * SECOND_US  # 2026-03-14 09:30 UTC


def simulate_regime(
    demand_range: tuple[float, float], duration_s: float, seed: int, start_us: int = START_US
) -> Recording:
    """Simulate the pump with a new random demand every few seconds. `pump.REFERENCE_NAME` holds the true load."""
    rng = np.random.default_rng(seed)
    plant = pump.Pump(start_us, rng)
    demand = np.mean(demand_range)
    periods = []
    plant.load = np.float64(demand)
    plant.casing_heat = plant.casing_heat + demand
    for _ in range(round(duration_s * SECOND_US / pump.PUMP_PERIOD_US)):
        demand = rng.uniform(*demand_range) if rng.random() < 1 / 70 else demand
        samples = plant.step(demand)
        periods.append(samples | {pump.REFERENCE_NAME: Signal(np.array([plant.time_us]), np.array([plant.load]))})
    return {
        name: Signal(*(np.concatenate([period[name][field_index] for period in periods]) for field_index in (0, 1)))
        for name in periods[0]
    }


def drop_reference(recording: Recording) -> Recording:
    """Return `recording` without the true load, as the sensors would send it."""
    return {name: signal for name, signal in recording.items() if name != pump.REFERENCE_NAME}


def add_drift(recording: Recording, name: str, first_offset: float, last_offset: float) -> Recording:
    """Add an offset to the sensor `name` that changes linearly from `first_offset` to `last_offset`."""
    time, value, unit = recording[name]
    return recording | {name: Signal(time, value + np.linspace(first_offset, last_offset, len(time)), unit)}
