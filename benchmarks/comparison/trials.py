"""Builds the trials that every method runs, and scores the results."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.support.process_line import MIDNIGHT_US
from steadfuse.recording import Floats, Ints, Recording
from steadfuse.simulation import pump
from steadfuse.simulation.fault_scenarios import COMPOUND_SCENARIOS, SINGLE_SCENARIOS
from steadfuse_cloud.evaluation.evaluate import create_trial_generator, get_trial_truth
from steadfuse_cloud.evaluation.scores import DetectionScores, DetectionSummary, compute_rms
from steadfuse_cloud.evaluation.trial_generator import FaultTrial
from steadfuse_edge import Model
from steadfuse_edge.fusion.regression_bank import standardise_frames

SETTLING_TICKS = 40  # These ticks at the start of a trial are not scored.


class TrialSet(NamedTuple):
    trials: list[FaultTrial]
    frames: Floats  # (tick, trial, sensor, column)
    scaled: Floats  # `frames`, standardised
    truth: Floats  # (tick, trial)


class MethodOutput(NamedTuple):
    estimate: Floats | None = None  # (tick, trial)
    codes: Ints | None = None  # (tick, trial, sensor)


Method = Callable[[TrialSet], MethodOutput]


def simulate_pump(minutes: float, seed: int) -> Recording:
    return pump.simulate_recording(60 * minutes, MIDNIGHT_US, np.random.default_rng(seed))


def build_trial_set(
    model: Model, recording: Recording, trials_per_scenario: int, seed: int, has_faults: bool = True
) -> TrialSet:
    """Return `trials_per_scenario` trials of every scenario. Only the preprocessing of `model` is used."""
    trial_generator = create_trial_generator(model, recording, np.random.default_rng(seed))
    trials = [
        trial
        for scenario in (*SINGLE_SCENARIOS, *COMPOUND_SCENARIOS)
        for trial in trial_generator.create_trials(scenario, trials_per_scenario)
    ]
    trials = trials if has_faults else [FaultTrial("healthy", trial.first_tick, []) for trial in trials]
    frames = trial_generator.build_frames(trials, trial_generator.trial_ticks)
    standardised = standardise_frames(frames, model.tables.centre, model.tables.scale)
    return TrialSet(
        trials, frames, standardised, get_trial_truth(recording[pump.REFERENCE_NAME], trials, trial_generator)
    )


def score_method(method: Method, trial_set: TrialSet) -> dict[str, float]:
    estimate, codes = method(trial_set)
    metrics = {}
    if estimate is not None:
        metrics["RMSE"] = compute_rms((estimate - trial_set.truth)[SETTLING_TICKS:]) or np.nan
    if codes is not None:
        codes[:SETTLING_TICKS] = 0
        scores = DetectionScores(trial_set.trials, list(pump.PUMP_SENSORS), pump.PUMP_PERIOD_US, codes)
        metrics |= {
            "macro F1": scores.compute_macro_f1(),
            "detected": DetectionSummary.from_outcomes(scores.outcomes).detected_fraction,
        }
    return metrics
