"""Trains and calibrates a network on the training and validation batches of one recording."""

from collections.abc import Callable

import numpy as np

from steadfuse_cloud.fitting.training_data import TrainingData
from steadfuse_cloud.training.batch_generator import BatchGenerator
from steadfuse_cloud.training.calibration import calibrate_network
from steadfuse_cloud.training.control_loss import ControlLoss
from steadfuse_cloud.training.network import FusionNetwork
from steadfuse_cloud.training.trainer import Hyperparameters, fit_network
from steadfuse_edge.model import Calibration


class TrainingRun:
    def __init__(self, data: TrainingData, hyperparameters: Hyperparameters, seed: int) -> None:
        self.data = data
        self.hyperparameters = hyperparameters
        self._training_rng, self._calibration_rng = np.random.default_rng(seed).spawn(2)
        self._stream_count = int(
            np.clip(hyperparameters.stream_count * (4 / len(data.sensors)) ** 0.5, 4, hyperparameters.stream_count)
        )
        self._validation_batches = BatchGenerator(
            data, range(data.holdout_start, data.tick_count), hyperparameters.stream_ticks, self._stream_count
        )

    def train_network(
        self,
        network: FusionNetwork,
        token_count: float,
        max_duration_s: float,
        progress: Callable[[float], None],
        control_loss: ControlLoss | None,
    ) -> float:
        """Train on `token_count` tokens or for `max_duration_s`, whichever ends first. Return the tokens per second."""
        data = self.data
        hyperparameters = self.hyperparameters
        training_batches = BatchGenerator(
            data, range(data.holdout_start), hyperparameters.stream_ticks, self._stream_count
        )
        step_count = int(token_count / (self._stream_count * len(data.sensors) * hyperparameters.unroll_ticks))
        return fit_network(
            network,
            training_batches,
            self._validation_batches,
            hyperparameters,
            step_count,
            max_duration_s,
            self._training_rng,
            progress,
            control_loss,
        )

    def compute_calibration(self, network: FusionNetwork, tick_count: float) -> Calibration:
        batch_count = int(tick_count // (self._stream_count * self._validation_batches.stream_ticks)) + 1
        batches = (self._validation_batches.sample_batch(self._calibration_rng) for _ in range(batch_count))
        return calibrate_network(network, batches, self.hyperparameters.unroll_ticks, self.data.period_us)
