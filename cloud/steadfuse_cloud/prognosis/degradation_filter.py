"""Fits the degradation model, which describes how the channels move together as a unit wears."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from steadfuse.recording import Floats
from steadfuse_edge.prognosis.degradation_filter import (
    RECENT_CYCLES,
    TIME_CONSTANTS_CYCLES,
    WHITE_NOISE_SIGMAS,
    DegradationModel,
    count_flat_runs,
    create_kalman_state,
    step_kalman_filter,
)

INITIAL_CYCLES = 20  # the cycles whose mean is a unit's initial level
WEAR_STRIDE_FRACTION = 0.25  # of the median life; wear is measured as the change over this stride
PROCESS_NOISE_FACTOR = 3.0  # wear is faster near the end of life than on average
MIN_NOISE_VARIANCE = 1e-3  # of a level; it keeps the covariance invertible when channels duplicate each other
MAX_CALIBRATION_CYCLES = 20_000  # the cycles that are filtered to measure the residuals of healthy sensors


def fit_degradation_model(units: Sequence[tuple[Floats, Floats]]) -> DegradationModel:
    """Fit to `units`: each one's readings and levels, both (cycle, channel), with NaN for a missing value."""
    unit_readings, unit_levels = zip(*(unit for unit in units if len(unit[0])), strict=True)
    channel_count = unit_levels[0].shape[1]
    noise = _compute_moments(np.concatenate([np.diff(levels, axis=0) for levels in unit_levels])) / 2
    noise += MIN_NOISE_VARIANCE * np.eye(channel_count)
    stride = max(round(WEAR_STRIDE_FRACTION * float(np.median([len(levels) for levels in unit_levels]))), 1)
    changes = np.concatenate([levels[stride:] - levels[:-stride] for levels in unit_levels])
    initial_cycles = min(INITIAL_CYCLES, stride)
    initial_levels = np.array(
        [np.ma.masked_invalid(levels[:initial_cycles]).mean(axis=0).filled(0) for levels in unit_levels]
    )
    model = DegradationModel(
        initial_mean=initial_levels.mean(axis=0),
        initial_covariance=_compute_denoised_moments(
            initial_levels - initial_levels.mean(axis=0), noise / initial_cycles
        ),
        process_covariance=_compute_denoised_moments(changes, 2 * noise) * PROCESS_NOISE_FACTOR / stride,
        measurement_covariance=noise,
        fleet_moments=_compute_denoised_moments(np.concatenate(unit_levels), noise) + noise / RECENT_CYCLES,
        statistic_sigmas=np.ones((len(TIME_CONSTANTS_CYCLES), channel_count)),
        max_flat_cycles=2 + 2 * np.max([count_flat_runs(readings).max(axis=0) for readings in unit_readings], axis=0),
    )
    return replace(model, statistic_sigmas=_calibrate_residual_sigmas(model, unit_levels))


def _compute_moments(rows: Floats) -> Floats:
    """Return the second moments of `rows`. NaN counts as 0, and each column is scaled up to compensate."""
    scaled_rows = np.nan_to_num(rows) / np.sqrt(np.maximum(np.isfinite(rows).sum(axis=0), 1))
    return scaled_rows.T @ scaled_rows


def _compute_denoised_moments(rows: Floats, noise: Floats) -> Floats:
    """Return the moments of `rows` minus the covariance `noise`, in only those directions where they exceed it."""
    noise_root = np.linalg.cholesky(noise)
    whitening = np.linalg.inv(noise_root)
    eigenvalues, eigenvectors = np.linalg.eigh(whitening @ _compute_moments(rows) @ whitening.T)
    # Pure noise reaches the Marchenko-Pastur bound. A sensor drift in a retained direction is mistaken for wear.
    noise_bound = (1 + np.sqrt(rows.shape[1] / len(rows))) ** 2
    loadings = (noise_root @ eigenvectors) * np.sqrt(np.where(eigenvalues > 1.1 * noise_bound, eigenvalues - 1, 0))
    return loadings @ loadings.T


def _calibrate_residual_sigmas(model: DegradationModel, unit_levels: Sequence[Floats]) -> Floats:
    mean_residuals = []
    unit_stride = math.ceil(sum(map(len, unit_levels)) / MAX_CALIBRATION_CYCLES)
    for levels in unit_levels[::unit_stride]:
        state = create_kalman_state(model)
        for row in levels:
            state = step_kalman_filter(model, state, row, np.isfinite(row))
            mean_residuals.append(state.mean_residuals)
    # The estimate uses a tail quantile, since a coarsely quantised channel has heavy tails. White noise is its floor.
    return np.maximum(np.quantile(np.abs(mean_residuals), 0.999, axis=0) / 3.29, WHITE_NOISE_SIGMAS[:, None])
