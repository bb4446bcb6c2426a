"""The exported network on ONNX Runtime."""

from typing import NamedTuple

import numpy as np

from steadfuse.recording import Floats
from steadfuse_edge.onnx_session import open_session

INPUT_NAMES = ("features", "context", "memory")  # the names of the graph's inputs, which are a stored format


class NetworkOutput(NamedTuple):
    """Levels are in healthy standard deviations. The names are those of the graph's outputs."""

    logits: Floats  # (tick, asset, sensor, learned fault)
    rebuilt: Floats  # (tick, asset, sensor)
    weights: Floats  # (tick, asset, sensor)
    estimate: Floats  # (tick, asset)
    sigma: Floats  # (tick, asset)
    next_memory: Floats  # (asset, n)


class NetworkState(NamedTuple):
    recurrent_state: Floats  # (asset, n)


class NetworkRunner:
    def __init__(self, graph: bytes) -> None:
        self._session = open_session(graph)

    def create_state(self, asset_count: int) -> Floats:
        """Return the initial recurrent state of `asset_count` assets."""
        return np.zeros((asset_count, self._session.get_inputs()[-1].shape[1]), np.float32)

    def step(self, features: Floats, context: Floats, recurrent_state: Floats) -> NetworkOutput:
        inputs = dict(zip(INPUT_NAMES, (features, context, recurrent_state), strict=True))
        return NetworkOutput(*self._session.run(None, inputs))
