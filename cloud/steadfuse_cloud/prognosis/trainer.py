"""The optimisation loop of one member of the ensemble."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from steadfuse.recording import Floats
from steadfuse_cloud.prognosis.batch_generator import AugmentationSettings, WindowDataset
from steadfuse_cloud.prognosis.domain_alignment import DomainLoss
from steadfuse_cloud.prognosis.losses import HeadTargets, JointLoss
from steadfuse_cloud.prognosis.network import HedlfNetwork, HedlfOutputs
from steadfuse_edge.prognosis.cycle_windows import Windows
from steadfuse_edge.prognosis.model import PrognosisArchitecture


class PrognosisHyperparameters(NamedTuple):
    member_count: int = 6
    step_count: int = 900  # of each member
    batch_size: int = 128
    learning_rate: float = 6e-3
    weight_decay: float = 0.3
    overestimate_weight: float = 1.5  # the loss weight of an overestimated life, relative to an underestimate
    coverage: float = 0.9
    alignment_weight: float = 0.3  # λ, the final strength of the domain classifier's reversed gradient
    architecture: PrognosisArchitecture = PrognosisArchitecture()
    augmentation: AugmentationSettings = AugmentationSettings()


def select_hyperparameters(is_vibration: bool, is_adapting: bool) -> PrognosisHyperparameters:
    if is_vibration:
        return PrognosisHyperparameters(member_count=4, step_count=200, batch_size=64)
    if is_adapting:
        # Another fleet ages at another rate, so the network must depend less on age.
        return PrognosisHyperparameters(augmentation=AugmentationSettings(log_speed_sigma=0.3, late_start_fraction=0.4))
    return PrognosisHyperparameters()


class MemberTrainer:
    """One network and its losses. Trainers are created in sequence from torch's seed, and then run concurrently."""

    def __init__(self, hyperparameters: PrognosisHyperparameters, example: Windows, class_count: int) -> None:
        self.network = HedlfNetwork(hyperparameters.architecture, example.readings.shape[1:], class_count)
        self._hyperparameters = hyperparameters
        self._joint_loss = JointLoss(hyperparameters.overestimate_weight, hyperparameters.coverage)
        self._domain_loss = DomainLoss(hyperparameters.architecture.width)

    def fit(
        self,
        dataset: WindowDataset,
        sampling_weights: Floats,
        adaptation_dataset: WindowDataset | None,
        time_limit_s: float,
        rng: np.random.Generator,
        progress: Callable[[float], None],
    ) -> bool:
        """Take `step_count` steps, or fewer if they would exceed `time_limit_s`. Return whether all were taken."""
        hyperparameters = self._hyperparameters
        parameters = list(nn.ModuleList([self.network, self._joint_loss, self._domain_loss]).parameters())
        parameter_groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": hyperparameters.weight_decay},
            {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0},
        ]
        optimiser = torch.optim.AdamW(parameter_groups, betas=(0.9, 0.98), fused=True)
        cumulative_weights = sampling_weights.cumsum()
        start_s = time.monotonic()
        step = 0
        done_fraction = 0.0
        is_time_limited = False
        while done_fraction < 1:
            step += 1
            step_fraction = step / hyperparameters.step_count
            # The time fraction starts below 0, so that a slow first step does not change the result.
            time_fraction = 1.1 * (time.monotonic() - start_s) / time_limit_s - 0.1
            done_fraction = min(max(step_fraction, time_fraction), 1)
            is_time_limited = is_time_limited or time_fraction > step_fraction
            draws = rng.random(hyperparameters.batch_size) * cumulative_weights[-1]
            windows, targets = dataset.sample_augmented(cumulative_weights.searchsorted(draws, "right"), rng)
            optimiser.zero_grad()
            self._compute_loss(windows, targets, adaptation_dataset, done_fraction, rng).backward()
            if nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True).isfinite():
                for group in optimiser.param_groups:
                    group["lr"] = hyperparameters.learning_rate * min(step / 30, 1.01 - done_fraction)
                optimiser.step()
            progress(done_fraction)
        return not is_time_limited

    def _compute_loss(
        self,
        windows: Windows,
        targets: HeadTargets,
        adaptation_dataset: WindowDataset | None,
        done_fraction: float,
        rng: np.random.Generator,
    ) -> torch.Tensor:
        targets = HeadTargets(*(torch.from_numpy(target).float() for target in targets))
        if adaptation_dataset is None:
            return self._joint_loss(self.network(*map(torch.from_numpy, windows)), targets)
        batch_size = len(targets.life)
        adaptation_indexes = rng.integers(len(adaptation_dataset.units), size=batch_size // 2)
        adaptation_windows, _ = adaptation_dataset.sample_augmented(adaptation_indexes, rng)
        inputs = (torch.from_numpy(np.concatenate(pair)) for pair in zip(windows, adaptation_windows, strict=True))
        split_outputs = (output.split(batch_size) for output in self.network(*inputs))
        labelled_outputs, adaptation_outputs = (HedlfOutputs(*fields) for fields in zip(*split_outputs, strict=True))
        strength = self._hyperparameters.alignment_weight * math.tanh(5 * done_fraction)
        joint_loss = self._joint_loss(labelled_outputs, targets)
        return joint_loss + self._domain_loss(labelled_outputs, adaptation_outputs, strength)
