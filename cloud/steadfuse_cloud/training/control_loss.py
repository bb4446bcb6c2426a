"""Computes `L_control`: the tracking error and control effort that the estimate's error causes in the loop."""

import numpy as np
import torch
from scipy.linalg import toeplitz
from torch import Tensor

from steadfuse.config.controller import ControllerConfig, PlantModel
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_edge.control.state_space import build_closed_loop, check_stability

EFFORT_WEIGHT = 0.1
TRACKING_WEIGHT = 1.0


class ControlLoss:
    """The loop is linear, so unrolling it is one convolution with its impulse response."""

    def __init__(self, config: ControllerConfig, period_s: float, tick_count: int) -> None:
        parameters = _complete_parameters(ControllerParameters(config, period_s))
        check_stability(parameters)
        value, output = build_closed_loop(parameters, parameters.gains[0]).simulate_response(np.eye(1, tick_count)[0]).T
        # Effort is scaled by the plant's gain, so that the output's unit does not matter.
        responses = [
            toeplitz(response, np.zeros(tick_count)) for response in (value, parameters.effective_gain * output)
        ]
        self.response_matrices = torch.tensor(np.array(responses), dtype=torch.float32)

    def __call__(self, error: Tensor) -> Tensor:
        """Return the cost at each tick for the estimate's `error` (tick, stream)."""
        tracking, effort = self.response_matrices[:, : len(error), : len(error)] @ error
        return TRACKING_WEIGHT * tracking**2 + EFFORT_WEIGHT * effort**2


def _complete_parameters(parameters: ControllerParameters) -> ControllerParameters:
    from steadfuse_cloud.verification.linear.tuning import propose_gains  # The import takes seconds.

    config = parameters.config
    if config.plant is not None:
        return parameters if config.gains else propose_gains(parameters)
    # Without a plant model, assume the first-order lag that these gains would cancel.
    plant = PlantModel(gain=1 / (parameters.gains[0].ki * parameters.time_scale_s), lag=parameters.time_scale_s)
    return ControllerParameters(config.model_copy(update={"plant": plant}), parameters.period_s)
