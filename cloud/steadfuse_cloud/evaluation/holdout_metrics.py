"""Measures a new model on the held-out end of its recording."""

from typing import NamedTuple

import numpy as np
from scipy.stats import gamma

from steadfuse.enums import Fault
from steadfuse.simulation.fault_injection import BiasFault, FaultInjection
from steadfuse.simulation.fault_scenarios import SINGLE_SCENARIOS
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.evaluation.alarm_replay import replay_alarms
from steadfuse_cloud.evaluation.scores import DetectionScores, DetectionSummary, compute_rms, find_rising_edges
from steadfuse_cloud.evaluation.trial_generator import FaultTrial, TrialGenerator
from steadfuse_cloud.fitting.training_data import TrainingData
from steadfuse_edge.fusion.fault_category import is_signal_fault
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import LEVEL

TRIALS_PER_KIND = 24
MAX_HEALTHY_TICKS = 250_000
MAX_TESTED_SENSORS = 12
BIAS_SIZES = 0.05 * 2 ** np.arange(0, 6.5, 0.5)  # in standard deviations of the sensor's samples


class SensorMetrics(NamedTuple):
    name: str
    unit: str
    explained_variance: float  # fraction of the sensor's variance that the others predict
    reconstruction_error: float  # RMS, in the sensor's unit
    min_detectable_bias: float | None  # smallest offset that was flagged in both directions, or None
    is_reconstructable: bool  # While the sensor is flagged, the edge substitutes its predicted value.


class FaultKindMetrics(NamedTuple):
    kind: str
    detected_fraction: float  # of the trials
    classified_fraction: float  # of the trials; the flag's dominant kind was this one
    delay_s: float | None  # median over the detected faults


class HoldoutMetrics(NamedTuple):
    training_fraction: float  # fraction of the training steps that the time limit allowed
    holdout_s: float
    false_flag_count: int
    false_alarm_count: int  # sensor alarms and process anomalies
    unsettled_sensors: list[str]  # sensors that reached new levels in the held-out data
    estimate_error: float | None  # RMS, in the estimate's unit
    extrapolated_sensors: list[str]  # sensors whose smallest bias was extrapolated, not tested
    sensors: list[SensorMetrics]
    kinds: list[FaultKindMetrics]

    @property
    def false_alarms_per_week(self) -> tuple[float, float]:
        """The observed false alarm rate, and its upper 95 % confidence limit."""
        holdout_weeks = self.holdout_s / (7 * 86_400)
        return self.false_alarm_count / holdout_weeks, float(
            gamma.ppf(0.95, self.false_alarm_count + 1)
        ) / holdout_weeks


def compute_holdout_metrics(
    model: Model, data: TrainingData, training_fraction: float, rng: np.random.Generator
) -> HoldoutMetrics:
    tick_range = range(data.first_tick + data.holdout_start, data.first_tick + data.tick_count)
    trial_generator = TrialGenerator(model, data.recording, tick_range, rng)
    tick_count = min(len(tick_range), MAX_HEALTHY_TICKS)
    healthy_diagnosis = trial_generator.diagnose_frames(
        trial_generator.build_frames([FaultTrial("healthy", tick_range.start, [])], tick_count)
    )
    error = None
    if data.target:
        truth = data.target.mean + data.target.scale * data.truth[data.holdout_start :][:tick_count]
        error = compute_rms(healthy_diagnosis.estimate[:, 0] - truth)
    min_biases, tested = _find_min_detectable_biases(trial_generator, data)
    return HoldoutMetrics(
        training_fraction=training_fraction,
        holdout_s=tick_count * data.period_us / SECOND_US,
        false_flag_count=int(find_rising_edges(is_signal_fault(healthy_diagnosis.fault)).sum()),
        false_alarm_count=len(replay_alarms(model, healthy_diagnosis)),
        unsettled_sensors=_find_unsettled_sensors(data),
        estimate_error=error,
        extrapolated_sensors=[name for name in min_biases if name not in tested],
        sensors=[_compute_sensor_metrics(data, index, min_biases) for index in range(len(data.sensors))],
        kinds=[
            _compute_kind_metrics(trial_generator, trial_generator.create_trials(kind, TRIALS_PER_KIND))
            for kind in SINGLE_SCENARIOS
        ],
    )


def _compute_sensor_metrics(data: TrainingData, index: int, min_biases: dict[str, float]) -> SensorMetrics:
    sensor = data.sensors[index]
    tables = data.tables
    sigma = float(tables.sigma[index, -1])
    scale = float(tables.scale[index, LEVEL])
    is_predictable = tables.is_predictable[index, -1]
    explained_variance = max(1 - sigma**2, 0)
    return SensorMetrics(
        sensor.name, sensor.unit, explained_variance, sigma * scale, min_biases.get(sensor.name), bool(is_predictable)
    )


def _find_unsettled_sensors(data: TrainingData) -> list[str]:
    training_levels, holdout_levels = np.split(data.frames[..., LEVEL], [data.holdout_start])
    low = np.fmin.reduce(training_levels)
    high = np.fmax.reduce(training_levels)
    outside_fractions = (np.abs(holdout_levels - (low + high) / 2) > 0.55 * (high - low)).mean(axis=0)
    return [sensor.name for sensor, fraction in zip(data.sensors, outside_fractions, strict=True) if fraction > 0.05]


def _run_trials(trial_generator: TrialGenerator, trials: list[FaultTrial]) -> DetectionScores:
    return DetectionScores(
        trials,
        list(trial_generator.recording),
        trial_generator.period_us,
        trial_generator.diagnose_frames(trial_generator.build_frames(trials, trial_generator.trial_ticks)).fault,
    )


def _compute_kind_metrics(trial_generator: TrialGenerator, trials: list[FaultTrial]) -> FaultKindMetrics:
    _, detected_fraction, classified_fraction, delay_ticks = DetectionSummary.from_outcomes(
        _run_trials(trial_generator, trials).outcomes
    )
    return FaultKindMetrics(
        trials[0].scenario,
        detected_fraction,
        classified_fraction,
        None if delay_ticks is None else delay_ticks * trial_generator.period_us / SECOND_US,
    )


def _find_min_detectable_biases(
    trial_generator: TrialGenerator, data: TrainingData
) -> tuple[dict[str, float], list[str]]:
    """Return each sensor's smallest detectable bias, if `BIAS_SIZES` has one, and the sensors that were tested.

    Every trial runs all sensors, so at most `MAX_TESTED_SENSORS` are tested, and the rest are extrapolated from them.
    """
    tables = data.tables
    is_oscillating = {sensor.name: sensor.is_oscillating for sensor in data.sensors}
    mean_residual_sigmas = tables.mean_residual_sigma[2, : len(is_oscillating), -1] * tables.scale[:, LEVEL]
    # A sensor that is not isolable is omitted, although the initial step of a large bias may still get it flagged.
    # A constant sensor is omitted too, since `BIAS_SIZES` are multiples of its standard deviation, which is 0.
    bias_scales = {
        name: trial_generator.moments[name].sigma if is_oscillating[name] else float(mean_residual_sigma)
        for name, mean_residual_sigma, is_isolable in zip(
            is_oscillating,
            mean_residual_sigmas,
            trial_generator.pipeline.engine.signature_checker.is_isolable[0],
            strict=True,
        )
        if is_isolable and np.ptp(data.recording[name].value) > 0
    }
    ranked = sorted(
        bias_scales, key=lambda name: (is_oscillating[name], bias_scales[name] / trial_generator.moments[name].sigma)
    )
    indexes = np.linspace(0, len(ranked) - 1, min(len(ranked), MAX_TESTED_SENSORS)).round().astype(int)
    tested = _bisect_bias_sizes(trial_generator, [ranked[index] for index in indexes])

    def extrapolate_bias(name: str) -> float:
        ratios = [
            size / bias_scales[other] for other, size in tested.items() if is_oscillating[other] == is_oscillating[name]
        ]
        return float(np.median(ratios)) * bias_scales[name]

    sizes = {name: tested.get(name) or extrapolate_bias(name) for name in bias_scales}
    return {name: size for name, size in sizes.items() if size < np.inf}, list(tested)


def _bisect_bias_sizes(trial_generator: TrialGenerator, names: list[str]) -> dict[str, float]:
    """Return the smallest of `BIAS_SIZES` at which each sensor is flagged, in its unit, or else infinity."""
    max_missed = dict.fromkeys(names, -1)
    min_detected = dict.fromkeys(names, len(BIAS_SIZES))

    def create_bias_trial(name: str, size: float) -> FaultTrial:
        first_tick, interval_us = trial_generator.sample_interval()
        return FaultTrial(
            "bias",
            first_tick,
            [FaultInjection(name, Fault.BIAS, *interval_us, BiasFault(size * trial_generator.moments[name].sigma))],
        )

    while midpoints := {
        name: (max_missed[name] + min_detected[name]) // 2
        for name in names
        if min_detected[name] - max_missed[name] > 1
    }:
        trials = [
            create_bias_trial(name, sign * BIAS_SIZES[size_index])
            for name, size_index in midpoints.items()
            for sign in (1, -1)
        ]
        is_detected = [outcome.delay_ticks is not None for outcome in _run_trials(trial_generator, trials).outcomes]
        for (name, size_index), is_positive_detected, is_negative_detected in zip(
            midpoints.items(), is_detected[::2], is_detected[1::2], strict=True
        ):
            (min_detected if is_positive_detected and is_negative_detected else max_missed)[name] = size_index
    sizes = np.append(BIAS_SIZES, np.inf)
    return {
        name: float(sizes[size_index] * trial_generator.moments[name].sigma)
        for name, size_index in min_detected.items()
    }
