"""Builds a candidate model from new tables and the current or a fine-tuned network."""

from collections.abc import Callable
from dataclasses import replace

import safetensors.torch
import torch

from steadfuse.config.controller import ControllerConfig
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.fitting.training_data import TrainingData
from steadfuse_cloud.onnx_export import export_fusion_network
from steadfuse_cloud.training.control_loss import ControlLoss
from steadfuse_cloud.training.network import PRESETS, FusionNetwork
from steadfuse_cloud.training.trainer import HYPERPARAMETER_PRESETS
from steadfuse_cloud.training.training_run import TrainingRun
from steadfuse_edge.model import Model

TUNING_TOKEN_COUNT = 2e6
CALIBRATION_TICKS = 100_000
SHORT_CALIBRATION_TICKS = 20_000
LEARNING_RATE_DIVISOR = 20  # relative to the initial training


def replace_tables(model: Model, data: TrainingData) -> Model:
    return replace(model, tables=data.tables, mixture=data.mixture)


def build_candidate(
    model: Model,
    data: TrainingData,
    max_tuning_s: float,
    seed: int,
    controller: ControllerConfig | None,
    progress: Callable[[float], None],
) -> Model:
    """Return `model` with the tables of `data`. If `max_tuning_s` is 0, the network is unchanged."""
    torch.manual_seed(seed)
    sensor_count = len(data.sensors)
    architecture = model.description.architecture
    hyperparameters = HYPERPARAMETER_PRESETS["paper" if architecture == PRESETS["paper"] else "default"]
    hyperparameters = hyperparameters._replace(
        learning_rate=hyperparameters.learning_rate / LEARNING_RATE_DIVISOR, epoch_count=3, is_fine_tuning=True
    )
    network = FusionNetwork(sensor_count, architecture)
    training_run = TrainingRun(data, hyperparameters, seed)
    network.load_state_dict(safetensors.torch.load(model.weights))
    if max_tuning_s:
        control_loss = (
            ControlLoss(controller, data.period_us / SECOND_US, hyperparameters.unroll_ticks) if controller else None
        )
        training_run.train_network(network, TUNING_TOKEN_COUNT, max_tuning_s, progress, control_loss)
        graph = export_fusion_network(network, sensor_count, model.description.precision)
        model = replace(model, graph=graph, weights=safetensors.torch.save(network.state_dict()))
        calibration = training_run.compute_calibration(network, CALIBRATION_TICKS)
    else:
        # The network's inputs are normalised by the tables' own errors, so its thresholds remain valid.
        unchanged_fields = model.description.calibration.model_dump(
            include={"thresholds", "extended_on_delay_ticks"}, by_alias=False
        )
        calibration = training_run.compute_calibration(network.eval(), SHORT_CALIBRATION_TICKS).model_copy(
            update=unchanged_fields
        )
    description = model.description.model_copy(update={"calibration": calibration})
    return replace(replace_tables(model, data), description=description)
