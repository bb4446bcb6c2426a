"""The HEDLF network: attention across channels, a residual CNN, a BiLSTM, self-attention and three heads.

The modules' attribute names are the keys of `weights.safetensors`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from steadfuse_cloud.onnx_export import export_onnx
from steadfuse_edge.prognosis.cycle_windows import STEP_CONTEXT_COUNT, Windows
from steadfuse_edge.prognosis.model import PrognosisArchitecture
from steadfuse_edge.prognosis.predictor import HeadOutputs

CHANNEL_EMBEDDING_WIDTH = 16


class HedlfOutputs(NamedTuple):
    life: Tensor  # (window, 3): the life and its two quantiles, as fractions of the cap
    fault: Tensor  # (window,): a logit
    classes: Tensor  # (window, class): logits
    embedding: Tensor  # (window, width): the heads' input


class Attention(nn.Module):
    """Scaled dot-product attention, with one head."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.project(tokens).chunk(3, dim=-1)
        # Keys lie along the middle axis, over which a short softmax is several times faster.
        return (key @ query.mT * query.shape[-1] ** -0.5).softmax(dim=1).mT @ value


class ChannelAttention(nn.Module):
    """Scales each channel by its weight α, times the number of channels so that equal weights change nothing."""

    def __init__(self, channel_count: int, input_width: int) -> None:
        super().__init__()
        self.embed = nn.Linear(input_width, CHANNEL_EMBEDDING_WIDTH, bias=False)
        self.norm = nn.LayerNorm(CHANNEL_EMBEDDING_WIDTH)
        self.bias = nn.Parameter(torch.randn(channel_count, CHANNEL_EMBEDDING_WIDTH) / 2)
        self.attention = Attention(CHANNEL_EMBEDDING_WIDTH)
        self.score = nn.Linear(CHANNEL_EMBEDDING_WIDTH, 1, bias=False)
        nn.init.zeros_(self.score.weight)

    def forward(self, readings: Tensor) -> Tensor:
        embedded = self.norm(self.embed(readings.flatten(2)) + self.bias)
        weights = self.score(embedded + self.attention(embedded)).softmax(dim=1)
        return readings * (weights * readings.shape[1])[..., None]


class ResidualCnn(nn.Module):
    """Two convolutions with a projected skip connection. The first halves the step count, and so the later cost."""

    def __init__(self, input_width: int, width: int, has_convolutions: bool) -> None:
        super().__init__()
        self.skip = nn.Linear(2 * input_width, width)
        self.layers = has_convolutions and nn.Sequential(
            nn.Conv1d(input_width, width, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm1d(width),
            nn.ReLU(),
            nn.Conv1d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm1d(width),
        )

    def forward(self, steps: Tensor) -> Tensor:
        skipped = self.skip(steps.unflatten(1, (-1, 2)).flatten(2))
        return (skipped + self.layers(steps.mT).mT).relu() if self.layers else skipped


class SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = Attention(width)
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.feed_forward = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))

    def forward(self, steps: Tensor) -> Tensor:
        steps = steps + self.attention(self.norms[0](steps))
        return steps + self.feed_forward(self.norms[1](steps))


class HedlfNetwork(nn.Module):
    def __init__(self, architecture: PrognosisArchitecture, shape: Sequence[int], class_count: int) -> None:
        """`shape` is that of one window's readings: channels, steps and features."""
        super().__init__()
        channel_count, step_count, feature_count = shape
        width = architecture.width
        self.weigh = (
            ChannelAttention(channel_count, step_count * feature_count)
            if architecture.has_channel_attention
            else nn.Identity()
        )
        self.cnn = ResidualCnn(channel_count * feature_count + STEP_CONTEXT_COUNT, width, architecture.has_cnn)
        self.places = nn.Parameter(torch.zeros(step_count // 2, width))
        self.bilstm = architecture.has_bilstm and nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)
        self.attend = SelfAttention(width) if architecture.has_self_attention else nn.Identity()
        self.life = nn.Linear(width, 3)
        self.fault = nn.Linear(width, 1)
        self.classes = nn.Linear(width, class_count or 1)
        nn.init.zeros_(self.life.weight)
        self.life.bias.data = torch.tensor([0.7, 0.5, 0.9])

    def forward(self, readings: Tensor, context: Tensor) -> HedlfOutputs:
        steps = self.cnn(torch.cat([self.weigh(readings).transpose(1, 2).flatten(2), context], dim=-1)) + self.places
        if self.bilstm:
            steps = steps + self.bilstm(steps)[0]
        embedding = self.attend(steps).mean(dim=1)
        life = self.life(embedding)
        # A straight-through ReLU: a life below zero still receives a gradient, and can recover.
        life = life + (life.relu() - life).detach() if self.training else life.relu()
        return HedlfOutputs(life, self.fault(embedding)[:, 0], self.classes(embedding), embedding)


class Ensemble(nn.Module):
    def __init__(self, members: Sequence[HedlfNetwork]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, readings: Tensor, context: Tensor) -> tuple[Tensor, ...]:
        member_outputs = [member(readings, context) for member in self.members]
        heads = [(outputs.life, outputs.fault.sigmoid(), outputs.classes.softmax(dim=-1)) for outputs in member_outputs]
        return tuple(torch.stack(head).mean(dim=0) for head in zip(*heads, strict=True))

    @torch.no_grad()
    def predict_heads(self, windows: Windows) -> HeadOutputs:
        batches = zip(*(torch.from_numpy(array).split(1024) for array in windows), strict=True)
        batch_outputs = (self.eval()(*batch) for batch in batches)
        return HeadOutputs(*(torch.cat(head).numpy() for head in zip(*batch_outputs, strict=True)))

    def to_onnx(self, example: Windows) -> bytes:
        """Export a graph that accepts any number of windows shaped like those of `example`."""
        window_axis = torch.export.Dim("window")
        inputs = tuple(torch.zeros(3, *array.shape[1:]) for array in example)
        return export_onnx(self, inputs, ({0: window_axis}, {0: window_axis}), Windows._fields, HeadOutputs._fields)
