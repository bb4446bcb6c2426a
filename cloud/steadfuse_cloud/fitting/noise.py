"""Estimates each sensor's measurement noise."""

from collections.abc import Sequence

import numpy as np

from steadfuse.recording import Floats, Recording
from steadfuse_cloud.fitting.filter_design import estimate_noise_floor
from steadfuse_edge.preprocess.sensor_spec import SensorSpec


def compute_averaging_gain(sensor: SensorSpec, period_us: int) -> float:
    """Return the factor by which averaging over a tick reduces white noise."""
    return max(period_us / sensor.interval_us, 1) ** 0.5


def estimate_sample_noise(
    recording: Recording, sensors: Sequence[SensorSpec], period_us: int, residual_sigmas: Floats
) -> Floats:
    """Return the standard deviation of each sensor's noise floor, limited by its entry in `residual_sigmas`."""
    noise_floors = [estimate_noise_floor(recording[sensor.name].value) for sensor in sensors]
    # Fast process changes also look like a noise floor, but the other sensors predict them.
    return np.minimum(
        noise_floors,
        residual_sigmas
        * [np.inf if sensor.is_oscillating else compute_averaging_gain(sensor, period_us) for sensor in sensors],
    )
