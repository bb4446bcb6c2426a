"""Evaluates a model with the published faults and compound scenarios, on a user's held-out recording."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from steadfuse.enums import Fault
from steadfuse.errors import SteadfuseError
from steadfuse.recording import Floats, Ints, Recording, Signal, get_time_range
from steadfuse.simulation.fault_scenarios import COMPOUND_SCENARIOS, SINGLE_SCENARIOS
from steadfuse.timestamps import SECOND_US, to_tick
from steadfuse_cloud.evaluation.scores import SCORED_FAULTS, DetectionScores, DetectionSummary, RocCurve, compute_rms
from steadfuse_cloud.evaluation.trial_generator import TRIAL_TICKS, FaultTrial, TrialGenerator
from steadfuse_cloud.fitting.sensor_spec import MIN_READINGS
from steadfuse_cloud.fitting.training_data import sample_latest_values
from steadfuse_edge.fusion.diagnosis import Diagnosis, concatenate_assets
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import FRESH, LEVEL, NO_SAMPLES


class SensorScore(NamedTuple):
    """One sensor's scores. The errors are RMS values over the ticks of its faults, in the sensor's unit."""

    summary: DetectionSummary
    raw_error: float | None
    validated_error: float | None


class EstimateScore(NamedTuple):
    error: float | None  # RMS
    coverage: float | None  # fraction of the ticks at which the 95 % interval contained the truth


class Evaluation(NamedTuple):
    by_scenario: dict[str, DetectionSummary]
    by_sensor: dict[str, SensorScore]
    # The keys are `healthy` and `during faults`. This is empty if the recording lacks the estimated column.
    estimate: dict[str, EstimateScore]
    roc_curves: dict[Fault, RocCurve]
    confusion: Ints  # as `DetectionScores.compute_confusion_matrix`
    macro_f1: float
    false_flag_count: int
    tick_count: int


def evaluate(
    model: Model,
    recording: Recording,
    *,
    trials: int = 24,
    seed: int = 0,
    progress: Callable[[float], None] = lambda _: None,
) -> Evaluation:
    """Inject faults into a healthy recording, and score how `model` detects and classifies them.

    Args:

    model: The model to evaluate.
    recording: A healthy recording that `model` was not trained on.
    trials: The number of trials for each scenario.
    seed: The seed for the faults' times and sizes.
    progress: A callback that receives the completed fraction, from 0 to 1.
    """
    trial_generator = create_trial_generator(model, recording, np.random.default_rng(seed))
    all_trials = list[FaultTrial]()
    diagnoses = list[Diagnosis]()
    levels = list[Floats]()
    scenarios = [
        scenario
        for scenario in (*SINGLE_SCENARIOS, *COMPOUND_SCENARIOS)
        if len(trial_generator.monitored_sensors) > 1 or scenario not in ("sequential", "simultaneous")
    ]
    for scenario in scenarios:
        all_trials += (batch := trial_generator.create_trials(scenario, trials))
        diagnoses.append(
            trial_generator.diagnose_frames(trial_generator.build_frames(batch, trial_generator.trial_ticks))
        )
        clean_frames = trial_generator.build_frames(
            [FaultTrial(scenario, trial.first_tick, []) for trial in batch], trial_generator.trial_ticks
        )
        levels.append(np.where(clean_frames[..., FRESH] > 0, clean_frames[..., LEVEL], np.nan))
        progress(len(diagnoses) / len(scenarios))
    diagnosis = concatenate_assets(diagnoses)
    level = np.concatenate(levels, axis=1)
    names = model.description.sensor_names
    scores = DetectionScores(all_trials, names, trial_generator.period_us, diagnosis.fault)

    def score_sensor(index: int) -> SensorScore:
        is_faulty = scores.true_codes[..., index] > 0
        outcomes = [outcome for outcome in scores.outcomes if outcome.sensor_index == index]
        errors = (
            compute_rms((values - level)[..., index][is_faulty]) for values in (diagnosis.reading, diagnosis.value)
        )
        return SensorScore(DetectionSummary.from_outcomes(outcomes), *errors)

    estimate = {}
    target = model.description.target
    if target and target.name in recording:
        truth = (
            level[..., names.index(target.name)]
            if target.name in names
            else get_trial_truth(recording[target.name], all_trials, trial_generator)
        )
        error = diagnosis.estimate - truth
        is_faulty = (scores.true_codes > 0).any(axis=-1)
        for condition, is_included in {"healthy": scores.is_healthy.all(axis=-1), "during faults": is_faulty}.items():
            is_covered = (np.abs(error) <= 1.96 * diagnosis.sigma)[is_included & ~np.isnan(error)]
            estimate[condition] = EstimateScore(
                compute_rms(error[is_included]), float(is_covered.mean()) if len(is_covered) else None
            )
    return Evaluation(
        by_scenario={
            scenario: DetectionSummary.from_outcomes(
                [outcome for outcome in scores.outcomes if outcome.scenario == scenario]
            )
            for scenario in scenarios
        },
        by_sensor={name: score_sensor(names.index(name)) for name in trial_generator.monitored_sensors},
        estimate=estimate,
        roc_curves={kind: scores.compute_roc(kind, diagnosis.confidence) for kind in SCORED_FAULTS},
        confusion=scores.compute_confusion_matrix(),
        macro_f1=scores.compute_macro_f1(),
        false_flag_count=len(scores.false_flags),
        tick_count=diagnosis.estimate.size,
    )


def create_trial_generator(model: Model, recording: Recording, rng: np.random.Generator) -> TrialGenerator:
    period_us = model.description.period_us
    valid_signals = {}
    for sensor in model.description.sensors:
        signal = sensor.select_valid_samples(recording.get(sensor.name, NO_SAMPLES))
        if len(signal.time) < MIN_READINGS:
            raise SteadfuseError(
                f"the recording has {len(signal.time)} valid readings of {sensor.name}, which the model needs"
            )
        valid_signals[sensor.name] = signal
    first_tick, last_tick = (to_tick(time, period_us) for time in get_time_range(valid_signals))
    if last_tick - first_tick < TRIAL_TICKS:
        raise SteadfuseError(
            f"the recording holds {last_tick - first_tick + 1} ticks of {period_us / SECOND_US:g} s, "
            f"and one trial takes {TRIAL_TICKS}"
        )
    return TrialGenerator(model, valid_signals, range(first_tick, last_tick + 1), rng)


def get_trial_truth(reference: Signal, trials: list[FaultTrial], trial_generator: TrialGenerator) -> Floats:
    """Return the value of `reference` for each (tick, trial)."""
    ticks = np.arange(trial_generator.trial_ticks)[:, None] + [trial.first_tick for trial in trials]
    return sample_latest_values(reference, ticks * trial_generator.period_us, trial_generator.period_us)
