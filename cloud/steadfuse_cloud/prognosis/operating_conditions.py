"""Clusters the operating conditions, and fits a new machine's readings in each."""

from dataclasses import replace

import numpy as np
from sklearn.cluster import KMeans

from steadfuse.recording import Bools, Floats
from steadfuse_edge.prognosis.operating_conditions import OperatingConditions

MAX_CONDITIONS = 12
MAX_ROWS = 10_000
MIN_CONDITION_ROWS = 20  # of young machines
MAX_SCATTER_RATIO = 1.05  # the fewest conditions are chosen whose scatter is within this ratio of the smallest
MAX_DISCRETE_VARIANCE = 1e-3  # the largest fraction of a setting's variance that remains within discrete conditions
SLOPE_RIDGE = 1e-5
COVARIANCE_RIDGE = 1e-3


def fit_conditions(
    settings: Floats, readings: Floats, is_young: Bools, is_discrete_split: bool = False
) -> OperatingConditions:
    """Fit to `settings` (row, setting) and `readings` (row, channel). `is_young` marks the rows of healthy machines.

    With `is_discrete_split`, settings that take a few distinct values get one condition for each value, even where a
    single line would fit them all.
    """
    is_complete = ~np.isnan(settings).any(axis=1)
    settings = settings[is_complete]
    readings = readings[is_complete]
    sampled_rows = np.random.default_rng(0).permutation(np.flatnonzero(is_young[is_complete]))[:MAX_ROWS]
    # A constant setting is kept, so that another value of it is detected as an unknown condition.
    setting_scales = np.where(np.ptp(settings, axis=0) > 0, settings.std(axis=0), 0.01 * np.abs(settings[0]) + 1e-9)
    reading_sigmas = np.nanstd(readings, axis=0)
    candidates = [
        _fit_regressions(setting_scales, centres, settings[sampled_rows], readings[sampled_rows], reading_sigmas)
        for centres in _find_candidate_centres(settings[sampled_rows] / setting_scales, is_discrete_split)
    ]
    scatters = np.array([scatter for _, scatter in candidates])
    conditions = candidates[np.argmax(scatters <= MAX_SCATTER_RATIO * scatters.min())][0]

    row_conditions, offsets = conditions.find_nearest(settings)
    distances = np.linalg.norm(offsets, axis=1)
    radii = np.array([distances[row_conditions == index].max() for index in range(len(conditions.centres))])
    regressors = np.column_stack([np.ones(len(offsets)), offsets])
    residuals = readings - np.einsum("rs,rsc->rc", regressors, conditions.coefficients[row_conditions])
    # A channel that is constant on young machines is scaled by its later variation.
    local_scales = np.maximum(conditions.scales, 0.1 * np.nanstd(residuals, axis=0) + 1e-6 * reading_sigmas)
    lifetime_scales = np.sqrt(np.nanmean((residuals / local_scales[row_conditions]) ** 2, axis=0)).clip(min=1)
    conditions = replace(conditions, radii=1.5 * radii + 0.25, scales=local_scales * lifetime_scales)
    levels = np.nan_to_num(conditions.compute_residuals(settings, readings))
    covariance = levels.T @ levels / len(levels) + COVARIANCE_RIDGE * np.eye(len(reading_sigmas))
    return replace(conditions, covariance=covariance)


def _find_candidate_centres(scaled_settings: Floats, is_discrete_split: bool) -> list[Floats]:
    """Return the k-means centres for each cluster count that gives every cluster `MIN_CONDITION_ROWS`."""
    row_count, setting_count = scaled_settings.shape
    max_cluster_count = min(MAX_CONDITIONS, len(np.unique(scaled_settings, axis=0))) if setting_count else 1
    candidates = [scaled_settings.mean(axis=0, keepdims=True)]
    for cluster_count in range(2, max_cluster_count + 1):
        clusters = KMeans(cluster_count, n_init=2, random_state=0).fit(scaled_settings)
        if np.bincount(clusters.labels_, minlength=cluster_count).min() >= MIN_CONDITION_ROWS:
            if is_discrete_split and clusters.inertia_ < MAX_DISCRETE_VARIANCE * row_count:
                return [clusters.cluster_centers_]
            candidates.append(clusters.cluster_centers_)
    return candidates


def _fit_regressions(
    setting_scales: Floats, centres: Floats, settings: Floats, readings: Floats, reading_sigmas: Floats
) -> tuple[OperatingConditions, float]:
    """Return the conditions around `centres`, and their residual scatter as a geometric mean over the channels."""
    condition_count, setting_count = centres.shape
    channel_count = readings.shape[1]
    coefficients = np.zeros((condition_count, 1 + setting_count, channel_count))
    scales = np.zeros((condition_count, channel_count))
    conditions = OperatingConditions(
        setting_scales, centres, np.full(condition_count, np.inf), coefficients, scales, np.eye(channel_count)
    )
    row_conditions, offsets = conditions.find_nearest(settings)
    regressors = np.column_stack([np.ones(len(offsets)), offsets])
    penalty = np.diag([1e-12] + [SLOPE_RIDGE] * setting_count)
    for index, channel in np.ndindex(condition_count, channel_count):
        rows = (row_conditions == index) & ~np.isnan(readings[:, channel])
        x = regressors[rows]
        y = readings[rows, channel]
        coefficients[index, :, channel] = np.linalg.solve(x.T @ x + penalty * max(len(y), 1), x.T @ y)
        squared_error = np.sum((y - x @ coefficients[index, :, channel]) ** 2)
        degrees_of_freedom = max(len(y) - x.shape[1], 1)
        scales[index, channel] = np.sqrt(squared_error / degrees_of_freedom) if len(y) > 1 else reading_sigmas[channel]
    residual_sigmas = np.sqrt(np.bincount(row_conditions, minlength=condition_count) @ scales**2 / len(row_conditions))
    return conditions, float(np.exp(np.log(residual_sigmas / reading_sigmas + 1e-3).mean()))
