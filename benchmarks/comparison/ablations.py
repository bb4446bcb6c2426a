"""Defines the ablations, each of which removes one part of the method."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
from sklearn.neighbors import NearestNeighbors
from torch import Tensor

from steadfuse_cloud.training.batch_generator import BatchGenerator, TrainingBatch
from steadfuse_cloud.training.network import PRESETS, FusionNetwork, FusionOutputs
from steadfuse_cloud.training.trainer import HYPERPARAMETER_PRESETS
from steadfuse_edge.fusion.features import SINGLE_ESTIMATE

FIXED_BATCH_COUNT = 4


class EqualWeights(FusionNetwork):
    """Estimates the mean of the trusted sensors' single estimates."""

    def forward(self, features: Tensor, context: Tensor, memory: Tensor) -> FusionOutputs:
        outputs = super().forward(features, context, memory)
        is_trusted = (outputs.weights > 1e-9).float()
        weights = is_trusted / is_trusted.sum(-1, keepdim=True)
        return outputs._replace(weights=weights, estimate=(weights * context[..., SINGLE_ESTIMATE]).sum(-1))


class FixedFaults(BatchGenerator):
    """Reuses one fixed set of faults, as a labelled data set would."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.fixed_batches: list[TrainingBatch] = []

    def sample_batch(self, rng: np.random.Generator) -> TrainingBatch:
        if self.tick_range.start:  # Validation batches still get new faults.
            return super().sample_batch(rng)
        if len(self.fixed_batches) < FIXED_BATCH_COUNT:
            self.fixed_batches.append(super().sample_batch(rng))
        return self.augment_batch(self.fixed_batches[rng.integers(len(self.fixed_batches))], rng)

    def augment_batch(self, batch: TrainingBatch, rng: np.random.Generator) -> TrainingBatch:
        return batch


class Smote(FixedFaults):
    """Moves each faulty token part of the way to one of its five nearest neighbours of the same kind."""

    def augment_batch(self, batch: TrainingBatch, rng: np.random.Generator) -> TrainingBatch:
        features = batch.features.copy()
        for kind in np.unique(batch.labels[batch.labels > 0]):
            tokens = features[batch.labels == kind]
            neighbours = NearestNeighbors(n_neighbors=min(6, len(tokens))).fit(tokens).kneighbors(tokens)[1]
            partners = tokens[
                neighbours[np.arange(len(neighbours)), rng.integers(neighbours.shape[1], size=len(neighbours))]
            ]
            features[batch.labels == kind] += rng.random((len(tokens), 1), np.float32) * (partners - tokens)
        return batch._replace(features=features)


def _patch_architecture(**sizes: object) -> AbstractContextManager[object]:
    return patch.dict(PRESETS, default=PRESETS["default"].model_copy(update=sizes))


def _patch_class_balance(balance: float) -> AbstractContextManager[object]:
    return patch.dict(HYPERPARAMETER_PRESETS, default=HYPERPARAMETER_PRESETS["default"]._replace(class_balance=balance))


ABLATIONS = {
    "nothing taken out": nullcontext(),
    "no CNN": _patch_architecture(channels=()),
    "no Transformer": _patch_architecture(layer_count=0),
    "no LSTM": _patch_architecture(recurrent_width=0),
    "no attention weights": patch("steadfuse_cloud.train.FusionNetwork", EqualWeights),
    "no L_fusion": patch("steadfuse_cloud.training.losses.FUSION_WEIGHT", 0),
    "no L_fault": patch("steadfuse_cloud.training.losses.FAULT_WEIGHT", 0),
    "no L_control": patch("steadfuse_cloud.training.losses.CONTROL_WEIGHT", 0),
    "no class weights": _patch_class_balance(0),
    "the published class weights": _patch_class_balance(1),
    "fixed faults": patch("steadfuse_cloud.training.training_run.BatchGenerator", FixedFaults),
    "fixed faults and SMOTE": patch("steadfuse_cloud.training.training_run.BatchGenerator", Smote),
}
