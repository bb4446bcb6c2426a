"""The network's logits as one fault score for each sensor."""

from typing import NamedTuple

import numpy as np

from steadfuse.recording import Bools, Floats, Ints
from steadfuse_edge.fusion.fault_category import GAIN_CODE


class FaultScore(NamedTuple):
    """Arrays are (tick, asset, sensor)."""

    log_odds: Floats  # of any fault against none
    kind: Ints  # the code of the most likely fault
    kind_probabilities: Floats  # (…, code − 1): given that there is a fault

    @classmethod
    def from_logits(cls, logits: Floats) -> "FaultScore":
        """`logits` is (…, learned fault), with `ok` first."""
        fault_logits = logits[..., 1:]
        max_logit = fault_logits.max(axis=-1, keepdims=True)
        likelihoods = np.exp(fault_logits - max_logit)
        total = likelihoods.sum(axis=-1, keepdims=True)
        log_odds = (max_logit + np.log(total))[..., 0] - logits[..., 0]
        return cls(log_odds, fault_logits.argmax(axis=-1) + 1, likelihoods / total)

    @property
    def is_bias_or_gain(self) -> Bools:
        return self.kind <= GAIN_CODE

    @property
    def confidence(self) -> Floats:
        """The probability of any fault."""
        return 0.5 + 0.5 * np.tanh(self.log_odds / 2)
