"""The losses of the network's heads, combined with learned weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from steadfuse_cloud.prognosis.network import HedlfOutputs

LIFE_ERROR_SCALE = 0.1  # a typical error as a fraction of the cap; it puts the life loss on the scale of the others
MIN_LOG_SIGMA = -1.0  # a head that is always right would otherwise get an unbounded weight


class HeadTargets(NamedTuple):
    """The heads' targets, with NaN where a window has no label."""

    life: Any  # as a fraction of the cap
    fault: Any  # 0 or 1
    label: Any  # the class's index


def compute_life_loss(predicted: Tensor, true_life: Tensor, overestimate_weight: float) -> Tensor:
    """Return the mean squared error, in which each overestimate has the weight `overestimate_weight`."""
    error = (predicted - true_life) / LIFE_ERROR_SCALE
    return (torch.where(error > 0, overestimate_weight, 1) * error**2).mean()


class JointLoss(nn.Module):
    """Σ L_k / (2σ_k²) + log σ_k over the heads that have labels, and the pinball loss of the interval's bounds."""

    def __init__(self, overestimate_weight: float, coverage: float) -> None:
        super().__init__()
        self.log_sigmas = nn.Parameter(torch.zeros(3))
        self._overestimate_weight = overestimate_weight
        self._quantiles = torch.tensor([1 - coverage, 1 + coverage]) / 2

    def forward(self, outputs: HedlfOutputs, targets: HeadTargets) -> Tensor:
        has_life, has_fault, has_label = (~target.isnan() for target in targets)
        head_losses = {}
        pinball_loss = torch.zeros(())
        if has_life.any():
            predicted = outputs.life[has_life]
            true_life = targets.life[has_life, None]
            # Where the true life exceeds the cap, every prediction at or above the cap is correct.
            predicted = torch.where(true_life >= 1, predicted.clamp(max=1), predicted)
            head_losses[0] = compute_life_loss(predicted[:, :1], true_life, self._overestimate_weight)
            shortfall = (true_life - predicted[:, 1:]) / LIFE_ERROR_SCALE
            pinball_loss = (
                torch.maximum(self._quantiles * shortfall, (self._quantiles - 1) * shortfall).sum(dim=1).mean()
            )
        if has_fault.any():
            head_losses[1] = functional.binary_cross_entropy_with_logits(
                outputs.fault[has_fault], targets.fault[has_fault]
            )
        if has_label.any():
            head_losses[2] = functional.cross_entropy(outputs.classes[has_label], targets.label[has_label].long())
        log_sigmas = self.log_sigmas.clamp(min=MIN_LOG_SIGMA)
        weighted_losses = (
            loss / (2 * (2 * log_sigmas[head]).exp()) + log_sigmas[head] for head, loss in head_losses.items()
        )
        return sum(weighted_losses, pinball_loss)
