"""Time the network per tick, against the published method: the paper's size over its whole window at every tick.

    python -m benchmarks.edge.inference

The weights are random, since they do not change the cost. Each call runs on one thread of ONNX Runtime. The variants
alternate in short rounds, so that a change in the machine's speed affects all of them equally.
"""

import argparse
import time
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from steadfuse_cloud.onnx_export import export_fusion_network, export_onnx
from steadfuse_cloud.training.network import PRESETS, FusionNetwork
from steadfuse_edge.fusion.features import CONTEXT_COLUMN_COUNT, FEATURE_COUNT
from steadfuse_edge.fusion.network import NetworkRunner
from steadfuse_edge.onnx_session import open_session

ROUND_COUNT = 20
ROUND_DURATION_S = 0.1
PAPER = PRESETS["paper"]
SAMPLES_PER_TICK = 100  # the published sample rate is 1 kHz


class PublishedNetwork(nn.Module):
    """The paper's CNN runs on every sample of the window. To keep this cheap, a token is a tick's mean."""

    def __init__(self) -> None:
        super().__init__()
        layers = [
            layer
            for inputs, outputs in pairwise((1, *PAPER.channels))
            for layer in (
                nn.Conv1d(inputs, outputs, PAPER.kernel_size, padding="same"),
                nn.BatchNorm1d(outputs),
                nn.ReLU(),
            )
        ]
        self.cnn = nn.Sequential(*layers, nn.AvgPool1d(SAMPLES_PER_TICK))
        self.embed = nn.Linear(PAPER.channels[-1], PAPER.width)
        layer = nn.TransformerEncoderLayer(PAPER.width, PAPER.head_count, PAPER.feed_forward_width, batch_first=True)
        self.transformer = nn.TransformerEncoder(layer, PAPER.layer_count)

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        return self.transformer(self.embed(self.cnn(samples).transpose(1, 2).flatten(0, 1)[None]))


def create_published_step(sensor_count: int) -> Callable[[], object]:
    samples = torch.randn(sensor_count, 1, PAPER.window_ticks * SAMPLES_PER_TICK)
    session = open_session(export_onnx(PublishedNetwork(), (samples,), ({},), ["samples"], ["tokens"]))
    return lambda: session.run(None, {"samples": samples.numpy()})


def create_network_step(runner: NetworkRunner, sensor_count: int, tick_count: int) -> Callable[[], None]:
    """Return a function for one tick's inference. It keeps the recurrent state only if `tick_count` is 1."""
    rng = np.random.default_rng(0)
    recurrent_state = runner.create_state(1)
    features = rng.standard_normal((tick_count, 1, sensor_count, FEATURE_COUNT), np.float32)
    context = 0.5 + rng.random((tick_count, 1, sensor_count, CONTEXT_COLUMN_COUNT), np.float32)

    def run_step() -> None:
        nonlocal recurrent_state
        output = runner.step(features, context, recurrent_state)
        recurrent_state = output.next_memory if tick_count == 1 else recurrent_state

    return run_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sensors", type=int, default=4)
    parser.add_argument("--cpu-time", action="store_true", help="in place of wall time, for a busy machine")
    args = parser.parse_args()
    clock = time.thread_time if args.cpu_time else time.perf_counter
    sensor_count = args.sensors
    paper, default = (
        NetworkRunner(export_fusion_network(FusionNetwork(sensor_count, PRESETS[preset]), sensor_count))
        for preset in ("paper", "default")
    )
    paper_int8 = NetworkRunner(export_fusion_network(FusionNetwork(sensor_count, PAPER), sensor_count, "int8"))
    variants = {
        "as published: whole window of samples": create_published_step(sensor_count),
        "paper size, whole window of ticks": create_network_step(paper, sensor_count, PAPER.window_ticks),
        "paper size, streamed": create_network_step(paper, sensor_count, 1),
        "paper size, streamed in INT8": create_network_step(paper_int8, sensor_count, 1),
        "default size, streamed": create_network_step(default, sensor_count, 1),
    }
    durations_s: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(ROUND_COUNT):
        for name, run_step in variants.items():
            run_step()
            end_s = clock() + ROUND_DURATION_S
            while (start_s := clock()) < end_s:
                run_step()
                durations_s[name].append(clock() - start_s)
    baselines_s = [np.median(variant_durations_s) for variant_durations_s in durations_s.values()][:2]
    print("| network | median, ms | 99th percentile, ms | jitter, ms | times faster than row 1 | than row 2 |")
    print("| --- " * 6 + "|")
    for name, variant_durations_s in durations_s.items():
        median_s, p99_s = np.quantile(variant_durations_s, [0.5, 0.99])
        cells = [f"{1e3 * duration_s:.3g}" for duration_s in (median_s, p99_s, np.std(variant_durations_s))]
        cells += [f"{baseline_s / median_s:.3g}" for baseline_s in baselines_s]
        print("|", name, "|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
