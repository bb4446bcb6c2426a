"""Defines the fusion network: a CNN per sensor, a Transformer across sensors, attention weights and a classifier.

A token is one tick of one sensor. Tensors are (tick, asset, sensor, …). Every stage reads its recurrent state and
writes the next one, so a pass over a whole window equals a pass tick by tick.

The attribute names of parameters and submodules are the keys of `weights.safetensors`, and must not change.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from steadfuse.enums import LEARNED_FAULTS
from steadfuse_edge.fusion import features as columns
from steadfuse_edge.model import FusionArchitecture

PRESETS = {
    "default": FusionArchitecture(
        channels=(32,),
        kernel_size=2,
        layer_count=1,
        head_count=1,
        width=32,
        feed_forward_width=64,
        dropout=0,
        window_ticks=1,
        recurrent_width=48,
    ),
    "paper": FusionArchitecture(
        channels=(32, 64, 128),
        kernel_size=5,
        layer_count=4,
        head_count=8,
        width=256,
        feed_forward_width=512,
        dropout=0.2,
        window_ticks=50,
        recurrent_width=0,
    ),
}
MAX_CORRECTION = 8.0  # In sigmas. However wrong a reading is, it moves its reconstructed value no further than this.


class FusionOutputs(NamedTuple):
    """The tensors of `steadfuse_edge.fusion.network.NetworkOutput`, in the same order."""

    logits: Tensor
    rebuilt: Tensor
    weights: Tensor
    estimate: Tensor
    sigma: Tensor
    next_memory: Tensor


class RecurrentState:
    """One row (asset, n) for the whole network. The stages read it, and append to `next_parts`, in the same order."""

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows
        self._offset = 0
        self.next_parts: list[Tensor] = []

    def take_part(self, *shape: int) -> Tensor:
        """Return the next unread part of the state, as (asset, *shape)."""
        start = self._offset
        self._offset = self._offset + math.prod(shape)
        return self._rows[:, start : self._offset].unflatten(1, shape)

    def prepend_history(self, x: Tensor, length: int, dim: int) -> Tensor:
        """Return `x` (asset, …), preceded along `dim` by the previous `length` entries."""
        with_history = torch.cat([self.take_part(*x.shape[1:dim], length, *x.shape[dim + 1 :]), x], dim)
        self.next_parts.append(with_history[(*[slice(None)] * dim, slice(-length, None))].flatten(1))
        return with_history


class CausalConvolution(nn.Module):
    """A causal convolution along each sensor's ticks."""

    def __init__(self, sensor_count: int, input_size: int, output_size: int, kernel_size: int) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.state_size = (kernel_size - 1) * sensor_count * input_size
        self.mix = nn.Linear(kernel_size * input_size, output_size, bias=False)
        self.norm = nn.BatchNorm1d(output_size)

    def forward(self, x: Tensor, state: RecurrentState) -> Tensor:
        with_history = state.prepend_history(x.transpose(0, 1), self.kernel_size - 1, dim=1).transpose(0, 1)
        taps = [with_history[tap : tap + 1 - self.kernel_size or None] for tap in range(self.kernel_size)]
        mixed = self.mix(torch.cat(taps, dim=-1))
        return self.norm(mixed.flatten(0, 2)).relu().view_as(mixed)


class EncoderLayer(nn.Module):
    """A Transformer layer in which each token attends to every sensor over the last `window_ticks` ticks."""

    def __init__(self, sensor_count: int, architecture: FusionArchitecture) -> None:
        super().__init__()
        self.sensor_count = sensor_count
        self.head_count = architecture.head_count
        self.window_ticks = architecture.window_ticks
        # The state holds keys, values, and a 1 that distinguishes a past tick from the initial zero state.
        self.state_size = (architecture.window_ticks - 1) * (2 * sensor_count * architecture.width + 1)
        self.first_norm = nn.LayerNorm(architecture.width)
        self.second_norm = nn.LayerNorm(architecture.width)
        self.query, self.key, self.value = (nn.Linear(architecture.width, architecture.width) for _ in range(3))
        self.merge = nn.Linear(architecture.width, architecture.width)
        self.drop = nn.Dropout(architecture.dropout)
        self.attend = nn.Softmax(-1)  # This is a module so that `NetworkProbe` can register a hook on it.
        self.by_age = nn.Parameter(torch.zeros(architecture.head_count, architecture.window_ticks))
        self.by_pair = nn.Parameter(torch.zeros(sensor_count, sensor_count))
        self.feed_forward = nn.Sequential(
            nn.Linear(architecture.width, architecture.feed_forward_width),
            nn.ReLU(),
            nn.Linear(architecture.feed_forward_width, architecture.width),
        )

    def forward(self, x: Tensor, state: RecurrentState) -> Tensor:
        normalised = self.first_norm(x)
        query = self.query(normalised)
        key = self.key(normalised)
        value = self.value(normalised)
        query = query / math.sqrt(query.shape[-1] // self.head_count)
        if self.window_ticks == 1 and self.head_count == 1:
            attended = self.attend(query @ key.transpose(-1, -2) + self.by_pair) @ value
        else:
            attended = self._attend_over_window(query, key, value, state)
        x = x + self.drop(self.merge(attended))
        return x + self.drop(self.feed_forward(self.second_norm(x)))

    def _attend_over_window(self, query: Tensor, key: Tensor, value: Tensor, state: RecurrentState) -> Tensor:
        def split_heads(tokens: Tensor) -> Tensor:
            return tokens.unflatten(-1, (self.head_count, -1)).permute(1, 3, 0, 2, 4).flatten(2, 3)

        # The state is stored by head, as attention uses it. Rearranging a whole window would cost more than a tick.
        past_ticks = self.window_ticks - 1
        keys, values = (
            state.prepend_history(split_heads(tokens), past_ticks * self.sensor_count, dim=2) for tokens in (key, value)
        )
        is_filled = state.prepend_history(torch.ones_like(key[:, :, 0, 0]).transpose(0, 1), past_ticks, dim=1)
        age = torch.arange(query.shape[0])[:, None] + past_ticks - torch.arange(is_filled.shape[1])
        age_bias = torch.where((age >= 0) & (age <= past_ticks), self.by_age[:, age.clamp(0, past_ticks)], -1e4)
        bias = (age_bias[:, :, None, :, None] + self.by_pair[:, None]).flatten(3).flatten(1, 2)
        padding_mask = (
            (1e4 * (is_filled - 1))[:, None, None, :, None].expand(-1, -1, -1, -1, self.sensor_count).flatten(3)
        )
        attention = self.attend(split_heads(query) @ keys.transpose(-1, -2) + bias + padding_mask)
        return (attention @ values).unflatten(2, (-1, self.sensor_count)).permute(2, 0, 3, 1, 4).flatten(3)


class LstmLayer(nn.Module):
    """An LSTM, whose state spans far more ticks than a window, as the detection of slow drift requires."""

    def __init__(self, sensor_count: int, input_size: int, width: int) -> None:
        super().__init__()
        self.sensor_count = sensor_count
        self.state_size = 2 * sensor_count * width
        self.cell = nn.LSTM(input_size, width)

    def forward(self, x: Tensor, state: RecurrentState) -> Tensor:
        part_size = self.state_size // 2
        hidden, cell = (state.take_part(part_size).reshape(1, -1, self.cell.hidden_size).contiguous() for _ in range(2))
        outputs, next_state = self.cell(x.flatten(1, 2), (hidden, cell))
        state.next_parts += [part.reshape(-1, part_size) for part in next_state]
        return torch.cat([x, outputs.reshape(-1, *x.shape[1:3], self.cell.hidden_size)], dim=-1)


class SensorEmbedding(nn.Module):
    """Projects the CNN's channels to the Transformer's width, and adds a learned embedding for each sensor."""

    state_size = 0

    def __init__(self, sensor_count: int, input_size: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(input_size, width) if input_size != width else nn.Identity()
        self.identity = nn.Parameter(0.1 * torch.randn(sensor_count, width))

    def forward(self, x: Tensor, state: RecurrentState) -> Tensor:
        return self.project(x) + self.identity


class FusionNetwork(nn.Module):
    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(self, sensor_count: int, architecture: FusionArchitecture) -> None:
        super().__init__()
        widths = (columns.FEATURE_COUNT, *architecture.channels)
        stages: list[CausalConvolution | SensorEmbedding | EncoderLayer | LstmLayer] = [
            *(
                CausalConvolution(sensor_count, input_size, output_size, architecture.kernel_size)
                for input_size, output_size in zip(widths, architecture.channels, strict=False)
            ),
            SensorEmbedding(sensor_count, widths[-1], architecture.width),
            *(EncoderLayer(sensor_count, architecture) for _ in range(architecture.layer_count)),
            *(
                [LstmLayer(sensor_count, architecture.width, architecture.recurrent_width)]
                if architecture.recurrent_width
                else []
            ),
        ]
        self.register_buffer("feature_mean", torch.zeros(columns.FEATURE_COUNT))
        self.register_buffer("feature_scale", torch.ones(columns.FEATURE_COUNT))
        self.stages = nn.ModuleList(stages)
        self.state_size = sum(stage.state_size for stage in stages)
        mixed_size = architecture.width + architecture.recurrent_width
        hidden_size = max(architecture.recurrent_width, 48)
        self.from_mixed = nn.Linear(mixed_size, hidden_size)
        self.from_own = nn.Linear(columns.FEATURE_COUNT, hidden_size, bias=False)
        self.classify = nn.Linear(hidden_size, len(LEARNED_FAULTS))
        self.score = nn.Linear(hidden_size, 1)
        self.undo = nn.Linear(hidden_size, columns.CONTEXT_COLUMN_COUNT - columns.CORRECTIONS)
        self.refine = nn.Linear(hidden_size, 4)
        # The untrained network gives the linear least-squares estimate, and learns only the correction.
        for head in (self.score, self.undo, self.refine):
            nn.init.zeros_(head.weight)
            nn.init.zeros_(head.bias)

    def fit_input_scaling(self, features: Tensor) -> None:
        self.feature_mean = features.mean((0, 1, 2))
        self.feature_scale = features.std((0, 1, 2)).clamp(min=0.3)

    def create_state(self, asset_count: int) -> Tensor:
        return torch.zeros(asset_count, self.state_size)

    def forward(self, features: Tensor, context: Tensor, memory: Tensor) -> FusionOutputs:
        """`memory` is the recurrent state. The parameters have the names of the ONNX graph's inputs."""
        features = (features - self.feature_mean) / self.feature_scale
        x = features
        state = RecurrentState(memory)
        for stage in self.stages:
            x = stage(x, state)
        if isinstance(self.stages[-1], EncoderLayer):  # Its residual stream grows until the tanh saturates.
            x = functional.layer_norm(x, x.shape[-1:])
        hidden = torch.tanh(self.from_mixed(x) + self.from_own(features))

        (
            predicted,
            predicted_sigma,
            linear_weight,
            single_estimate,
            single_sigma,
            joint_estimate,
            joint_sigma,
            leave_one_out_shift,
        ) = context[..., : columns.CORRECTIONS].unbind(-1)
        correction = (self.undo(hidden) * context[..., columns.CORRECTIONS :]).sum(-1)
        reconstructed = predicted + _clamp_symmetric(correction, MAX_CORRECTION * predicted_sigma)

        # A flagged sensor has a `linear_weight` of 0, and keeps a weight of 0 regardless of its score. The value is
        # clamped, because the ONNX export would drop the addition of so small an epsilon.
        weights = (self.score(hidden)[..., 0].clamp(-15, 15) + linear_weight.clamp(min=1e-30).log()).softmax(-1)
        joint_gain, leave_one_out_gain, shift, log_sigma = self.refine(hidden).unbind(-1)
        sensor_estimates = (
            single_estimate
            + (1 + joint_gain) * _clamp_symmetric(joint_estimate - single_estimate, 4 * single_sigma)
            + 3 * leave_one_out_gain * _clamp_symmetric(leave_one_out_shift, 4 * joint_sigma + 1)
            + shift * joint_sigma
        )
        estimate = (weights * sensor_estimates).sum(-1)
        sigma = (weights.detach() * (log_sigma + joint_sigma.log())).sum(-1).exp()
        return FusionOutputs(
            self.classify(hidden) * 2, reconstructed, weights, estimate, sigma, torch.cat(state.next_parts, 1)
        )


def _clamp_symmetric(x: Tensor, limit: Tensor) -> Tensor:
    return torch.minimum(torch.maximum(x, -limit), limit)
