"""The regression bank: what the other sensors predict for each sensor, for every subset of them that is trusted.

Each target has a few predictors. Bit k of a predictor mask is set if predictor k is trusted, and training fits one
regression for each mask. So leaving a sensor out is exact, and costs a look-up. The targets are the sensors and, if
the model has one, the estimate.
"""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np

from steadfuse.recording import Bools, Floats, Ints
from steadfuse.stored_names import StoredDataclass
from steadfuse_edge.preprocess.frames import LEVEL, TREND
from steadfuse_edge.running_statistics import compute_ewma

MAX_PREDICTOR_COUNT = 5  # predictors of one target
LAG_TICKS = (
    1.0,
    3.0,
    10.0,
    30.0,
)  # ticks; a predictor's history enters through running means with these time constants
RESIDUAL_TIME_CONSTANTS_TICKS = (4.0, 16.0, 64.0, 256.0)  # of the residuals' running means
# The terms of a predictor are its level, its current and recent trend, and its lagged levels.
TERMS_PER_PREDICTOR = 3 + len(LAG_TICKS)
RECENT_LEVEL_TERM = 4  # the index of the level's mean over `LAGS[1]`
MAX_LEVEL = 30.0  # standard deviations; a reading further out is clipped to this
MAX_PREDICTABLE_SIGMA = 0.8  # the residual, in the sensor's own standard deviations, from which nothing predicts it


@dataclass(frozen=True)
class RegressionTables(StoredDataclass):
    """What training measured. Levels and residuals are in each target's healthy standard deviations."""

    centre: Floats  # (sensor, frame column)
    scale: Floats  # (sensor, frame column)
    level_bounds: Floats  # (2, sensor): the lowest and the highest healthy level
    normal_range: Floats  # (2, sensor): the normal range's centre, and the distance from it that is a process anomaly
    rest_values: Floats  # (sensor, 2): exact readings at which a sensor often stayed, such as an end stop; NaN for none
    predictors: Ints  # (target, predictor): sensor indices
    coefficients: Floats  # (target, regressor, mask)
    predictor_weights: Floats  # (target, mask, predictor): each predictor's fraction of the prediction
    sigma: Floats  # (target, mask): the residual's standard deviation on held-out data
    mean_residual_sigma: Floats  # (time constant, target, mask): the standard deviation of the residual's running mean
    is_predictable: Bools  # (target, mask): whether these predictors predict the target well enough to flag it
    tolerance: Floats  # (sensor): the mean residual, over `mean_residual_sigma`, that is a disagreement
    outlier_threshold: (
        Floats  # (sensor): the residual, over `sigma` and with any predictor left out, that is an outlier
    )

    STORED_NAMES: ClassVar = {
        "level_bounds": "bounds",
        "normal_range": "ordinary",
        "rest_values": "rests",
        "predictors": "witnesses",
        "predictor_weights": "shares",
        "mean_residual_sigma": "wander",
        "is_predictable": "checked",
        "outlier_threshold": "wild",
    }


def get_predictor_bits(predictor_count: int) -> Ints:
    """Return the mask of each of `predictor_count` predictors alone."""
    return 1 << np.arange(predictor_count)


def encode_predictor_mask(is_included: Bools) -> Ints:
    """Return the mask (…) of the predictors for which `is_included` (…, predictor) is true."""
    return is_included @ get_predictor_bits(is_included.shape[-1])


@cache
def get_pair_indexes(predictor_count: int) -> tuple[Ints, ...]:
    """Return the first and the second index of each product of two predictors."""
    return np.triu_indices(predictor_count)


def standardise_frames(frames: Floats, centre: Floats, scale: Floats) -> Floats:
    """Return `(frames - centre) / scale`, clipped, with 0 for each value that is not known yet."""
    standardised = (frames - centre) / scale
    standardised[np.isnan(standardised)] = 0
    standardised[..., : TREND + 1] = standardised[..., : TREND + 1].clip(-MAX_LEVEL, MAX_LEVEL)
    return standardised.clip(-1e4, 1e4).astype(np.float32)


def compute_terms(standardised: Floats, lags: Floats) -> tuple[Floats, Floats]:
    """Return each sensor's terms (tick, asset, sensor, term), and the next call's `lags` (asset, lag, sensor, 2)."""
    current = standardised[..., LEVEL : TREND + 1]
    means, lags = compute_ewma(current, lags, LAG_TICKS)
    lagged_levels = means[..., LEVEL].transpose(0, 2, 3, 1)
    return np.concatenate([current, means[:, 0, ..., TREND:], lagged_levels], axis=-1), lags


def create_steady_lags(standardised: Floats) -> Floats:
    """Return the lags of a plant in steady state at `standardised` (asset, sensor, column)."""
    return standardised[:, None, :, : TREND + 1].repeat(len(LAG_TICKS), axis=1)


def build_regressors(terms: Floats, predictors: Ints, bounds: Floats) -> Floats:
    """Return (…, target, regressor): the `terms` of the `predictors`, the products of their levels, and 1."""
    # The products are clipped at `bounds`, so that the prediction extrapolates linearly.
    level = terms[..., 0].clip(*bounds).take(predictors, axis=-1)
    first, second = get_pair_indexes(predictors.shape[1])
    linear = terms.take(predictors, axis=-2).reshape(*level.shape[:-1], -1)
    products = level.take(first, axis=-1) * level.take(second, axis=-1)
    return np.concatenate([linear, products, np.ones((*level.shape[:-1], 1), np.float32)], axis=-1)


def multiply_by_target(vectors: Floats, matrices: Floats) -> Floats:
    """Multiply each target's `vectors` (…, target, n) by its entry in `matrices` (target, n, m)."""
    product = vectors.reshape(-1, *vectors.shape[-2:]).swapaxes(0, 1) @ matrices
    return product.swapaxes(0, 1).reshape(*vectors.shape[:-1], -1)


def predict_targets(tables: RegressionTables, terms: Floats) -> Floats:
    """Return the predictions (tick, asset, target, mask) from `terms`."""
    return multiply_by_target(build_regressors(terms, tables.predictors, tables.level_bounds), tables.coefficients)


class TrustSelection:
    """The entries of `tables` that apply while the sensors in `is_trusted` (asset, sensor) are trusted."""

    def __init__(self, tables: RegressionTables, is_trusted: Bools) -> None:
        asset_count, sensor_count = is_trusted.shape
        target_count, mask_count = tables.sigma.shape
        bits = get_predictor_bits(tables.predictors.shape[1])
        targets = np.arange(target_count)
        self.is_trusted = is_trusted
        self._is_all_trusted = bool(is_trusted.all())
        self.predictor_mask = encode_predictor_mask(is_trusted[:, tables.predictors])  # (asset, target)
        # (asset, target, choice): choice 0 is that mask; choice 1 + k leaves predictor k out as well.
        self.choices = self.predictor_mask[..., None] & ~np.concatenate([[0], bits])
        sensor_choices = self.choices[:, :sensor_count]
        self.sigma = tables.sigma[targets[:, None], self.choices]
        self.is_predictable = tables.is_predictable[targets[:sensor_count, None], sensor_choices]
        # Whether a sensor's fault is isolable. With a single useful predictor, either of the two could be faulty.
        self.is_isolable = self.is_predictable.all(axis=-1)
        self.mean_residual_variance = tables.mean_residual_sigma[:, targets[:sensor_count, None], sensor_choices] ** 2

        target_offsets = np.arange(asset_count * target_count).reshape(asset_count, target_count, 1) * mask_count
        sensor_offsets = np.arange(asset_count * sensor_count).reshape(asset_count, sensor_count, 1) * mask_count
        self._target_choice_indices = target_offsets + self.choices
        self._sensor_choice_indices = sensor_offsets + sensor_choices
        self._trusted_mask_indices = sensor_offsets + (
            np.arange(mask_count) & self.predictor_mask[:, :sensor_count, None]
        )

        # (target, predictor, sensor)
        self.one_hot_predictors = (tables.predictors[..., None] == np.arange(sensor_count)).astype(np.float32)
        self.is_estimate_predictor = self.one_hot_predictors[-1].any(axis=0)  # (sensor)
        # (asset, target, sensor): each sensor's fraction of the prediction.
        self.fractions = np.einsum(
            "atk,tks->ats", tables.predictor_weights[targets, self.predictor_mask], self.one_hot_predictors
        )
        # (asset, target · predictor, sensor): how much each trusted target depends on a sensor once that is trusted.
        fractions = tables.predictor_weights[
            targets[:, None], self.predictor_mask[..., None] | bits, np.arange(len(bits))
        ]
        fractions = fractions[:, :sensor_count] * is_trusted[..., None]
        dependence = (fractions[..., None] * self.one_hot_predictors[:sensor_count]).reshape(
            asset_count, -1, sensor_count
        )
        self.dependence_weights = dependence / (dependence.sum(axis=1, keepdims=True) + np.float32(0.05))
        # (asset, other sensor, sensor): weights for the mean over the other trusted sensors.
        peers = is_trusted[..., None] * (1 - np.eye(sensor_count, dtype=np.float32))
        self.peer_weights = peers / np.maximum(peers.sum(axis=1, keepdims=True), 1)

    def select_choices(self, by_mask: Floats) -> Floats:
        """Reduce `by_mask` (…, asset, target or sensor, mask) to (…, asset, target or sensor, choice)."""
        has_all_targets = by_mask.shape[-2] == self.predictor_mask.shape[1]
        indices = self._target_choice_indices if has_all_targets else self._sensor_choice_indices
        return by_mask.reshape(*by_mask.shape[:-3], -1).take(indices, axis=-1)

    def drop_untrusted(self, by_mask: Floats) -> Floats:
        """Replace each entry of `by_mask` (…, asset, sensor, mask) with that of the mask's trusted predictors."""
        if self._is_all_trusted:
            return by_mask
        return by_mask.reshape(*by_mask.shape[:-3], -1).take(self._trusted_mask_indices, axis=-1)
