"""Runs the optimisation loop of the fusion network."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from steadfuse_cloud.training.batch_generator import BatchGenerator, TrainingBatch
from steadfuse_cloud.training.control_loss import ControlLoss
from steadfuse_cloud.training.losses import TensorBatch, compute_class_weights, compute_joint_loss
from steadfuse_cloud.training.network import FusionNetwork, FusionOutputs

MAX_VALIDATION_FRACTION = 0.1  # of the training time


class Hyperparameters(NamedTuple):
    learning_rate: float
    weight_decay: float
    class_balance: float  # 1 gives the published class weights, and 0 gives equal ones.
    stream_count: int  # per batch, for four sensors
    stream_ticks: int  # per stream
    unroll_ticks: int  # length of truncated backpropagation through time
    epoch_count: int
    has_muon: bool = False  # The matrices are optimised by Muon instead of Adam.
    is_fine_tuning: bool = False  # The network has been trained before, and keeps its input scaling.


HYPERPARAMETER_PRESETS = {
    "default": Hyperparameters(
        learning_rate=6e-3,
        weight_decay=1e-5,
        class_balance=0.25,
        stream_count=32,
        stream_ticks=768,
        unroll_ticks=64,
        epoch_count=12,
        has_muon=True,
    ),
    "paper": Hyperparameters(
        learning_rate=1e-3,
        weight_decay=1e-5,
        class_balance=0.25,
        stream_count=8,
        stream_ticks=400,
        unroll_ticks=16,
        epoch_count=12,
    ),
}


def iterate_forward_passes(
    network: FusionNetwork, training_batch: TrainingBatch, unroll_ticks: int
) -> Iterator[tuple[FusionOutputs, TensorBatch]]:
    """Yield the outputs and inputs for each `unroll_ticks` of `training_batch`, carrying the recurrent state along."""
    recurrent_state = network.create_state(training_batch.features.shape[1])
    for parts in zip(*(torch.from_numpy(array).split(unroll_ticks) for array in training_batch), strict=True):
        batch = TensorBatch(*parts)
        outputs = network(batch.features, batch.context, recurrent_state)
        recurrent_state = outputs.next_memory.detach()
        yield outputs, batch


def fit_network(
    network: FusionNetwork,
    training_batches: BatchGenerator,
    validation_batches: BatchGenerator,
    hyperparameters: Hyperparameters,
    step_count: int,
    max_duration_s: float,
    rng: np.random.Generator,
    progress: Callable[[float], None],
    control_loss: ControlLoss | None = None,
) -> float:
    """Train for `step_count` steps or `max_duration_s`, whichever ends first, and return the tokens per second.

    `network` is left with the weights of the epoch that had the lowest validation loss.
    """
    validation_batch = validation_batches.sample_batch(rng)
    class_weights = compute_class_weights(torch.from_numpy(validation_batch.labels), hyperparameters.class_balance)
    if not hyperparameters.is_fine_tuning:
        network.fit_input_scaling(torch.from_numpy(validation_batch.features))
    optimisers = _create_optimisers(network, hyperparameters)
    best_loss = math.inf
    epoch = 0
    best_weights = copy.deepcopy(network.state_dict())
    start_s = time.monotonic()
    validation_s = 0.0
    for step, (outputs, batch) in enumerate(
        _iterate_training_passes(network, training_batches, hyperparameters, rng), start=1
    ):
        done_fraction = min(max(step / step_count, (time.monotonic() - start_s) / max_duration_s), 1)
        network.zero_grad()
        compute_joint_loss(outputs, batch, class_weights, control_loss).backward()
        if torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5).isfinite():
            for optimiser in optimisers:
                optimiser.param_groups[0]["lr"] = hyperparameters.learning_rate * min(
                    step / 30, 1, 0.01 + 1.6 * (1 - done_fraction)
                )
                optimiser.step()
        progress(done_fraction)
        # Under a short time limit, validating a large network would leave no time for training.
        is_validation_skipped = (
            step / step_count < done_fraction < 1
            and validation_s > MAX_VALIDATION_FRACTION * done_fraction * max_duration_s
        )
        if int(done_fraction * hyperparameters.epoch_count) > epoch and not is_validation_skipped:
            epoch = epoch + 1
            validation_start_s = time.monotonic()
            network.eval()
            with torch.no_grad():
                loss = sum(
                    float(compute_joint_loss(*pair, class_weights, control_loss))
                    for pair in iterate_forward_passes(network, validation_batch, hyperparameters.unroll_ticks)
                )
            network.train()
            validation_s += time.monotonic() - validation_start_s
            if loss < best_loss:
                best_loss = loss
                best_weights = copy.deepcopy(network.state_dict())
        if done_fraction == 1:
            break
    network.load_state_dict(best_weights)
    network.eval()
    return step * batch.labels.numel() / (time.monotonic() - start_s)


def _create_optimisers(network: FusionNetwork, hyperparameters: Hyperparameters) -> list[torch.optim.Optimizer]:
    matrices = [
        parameter
        for parameter in network.parameters()
        if hyperparameters.has_muon and parameter.ndim == 2 and min(parameter.shape) >= 16
    ]
    other_parameters = [
        parameter for parameter in network.parameters() if not any(parameter is matrix for matrix in matrices)
    ]
    adam = torch.optim.Adam(other_parameters, betas=(0.9, 0.98), weight_decay=hyperparameters.weight_decay, fused=True)
    return [adam, torch.optim.Muon(matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw")] if matrices else [adam]


def _iterate_training_passes(
    network: FusionNetwork, training_batches: BatchGenerator, hyperparameters: Hyperparameters, rng: np.random.Generator
) -> Iterator[tuple[FusionOutputs, TensorBatch]]:
    """Yield forward passes indefinitely. A thread prepares each batch while the previous one is used."""
    data = training_batches.data
    samples_per_token = sum(len(signal.time) for signal in data.recording.values()) / data.frames[..., 0].size
    # Faults are injected into the raw samples, which for fast sensors costs more than the training step. Such batches
    # are therefore reused later.
    repeat_count = min(int(samples_per_token // 16), 4)
    recent_batches: deque[TrainingBatch] = deque(maxlen=4 * repeat_count + 1)
    with ThreadPoolExecutor(1) as pool:
        next_batch = pool.submit(training_batches.sample_batch, rng)
        while True:
            recent_batches.append(next_batch.result())
            next_batch = pool.submit(training_batches.sample_batch, rng)
            for batch in list(recent_batches)[::-4]:
                yield from iterate_forward_passes(network, batch, hyperparameters.unroll_ticks)
