"""Estimates how far sensors have drifted from the archive's regressions, however slowly.

The archive holds each operating state as it was first learned. A drift is therefore measured from there, not from the
last retraining run, and it accumulates until the edge flags it.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from steadfuse.recording import Bools, Floats, Ints, Signal
from steadfuse_cloud.retraining.concatenation import SegmentConcatenation
from steadfuse_cloud.retraining.segments import Segment
from steadfuse_edge.fusion.regression_bank import (
    RegressionTables,
    TrustSelection,
    encode_predictor_mask,
    predict_targets,
)
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import LEVEL, MEAN

MAX_WINDOWS = 16
WINDOW_TICKS = 500
MAX_WINDOW_ROWS = 4000
MIN_WINDOW_ROWS = 30
DRIFT_THRESHOLD = 3.0  # in sigmas of a healthy residual's slowest running mean
MIN_ISOLATION_RATIO = 4.0  # of the drifting sensor's score to its predictors' scores without it
MIN_LEVEL_VARIANCE = 0.02  # Below this variance of a level, a slope is indistinguishable from an offset.


class LinearError(NamedTuple):
    """An error of `offset + slope · level` in a sensor's level."""

    offset: float
    slope: float

    def invert(self) -> "LinearError":
        return LinearError(-self.offset / (1 + self.slope), -self.slope / (1 + self.slope))


LinearErrors = dict[int, LinearError]  # by the sensor's index


class ResidualWindow(NamedTuple):
    """Statistics (sensor, mask) of the residuals in one window; NaN where the operating states were new."""

    mean: Floats
    slope: Floats  # of the residual against the predicted level
    level: Floats  # mean of the predicted level
    level_sigma: Floats  # standard deviation of the predicted level


class DriftEstimate(NamedTuple):
    """One sensor's error over time."""

    ticks: Floats
    offsets: Floats
    slopes: Floats
    latest_offset: float  # the mean error in the last window

    def interpolate_error(self, tick: float) -> LinearError:
        return LinearError(*(float(np.interp(tick, self.ticks, part)) for part in (self.offsets, self.slopes)))


def estimate_drifts(
    concatenation: SegmentConcatenation, reference_tables: RegressionTables, accepted_sensors: Collection[int] = ()
) -> dict[int, DriftEstimate]:
    """Return the drift of each of `accepted_sensors`, and of each sensor that is isolated as drifting in any window."""
    rows = np.flatnonzero(concatenation.is_settled)
    sensor_count = len(reference_tables.centre)
    window_rows = np.array_split(rows, np.clip(len(rows) // WINDOW_TICKS, 1, MAX_WINDOWS))
    windows = [
        _compute_residual_window(concatenation, _sample_rows(concatenation, part), reference_tables)
        for part in window_rows
    ]
    is_monitored = np.array([not sensor.is_input for sensor in concatenation.description.sensors])
    mean_residual_sigma = reference_tables.mean_residual_sigma[-1, :sensor_count]
    has_drifted = np.isin(np.arange(sensor_count), list(accepted_sensors))
    for window in windows:
        sizes = np.nan_to_num(np.hypot(window.mean, window.slope * window.level_sigma))
        has_drifted |= _isolate_drifts(sizes / mean_residual_sigma, reference_tables, is_monitored)
    mask = TrustSelection(reference_tables, ~has_drifted[None]).predictor_mask[0]
    drifts = {}
    ticks = np.array([concatenation.source_ticks[part[len(part) // 2]] for part in window_rows])
    for sensor in np.flatnonzero(has_drifted).tolist():
        mean, slope, level, level_sigma = np.array(windows)[:, :, sensor, mask[sensor]].T
        if (is_known := ~np.isnan(mean)).any() and reference_tables.is_predictable[sensor, mask[sensor]]:
            slope *= (
                np.nanmax(np.abs(slope * level_sigma)) > DRIFT_THRESHOLD * mean_residual_sigma[sensor, mask[sensor]] / 2
            )
            slope = slope.clip(-0.9, None)
            drifts[sensor] = DriftEstimate(
                ticks[is_known], (mean - slope * level)[is_known], slope[is_known], mean[is_known][-1]
            )
    return drifts


def _sample_rows(concatenation: SegmentConcatenation, rows: Ints) -> Ints:
    """Return at most `MAX_WINDOW_ROWS` of `rows`, weighted towards slow sensors' samples, which a stride could miss."""
    if len(rows) <= MAX_WINDOW_ROWS:
        return rows
    is_fresh = ~np.isnan(concatenation.level[rows])
    weights = (is_fresh / np.maximum(is_fresh.sum(axis=0), 1)).sum(axis=1) + 1e-12
    return np.random.default_rng(0).choice(rows, MAX_WINDOW_ROWS, replace=False, p=weights / weights.sum())


def _compute_residual_window(
    concatenation: SegmentConcatenation, rows: Ints, reference_tables: RegressionTables
) -> ResidualWindow:
    terms = concatenation.terms[rows]
    level = concatenation.level[rows]
    sensor_count = level.shape[1]
    masks = np.arange(reference_tables.sigma.shape[1])
    is_unfamiliar = ~concatenation.is_present[rows] | concatenation.find_out_of_range(reference_tables, rows)
    unfamiliar_masks = encode_predictor_mask(is_unfamiliar[:, reference_tables.predictors[:sensor_count]])
    is_familiar = (unfamiliar_masks[..., None] & masks == 0) & ~np.isnan(level)[..., None]
    row_counts = is_familiar.sum(axis=0)

    def compute_mean(x: Floats) -> Floats:
        return np.where(is_familiar, x, 0).sum(axis=0) / np.where(row_counts < MIN_WINDOW_ROWS, np.nan, row_counts)

    predicted = predict_targets(reference_tables, terms[:, None])[:, 0, :sensor_count]
    residual = level[..., None] - predicted
    mean_prediction = compute_mean(predicted)
    variance = compute_mean((predicted - mean_prediction) ** 2)
    slope = compute_mean(residual * (predicted - mean_prediction)) / np.maximum(variance, MIN_LEVEL_VARIANCE)
    return ResidualWindow(compute_mean(residual), slope, mean_prediction, np.sqrt(variance))


def _isolate_drifts(scores: Floats, reference_tables: RegressionTables, is_monitored: Bools) -> Bools:
    """Return the few sensors without which their predictors agree. Any other disagreement is a change of the plant."""
    sensor_count = len(scores)
    sensors = np.arange(sensor_count)
    predictors = reference_tables.predictors[:sensor_count]

    def select_scores(is_trusted: Bools) -> Floats:
        """Return the scores (selection, sensor) for each selection of trusted sensors."""
        mask = encode_predictor_mask(is_trusted[:, predictors])
        return scores[sensors, mask] * reference_tables.is_predictable[sensors, mask]

    is_trusted = np.ones(sensor_count, bool)
    is_drifting = np.zeros(sensor_count, bool)
    for _ in range((sensor_count - 1) // 2):
        trust = TrustSelection(reference_tables, is_trusted[None])
        min_scores = scores[sensors[:, None], trust.choices[0, :sensor_count]].min(axis=1)
        suspects = np.flatnonzero(
            is_trusted & is_monitored & trust.is_isolable[0] & (select_scores(is_trusted[None])[0] > DRIFT_THRESHOLD)
        )
        if not len(suspects := suspects[min_scores[suspects] > DRIFT_THRESHOLD / 2]):
            break
        trust_without = is_trusted & (sensors != suspects[:, None])
        error_without, error_with = (
            ((select_scores(choice) * trust_without) ** 2).sum(axis=1) for choice in (trust_without, is_trusted[None])
        )
        # If the others agree worse without a sensor, that sensor is not the cause.
        if not (is_improved := error_without <= error_with + 1).any():
            break
        is_trusted = trust_without[np.where(is_improved, error_without, np.inf).argmin()]
        current_scores = select_scores(is_trusted[None])[0]
        predictor_scores = (current_scores * is_trusted)[predictors].max(axis=1)
        is_drifting = (
            ~is_trusted
            & (current_scores > DRIFT_THRESHOLD)
            & (predictor_scores < np.maximum(DRIFT_THRESHOLD, current_scores / MIN_ISOLATION_RATIO))
        )
    return is_drifting


def apply_linear_errors(segment: Segment, linear_errors: LinearErrors, model: Model) -> Segment:
    """Return `segment` with `linear_errors` added to its sensors' samples."""
    signals = dict(segment.signals)
    for index, (offset, slope) in linear_errors.items():
        sensor = model.description.sensors[index]
        centre = model.tables.centre[index]
        scale = model.tables.scale[index]
        time, value, _ = signals[sensor.name]
        if sensor.is_oscillating and len(value):
            amplitude = max(float(value.std()), 1e-30)
            amplitude_change = offset * scale[LEVEL] + slope * (amplitude - centre[LEVEL])
            value = value + (value - centre[MEAN]) * amplitude_change / amplitude
        else:
            value = value + offset * scale[LEVEL] + slope * (value - centre[LEVEL])
        signals[sensor.name] = Signal(time, value)
    return replace(segment, signals=signals)


def shift_table_ranges(tables: RegressionTables, linear_errors: LinearErrors) -> RegressionTables:
    bounds = tables.level_bounds.copy()
    normal_range = tables.normal_range.copy()
    for index, (offset, slope) in linear_errors.items():
        bounds[:, index] += offset + slope * bounds[:, index]
        normal_range[:, index] += slope * normal_range[:, index] + [offset, 0]
    return replace(tables, level_bounds=bounds, normal_range=normal_range)
