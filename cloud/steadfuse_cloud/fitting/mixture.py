"""Fits the gain detector's Gaussian mixture of operating states, and cross-validates its thresholds."""

import warnings
from dataclasses import replace

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from steadfuse.recording import Bools, Floats, Ints
from steadfuse_edge.fusion.gain_detector import (
    CANDIDATE_GAINS,
    LEVEL_TIME_CONSTANT_TICKS,
    STATISTIC_TIME_CONSTANTS_TICKS,
    GainDetector,
    Mixture,
)
from steadfuse_edge.fusion.regression_bank import RegressionTables
from steadfuse_edge.preprocess.frames import LEVEL
from steadfuse_edge.running_statistics import compute_ewma

MAX_COMPONENTS = 24
ROWS_PER_COMPONENT = 150
MAX_ROWS = 6000
MAX_COEFFICIENTS = 30_000  # This limits all covariances together, since every tick multiplies by them.
MAX_VALIDATION_TICKS = 20_000  # per fold
INSTRUMENT_ERROR = 0.015  # Healthy sensors vary by this fraction of the reading from one day to the next.
MIN_THRESHOLD = 0.4
THRESHOLD_MARGIN = 1.5  # factor on the maximum test statistic of healthy data


def fit_mixture(level: Floats, tables: RegressionTables, is_usable: Bools, fold: Ints) -> Mixture:
    """Return the mixture, which is empty if no sensor needs it. `level` and `is_usable` are (tick, sensor)."""
    members = np.flatnonzero(tables.is_predictable[: level.shape[1], -1])
    level = level[:, members]
    is_usable = is_usable[:, members].all(axis=1)
    zero = (-tables.centre[members, LEVEL] / tables.scale[members, LEVEL]).astype(np.float32)
    # Where a regression is precise enough to show the smallest candidate gain, the network does better alone.
    is_needed = (
        np.abs(CANDIDATE_GAINS[1:] - 1).min() * np.hypot(zero, 1) < 5 * tables.mean_residual_sigma[2, members, -1]
    )
    if (
        len(members) < 3
        or not is_needed.any()
        or min(is_usable[fold != fold_index].sum() for fold_index in np.unique(fold)) < ROWS_PER_COMPONENT
    ):
        return Mixture(members[:0], *(np.zeros((0,) * axes, np.float32) for axes in (1, 1, 2, 3, 1)))
    level = compute_ewma(level[:, None], level[:1, None], (LEVEL_TIME_CONSTANT_TICKS,))[0][:, 0, 0]
    log_odds = []
    all_trusted = np.ones(len(members), bool).tobytes()
    for fold_index in np.unique(fold):
        gain_detector = GainDetector(_fit_components(level[is_usable & (fold != fold_index)], members, zero))
        validation_rows = level[is_usable & (fold == fold_index)][:MAX_VALIDATION_TICKS]
        log_odds += [
            gain_detector.compute_log_ratios(validation_rows[start : start + 256], all_trusted)
            for start in range(0, len(validation_rows), 256)
        ]
    log_likelihood_ratios = np.concatenate(log_odds)[:, None]
    max_statistic = compute_ewma(
        log_likelihood_ratios,
        np.zeros((1, 1, *log_likelihood_ratios.shape[2:]), np.float32),
        STATISTIC_TIME_CONSTANTS_TICKS[1:],
    )[0].max(axis=(0, 1, 2, 4))
    thresholds = np.where(is_needed, np.maximum(THRESHOLD_MARGIN * max_statistic, MIN_THRESHOLD), np.inf)
    return replace(_fit_components(level[is_usable], members, zero), thresholds=thresholds)


def _fit_components(rows: Floats, members: Ints, zero: Floats) -> Mixture:
    component_count = max(
        min(len(rows) // ROWS_PER_COMPONENT, MAX_COEFFICIENTS // len(members) ** 2, MAX_COMPONENTS), 1
    )
    with warnings.catch_warnings():
        # An unconverged fit is good enough, and a plant at rest has fewer distinct points than components.
        warnings.simplefilter("ignore", ConvergenceWarning)
        gaussian_mixture = GaussianMixture(component_count, reg_covar=2e-4, tol=0.01, max_iter=30, random_state=0)
        gaussian_mixture.fit(rows[:: -(-len(rows) // MAX_ROWS)].astype(float))
    instrument_covariance = (INSTRUMENT_ERROR * (gaussian_mixture.means_ - zero))[..., None] ** 2 * np.eye(len(members))
    parts = (
        np.log(gaussian_mixture.weights_),
        gaussian_mixture.means_,
        gaussian_mixture.covariances_ + instrument_covariance,
        np.ones(len(members)),
    )
    return Mixture(members, zero, *(part.astype(np.float32) for part in parts))
