"""Aligns the network's features on an unlabelled target fleet with those on the labelled source fleet."""

from torch import Tensor, nn
from torch.nn import functional

from steadfuse_cloud.prognosis.network import HedlfOutputs

LIFE_STAGE_COUNT = 5


def reverse_gradient(features: Tensor, strength: float) -> Tensor:
    """Return `features` unchanged, but multiply their gradient by -`strength`."""
    return features.detach() - strength * (features - features.detach())


class DomainLoss(nn.Module):
    """A domain classifier, whose reversed gradient trains the network to make the two fleets indistinguishable."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.classifier = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, source: HedlfOutputs, target: HedlfOutputs, strength: float) -> Tensor:
        # The target fleet may be younger, or lack a class. That difference must remain, so the source windows are
        # weighted to the same distribution of predictions.
        source_strata = _assign_strata(source)
        target_strata = _assign_strata(target)
        target_counts = (target_strata[:, None] == source_strata).sum(dim=0)
        source_counts = (source_strata[:, None] == source_strata).sum(dim=0)
        weights = target_counts / source_counts / len(target_strata)
        source_logits = self.classifier(reverse_gradient(source.embedding, strength))[:, 0]
        target_logits = self.classifier(reverse_gradient(target.embedding, strength))[:, 0]
        return (functional.softplus(source_logits) @ weights + functional.softplus(-target_logits).mean()) / 2


def _assign_strata(outputs: HedlfOutputs) -> Tensor:
    """Return, for each window, an index of its predicted class and stage of life."""
    life_stages = (outputs.life[:, 0].detach() * LIFE_STAGE_COUNT).long().clamp(0, LIFE_STAGE_COUNT - 1)
    return outputs.classes.argmax(dim=1) * LIFE_STAGE_COUNT + life_stages
