import numpy as np
import pytest
import torch

from steadfuse.config.loader import load_config
from steadfuse_cloud.training.control_loss import ControlLoss
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_edge.control.state_space import build_closed_loop
from steadfuse_services.demo.tour import DEMO_CONFIG_FILE

CONTROLLER_CONFIG = load_config(DEMO_CONFIG_FILE).controller


def test_control_loss_equals_simulated_loop_cost():
    error = np.random.default_rng(0).normal(size=30)
    parameters = ControllerParameters(CONTROLLER_CONFIG, 0.1)
    value, output = build_closed_loop(parameters, parameters.gains[0]).simulate_response(error).T
    cost = ControlLoss(CONTROLLER_CONFIG, 0.1, 64)(torch.tensor(error, dtype=torch.float32)[:, None])
    assert cost[:, 0].numpy() == pytest.approx(value**2 + 0.1 * output**2, abs=1e-5)


@pytest.mark.parametrize("config", [CONTROLLER_CONFIG, CONTROLLER_CONFIG.model_copy(update={"plant": None})])
def test_control_loss_penalises_offset_more_than_jitter(config):
    offset, jitter = ControlLoss(config, 0.1, 64)(torch.tensor([[1.0, (-1) ** tick] for tick in range(64)])).mean(0)
    assert offset > 3 * jitter
