"""Metrics of closed-loop trials: boundedness, dwell-time violations and mean step responses."""

from typing import NamedTuple

import numpy as np

from steadfuse.enums import FeedbackSource, Mode
from steadfuse.recording import Bools
from steadfuse_cloud.verification.linear.step_response import StepResponse
from steadfuse_cloud.verification.simulation.closed_loop import LoopTrajectory, TrialInputs, compute_hold_ticks
from steadfuse_edge.control.parameters import ControllerParameters

MAX_EXCURSION_FRACTION = 0.5  # of the set-point range: how far outside that range a bounded trial may go
MAX_FINAL_ERROR_FRACTION = 0.1  # of the set-point range: the RMS error with which a bounded trial may end
PUBLISHED_GAIN_CHANGE = 0.15
PUBLISHED_WEIGHT_DEVIATION = 0.4
MIN_STEP_COUNT = 5


class LoopMetrics(NamedTuple):
    trial_count: int
    switch_count: int
    unbounded_count: int  # trials
    dwell_violation_count: int  # switches within the dwell time, other than those for lost data
    data_loss_switch_count: int  # switches within the dwell time for lost data
    fallback_count: int  # trials in which the loop was opened at some time

    @classmethod
    def from_trajectory(
        cls, parameters: ControllerParameters, inputs: TrialInputs, trajectory: LoopTrajectory
    ) -> "LoopMetrics":
        switch_plants, switch_ticks = np.nonzero(np.diff(trajectory.mode, axis=0).T)
        is_early = (np.diff(switch_ticks) < parameters.dwell_ticks) & (np.diff(switch_plants) == 0)
        is_safe_on_data_loss = trajectory.is_data_lost & (trajectory.mode == Mode.SAFE.code)
        is_data_loss_switch = is_safe_on_data_loss[switch_ticks[1:] + 1, switch_plants[1:]]
        has_fallback = (trajectory.basis[compute_hold_ticks(parameters) :] > FeedbackSource.REBUILT.code).any(axis=0)
        return cls(
            trial_count=trajectory.value.shape[1],
            switch_count=len(switch_ticks),
            unbounded_count=int(find_unbounded_trials(parameters, inputs, trajectory).sum()),
            dwell_violation_count=int((is_early & ~is_data_loss_switch).sum()),
            data_loss_switch_count=int((is_early & is_data_loss_switch).sum()),
            fallback_count=int(has_fallback.sum()),
        )


def find_unbounded_trials(parameters: ControllerParameters, inputs: TrialInputs, trajectory: LoopTrajectory) -> Bools:
    """Return, for each trial, whether it left its bounds or did not return to its set point."""
    low, high = parameters.config.setpoint_range
    # The fallback output moves the plant deliberately. An integrating plant keeps moving for the whole of an outage.
    fallback_excursion = abs(parameters.effective_gain * (parameters.config.fallback - parameters.operating_point[0]))
    if parameters.plant.integrating:
        fallback_excursion *= 1 + max(5, 100 * parameters.period_s / parameters.time_scale_s)
    max_distance = (0.5 + MAX_EXCURSION_FRACTION) * (high - low) + fallback_excursion
    is_within_bounds = (np.abs(trajectory.value - (low + high) / 2) <= max_distance).all(axis=0)
    final_errors = (trajectory.value - inputs.setpoints)[-compute_hold_ticks(parameters) // 4 :]
    has_settled = np.sqrt(np.mean(final_errors**2, axis=0)) <= MAX_FINAL_ERROR_FRACTION * (high - low)
    return ~(is_within_bounds & has_settled)


def average_step_responses(
    parameters: ControllerParameters, inputs: TrialInputs, trajectory: LoopTrajectory
) -> dict[str, tuple[int, StepResponse]]:
    """Return the count and the mean response of each group of set-point steps that has `MIN_STEP_COUNT`.

    "before" is each trial's first step, "after" is its last, and "during" is every step wholly outside nominal mode.
    """
    hold_ticks = compute_hold_ticks(parameters)
    trial_count = trajectory.value.shape[1]
    values = trajectory.value.reshape(-1, hold_ticks, trial_count)[1:].swapaxes(1, 2)
    modes = trajectory.mode.reshape(-1, hold_ticks, trial_count)[1:].swapaxes(1, 2)
    levels = inputs.setpoints[::hold_ticks]
    step_sizes = np.diff(levels, axis=0)
    step_indexes = np.arange(len(values))[:, None] + np.zeros(trial_count)
    masks = {"before": step_indexes == 0, "during": (modes > 0).all(axis=-1), "after": step_indexes == len(values) - 1}
    responses = {}
    for name, mask in masks.items():
        if mask.sum() >= MIN_STEP_COUNT:
            changes = values[mask] - levels[:-1][mask][:, None]
            response = step_sizes[mask] @ changes / np.square(step_sizes[mask]).sum()
            responses[name] = int(mask.sum()), StepResponse.from_response(response, parameters.period_s)
    return responses
