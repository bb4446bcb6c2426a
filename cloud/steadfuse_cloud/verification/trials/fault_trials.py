"""Closed-loop trials with injected sensor faults, which the edge pipeline must isolate and reconstruct."""

import itertools
import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from steadfuse.enums import Fault
from steadfuse.recording import Bools, Floats, Ints
from steadfuse.simulation import fault_scenarios as scenarios
from steadfuse.simulation.fault_injection import DropoutFault, FaultInjection
from steadfuse.simulation.fault_scenarios import SignalMoments
from steadfuse_cloud.verification.linear.step_response import StepResponse
from steadfuse_cloud.verification.simulation.closed_loop import (
    Feedback,
    LoopTrajectory,
    TrialInputs,
    compute_hold_ticks,
    read_true_value,
    sample_setpoint_steps,
    simulate_closed_loop,
)
from steadfuse_cloud.verification.simulation.feedback import FusionFeedback, KalmanBaseline
from steadfuse_cloud.verification.simulation.plants import SimulationRig
from steadfuse_cloud.verification.trials.fault_isolation import (
    compute_error_scales,
    find_isolated_sensors,
    find_significant_sensors,
    instrument_faults,
)
from steadfuse_cloud.verification.trials.loop_metrics import LoopMetrics, average_step_responses, find_unbounded_trials
from steadfuse_cloud.verification.trials.recovery_time import measure_recovery
from steadfuse_cloud.verification.trials.success_rate import SuccessRate
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_edge.model import Model

# Each scenario's published recovery time, in ticks.
PUBLISHED_RECOVERY_TICKS = {"single": 11, "sequential": 18, "simultaneous": 23, "noisy": 14, "intermittent": 9}
OUTAGE_SCENARIO = "outage"  # every sensor drops out
SCENARIO_SEQUENCE = (*PUBLISHED_RECOVERY_TICKS, *PUBLISHED_RECOVERY_TICKS, OUTAGE_SCENARIO)
FAULT_TICKS = 250
SHORT_FAULT_TICKS = 20, 101  # the half-open range of durations for a stuck sensor or an outage
MAX_BATCH_TRIALS = 128
MAX_BATCH_FRAMES = 1_500_000


class ScenarioMetrics(NamedTuple):
    """Errors are the RMS distance, during faults, from the same loop fed the true value. Times are medians."""

    trial_count: int
    error: float
    kalman_error: float
    isolated_fraction: float  # the fraction of trials in which every faulty sensor was flagged
    recovery_s: float  # measured from isolation
    recovery_from_onset_s: float
    tracking: SuccessRate  # trials whose own error is within the limit
    isolation: SuccessRate  # of the trials with a significant fault, those in which each such sensor was flagged


class ExampleTrial(NamedTuple):
    faults: Sequence[FaultInjection]
    trajectory: LoopTrajectory
    ideal_value: Floats
    kalman_value: Floats


class FaultTrialResults(NamedTuple):
    rig_name: str
    loop_metrics: LoopMetrics
    max_error: float  # the limit for a trial's tracking error, and the size from which a fault is significant
    worst_error: float  # the largest tracking error of a trial, other than an outage
    scenarios: dict[str, ScenarioMetrics]  # the published ones
    overall: ScenarioMetrics
    step_responses: dict[str, tuple[int, StepResponse]]
    weight_deviation: tuple[float, float]  # from the baseline; the median and the largest of the trials' largest
    examples: dict[str, ExampleTrial]  # for each scenario, the trial with the median error
    worst_example: ExampleTrial  # an unbounded trial if there is one, and else the one with the largest error


class _TrialOutcomes(NamedTuple):
    """The last axis of each array is the trial."""

    ideal_value: Floats  # (tick, trial): with the true value as feedback
    kalman_value: Floats  # (tick, trial): with the Kalman baseline as feedback
    recovery: Floats  # (3, trial), from `measure_recovery`
    weight_deviation: Floats
    is_significant: Bools
    is_isolated: Bools


def run_fault_trials(
    parameters: ControllerParameters,
    model: Model,
    rig: SimulationRig,
    trial_count: int,
    rng: np.random.Generator,
    progress: Callable[[float], None],
) -> FaultTrialResults:
    """Run `trial_count` trials, which cycle through `SCENARIO_SEQUENCE`, and summarise them."""
    kinds = np.resize(SCENARIO_SEQUENCE, trial_count)
    inputs = plan_trials(parameters, model, rig, kinds, rng)
    trajectory, outcomes = _run_batches(parameters, model, rig, inputs, rng, progress)

    period_us = model.description.period_us
    is_faulty = np.zeros(inputs.setpoints.shape, bool)
    for trial, faults in enumerate(inputs.injections):
        start_tick = min(fault.start_us for fault in faults) // period_us
        end_tick = max(fault.end_us for fault in faults) // period_us
        is_faulty[start_tick:end_tick, trial] = True
    values = trajectory.value, outcomes.kalman_value
    squared_errors = np.array([(is_faulty * (value - outcomes.ideal_value) ** 2).sum(axis=0) for value in values])
    max_error = get_max_fault_error(parameters)
    trial_errors = np.sqrt(squared_errors[0] / is_faulty.sum(axis=0))
    is_tracking = trial_errors <= max_error
    config = parameters.config

    def summarise_trials(trials: Ints) -> ScenarioMetrics:
        error, kalman_error = np.sqrt(squared_errors[:, trials].sum(axis=1) / is_faulty[:, trials].sum()).tolist()
        is_flagged, recovery_ticks, from_onset_ticks = outcomes.recovery[:, trials]
        significant_trials = trials[outcomes.is_significant[trials]]
        isolated_count = int(outcomes.is_isolated[significant_trials].sum())
        return ScenarioMetrics(
            trial_count=len(trials),
            error=error,
            kalman_error=kalman_error,
            isolated_fraction=float(is_flagged.mean()),
            recovery_s=parameters.period_s * float(np.median(recovery_ticks)),
            recovery_from_onset_s=parameters.period_s * float(np.median(from_onset_ticks)),
            tracking=SuccessRate(int(is_tracking[trials].sum()), len(trials), config.min_tracking_fraction),
            isolation=SuccessRate(isolated_count, len(significant_trials), config.min_isolated_fraction),
        )

    def get_example(trial: int) -> ExampleTrial:
        trial_trajectory = LoopTrajectory(*(array[:, trial] for array in trajectory))
        return ExampleTrial(
            inputs.injections[trial], trial_trajectory, outcomes.ideal_value[:, trial], outcomes.kalman_value[:, trial]
        )

    trials_by_kind = {kind: np.flatnonzero(kinds == kind) for kind in SCENARIO_SEQUENCE[:trial_count]}
    median_trials = {
        kind: trials[squared_errors[0, trials].argsort()[len(trials) // 2]] for kind, trials in trials_by_kind.items()
    }
    is_published = kinds != OUTAGE_SCENARIO
    is_unbounded = find_unbounded_trials(parameters, inputs, trajectory)
    worst_trial = int((squared_errors[0] * is_published + 1e30 * is_unbounded).argmax())
    weight_deviations = outcomes.weight_deviation[is_published]
    return FaultTrialResults(
        rig_name=rig.name,
        loop_metrics=LoopMetrics.from_trajectory(parameters, inputs, trajectory),
        max_error=max_error,
        worst_error=float(trial_errors[is_published].max()),
        scenarios={
            kind: summarise_trials(trials) for kind, trials in trials_by_kind.items() if kind != OUTAGE_SCENARIO
        },
        overall=summarise_trials(np.flatnonzero(is_published)),
        step_responses=average_step_responses(parameters, inputs, trajectory),
        weight_deviation=(float(np.median(weight_deviations)), float(weight_deviations.max())),
        examples={kind: get_example(trial) for kind, trial in median_trials.items()},
        worst_example=get_example(worst_trial),
    )


def get_max_fault_error(parameters: ControllerParameters) -> float:
    """Return the limit for a trial's RMS tracking error.

    `parameters` has only the set points that are tried, so a wide `setpoint_range` does not widen the default.
    """
    return parameters.config.max_fault_error or parameters.tolerance


def plan_trials(
    parameters: ControllerParameters,
    model: Model,
    rig: SimulationRig,
    kinds: Sequence[str] | Ints,
    rng: np.random.Generator,
) -> TrialInputs:
    """Return the inputs of one trial for each of `kinds`, with set-point steps before, during and after its fault."""
    description = model.description
    period_us = description.period_us
    hold_ticks = compute_hold_ticks(parameters)
    fault_ticks = max(FAULT_TICKS, 2 * hold_ticks)
    level_count = math.ceil((5 * hold_ticks // 2 + fault_ticks) / hold_ticks) + 2
    setpoints = sample_setpoint_steps(parameters, level_count, len(kinds), rng)
    monitored_names = [sensor.name for sensor in description.sensors if not sensor.is_input]
    moments = {name: SignalMoments.from_signal(rig.healthy_recording[name]) for name in monitored_names}
    noise_scale = np.ones(setpoints.shape)
    injections = []
    for trial, kind in enumerate(kinds):
        scenario = rng.choice(scenarios.SINGLE_SCENARIOS) if kind == "single" else kind
        onset_tick = 2 * hold_ticks + int(rng.integers(hold_ticks // 2))
        is_short = scenario in ("stuck", OUTAGE_SCENARIO)
        end_tick = onset_tick + (int(rng.integers(*SHORT_FAULT_TICKS)) if is_short else fault_ticks)
        range_us = onset_tick * period_us, end_tick * period_us
        if kind == OUTAGE_SCENARIO:
            faults = [
                FaultInjection(name, Fault.DROPOUT, *range_us, DropoutFault()) for name in description.sensor_names
            ]
        else:
            faulty_names = [monitored_names[index] for index in rng.permutation(len(monitored_names))[:2]]
            faults = scenarios.plan_injections(scenario, faulty_names, range_us, moments, period_us, rng)  # type: ignore[arg-type]
        injections.append(faults)
        noise_scale[onset_tick:end_tick, trial] = scenarios.NOISY_SCENARIO_SCALE if kind == "noisy" else 1
    return TrialInputs(setpoints, noise_scale, injections)


def _run_batches(
    parameters: ControllerParameters,
    model: Model,
    rig: SimulationRig,
    inputs: TrialInputs,
    rng: np.random.Generator,
    progress: Callable[[float], None],
) -> tuple[LoopTrajectory, _TrialOutcomes]:
    """Run the trials of `inputs` in batches of at most `MAX_BATCH_FRAMES` frames, and concatenate the results."""
    baseline = KalmanBaseline(model, rig)
    tick_count, trial_count = inputs.setpoints.shape
    batch_size = int(np.clip(MAX_BATCH_FRAMES // (tick_count * len(model.description.sensors)), 1, MAX_BATCH_TRIALS))
    batch_count = math.ceil(trial_count / batch_size)
    tick_counter = itertools.count()

    def report_progress() -> None:
        progress(next(tick_counter) / (2 * tick_count * batch_count))

    results = []
    for trials in np.array_split(np.arange(trial_count), batch_count):
        injections = [inputs.injections[trial] for trial in trials]
        batch_inputs = TrialInputs(inputs.setpoints[:, trials], inputs.noise_scale[:, trials], injections)
        results.append(_run_batch(parameters, model, rig, baseline, batch_inputs, rng, report_progress))
    trajectories, outcomes = zip(*results, strict=True)
    return (
        LoopTrajectory(*(np.concatenate(arrays, axis=-1) for arrays in zip(*trajectories, strict=True))),
        _TrialOutcomes(*(np.concatenate(arrays, axis=-1) for arrays in zip(*outcomes, strict=True))),
    )


def _run_batch(
    parameters: ControllerParameters,
    model: Model,
    rig: SimulationRig,
    baseline: KalmanBaseline,
    inputs: TrialInputs,
    rng: np.random.Generator,
    on_tick: Callable[[], None],
) -> tuple[LoopTrajectory, _TrialOutcomes]:
    """Simulate the same plants three times: with fusion, with `baseline` and with the true value as feedback."""
    trial_count = len(inputs.injections)
    seed = rng.integers(1 << 62)

    def simulate_trials(feedback: Feedback, run_inputs: TrialInputs, callback: Callable[[], None]) -> LoopTrajectory:
        plants = rig.create_plants(trial_count, np.random.default_rng(seed))
        return simulate_closed_loop(parameters, plants, feedback, run_inputs, callback)

    fusion = FusionFeedback(model, parameters.config, trial_count)
    # A fault has state (its stuck value and its random generator), so each run gets a copy.
    measured_faults = [instrument_faults(faults) for faults in deepcopy(inputs.injections)]
    trajectory = simulate_trials(fusion, inputs._replace(injections=measured_faults), on_tick)
    kalman_value = simulate_trials(baseline.create_feedback(trial_count), deepcopy(inputs), on_tick).value
    ideal_value = simulate_trials(read_true_value, deepcopy(inputs), lambda: None).value
    weights = fusion.get_history("weight")[compute_hold_ticks(parameters) :]
    weight_deviation = np.abs(weights - model.description.calibration.weights).max(axis=(0, 2))
    recovery = measure_recovery(fusion, inputs, trajectory)
    is_significant, is_isolated = _assess_isolation(parameters, rig, fusion, measured_faults)
    return trajectory, _TrialOutcomes(
        ideal_value, kalman_value, recovery, weight_deviation, is_significant, is_isolated
    )


def _assess_isolation(
    parameters: ControllerParameters,
    rig: SimulationRig,
    fusion: FusionFeedback,
    measured_faults: Sequence[Sequence[FaultInjection]],
) -> tuple[Bools, Bools]:
    """Return, for each trial, whether it had a significant fault, and whether `fusion` flagged each such sensor."""
    scales = compute_error_scales(fusion.model, rig)
    is_flagged = fusion.get_history("fault") > 0
    is_significant = np.zeros(len(measured_faults), bool)
    is_isolated = np.zeros(len(measured_faults), bool)
    for trial, faults in enumerate(measured_faults):
        significant_sensors = find_significant_sensors(faults, scales, get_max_fault_error(parameters))
        is_significant[trial] = bool(significant_sensors)
        is_isolated[trial] = significant_sensors <= find_isolated_sensors(faults, is_flagged[:, trial], fusion.model)
    return is_significant, is_isolated
