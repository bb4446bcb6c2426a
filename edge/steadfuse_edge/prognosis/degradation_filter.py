"""The model of how healthy channels move as a unit wears, and the Kalman filter that tracks a unit with it.

Wear moves the channels together, in the few directions that the training histories showed. The filter tracks the unit
along those directions, and predicts each channel from the others.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from steadfuse.recording import Bools, Floats, Ints
from steadfuse.stored_names import StoredDataclass
from steadfuse_edge.running_statistics import count_run_lengths

# The time constants of the residuals' exponential moving averages. The first gives no smoothing in effect.
TIME_CONSTANTS_CYCLES = np.array([0.1, 4.0, 16.0, 48.0])
SMOOTHING_WEIGHTS = -np.expm1(-1 / TIME_CONSTANTS_CYCLES)[:, None]
WHITE_NOISE_SIGMAS = np.sqrt(np.tanh(0.5 / TIME_CONSTANTS_CYCLES))  # of each moving average, for unit white noise
RESIDUAL_LIMITS = np.array([np.inf, 4, 4, 4])[:, None]  # they bound one outlier's effect on each moving average
RECENT_CYCLES = 8  # the cycles whose mean is compared with the fleet


@dataclass(frozen=True)
class DegradationModel(StoredDataclass):
    """A random walk of the channels' levels, observed with noise."""

    initial_mean: Floats  # (channel): the mean level of a new unit
    initial_covariance: Floats  # (channel, channel): the covariance among new units
    process_covariance: Floats  # (channel, channel): the process covariance, for one cycle
    measurement_covariance: Floats  # (channel, channel): the measurement covariance
    fleet_moments: (
        Floats  # (channel, channel): the second moments of a mean over `RECENT_CYCLES`, over all units and ages
    )
    statistic_sigmas: Floats  # (time constant, channel): the standard deviation of each mean residual
    max_flat_cycles: Ints  # (channel): the most cycles for which a healthy channel repeats a reading exactly

    STORED_NAMES: ClassVar = {
        "initial_mean": "new_mean",
        "initial_covariance": "new_covariance",
        "process_covariance": "wear",
        "measurement_covariance": "noise",
        "fleet_moments": "fleet",
        "statistic_sigmas": "spreads",
        "max_flat_cycles": "longest_flat",
    }


class KalmanState(NamedTuple):
    """The filter's state after a cycle."""

    mean: Floats
    covariance: Floats
    residual: Floats  # (channel): the level minus `predicted`, in standard deviations
    mean_residuals: Floats  # (time constant, channel): the moving averages of `residual`
    precision: Floats  # (channel, channel): of the trusted channels' innovations
    predicted: Floats  # (channel): from the other trusted channels


def create_kalman_state(model: DegradationModel) -> KalmanState:
    zeros = np.zeros(len(model.initial_mean))
    return KalmanState(
        model.initial_mean,
        model.initial_covariance,
        zeros,
        zeros * SMOOTHING_WEIGHTS,
        np.diag(zeros),
        model.initial_mean,
    )


def step_kalman_filter(
    model: DegradationModel, previous: KalmanState, levels: Floats, is_trusted: Bools
) -> KalmanState:
    """Return the state after one cycle. Only the `levels` for which `is_trusted` is true update the mean."""
    prior_covariance = previous.covariance + model.process_covariance
    innovation_covariance = prior_covariance + model.measurement_covariance
    precision = compute_masked_precision(innovation_covariance, is_trusted)
    innovation = np.where(np.isnan(levels), 0, levels - previous.mean)
    weighted_innovation = precision @ innovation
    slopes = innovation_covariance @ precision
    precision_diagonal = np.where(is_trusted, precision.diagonal(), 1)
    predicted = previous.mean + np.where(
        is_trusted, innovation - weighted_innovation / precision_diagonal, innovation_covariance @ weighted_innovation
    )
    untrusted_variance = innovation_covariance.diagonal() - (slopes * innovation_covariance).sum(axis=1)
    variance = np.where(is_trusted, 1 / precision_diagonal, untrusted_variance)
    residual = np.where(np.isnan(levels), 0, (levels - predicted) / np.sqrt(variance))
    # The trusted channels are limited by one common factor, because their ratios identify the faulty one.
    magnitudes = np.abs(residual)
    magnitudes = np.where(is_trusted, (magnitudes * is_trusted).max(), magnitudes)
    limited_residual = residual / np.maximum(magnitudes / RESIDUAL_LIMITS, 1)
    mean_residuals = previous.mean_residuals + SMOOTHING_WEIGHTS * (limited_residual - previous.mean_residuals)
    mean = previous.mean + prior_covariance @ weighted_innovation
    covariance = prior_covariance - prior_covariance @ precision @ prior_covariance
    return KalmanState(mean, (covariance + covariance.T) / 2, residual, mean_residuals, precision, predicted)


def compute_masked_precision(covariance: Floats, is_included: Bools) -> Floats:
    """Return the inverse of `covariance` among the channels in `is_included`, with zeros for the other channels."""
    mask = is_included[:, None] & is_included
    return np.linalg.inv(np.where(mask, covariance, np.eye(len(mask)))) * mask


def count_flat_runs(readings: Floats) -> Ints:
    """Return, for each of `readings` (row, channel), for how many consecutive rows it has equalled the previous one."""
    return count_run_lengths(np.diff(readings, axis=0, prepend=np.nan) == 0, np.zeros(readings.shape[1], np.int64))
