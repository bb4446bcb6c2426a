"""Prepares the training data: frames, regression tables and residuals of a healthy recording."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steadfuse.config.sensors import SensorConfig
from steadfuse.errors import SteadfuseError
from steadfuse.recording import Bools, Floats, Ints, Recording, Signal, get_time_range
from steadfuse.timestamps import SECOND_US, to_tick
from steadfuse_cloud.fitting import mixture, ranges, regression_bank
from steadfuse_cloud.fitting.noise import compute_averaging_gain, estimate_sample_noise
from steadfuse_cloud.fitting.sensor_spec import prepare_sensors
from steadfuse_edge.fusion.gain_detector import Mixture
from steadfuse_edge.fusion.regression_bank import (
    MAX_PREDICTABLE_SIGMA,
    RegressionTables,
    compute_terms,
    create_steady_lags,
    standardise_frames,
)
from steadfuse_edge.model import EstimateTarget
from steadfuse_edge.preprocess import frames as columns
from steadfuse_edge.preprocess.frames import FrameBuilder, detect_data_loss
from steadfuse_edge.preprocess.sensor_spec import SensorSpec

MIN_TRAINING_TICKS = 200
MAX_TRAINING_TICKS = 5_000_000
MAX_SENSORS = 200
MAX_PAUSE_TICKS = 200  # A longer time without any sample is shortened to this.
SETTLING_TICKS = 60  # The lag filters are still settling for this long after the start.


class RegressionData(NamedTuple):
    """The inputs and targets of the regressions."""

    terms: Floats  # (tick, sensor, term)
    targets: list[Floats]  # each sensor's level, then the estimate's truth; NaN where unknown
    is_present: Bools  # (tick, sensor)
    fold: Ints


@dataclass(frozen=True)
class TrainingData:
    recording: Recording  # the sensors' valid readings, with long pauses shortened
    period_us: int
    first_tick: int
    sensors: tuple[SensorSpec, ...]
    target: EstimateTarget | None
    tables: RegressionTables
    mixture: Mixture
    frames: Floats  # (tick, sensor, column)
    truth: Floats  # (tick): the standardised target; NaN where unknown
    residuals: Floats  # (tick, sensor, mask), out of fold
    noise_sigmas: Floats  # (sensor): the white noise on each sample
    holdout_start: int  # The network is trained only on the ticks before this index.
    early_coefficients: Floats  # replacement for `tables.coefficients`, fitted on those ticks only

    @property
    def tick_count(self) -> int:
        return len(self.frames)


def prepare_training_data(
    recording: Recording,
    period_s: float | None,
    reference: str | None,
    estimate: str | None,
    configs: Mapping[str, SensorConfig],
) -> TrainingData:
    _check_names(recording, reference, estimate, configs)
    recording, period_us, sensors = prepare_sensors(recording, period_s, reference, configs)
    names = [sensor.name for sensor in sensors]
    recording = _shorten_pauses(recording, period_us, compute_max_pause_ticks(sensors, period_us))
    readings = {name: recording[name] for name in names}

    first_tick, last_tick = (to_tick(time, period_us) for time in get_time_range(readings))
    tick_count = last_tick - first_tick + 1
    if not MIN_TRAINING_TICKS <= tick_count <= MAX_TRAINING_TICKS:
        raise SteadfuseError(
            f"at a period of {period_us / SECOND_US:g} s the recording holds {tick_count:,} ticks; training takes from "
            f"{MIN_TRAINING_TICKS} to {MAX_TRAINING_TICKS:,}. Choose another --period, or another time range"
        )
    frame_builder = FrameBuilder(sensors, period_us)
    frames = frame_builder.step(frame_builder.create_state(1), [readings], np.array([first_tick]), tick_count)[:, 0]
    is_present = ~detect_data_loss(frames, np.array([sensor.dropout_timeout_us for sensor in sensors]))
    is_fresh = is_present & (frames[..., columns.FRESH] > 0)
    centre, scale = _compute_standardisation(frames, is_fresh, sensors)
    standardised = standardise_frames(frames, centre, scale)
    level = np.where(is_fresh, standardised[..., columns.LEVEL], np.nan)
    bounds = np.nanquantile(level, [0.001, 0.999], axis=0).astype(np.float32)
    terms = compute_terms(standardised[:, None], create_steady_lags(standardised[:1]))[0][:, 0]

    target = None
    truth = np.full(tick_count, np.nan)
    if estimate is not None:
        target_index = names.index(estimate)
        target = EstimateTarget(
            name=estimate, unit=sensors[target_index].unit, mean=centre[target_index, 0], scale=scale[target_index, 0]
        )
        truth = level[:, target_index]
    elif reference is not None:
        target, truth = _prepare_reference(
            reference, recording, np.arange(first_tick, last_tick + 1) * period_us, period_us
        )

    is_present &= (np.arange(tick_count) >= min(SETTLING_TICKS, tick_count // 10))[:, None]
    fold = regression_bank.assign_folds(standardised[..., columns.LEVEL])
    regression_data = RegressionData(terms, [*level.T, truth] if target else list(level.T), is_present, fold)
    predictors = _select_all_predictors(regression_data)
    tables, fits, noise_sigmas = fit_tables(
        readings, period_us, sensors, target, regression_data, predictors, centre, scale, bounds
    )
    residuals = np.stack([fit.residuals for fit in fits[: len(names)]], axis=1)
    holdout_start = int((fold == fold[-1]).argmax())
    early_coefficients = np.array([fit.early_coefficients for fit in fits], np.float32)
    fitted_mixture = mixture.fit_mixture(standardised[..., columns.LEVEL], tables, is_present, fold)
    return TrainingData(
        readings,
        period_us,
        first_tick,
        sensors,
        target,
        tables,
        fitted_mixture,
        frames,
        truth,
        residuals,
        noise_sigmas,
        holdout_start,
        early_coefficients,
    )


def fit_tables(
    readings: Recording,
    period_us: int,
    sensors: tuple[SensorSpec, ...],
    target: EstimateTarget | None,
    regression_data: RegressionData,
    predictors: Ints,
    centre: Floats,
    scale: Floats,
    bounds: Floats,
) -> tuple[RegressionTables, list[regression_bank.RegressionFit], Floats]:
    """Return the tables, each target's fit, and each sensor's noise sigma."""
    names = [sensor.name for sensor in sensors]
    sensor_count = len(sensors)
    fits = [
        _fit_target(name, index, regression_data, predictors[index], bounds)
        for index, name in enumerate([*names, target.name] if target else names)
    ]
    sigma = np.array([fit.sigma for fit in fits])
    noise_sigmas = estimate_sample_noise(readings, sensors, period_us, sigma[:sensor_count, -1] * scale[:, 0])
    if target and target.name in names:
        target_index = names.index(target.name)
        sigma[-1] = np.maximum(
            sigma[-1],
            noise_sigmas[target_index]
            / compute_averaging_gain(sensors[target_index], period_us)
            / scale[target_index, 0],
        )
    mean_sigmas, tolerances = zip(*map(regression_bank.compute_mean_residual_sigma, fits), strict=True)
    mean_residual_sigma = np.stack(mean_sigmas, axis=1).astype(np.float32)
    # A noisy sensor is hard to predict per tick, but its noise averages out over the time that bias detection takes.
    is_predictable = (sigma < MAX_PREDICTABLE_SIGMA) | (
        (mean_residual_sigma[1] < 0.5 * mean_residual_sigma[1, :, :1]) & (sigma < 0.95)
    )
    tables = RegressionTables(
        centre=centre,
        scale=scale,
        level_bounds=bounds,
        normal_range=ranges.compute_normal_range(regression_data.terms[..., 4]),
        rest_values=np.array([ranges.find_rest_values(signal.value) for signal in readings.values()]),
        predictors=predictors,
        coefficients=np.array([fit.coefficients for fit in fits], np.float32),
        predictor_weights=np.array([fit.predictor_weights for fit in fits], np.float32),
        sigma=sigma.astype(np.float32),
        mean_residual_sigma=mean_residual_sigma,
        is_predictable=is_predictable,
        tolerance=np.array(tolerances[:sensor_count], np.float32),
        outlier_threshold=np.array(
            [regression_bank.compute_outlier_threshold(fit) for fit in fits[:sensor_count]], np.float32
        ),
    )
    return tables, fits, noise_sigmas


def _check_names(
    recording: Recording, reference: str | None, estimate: str | None, configs: Mapping[str, SensorConfig]
) -> None:
    if reference is not None and estimate is not None:
        raise SteadfuseError("give --reference or --estimate, not both")
    for name in (reference, estimate, *configs):
        if name is not None and name not in recording:
            raise SteadfuseError(f"the recording has no usable sensor {name!r}; it has {', '.join(recording)}")
    if not 1 <= (sensor_count := len(recording) - (reference is not None)) <= MAX_SENSORS:
        raise SteadfuseError(f"the recording has {sensor_count} usable sensors; a model takes from 1 to {MAX_SENSORS}")


def find_sampled_ticks(signals: Iterable[Signal], period_us: int) -> Ints:
    """Return, in ascending order, the ticks that hold a sample of any of the `signals`."""
    return np.unique(np.concatenate([np.unique(-(-signal.time // period_us)) for signal in signals]))


def compute_max_pause_ticks(sensors: Iterable[SensorSpec], period_us: int) -> int:
    """Return a length above every sensor's dropout timeout, so that a pause shortened to it is still a dropout."""
    return max(MAX_PAUSE_TICKS, *(to_tick(sensor.dropout_timeout_us, period_us) + 1 for sensor in sensors))


def _shorten_pauses(recording: Recording, period_us: int, max_pause_ticks: int) -> Recording:
    """Shorten pauses, which may be weeks between two files, by whole periods, so that samples keep their phase."""
    sampled_ticks = find_sampled_ticks(recording.values(), period_us)
    excess_ticks = np.maximum(np.diff(sampled_ticks) - max_pause_ticks, 0)
    if not excess_ticks.any():
        return recording
    shifts_us = np.concatenate([[0], excess_ticks.cumsum()]) * period_us
    return {
        name: signal._replace(time=signal.time - shifts_us[sampled_ticks.searchsorted(-(-signal.time // period_us))])
        for name, signal in recording.items()
    }


def _compute_standardisation(frames: Floats, is_fresh: Bools, sensors: tuple[SensorSpec, ...]) -> tuple[Floats, Floats]:
    centre = np.zeros(frames.shape[1:])
    scale = np.ones(frames.shape[1:])
    for index, sensor in enumerate(sensors):
        sensor_frames = frames[is_fresh[:, index], index]
        for column in (columns.LEVEL, columns.TREND, columns.MEAN):
            centre[index, column] = sensor_frames[:, column].mean()
            scale[index, column] = sensor_frames[:, column].std() or 1
        for column in (columns.SPREAD, columns.MAX_STEP, columns.ROUGHNESS):
            scale[index, column] = sensor_frames[:, column].mean() or 1
        scale[index, columns.FLAT_S] = sensor_frames[:, columns.FLAT_S].max() + sensor.interval_us / SECOND_US
    return centre, scale


def _prepare_reference(
    name: str, recording: Recording, times_us: Ints, period_us: int
) -> tuple[EstimateTarget, Floats]:
    signal = recording[name]
    if not signal.value.std():
        raise SteadfuseError(f"the reference {name} never changes, so there is nothing to estimate")
    target = EstimateTarget(name=name, unit=signal.unit, mean=signal.value.mean(), scale=signal.value.std())
    return target, (sample_latest_values(signal, times_us, period_us) - target.mean) / target.scale


def sample_latest_values(signal: Signal, times_us: Ints, period_us: int) -> Floats:
    """Return the latest value in the tick that ends at each of `times_us`, or NaN where that tick has no sample."""
    latest_index = signal.time.searchsorted(times_us, "right") - 1
    return np.where(
        (latest_index >= 0) & (times_us - signal.time[latest_index] < period_us), signal.value[latest_index], np.nan
    )


def _select_all_predictors(regression_data: RegressionData) -> Ints:
    """Return the predictors (target, slot). A target's own index fills its empty slots."""
    sensor_count = regression_data.terms.shape[1]
    predictor_count = regression_bank.count_predictors(sensor_count, len(regression_data.targets) > sensor_count)
    predictors = []
    for index, target in enumerate(regression_data.targets):
        others = [sensor for sensor in range(sensor_count) if sensor != index]
        selected = regression_bank.select_predictors(
            regression_data.terms, np.nan_to_num(target), ~np.isnan(target), others, predictor_count
        )
        predictors.append(selected + [index] * (predictor_count - len(selected)))
    return np.array(predictors)


def _fit_target(
    name: str, index: int, regression_data: RegressionData, predictors: Ints, bounds: Floats
) -> regression_bank.RegressionFit:
    target = regression_data.targets[index]
    is_usable = ~np.isnan(target) & regression_data.is_present[:, predictors].all(axis=1)
    if is_usable.sum() < 3 * regression_bank.FOLD_COUNT:
        raise SteadfuseError(f"{name} has only {is_usable.sum()} readings from times when the others have any")
    return regression_bank.fit_regressions(
        regression_data.terms, np.nan_to_num(target), is_usable, regression_data.fold, predictors, index, bounds
    )
