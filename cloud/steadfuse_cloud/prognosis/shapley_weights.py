"""Precomputes the Shapley weights with Captum, so that predictions can be explained without torch.

Shapley values are linear in the coalitions' values. Explaining a game whose value is the one-hot index of the
coalition therefore gives the matrix that explains every other game.
"""

import math

import numpy as np
import torch
from captum.attr import ShapleyValues, ShapleyValueSampling
from torch import Tensor

from steadfuse_edge.prognosis.model import ShapleyWeights

MAX_EXACT_CHANNELS = 5
PERMUTATION_COUNT = 16  # sampled for a model with more channels; each permutation is also used in reverse


def compute_shapley_weights(channel_count: int) -> ShapleyWeights:
    is_exact = channel_count <= MAX_EXACT_CHANNELS
    max_coalition_count = 2**channel_count if is_exact else 2 * PERMUTATION_COUNT * channel_count
    coalition_indexes = {(False,) * channel_count: 0}

    def encode_coalition(members: Tensor) -> Tensor:
        # A game and its dual have the same Shapley values, and their sampling errors largely cancel.
        one_hot = torch.zeros(1, max_coalition_count)
        is_member = members[0].bool()
        for coalition, weight in ((is_member, 0.5), (~is_member, -0.5)):
            one_hot[0, coalition_indexes.setdefault(tuple(coalition.tolist()), len(coalition_indexes))] += weight
        return one_hot

    all_channels = torch.ones(1, channel_count)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if is_exact:
            attributions = ShapleyValues(encode_coalition).attribute(all_channels)
        else:
            attributions = ShapleyValueSampling(encode_coalition).attribute(all_channels, n_samples=PERMUTATION_COUNT)
    # Every weight is a multiple of 1 / `denominator`, so rounding removes the error of single precision.
    denominator = 2 * (math.factorial(channel_count) if is_exact else PERMUTATION_COUNT)
    weights = attributions[0, : len(coalition_indexes)].T.double().numpy()
    return ShapleyWeights(np.array(list(coalition_indexes)), (weights * denominator).round() / denominator)
