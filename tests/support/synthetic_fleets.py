"""Synthetic fleets: machines that wear out, and bearings that vibrate at one frequency for each class."""

import numpy as np
import pandas as pd

from steadfuse.files.fleets import FleetOptions, read_fleet

MARKUP_NAME = "<img src=x onerror=alert(1)>"
CHANNELS = ["heat", MARKUP_NAME, "flow", "hum"]
TONES_HZ = {"normal": 500, "ball": 2000, "race": 3500}


def simulate_machines(unit_count, seed=0, flow_direction=-1):
    """Run `unit_count` machines to failure, each cycle at one of two loads, which affect the readings more than wear.

    `hum` does not depend on wear. `flow` changes with the sign of `flow_direction`, but only in the class `leak`.
    """
    rng = np.random.default_rng(seed)
    parts = []
    for unit in range(1, unit_count + 1):
        life = rng.integers(50, 130)
        cycle = np.arange(1, life + 1)
        load = rng.choice([20.0, 80.0], life)
        wear = np.exp((cycle - life) / 25)
        has_leak = unit % 2
        slopes = {"heat": 10, MARKUP_NAME: 6, "flow": 8 * flow_direction * has_leak, "hum": 0}
        readings = {name: load + slope * wear + rng.normal(0, 0.3, life) for name, slope in slopes.items()}
        columns = {"unit": unit, "cycle": cycle, "load": load, **readings, "volts": 230.0}
        parts.append(pd.DataFrame(columns | {"class": "leak" if has_leak else "friction"}).round(3))
    return pd.concat(parts, ignore_index=True)


def simulate_bearings(rates, duration_s=1.5, seed=0):
    """Return one recording for each class in `rates`, at its sample rate."""
    rng = np.random.default_rng(seed)
    parts = []
    for name, rate in rates.items():
        time = np.arange(int(duration_s * rate)) / rate
        vibration = np.sin(2 * np.pi * TONES_HZ[name] * time) + rng.normal(0, 0.3 * np.sqrt(rate / 8000), len(time))
        columns = {"unit": name, "shake": vibration, "other": rng.normal(0, np.sqrt(rate / 8000), len(time))}
        parts.append(pd.DataFrame(columns | {"sample rate": rate, "class": name}))
    return pd.concat(parts, ignore_index=True)


def table_to_fleet(table):
    return read_fleet(table, FleetOptions(is_vibration="cycle" not in table))
