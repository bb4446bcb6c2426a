"""Each sensor's residual against the regression bank's prediction, now and as running means."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steadfuse.recording import Bools, Floats, Ints
from steadfuse_edge.fusion.regression_bank import (
    LAG_TICKS,
    RECENT_LEVEL_TERM,
    RESIDUAL_TIME_CONSTANTS_TICKS,
    RegressionTables,
    TrustSelection,
    compute_terms,
    create_steady_lags,
    multiply_by_target,
    predict_targets,
    standardise_frames,
)
from steadfuse_edge.preprocess.frames import FRESH, LEVEL, detect_data_loss
from steadfuse_edge.preprocess.sensor_spec import SensorSpec
from steadfuse_edge.running_statistics import compute_ewma, forward_fill

MAX_RESIDUAL = 10.0  # sigmas; limits what a gross fault leaves in the running means
# A prediction's extra error, as a fraction of its predictors' distance from their healthy range.
EXTRAPOLATION_ERROR = 0.4


class ResidualState(NamedTuple):
    age_ticks: Ints  # (asset): since the start, or since all sensors were last missing
    lags: Floats  # (asset, lag, sensor, 2): running means of the level and the trend
    predicted_lags: Floats  # (asset, lag, sensor): running means of the predicted level
    held_residuals: Floats  # (asset, sensor, mask): as of each sensor's last sample
    mean_residuals: Floats  # (asset, time constant, sensor, mask)
    was_trusted: Bools  # (asset, sensor)


class Residuals(NamedTuple):
    """Arrays are (tick, asset, sensor) in healthy standard deviations, unless a comment says otherwise.

    On a `choice` axis, index 0 uses all trusted predictors, and index 1 + k leaves predictor k out. On a `horizon`
    axis, index 0 is the current tick, and index 1 + k is the running mean over `RESIDUAL_TIME_CONSTANTS_TICKS[k]`.
    """

    standardised: Floats  # (…, frame column)
    level: Floats
    recent_level: Floats
    range_excess: Floats  # how far the level lies outside its healthy range
    is_received: Bools
    is_new: Bools  # (asset): the asset has no history
    age_ticks: Ints  # (tick, asset)
    keeps_history: Bools  # (asset, 1, sensor, 1): false for a sensor that has just become trusted again
    predicted_by_mask: Floats  # (tick, asset, target, mask)
    predicted_by_choice: Floats  # (tick, asset, target, choice)
    sigma_by_choice: Floats  # (tick, asset, target, choice): includes the extrapolation error
    residual_by_choice: Floats  # (…, choice)
    predicted: Floats
    sigma: Floats
    extrapolation_error: Floats
    residual: Floats  # clipped to `MAX_RESIDUAL`
    scores: Floats  # (tick, horizon, asset, sensor, choice): residuals over their standard deviations
    robust_scores: Floats  # (tick, horizon, asset, sensor): the smallest magnitude over the choices, signed
    normalised_residual: Floats  # the magnitude of the current robust score
    disagreement: Floats  # (…, choice): the scores over `RESIDUAL_TIME_CONSTANTS_TICKS[1]`


class ResidualGenerator:
    def __init__(self, sensors: Sequence[SensorSpec], tables: RegressionTables) -> None:
        self.dropout_timeouts_us = np.array([sensor.dropout_timeout_us for sensor in sensors])
        self._tables = tables
        self._sensor_count = len(sensors)
        self._variance = tables.sigma**2
        self._extrapolation_weights = np.ascontiguousarray(
            EXTRAPOLATION_ERROR * tables.predictor_weights.swapaxes(1, 2)
        )

    def create_state(self, asset_count: int) -> ResidualState:
        sensor_count = self._sensor_count
        mask_count = self._tables.sigma.shape[1]
        return ResidualState(
            age_ticks=np.zeros(asset_count, np.float32),
            lags=np.zeros((asset_count, len(LAG_TICKS), sensor_count, 2), np.float32),
            predicted_lags=np.zeros((asset_count, len(LAG_TICKS), sensor_count), np.float32),
            held_residuals=np.zeros((asset_count, sensor_count, mask_count), np.float32),
            mean_residuals=np.zeros(
                (asset_count, len(RESIDUAL_TIME_CONSTANTS_TICKS), sensor_count, mask_count), np.float32
            ),
            was_trusted=np.ones((asset_count, sensor_count), bool),
        )

    def step(
        self, state: ResidualState, frames: Floats, trust: TrustSelection, prediction_error: Floats | None = None
    ) -> tuple[Residuals, ResidualState]:
        """Process `frames`, throughout which `trust` is constant. Training adds a `prediction_error`."""
        tables = self._tables
        sensors = np.s_[:, :, : self._sensor_count]  # the targets other than the estimate
        standardised = standardise_frames(frames, tables.centre, tables.scale)
        level = standardised[..., LEVEL]
        is_received = ~detect_data_loss(frames, self.dropout_timeouts_us)
        is_new = state.age_ticks == 0
        # Once all sensors have been missing, the plant's history is as unknown as at the start.
        age_ticks = (state.age_ticks + np.arange(len(frames) + 1)[:, None]) * is_received[0].any(axis=-1)

        lags = np.where(is_new[:, None, None, None], create_steady_lags(standardised[0]), state.lags)
        terms, lags = compute_terms(standardised, lags)
        predicted_by_mask = predict_targets(tables, terms)
        if prediction_error is not None:
            predicted_by_mask[sensors] += prediction_error
        range_excess, extrapolation_error = self._compute_extrapolation_error(level)
        sigma_by_mask = np.sqrt(self._variance + extrapolation_error**2)

        residual_by_mask = (level[..., None] - predicted_by_mask[sensors]) * is_received[..., None]
        is_updated = (frames[..., FRESH] > 0) | ~is_received
        residual_by_mask = trust.drop_untrusted(forward_fill(residual_by_mask, is_updated, state.held_residuals))
        keeps_history = (state.was_trusted | ~trust.is_trusted)[:, None, :, None]
        means, mean_residuals = _update_means(
            state.mean_residuals * keeps_history, residual_by_mask, sigma_by_mask[sensors], trust
        )

        predicted_by_choice = trust.select_choices(predicted_by_mask)
        sigma_by_choice = trust.select_choices(sigma_by_mask)
        residual_by_choice = trust.select_choices(residual_by_mask)
        extrapolation_error = trust.select_choices(extrapolation_error)[sensors]
        current_scores = residual_by_choice / sigma_by_choice[sensors]
        mean_std = np.sqrt(trust.mean_residual_variance + extrapolation_error[:, None] ** 2)
        scores = np.concatenate([current_scores[:, None], trust.select_choices(means) / mean_std], axis=1)
        # A sensor's own fault shows whichever predictor is left out.
        robust_scores = np.sign(scores[..., 0]) * np.abs(scores).min(axis=-1)

        predicted = predicted_by_choice[:, :, : self._sensor_count, 0]
        sigma = sigma_by_choice[:, :, : self._sensor_count, 0]
        predicted_lags = _replace_untrusted_lags(lags, state.predicted_lags, predicted, is_new, trust)
        residuals = Residuals(
            standardised=standardised,
            level=level,
            recent_level=terms[..., RECENT_LEVEL_TERM],
            range_excess=range_excess,
            is_received=is_received,
            is_new=is_new,
            age_ticks=age_ticks[:-1],
            keeps_history=keeps_history,
            predicted_by_mask=predicted_by_mask,
            predicted_by_choice=predicted_by_choice,
            sigma_by_choice=sigma_by_choice,
            residual_by_choice=residual_by_choice,
            predicted=predicted,
            sigma=sigma,
            extrapolation_error=extrapolation_error[..., 0],
            residual=_clip_magnitude(residual_by_choice[..., 0], MAX_RESIDUAL * sigma),
            scores=scores,
            robust_scores=robust_scores,
            normalised_residual=np.abs(robust_scores[:, 0]),
            disagreement=scores[:, 2],
        )
        return residuals, ResidualState(
            age_ticks[-1], lags, predicted_lags, residual_by_mask[-1], mean_residuals, trust.is_trusted
        )

    def _compute_extrapolation_error(self, level: Floats) -> tuple[Floats, Floats]:
        """Return how far `level` is outside its healthy range, and the error (…, target, mask) that this may cause."""
        low, high = self._tables.level_bounds
        range_excess = np.maximum(np.maximum(level - high, low - level), 0)
        by_predictor = range_excess.take(self._tables.predictors, axis=-1)
        return range_excess, multiply_by_target(by_predictor, self._extrapolation_weights)


def _clip_magnitude(values: Floats, limit: Floats) -> Floats:
    return np.minimum(np.maximum(values, -limit), limit)


def _update_means(
    mean_residuals: Floats, residuals: Floats, sigma: Floats, trust: TrustSelection
) -> tuple[Floats, Floats]:
    """Return the running means of the clipped `residuals` at each tick, and the next `mean_residuals`."""
    clipped = _clip_magnitude(residuals, trust.drop_untrusted(MAX_RESIDUAL * sigma))
    return compute_ewma(
        clipped, trust.drop_untrusted(mean_residuals.swapaxes(0, 1)).swapaxes(0, 1), RESIDUAL_TIME_CONSTANTS_TICKS
    )


def _replace_untrusted_lags(
    lags: Floats, predicted_lags: Floats, predicted: Floats, is_new: Bools, trust: TrustSelection
) -> Floats:
    """Overwrite each untrusted sensor's `lags` with those of its prediction, so that its fault leaves no trace.

    Return the next `predicted_lags`.
    """
    predicted_lags = np.where(is_new[:, None, None], predicted[0][:, None], predicted_lags)
    predicted_lags = compute_ewma(predicted, predicted_lags, LAG_TICKS)[1]
    keeps_own_lags = trust.is_trusted | ~trust.is_predictable[..., 0]
    lags[..., LEVEL] = np.where(keeps_own_lags[:, None], lags[..., LEVEL], predicted_lags)
    return predicted_lags
