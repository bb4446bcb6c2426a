"""Computes the joint loss of fusion, fault classification and control."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from steadfuse.enums import LEARNED_FAULTS
from steadfuse_cloud.training.control_loss import ControlLoss
from steadfuse_cloud.training.network import FusionOutputs
from steadfuse_edge.fusion.features import JOINT_SIGMA, LINEAR_WEIGHT, PREDICTED_SIGMA

FUSION_WEIGHT = 1.0
FAULT_WEIGHT = 0.8
CONTROL_WEIGHT = 0.5


class TensorBatch(NamedTuple):
    """A range of ticks of a `TrainingBatch`, as tensors."""

    features: Tensor
    context: Tensor
    labels: Tensor
    is_faulty: Tensor
    is_trusted: Tensor
    level: Tensor
    truth: Tensor


def compute_class_weights(labels: Tensor, balance: float) -> Tensor:
    """Return `N / (C · N_c)` for each class, to the power of `balance`."""
    counts = labels[labels >= 0].bincount(minlength=len(LEARNED_FAULTS)).float()
    counts = counts.clamp(min=0.002 * counts.sum())
    return (counts.sum() / (len(counts) * counts)) ** balance


def compute_joint_loss(
    outputs: FusionOutputs, batch: TensorBatch, class_weights: Tensor, control_loss: ControlLoss | None = None
) -> Tensor:
    fault_loss = functional.cross_entropy(
        outputs.logits.flatten(0, 2), batch.labels.flatten(), class_weights, reduction="sum"
    )
    loss = FUSION_WEIGHT * _compute_fusion_loss(outputs, batch) + FAULT_WEIGHT * fault_loss / batch.labels.numel()
    return loss + CONTROL_WEIGHT * _compute_control_loss(outputs, batch, control_loss) if control_loss else loss


def _compute_control_loss(outputs: FusionOutputs, batch: TensorBatch, control_loss: ControlLoss) -> Tensor:
    """Return the control term, with the scale and the Cauchy loss of the estimate's term in `_compute_fusion_loss`."""
    is_known = ~batch.truth.isnan() & (batch.context[..., LINEAR_WEIGHT].sum(-1) > 0)
    error = is_known * (outputs.estimate - batch.truth.nan_to_num()) / batch.context[..., 0, JOINT_SIGMA]
    return 0.04 * _compute_cauchy_loss((control_loss(error) + 1e-9).sqrt()).sum() / is_known.sum().clamp(min=1)


def _compute_fusion_loss(outputs: FusionOutputs, batch: TensorBatch) -> Tensor:
    """Return the fusion term. Errors are in units of the linear prediction's sigma."""
    reconstruction_error = (outputs.rebuilt - batch.level.nan_to_num()) / batch.context[..., PREDICTED_SIGMA].clamp(
        min=0.1
    )
    # A reconstructed value is used only while its sensor is flagged.
    token_weights = torch.where(batch.is_faulty | ~batch.is_trusted, 1, 0.03) * ~batch.level.isnan()
    loss = 0.2 * (token_weights * _compute_cauchy_loss(reconstruction_error)).mean()

    healthy_weights = batch.context[..., LINEAR_WEIGHT] * (batch.labels <= 0)
    healthy_weights = healthy_weights / (healthy_weights.sum(-1, keepdim=True) + 1e-9)
    loss = loss - 0.02 * (healthy_weights * (outputs.weights + 1e-6).log()).sum(-1).mean()

    is_known = ~batch.truth.isnan() & (batch.context[..., LINEAR_WEIGHT].sum(-1) > 0)
    error = outputs.estimate - batch.truth.nan_to_num()
    linear_sigma = batch.context[..., 0, JOINT_SIGMA]
    negative_log_likelihood = (
        _compute_cauchy_loss(error.detach() / outputs.sigma) + outputs.sigma.log() - linear_sigma.log()
    )
    return loss + (
        is_known * (0.04 * _compute_cauchy_loss(error / linear_sigma) + 0.01 * negative_log_likelihood)
    ).sum() / is_known.sum().clamp(min=1)


def _compute_cauchy_loss(x: Tensor) -> Tensor:
    """Return about `x² / 2` near 0 and a logarithm far from it, so that unpredictable errors have small gradients."""
    return 4 * torch.log1p(x * x / 8)
