"""Trains a fusion model on a healthy recording."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import safetensors.torch
import torch
from threadpoolctl import threadpool_limits

from steadfuse.config.controller import ControllerConfig
from steadfuse.config.sensors import SensorConfig
from steadfuse.errors import SteadfuseError
from steadfuse.recording import Recording
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.evaluation.holdout_metrics import HoldoutMetrics, compute_holdout_metrics
from steadfuse_cloud.fitting.training_data import TrainingData, prepare_training_data
from steadfuse_cloud.onnx_export import export_fusion_network
from steadfuse_cloud.retraining.archive import attach_archive, sample_initial_archive
from steadfuse_cloud.training.control_loss import ControlLoss
from steadfuse_cloud.training.network import PRESETS, FusionNetwork
from steadfuse_cloud.training.trainer import HYPERPARAMETER_PRESETS
from steadfuse_cloud.training.training_run import TrainingRun
from steadfuse_edge.model import Model, ModelDescription, Precision

TOKENS_PER_READING = 1000  # Each sensor's tick is used this often, with different faults each time.
TOKEN_COUNT_RANGE = (3e6, 38e6)  # minimum and maximum
# Each preset gets the faster precision. The accuracy is the same.
DEFAULT_PRECISIONS: dict[str, Precision] = {"default": "fp32", "paper": "int8"}
MAX_CALIBRATION_TICKS = 150_000


class TrainingResult(NamedTuple):
    model: Model
    metrics: HoldoutMetrics


def train(
    recording: Recording,
    *,
    period: float | None = None,
    reference: str | None = None,
    estimate: str | None = None,
    sensors: Mapping[str, SensorConfig] | None = None,
    controller: ControllerConfig | None = None,
    preset: Literal["default", "paper"] = "default",
    precision: Precision | None = None,
    minutes: float = 4.0,
    seed: int = 0,
    progress: Callable[[float], None] = lambda _: None,
) -> TrainingResult:
    """Train a model on a healthy recording, and measure it on the recording's held-out end.

    Args:

    recording: The signals of a plant without faults.
    period: The length of a tick in seconds. By default it is chosen from the sampling intervals.
    reference: A column to estimate that is available only during training.
    estimate: A sensor to estimate. This excludes `reference`.
    sensors: The configuration of individual sensors, by name.
    controller: A control loop. The cost of the estimate's error in that loop is added to the loss.
    preset: The network's architecture and hyperparameters.
    precision: The precision of the exported network. The default depends on `preset`.
    minutes: The time limit for training the network.
    seed: The random seed. It determines the model if training ends before the time limit.
    progress: A callback that receives the completed fraction, from 0 to 1.
    """
    if controller and reference is None and estimate is None:
        raise SteadfuseError("the config has a [controller], which needs an estimate: give --estimate or --reference")
    # The operations are too small to parallelise, and the second core prepares the batches.
    with threadpool_limits(1):
        data = prepare_training_data(recording, period, reference, estimate, sensors or {})
        if all(sensor.is_input for sensor in data.sensors):
            raise SteadfuseError("every column is marked as an input, so there is no sensor to watch")
        control_loss = (
            ControlLoss(controller, data.period_us / SECOND_US, HYPERPARAMETER_PRESETS[preset].unroll_ticks)
            if controller
            else None
        )
        model, training_fraction = _train_model(
            data, preset, precision or DEFAULT_PRECISIONS[preset], 60 * minutes, seed, progress, control_loss
        )
        holdout_model = replace(model, tables=replace(data.tables, coefficients=data.early_coefficients))
        metrics = compute_holdout_metrics(holdout_model, data, training_fraction, np.random.default_rng(seed))
        return TrainingResult(attach_archive(model, sample_initial_archive(data)), metrics)


def _train_model(
    data: TrainingData,
    preset: str,
    precision: Precision,
    max_duration_s: float,
    seed: int,
    progress: Callable[[float], None],
    control_loss: ControlLoss | None,
) -> tuple[Model, float]:
    """Return the model, and the fraction of the training steps that `max_duration_s` allowed."""
    torch.manual_seed(seed)
    sensor_count = len(data.sensors)
    architecture = PRESETS[preset]
    network = FusionNetwork(sensor_count, architecture)
    training_run = TrainingRun(data, HYPERPARAMETER_PRESETS[preset], seed)
    token_count = float(np.clip(TOKENS_PER_READING * data.tick_count * sensor_count, *TOKEN_COUNT_RANGE))
    tokens_per_s = training_run.train_network(network, token_count, max_duration_s, progress, control_loss)
    # Calibration gets at most a tenth of the time limit.
    calibration = training_run.compute_calibration(
        network, np.clip(0.1 * max_duration_s * tokens_per_s / sensor_count, 1, MAX_CALIBRATION_TICKS)
    )
    description = ModelDescription(
        period_us=data.period_us,
        sensors=data.sensors,
        target=data.target,
        architecture=architecture,
        calibration=calibration,
        precision=precision,
    )
    graph = export_fusion_network(network, sensor_count, precision)
    weights = safetensors.torch.save(network.state_dict())
    return Model(description, data.tables, data.mixture, graph, weights), min(
        tokens_per_s * max_duration_s / token_count, 1
    )
