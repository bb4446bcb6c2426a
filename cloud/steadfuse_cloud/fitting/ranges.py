"""Estimates the ranges of healthy readings."""

import numpy as np

from steadfuse.recording import Floats


def compute_range_margin(series: Floats) -> Floats:
    """Return a factor on each column's observed range. Fewer independent values in `series` give a larger factor."""
    rows = series[:: -(-len(series) // 100_000)]
    spectrum = np.fft.rfft(rows - rows.mean(axis=0), 2 * len(rows), axis=0)
    covariances = np.fft.irfft(np.abs(spectrum) ** 2, axis=0)[: len(rows)]
    correlation_time = (
        2 * (covariances * np.minimum.accumulate(covariances > 0)).sum(axis=0) / (covariances[0] + 1e-9) - 1
    )
    return 1.3 + 12 * correlation_time / len(rows)


def compute_normal_range(recent_levels: Floats) -> Floats:
    """Return the centre of each sensor's levels (tick, sensor), and the distance from it that is a process anomaly."""
    low = recent_levels.min(axis=0)
    high = recent_levels.max(axis=0)
    return np.array([(low + high) / 2, compute_range_margin(recent_levels) * (high - low) / 2 + 0.01], np.float32)


def find_rest_values(values: Floats) -> Floats:
    """Return a low and a high reading at which the sensor was constant for over 2 % of the time, or NaN for each."""
    repeated, counts = np.unique(values[1:][values[1:] == values[:-1]], return_counts=True)
    frequent = repeated[counts > 0.02 * len(values)]
    # A coarse sensor repeats every reading, so only those near the ends of its range count.
    low, high = np.quantile(values, [0.02, 0.98])
    return np.array(
        [part[0] if len(part) else np.nan for part in (frequent[frequent <= low], frequent[frequent >= high])]
    )
