"""Measures saliency, attention and activations of the network, on the inputs that the edge gave it."""

from typing import NamedTuple

import safetensors.torch
import torch
from captum.attr import IntegratedGradients
from torch import Tensor

from steadfuse.recording import Bools, Floats
from steadfuse_cloud.training.network import EncoderLayer, FusionNetwork
from steadfuse_edge.model import Model

INTEGRATION_STEP_COUNT = 12  # on the path from the baseline to the real inputs
MAX_BATCH_TOKENS = 4096  # integration steps times ticks times sensors


class NetworkInputs(NamedTuple):
    features: Floats  # (tick, 1, sensor, feature)
    context: Floats
    recurrent_state: Floats  # before the first tick


class ProbeResult(NamedTuple):
    saliency: Floats  # (tick, sensor): that token's contribution to the log odds of a fault
    attention: Floats  # (tick, sensor): attention to that token; the mean over layers, heads and queries
    activations: Floats  # (sensor, unit): the classifier's input; the mean over the target rows


class NetworkProbe:
    def __init__(self, model: Model) -> None:
        self.network = FusionNetwork(len(model.description.sensors), model.description.architecture)
        self.network.load_state_dict(safetensors.torch.load(model.weights))
        self.network.eval().requires_grad_(False)
        self._attentions: list[Tensor] = []
        self._hidden = torch.empty(0)
        for stage in self.network.stages:
            if isinstance(stage, EncoderLayer):
                stage.attend.register_forward_hook(
                    lambda _module, _inputs, output: self._attentions.append(output.detach())
                )
        self.network.classify.register_forward_pre_hook(lambda _module, inputs: setattr(self, "_hidden", inputs[0]))

    def compute_attribution(self, inputs: NetworkInputs, target_rows: slice, is_suspect: Bools) -> ProbeResult:
        """Attribute the log odds of a fault in any suspect sensor during `target_rows`, whichever is flagged."""
        features, context, recurrent_state = map(torch.from_numpy, inputs)
        self._attentions.clear()
        self.network(features, context, recurrent_state)
        tick_count = len(features)
        sensor_count = features.shape[2]
        attention = torch.stack(
            [_compute_received_attention(layer, tick_count, sensor_count) for layer in self._attentions]
        ).mean(0)
        activations = self._hidden[target_rows, 0].mean(0)

        # Gradients are integrated, because a plain gradient vanishes where the network is confident.
        # The baseline is each sensor's median input well before the flag, so that only changes count.
        earlier_features = features[: target_rows.start // 2]
        baseline = earlier_features.median(0).values if len(earlier_features) else self.network.feature_mean

        def compute_log_odds(path: Tensor) -> Tensor:
            """Return the log odds of a fault at each step of `path` (step, tick, sensor, feature)."""
            logits = self.network(
                path.transpose(0, 1), context.expand(-1, len(path), -1, -1), recurrent_state.expand(len(path), -1)
            ).logits[target_rows]
            self._attentions.clear()
            log_odds = logits[..., 1:].logsumexp(-1) - logits[..., 0]
            return log_odds[..., torch.from_numpy(is_suspect)].logsumexp(-1).mean(0)

        endpoint = features.transpose(0, 1)
        attributions = IntegratedGradients(compute_log_odds).attribute(
            endpoint,
            baselines=baseline.expand_as(endpoint),
            n_steps=INTEGRATION_STEP_COUNT,
            method="riemann_middle",
            internal_batch_size=max(MAX_BATCH_TOKENS // (tick_count * sensor_count), 1),
        )
        saliency = attributions[0].sum(-1).detach().float()
        return ProbeResult(saliency.numpy(), attention.numpy(), activations.numpy())


def _compute_received_attention(attention: Tensor, tick_count: int, sensor_count: int) -> Tensor:
    """Return the attention (tick, sensor) to each token, for a layer with or without a window of past ticks."""
    if attention.shape == (tick_count, 1, sensor_count, sensor_count):
        return attention[:, 0].mean(1)
    return attention[0].mean(0).sum(0).unflatten(0, (-1, sensor_count))[-tick_count:] / sensor_count
