"""Runs the analyses and trials of `steadfuse verify` on one loop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from steadfuse.errors import SteadfuseError
from steadfuse.recording import Floats, Recording
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.verification.linear.certificate import SwitchingAnalysis, analyse_switching
from steadfuse_cloud.verification.linear.margins import FrequencyResponse, StabilityMargins, compute_margins
from steadfuse_cloud.verification.linear.step_response import StepResponse, compute_step_response
from steadfuse_cloud.verification.linear.tuning import propose_gains
from steadfuse_cloud.verification.simulation.plants import PumpRig, SimulationRig
from steadfuse_cloud.verification.simulation.sensor_model import RecordedSensorRig
from steadfuse_cloud.verification.trials.estimator_response import EstimatorResponses, measure_estimator_responses
from steadfuse_cloud.verification.trials.fault_trials import FaultTrialResults, run_fault_trials
from steadfuse_cloud.verification.trials.loop_metrics import PUBLISHED_GAIN_CHANGE, LoopMetrics
from steadfuse_cloud.verification.trials.switching_trials import run_switching_trials
from steadfuse_edge.control.controller_input import ControllerInputReader
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_edge.model import Model

TRAINED_RANGE_SIGMAS = 2.0  # standard deviations about the estimate's mean in training
MAX_TIME_SCALE_TICKS = 2000  # a trial lasts about forty time scales


class SmallGainAnalysis(NamedTuple):
    """Δ is the estimate's response to the true value, minus 1. Each key is a set of absent sensors."""

    loop_gains: dict[tuple[str, ...], float]  # ‖Δ·T‖∞ in the worst mode
    gain_changes: dict[tuple[str, ...], float]  # from the response with all sensors, within the loop's bandwidth
    measured_responses: EstimatorResponses | None  # without a rig, Δ is taken to be the published gain change


@dataclass(frozen=True)
class Verification:
    parameters: ControllerParameters
    has_proposed_gains: bool
    trial_setpoint_range: tuple[float, float]  # of the trials' set points
    omega: Floats  # in rad/s, for the margins' responses
    margins: list[StabilityMargins]  # for each mode
    step_responses: list[StepResponse]
    switching: SwitchingAnalysis
    # The remaining fields are None for an unstable loop.
    small_gain: SmallGainAnalysis | None = None
    switching_trials: LoopMetrics | None = None
    fault_trials: FaultTrialResults | None = None


def verify_loop(
    parameters: ControllerParameters,
    model: Model | None = None,
    sensors: Recording | SimulationRig | None = None,
    *,
    trial_count: int = 500,
    seed: int = 0,
    progress: Callable[[float], None] = lambda _: None,
) -> Verification:
    """Analyse the loop, and run `trial_count` trials of each kind. Propose gains if `parameters` has none.

    Fault trials need `model` and its `sensors`: either a healthy recording or a simulation rig.
    """
    has_proposed_gains = parameters.config.gains is None
    if has_proposed_gains:
        parameters = propose_gains(parameters)
    trial_parameters = _restrict_setpoint_range(parameters, model) if trial_count else parameters
    rig = _create_rig(trial_parameters, model, sensors) if trial_count else None
    response = FrequencyResponse(parameters)
    margins = [compute_margins(parameters, response, gains) for gains in parameters.gains]
    verification = Verification(
        parameters=parameters,
        has_proposed_gains=has_proposed_gains,
        trial_setpoint_range=trial_parameters.config.setpoint_range,
        omega=response.omega,
        margins=margins,
        step_responses=[compute_step_response(parameters, gains) for gains in parameters.gains],
        switching=analyse_switching(parameters),
    )
    if any(mode_margins.spectral_radius >= 1 for mode_margins in margins):
        return verification
    if trial_count and (time_scale_ticks := parameters.to_ticks(parameters.time_scale_s)) > MAX_TIME_SCALE_TICKS:
        raise SteadfuseError(
            f"the plant takes {time_scale_ticks:,} ticks to respond, and trials allow {MAX_TIME_SCALE_TICKS:,}: "
            "train with a longer --period, or give --trials 0"
        )
    response_rng, switching_rng, fault_rng = np.random.default_rng(seed).spawn(3)
    switching_trials = run_switching_trials(trial_parameters, trial_count, switching_rng) if trial_count else None
    closed_loop_gain = np.abs([mode_margins.closed_loop for mode_margins in margins]).max(axis=0)
    if model is None or rig is None:
        small_gain = SmallGainAnalysis({(): PUBLISHED_GAIN_CHANGE * float(closed_loop_gain.max())}, {}, None)
        return replace(verification, small_gain=small_gain, switching_trials=switching_trials)
    max_omega = response.omega[closed_loop_gain >= 0.2].max()
    measured = measure_estimator_responses(trial_parameters, model, rig, max_omega, response_rng)
    fault_trials = run_fault_trials(trial_parameters, model, rig, trial_count, fault_rng, progress)
    small_gain = _analyse_small_gain(measured, response.omega, closed_loop_gain)
    return replace(verification, small_gain=small_gain, switching_trials=switching_trials, fault_trials=fault_trials)


def _restrict_setpoint_range(parameters: ControllerParameters, model: Model | None) -> ControllerParameters:
    """Keep only the set points that the output can hold and that training covered. The allowed range may be wider."""
    config = parameters.config
    plant = parameters.plant
    operating_point = parameters.operating_point
    ranges = {"setpoint_range is": config.setpoint_range}
    if model and (target := model.description.target):
        ranges["the model was trained on"] = (
            target.mean - TRAINED_RANGE_SIGMAS * target.scale,
            target.mean + TRAINED_RANGE_SIGMAS * target.scale,
        )
        operating_point = plant.rest or (operating_point[0], target.mean)
    if not plant.integrating:
        first, second = (
            operating_point[1] + 0.9 * plant.gain * (output - operating_point[0]) for output in config.output_range
        )
        ranges["the output reaches"] = min(first, second), max(first, second)
    low = max(low for low, _ in ranges.values())
    high = min(high for _, high in ranges.values())
    if low >= high:
        range_text = ", ".join(f"{name} {low:.4g} to {high:.4g}" for name, (low, high) in ranges.items())
        raise SteadfuseError(f"no set point is left to try: {range_text}")
    overrides = {"setpoint_range": (low, high), "plant": plant.model_copy(update={"rest": operating_point})}
    return ControllerParameters(config.model_copy(update=overrides), parameters.period_s)


def _create_rig(
    parameters: ControllerParameters, model: Model | None, sensors: Recording | SimulationRig | None
) -> SimulationRig | None:
    if model is None:
        if sensors:
            raise SteadfuseError("fault trials need the model: give --model, or `model` in the config")
        return None
    ControllerInputReader(model, parameters.config)  # raises an error if no controller can use the model
    if sensors:
        return RecordedSensorRig(parameters, model, sensors) if isinstance(sensors, dict) else sensors
    if parameters.plant.simulator is None:
        return None
    rig = PumpRig()
    if (
        rig.healthy_recording.keys() != set(model.description.sensor_names)
        or model.description.period_us != SECOND_US // 10
    ):
        raise SteadfuseError('the config has simulator = "pump", but the model is not one of that pump')
    return rig


def _analyse_small_gain(measured: EstimatorResponses, omega: Floats, closed_loop_gain: Floats) -> SmallGainAnalysis:
    """Δ is held at its last measured value beyond the measured frequencies, where the loop's gain is negligible."""
    is_in_band = measured.omega <= max(omega[closed_loop_gain >= 0.5**0.5].max(), measured.omega[0])
    loop_gains = {}
    gain_changes = {}
    for absent_names, response in measured.by_absent_sensors.items():
        loop_gains[absent_names] = float(
            (np.interp(omega, measured.omega, np.abs(response - 1)) * closed_loop_gain).max()
        )
        gain_changes[absent_names] = float(np.abs(response / measured.by_absent_sensors[()] - 1)[is_in_band].max())
    return SmallGainAnalysis(loop_gains, gain_changes, measured)
