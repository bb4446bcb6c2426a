"""The network's inputs for each sensor and tick, in units that do not depend on the plant.

The order of the features, and every constant in their formulas, is part of each trained model.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steadfuse.recording import Bools, Floats
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.fusion.regression_bank import (
    LAG_TICKS,
    RESIDUAL_TIME_CONSTANTS_TICKS,
    RegressionTables,
    TrustSelection,
    get_predictor_bits,
)
from steadfuse_edge.fusion.residuals import Residuals
from steadfuse_edge.preprocess.frames import FLAT_S, FRESH, MEAN, ROUGHNESS, SPREAD
from steadfuse_edge.preprocess.sensor_spec import SensorSpec
from steadfuse_edge.running_statistics import compute_ewma, shift_one_tick

# Each feature in input order, with the time constants in ticks at which it is given; 0 is the current tick alone.
FEATURE_HORIZONS = {
    # `_compute_score_features`
    "score": (0, 4, 16, 64, 256),  # the residual over its standard deviation
    "robust_score": (0, 4, 16, 64, 256),  # the smallest score, whichever predictor is left out
    "robust_score_magnitude": (0, 4, 16, 64),
    "peer_score": (0, 4, 16, 64),  # the RMS score of the sensors that it predicts, with it left out
    "score_magnitude": (16, 64),
    "score_lead": (4, 16, 64),  # its magnitude, less the largest of the other trusted sensors'
    # `_compute_change_features`
    "level_change": (0,),  # since the previous tick, in sigmas
    "prediction_change": (0,),
    "residual_change": (0,),
    "log_min_residual": (0,),
    # `_compute_moment_features`
    "cosine_similarity": (16, 64, 256),  # of the residual and the prediction
    "slope": (16, 64),  # of the residual on the prediction, which is the gain error
    "slope_over_noise": (16, 64),
    "correlation": (16, 64),  # of the residual and the prediction
    "mean_over_rms": (16, 64),  # of the residual; a pure bias gives ±1
    "log_residual_rms": (4, 16, 64),
    "change_over_noise": (0,),
    "mean_jitter": (16, 64),
    # `_compute_prediction_features`
    "prediction": (0,),
    "prediction_trend": (16,),
    "log_prediction_power": (16,),
    "log_sigma": (0,),
    "log_max_sigma": (0,),  # whichever predictor is left out
    "extrapolation_error": (0,),
    "range_excess": (0,),
    # `_compute_sample_features`
    "offset": (0,),  # of an oscillating sensor's mean
    "mean_offset": (4,),
    "mean_offset_magnitude": (16,),
    "log_spread": (0,),
    "log_step": (0,),
    "log_roughness": (0,),
    "mean_roughness": (16, 64),
    "mean_peer_roughness": (4, 16),
    "spike_score": (0,),
    "mean_spike_score": (4, 16),
    "flat_fraction": (0,),  # the current flat run over the longest healthy one
    "flat_sample_count": (0,),
    "is_fresh": (0,),
    "is_missing": (0,),
    "startup_decay": (0,),
    # `_compute_estimate_features`
    "estimate_gap": (0,),  # the joint estimate, less that from this sensor alone
    "estimate_influence": (0,),  # the change in the joint estimate when this sensor is left out
}
FEATURE_NAMES = tuple(
    f"{name}_{ticks}" if ticks else name for name, horizons in FEATURE_HORIZONS.items() for ticks in horizons
)
FEATURE_COUNT = len(FEATURE_NAMES)

# The columns of `Features.context`, from which the network assembles its outputs.
(
    PREDICTED,  # the level that the trusted predictors give
    PREDICTED_SIGMA,  # its standard deviation
    LINEAR_WEIGHT,  # the sensor's fraction of the linear estimate
    SINGLE_ESTIMATE,  # the estimate from this sensor alone
    SINGLE_SIGMA,
    JOINT_ESTIMATE,  # the estimate from all trusted sensors
    JOINT_SIGMA,
    LEAVE_OUT_SHIFT,  # the change in JOINT when this sensor is left out
    CORRECTIONS,  # the first of the terms that the network may add to PREDICTED; `_build_context` lists them
) = range(9)
RECENT_MEAN_RESIDUAL = CORRECTIONS + 3  # over 16 ticks
CONTEXT_COLUMN_COUNT = CORRECTIONS + 8

MIN_FAST_SAMPLES_PER_TICK = 4
FeatureValues = dict[str, Floats]  # each is (horizon, tick, asset, sensor), or without that axis for a single horizon


class FeatureState(NamedTuple):
    running_means: Floats  # (asset, time constant, sensor, field of `Series`)
    last_tick: Floats  # (asset, sensor, 3): the level, the prediction and the residual


class Features(NamedTuple):
    """Arrays are (tick, asset, sensor)."""

    values: Floats  # (…, feature), in the order of `FEATURE_NAMES`
    context: Floats  # (…, context column)
    mean_offset: Floats  # an oscillating sensor's recent mean, in standard deviations of one tick's mean
    spike_score: Floats  # from 0 to 1
    log_step: Floats  # of the largest step between two samples, over the healthy one


class Series(NamedTuple):
    """The quantities with running means. Each is (tick, asset, sensor); its means have a time constant axis first."""

    residual: Floats
    predicted: Floats
    cross_product: Floats  # the residual times the prediction
    predicted_square: Floats
    residual_square: Floats
    offset: Floats
    log_roughness: Floats
    peer_roughness: Floats
    spike_score: Floats
    jitter: Floats  # the log of the residual's change


class Moments(NamedTuple):
    """Second moments (time constant, tick, asset, sensor), each with a floor that makes it safe to divide by."""

    predicted_power: Floats
    residual_power: Floats
    slope: Floats  # over 16 and 64 ticks only


def has_fast_sampling(sensors: Sequence[SensorSpec], period_us: int) -> Bools:
    """Return which `sensors` have enough samples in a tick of `period_us` to show a spike within it."""
    return np.array([sensor.interval_us for sensor in sensors]) * MIN_FAST_SAMPLES_PER_TICK <= period_us


class FeatureExtractor:
    def __init__(self, sensors: Sequence[SensorSpec], period_us: int, tables: RegressionTables) -> None:
        self.is_oscillating = np.array([sensor.is_oscillating for sensor in sensors], np.float32)
        self._tables = tables
        self._sensor_count = len(sensors)
        intervals_s = np.array([sensor.interval_us for sensor in sensors]) / SECOND_US
        self._healthy_flat_sample_count = (tables.scale[:, FLAT_S] / intervals_s).astype(np.float32)
        self._is_fast = has_fast_sampling(sensors, period_us)
        self._single_predictor_masks = get_predictor_bits(tables.predictors.shape[1])
        self._feature_indices: dict[str, int | slice] = {}
        start = 0
        for name, horizons in FEATURE_HORIZONS.items():
            self._feature_indices[name] = start if len(horizons) == 1 else slice(start, start + len(horizons))
            start += len(horizons)

    def create_state(self, asset_count: int) -> FeatureState:
        return FeatureState(
            running_means=np.zeros(
                (asset_count, len(RESIDUAL_TIME_CONSTANTS_TICKS), self._sensor_count, len(Series._fields)), np.float32
            ),
            last_tick=np.zeros((asset_count, self._sensor_count, 3), np.float32),
        )

    def step(
        self, state: FeatureState, frames: Floats, residuals: Residuals, trust: TrustSelection
    ) -> tuple[Features, FeatureState]:
        current = np.stack([residuals.level, residuals.predicted, residuals.residual], axis=-1)
        previous = shift_one_tick(current, np.where(residuals.is_new[:, None, None], current[0], state.last_tick))
        changes = (current - previous).transpose(3, 0, 1, 2) / residuals.sigma
        residual_change = np.abs(changes[2])
        # The logs of the spread, the largest step and the mean step within each tick.
        log_statistics = np.log(residuals.standardised[..., SPREAD : ROUGHNESS + 1] + 0.05).transpose(3, 0, 1, 2)

        series = self._compute_series(residuals, log_statistics, residual_change, trust)
        stacked = np.array(series).transpose(1, 2, 3, 0)  # several times faster than `np.stack`
        stacked, running_means = compute_ewma(
            stacked, state.running_means * residuals.keeps_history, RESIDUAL_TIME_CONSTANTS_TICKS
        )
        means = Series(*stacked.transpose(4, 1, 0, 2, 3))
        moments = _compute_moments(means, residuals.sigma)
        context = self._build_context(residuals, previous[..., 2], means, moments, trust)

        by_name = {
            **_compute_score_features(residuals, trust),
            **_compute_change_features(residuals, changes),
            **_compute_moment_features(means, moments, residual_change, residuals.sigma),
            **_compute_prediction_features(residuals, means, moments),
            **self._compute_sample_features(frames, residuals, log_statistics, series, means),
            **_compute_estimate_features(context),
        }
        values = np.empty((FEATURE_COUNT, *residuals.level.shape), np.float32)
        for name, index in self._feature_indices.items():
            values[index] = by_name[name]
        features = Features(
            values=np.ascontiguousarray(np.arcsinh(values).transpose(1, 2, 3, 0)),
            context=np.ascontiguousarray(context.transpose(1, 2, 3, 0)),
            mean_offset=means.offset[1],
            spike_score=series.spike_score,
            log_step=by_name["log_step"],
        )
        return features, FeatureState(running_means, current[-1])

    def _compute_series(
        self, residuals: Residuals, log_statistics: Floats, residual_change: Floats, trust: TrustSelection
    ) -> Series:
        log_step = log_statistics[1]
        log_roughness = log_statistics[2]
        # Noise that all sensors share, or a step that they all make, is no fault of any one.
        peer_roughness = (log_roughness[:, :, None] @ trust.peer_weights)[:, :, 0]
        spike_within_tick = log_step - np.maximum(peer_roughness, 0) - 0.7
        spike_in_residual = np.log(residuals.normalised_residual + 1e-6) - 1.2
        return Series(
            residual=residuals.residual,
            predicted=residuals.predicted,
            cross_product=residuals.residual * residuals.predicted,
            predicted_square=residuals.predicted**2,
            residual_square=residuals.residual**2,
            offset=residuals.standardised[..., MEAN].clip(-100, 100) * self.is_oscillating,
            log_roughness=log_roughness,
            peer_roughness=peer_roughness,
            spike_score=np.where(self._is_fast, spike_within_tick, spike_in_residual).clip(0, 1),
            jitter=np.log(residual_change + 0.03),
        )

    def _compute_sample_features(
        self, frames: Floats, residuals: Residuals, log_statistics: Floats, series: Series, means: Series
    ) -> FeatureValues:
        flat_fraction = residuals.standardised[..., FLAT_S]
        return {
            "offset": series.offset,
            "mean_offset": 2 * means.offset[0],
            "mean_offset_magnitude": 5 * np.abs(means.offset[1]),
            "log_spread": log_statistics[0],
            "log_step": log_statistics[1],
            "log_roughness": series.log_roughness,
            "mean_roughness": means.log_roughness[1:3],
            "mean_peer_roughness": means.peer_roughness[:2],
            "spike_score": series.spike_score,
            "mean_spike_score": 5 * means.spike_score[:2],
            "flat_fraction": 3 * flat_fraction,
            "flat_sample_count": 2 * flat_fraction * self._healthy_flat_sample_count,
            "is_fresh": frames[..., FRESH],
            "is_missing": ~residuals.is_received,
            "startup_decay": np.exp(-residuals.age_ticks[..., None] / LAG_TICKS[-1]),
        }

    def _build_context(
        self, residuals: Residuals, previous_residual: Floats, means: Series, moments: Moments, trust: TrustSelection
    ) -> Floats:
        """Return the context as (column, tick, asset, sensor)."""
        context = np.empty((CONTEXT_COLUMN_COUNT, *residuals.level.shape), np.float32)
        context[PREDICTED] = residuals.predicted
        context[PREDICTED_SIGMA] = residuals.sigma
        context[CORRECTIONS] = residuals.residual
        context[CORRECTIONS + 1] = previous_residual
        context[CORRECTIONS + 2 : CORRECTIONS + 5] = means.residual[:3]
        context[CORRECTIONS + 5 : CORRECTIONS + 7] = moments.slope * residuals.predicted
        context[CORRECTIONS + 7] = residuals.sigma
        has_target = len(self._tables.predictors) > self._sensor_count
        if has_target:
            self._fill_estimate_columns(context, residuals, trust)
        else:
            context[LINEAR_WEIGHT] = (trust.fractions.mean(axis=1) + 1e-3) * trust.is_trusted
            context[[SINGLE_ESTIMATE, JOINT_ESTIMATE, LEAVE_OUT_SHIFT]] = 0
            context[[SINGLE_SIGMA, JOINT_SIGMA]] = 1
        return context

    def _fill_estimate_columns(self, context: Floats, residuals: Residuals, trust: TrustSelection) -> None:
        one_hot_predictors = trust.one_hot_predictors[-1]
        masks = self._single_predictor_masks
        joint = residuals.predicted_by_choice[:, :, -1, :1]
        context[LINEAR_WEIGHT] = (trust.fractions[:, -1] + 1e-3 * trust.is_estimate_predictor) * trust.is_trusted
        single_estimate = joint + (residuals.predicted_by_mask[:, :, -1, masks] - joint) @ one_hot_predictors
        # An untrusted sensor's own estimate must not reach the network, whose recurrent state would keep it.
        context[SINGLE_ESTIMATE] = np.where(trust.is_trusted, single_estimate, joint)
        context[SINGLE_SIGMA] = 1 + (self._tables.sigma[-1, masks] - 1) @ one_hot_predictors
        context[JOINT_ESTIMATE] = joint
        context[JOINT_SIGMA] = residuals.sigma_by_choice[:, :, -1, :1]
        context[LEAVE_OUT_SHIFT] = (residuals.predicted_by_choice[:, :, -1, 1:] - joint) @ one_hot_predictors


def _compute_moments(means: Series, sigma: Floats) -> Moments:
    predicted_power = means.predicted_square + 1e-3
    residual_power = means.residual_square + (0.03 * sigma) ** 2
    return Moments(predicted_power, residual_power, means.cross_product[1:3] / predicted_power[1:3])


def _compute_score_features(residuals: Residuals, trust: TrustSelection) -> FeatureValues:
    scores = residuals.scores
    tick_count, _, asset_count, _, _ = scores.shape
    # Without a faulty sensor, the sensors that it predicts agree.
    leave_out_scores = scores[:, :4, ..., 1:].reshape(tick_count, 4, asset_count, 1, -1)
    peer_score = np.sqrt((leave_out_scores**2 @ trust.dependence_weights)[..., 0, :])
    # A bias shows most in the faulty sensor's own residual.
    magnitude = np.abs(scores[:, 1:4, ..., 0])
    ranked = np.sort(np.concatenate([magnitude * trust.is_trusted, np.zeros_like(magnitude[..., :1])], axis=-1))
    largest_other = np.where(magnitude == ranked[..., -1:], ranked[..., -2:-1], ranked[..., -1:])
    return {
        "score": scores[..., 0].swapaxes(0, 1),
        "robust_score": residuals.robust_scores.swapaxes(0, 1),
        "robust_score_magnitude": np.abs(residuals.robust_scores[:, :4]).swapaxes(0, 1),
        "peer_score": peer_score.swapaxes(0, 1),
        "score_magnitude": magnitude[:, 1:].swapaxes(0, 1),
        "score_lead": (magnitude - largest_other).swapaxes(0, 1),
    }


def _compute_change_features(residuals: Residuals, changes: Floats) -> FeatureValues:
    return {
        "level_change": changes[0],
        "prediction_change": changes[1],
        "residual_change": changes[2],
        "log_min_residual": np.log1p(np.abs(residuals.residual_by_choice).min(axis=-1)),
    }


def _compute_moment_features(means: Series, moments: Moments, residual_change: Floats, sigma: Floats) -> FeatureValues:
    predicted_power, residual_power, slope = moments
    covariance = (means.cross_product - means.residual * means.predicted)[1:3]
    variance_product = (predicted_power - means.predicted**2) * (residual_power - means.residual**2)
    # The residual's current noise, which is far lower while the machine is at rest.
    noise = np.exp(means.jitter[1:3]) * sigma
    return {
        "cosine_similarity": (3 * means.cross_product / np.sqrt(predicted_power * residual_power))[1:],
        "slope": 5 * slope,
        "slope_over_noise": means.cross_product[1:3] / np.sqrt(predicted_power[1:3]) / noise,
        "correlation": 3 * covariance / np.sqrt(np.abs(variance_product)[1:3] + 1e-12),
        "mean_over_rms": (3 * means.residual / np.sqrt(residual_power))[1:3],
        "log_residual_rms": np.log(residual_power[:3] / sigma**2) / 2,
        "change_over_noise": residual_change * sigma / noise[0],
        "mean_jitter": means.jitter[1:3],
    }


def _compute_prediction_features(residuals: Residuals, means: Series, moments: Moments) -> FeatureValues:
    sensor_count = residuals.level.shape[-1]
    return {
        "prediction": residuals.predicted,
        "prediction_trend": residuals.predicted - means.predicted[1],
        "log_prediction_power": np.log(moments.predicted_power[1]),
        "log_sigma": np.log(residuals.sigma),
        "log_max_sigma": np.log(residuals.sigma_by_choice[:, :, :sensor_count].max(axis=-1)),
        "extrapolation_error": 3 * residuals.extrapolation_error,
        "range_excess": residuals.range_excess,
    }


def _compute_estimate_features(context: Floats) -> FeatureValues:
    return {
        "estimate_gap": (context[JOINT_ESTIMATE] - context[SINGLE_ESTIMATE]) / context[SINGLE_SIGMA],
        "estimate_influence": context[LEAVE_OUT_SHIFT] / context[JOINT_SIGMA],
    }
