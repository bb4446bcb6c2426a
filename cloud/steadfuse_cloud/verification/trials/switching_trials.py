"""Closed-loop trials in which the mode changes as often as it can."""

import numpy as np

from steadfuse.enums import Mode
from steadfuse.recording import Floats
from steadfuse_cloud.verification.simulation.closed_loop import (
    TrialInputs,
    compute_hold_ticks,
    sample_setpoint_steps,
    simulate_closed_loop,
)
from steadfuse_cloud.verification.simulation.plants import LinearPlantBatch
from steadfuse_cloud.verification.trials.loop_metrics import PUBLISHED_GAIN_CHANGE, LoopMetrics
from steadfuse_edge.control.controller_input import ControllerInput
from steadfuse_edge.control.parameters import ControllerParameters

LEVEL_COUNT = 8  # the set-point levels in a trial; modes are switched during all but the first and the last three


def run_switching_trials(parameters: ControllerParameters, trial_count: int, rng: np.random.Generator) -> LoopMetrics:
    """Run trials without sensors, under a worst-case monitor.

    That monitor requests modes faster than the dwell time allows. With each request the estimate's gain changes by up
    to `PUBLISHED_GAIN_CHANGE`, and data is lost at random times.
    """
    hold_ticks = compute_hold_ticks(parameters)
    dwell_ticks = parameters.dwell_ticks
    time_scale_ticks = parameters.to_ticks(parameters.time_scale_s)
    inputs = TrialInputs.from_setpoints(sample_setpoint_steps(parameters, LEVEL_COUNT, trial_count, rng))
    midpoint = np.mean(parameters.config.setpoint_range)
    mean_interval_ticks = np.exp(
        rng.uniform(np.log(0.3 * dwell_ticks), np.log(max(hold_ticks, dwell_ticks)), trial_count)
    )
    requested_mode = np.zeros(trial_count, int)
    gain = np.ones(trial_count)
    outage_ticks = np.zeros(trial_count, int)  # the remaining duration of a data loss

    def read_switching_feedback(tick: int, value: Floats, get_samples: object) -> ControllerInput:
        if not hold_ticks <= tick < (LEVEL_COUNT - 3) * hold_ticks:
            return ControllerInput.from_estimate(value)
        is_switching = rng.random(trial_count) < 1 / mean_interval_ticks
        requested_mode[is_switching] = rng.integers(len(Mode), size=is_switching.sum())
        gain[is_switching] = 1 + PUBLISHED_GAIN_CHANGE * rng.uniform(-1, 1, is_switching.sum())
        is_outage_start = rng.random(trial_count) < 0.2 / hold_ticks
        outage_ticks[:] = np.where(
            is_outage_start, rng.integers(1, 3 * time_scale_ticks, trial_count), outage_ticks - 1
        )
        estimate = np.where(outage_ticks > 0, np.nan, midpoint + gain * (value - midpoint))
        controller_input = ControllerInput.from_estimate(estimate)
        return controller_input._replace(mode=np.maximum(controller_input.mode, requested_mode))

    plants = LinearPlantBatch(parameters, trial_count, rng)
    trajectory = simulate_closed_loop(parameters, plants, read_switching_feedback, inputs)
    return LoopMetrics.from_trajectory(parameters, inputs, trajectory)
