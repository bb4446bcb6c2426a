"""A simulated process line with any number of sensors, read once a second."""

import numpy as np
from scipy.signal import lfilter

from steadfuse.recording import Floats, Recording, Signal
from steadfuse.timestamps import SECOND_US

MIDNIGHT_US = 1_767_571_200 * SECOND_US  # 2026-01-05
DAY_S = 86_400


def apply_lag(values: Floats, time_constant_s: float) -> Floats:
    decay = np.exp(-1 / time_constant_s)
    return lfilter([1 - decay], [1, -decay], values - values[0]) + values[0]


def simulate_process_line(
    sensor_count: int,
    duration_s: int,
    seed: int,
    *,
    unrelated_count: int = 0,
    has_stops: bool = False,
    has_run_signal: bool = False,
    load_range: tuple[float, float] = (0.5, 1),
) -> Recording:
    """Simulate `duration_s` of the line, with a load within `load_range`.

    The sensors `s0`, `s1`, … measure one load, each with its own curve, lag and noise. The `unrelated_count` sensors
    `other0`, … are independent of it. `seed` determines the load and the noise, but not the sensors' characteristics.
    With `has_stops`, the line is stopped from 22:00 to 06:00, and `s0`, a flow meter, then reads exactly 0.
    `has_run_signal` adds the binary signal `running`.
    """
    rng = np.random.default_rng(seed)
    sensor_rng = np.random.default_rng(0)
    time_s = np.arange(duration_s)

    def simulate_drift(time_constant_s: float) -> Floats:
        decay = np.exp(-1 / time_constant_s)
        return lfilter([np.sqrt(1 - decay**2)], [1, -decay], rng.standard_normal(duration_s))

    demand = rng.uniform(*load_range, duration_s // 30 + 1).repeat(rng.integers(30, 120, duration_s // 30 + 1))[
        :duration_s
    ]
    is_running = (np.abs(time_s % DAY_S - 14 * 3600) < 8 * 3600) | (not has_stops)
    load = apply_lag(is_running * (demand + 0.03 * simulate_drift(15)), 5)
    readings = {}
    for index in range(sensor_count):
        offset = sensor_rng.uniform(0, 50)
        gain = sensor_rng.uniform(5, 30)
        curvature = sensor_rng.uniform(-0.15, 0.15)
        lagged_load = apply_lag(load + is_running * 0.004 * simulate_drift(10), sensor_rng.choice([0.3, 1, 4]))
        value = gain * (lagged_load + curvature * lagged_load**2 + 0.005 * rng.standard_normal(duration_s))
        readings[f"s{index}"] = (offset + value if index else value * (lagged_load > 0.03)).round(3)
    readings |= {f"other{index}": (20 + simulate_drift(40)).round(3) for index in range(unrelated_count)}
    readings |= {"running": is_running.astype(float)} if has_run_signal else {}
    return {name: Signal(MIDNIGHT_US + time_s * SECOND_US, value) for name, value in readings.items()}
