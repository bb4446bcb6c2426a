"""Refits a model's tables on other data. The standardisation and the predictors stay, so the network stays valid."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from steadfuse.recording import Floats, Ints
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.fitting import mixture, regression_bank
from steadfuse_cloud.fitting.training_data import RegressionData, TrainingData, fit_tables
from steadfuse_cloud.retraining.concatenation import FIRST_TICK, SegmentConcatenation
from steadfuse_cloud.retraining.segments import Segment
from steadfuse_edge.fusion.regression_bank import RegressionTables, build_regressors
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import FLAT_S, LEVEL


def refit_tables(model: Model, segments: Sequence[Segment], *, is_mixture_refitted: bool = True) -> TrainingData:
    """Fit tables on `segments`.

    If `is_mixture_refitted` is false, the gain detector keeps its mixture, to save time.
    """
    concatenation = SegmentConcatenation(sorted(segments, key=lambda segment: segment.is_held_out), model)
    description = model.description
    old_tables = model.tables
    level = concatenation.level
    sensors = description.sensors
    target = description.target
    period_us = description.period_us
    fold = _assign_folds(concatenation)
    bounds = _extend_bounds(concatenation, old_tables)
    regression_data = RegressionData(concatenation.terms, list(level.T), concatenation.is_present, fold)
    has_reference = target is not None and target.name not in description.sensor_names
    if target:
        regression_data.targets.append(
            _impute_truth(concatenation, old_tables, fold, bounds) if has_reference else concatenation.truth
        )
    tables, fits, noise_sigmas = fit_tables(
        concatenation.readings,
        period_us,
        sensors,
        target,
        regression_data,
        old_tables.predictors,
        old_tables.centre,
        _extend_flat_scale(concatenation, old_tables),
        bounds,
    )
    if has_reference:  # Imputed values agree with the sensors better than the truth would.
        tables.sigma[-1] = np.maximum(tables.sigma[-1], old_tables.sigma[-1])
    rest_values = np.where(np.isnan(tables.rest_values), old_tables.rest_values, tables.rest_values)
    tables = replace(
        tables, normal_range=_merge_ranges(tables.normal_range, old_tables.normal_range), rest_values=rest_values
    )
    holdout_start = next(
        rows.start
        for rows, segment in zip(concatenation.segment_rows, concatenation.segments, strict=True)
        if segment.is_held_out
    )
    return TrainingData(
        recording=concatenation.readings,
        period_us=period_us,
        first_tick=FIRST_TICK,
        sensors=sensors,
        target=target,
        tables=tables,
        mixture=mixture.fit_mixture(concatenation.terms[..., LEVEL], tables, concatenation.is_present, fold)
        if is_mixture_refitted
        else model.mixture,
        frames=concatenation.frames,
        truth=concatenation.truth,
        residuals=np.stack([fit.residuals for fit in fits[: len(sensors)]], axis=1),
        noise_sigmas=noise_sigmas,
        holdout_start=holdout_start,
        early_coefficients=tables.coefficients,
    )


def _assign_folds(concatenation: SegmentConcatenation) -> Ints:
    """Give each fold a part of every regime. A regime in only one fold would be scored by a fit that never saw it."""
    regime = concatenation.expand_to_ticks(
        [2 * segment.generation + segment.is_new_normal for segment in concatenation.segments]
    )
    fold = np.zeros(concatenation.tick_count, int)
    for is_in_regime in (concatenation.is_settled & (regime == number) for number in np.unique(regime)):
        if is_in_regime.any():
            levels = concatenation.terms[is_in_regime, :, LEVEL]
            fold[is_in_regime] = regression_bank.assign_folds(levels - levels.mean(axis=0))
    return fold


def _extend_bounds(concatenation: SegmentConcatenation, old_tables: RegressionTables) -> Floats:
    """Return bounds that grow only where a sensor's regression had its predictors."""
    has_predictors = concatenation.is_present[:, old_tables.predictors[: concatenation.is_present.shape[1]]].all(
        axis=-1
    )
    low, high = np.nanquantile(np.where(has_predictors, concatenation.level, np.nan), [0.001, 0.999], axis=0)
    return np.array([np.fmin(low, old_tables.level_bounds[0]), np.fmax(high, old_tables.level_bounds[1])], np.float32)


def _merge_ranges(*ranges: Floats) -> Floats:
    """Return the smallest range that covers all `ranges`. Each is a centre and a half-width."""
    low = np.min([bounds[0] - bounds[1] for bounds in ranges], axis=0)
    high = np.max([bounds[0] + bounds[1] for bounds in ranges], axis=0)
    return np.array([(high + low) / 2, (high - low) / 2])


def _extend_flat_scale(concatenation: SegmentConcatenation, old_tables: RegressionTables) -> Floats:
    """Allow longer flat runs only from new-normal intervals, or a stuck sensor could raise the limit in every run."""
    is_new_normal = concatenation.is_new_normal[:, None] & concatenation.is_present
    intervals_s = np.array([sensor.interval_us for sensor in concatenation.description.sensors]) / SECOND_US
    scale = old_tables.scale.copy()
    scale[:, FLAT_S] = np.fmax(
        scale[:, FLAT_S], np.where(is_new_normal, concatenation.frames[..., FLAT_S], 0).max(axis=0) + intervals_s
    )
    return scale


def _impute_truth(
    concatenation: SegmentConcatenation, old_tables: RegressionTables, fold: Ints, bounds: Floats
) -> Floats:
    """Impute a missing reference from all sensors, by a regression on the ticks that have one.

    This cannot make the estimate more accurate than those ticks allow. It trains the regressions on the sensors that
    remain after a fault to agree with the regression on all of them.
    """
    predictors = old_tables.predictors[-1]
    truth = concatenation.truth
    is_present = concatenation.is_present[:, predictors].all(axis=1)
    is_known = is_present & ~np.isnan(truth)
    fit = regression_bank.fit_regressions(
        concatenation.terms, np.nan_to_num(truth), is_known, fold, predictors, len(old_tables.centre), bounds
    )
    imputed = build_regressors(concatenation.terms, predictors[None], bounds)[:, 0] @ fit.coefficients[:, -1]
    # A segment with occasional laboratory values keeps those, since they are the better target.
    is_referenced = concatenation.expand_to_ticks([is_known[rows].any() for rows in concatenation.segment_rows])
    return np.where(is_referenced, truth, np.where(is_present, imputed, np.nan))
