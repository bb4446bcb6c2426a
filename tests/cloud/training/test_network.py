import numpy as np
import pytest
import torch

from steadfuse_cloud.onnx_export import export_fusion_network
from steadfuse_cloud.training.network import PRESETS, FusionNetwork
from steadfuse_edge.fusion.features import CONTEXT_COLUMN_COUNT, FEATURE_COUNT, LINEAR_WEIGHT
from steadfuse_edge.fusion.network import NetworkOutput, NetworkRunner

pytestmark = pytest.mark.slow

SENSOR_COUNT = 3
ASSET_COUNT = 2
TICK_COUNT = 70  # longer than the published window


def create_network_and_inputs(preset):
    torch.manual_seed(0)
    network = FusionNetwork(SENSOR_COUNT, PRESETS[preset]).eval().requires_grad_(False)
    for parameter in network.parameters():
        parameter += 0.03 * torch.randn_like(parameter)  # Parameters that start at zero would hide an error.
    shape = (TICK_COUNT, ASSET_COUNT, SENSOR_COUNT)
    return network, torch.randn(*shape, FEATURE_COUNT), torch.rand(*shape, CONTEXT_COLUMN_COUNT) + 0.1


@pytest.mark.parametrize("preset", PRESETS)
def test_streamed_onnx_output_equals_whole_window_pass(preset):
    network, features, context = create_network_and_inputs(preset)
    expected = network(features, context, network.create_state(ASSET_COUNT))
    runner = NetworkRunner(export_fusion_network(network, SENSOR_COUNT))
    outputs = []
    recurrent_state = runner.create_state(ASSET_COUNT)
    chunk_edges = [1, 2, 3, 10, 64, 65]
    for chunk in zip(np.split(features.numpy(), chunk_edges), np.split(context.numpy(), chunk_edges), strict=True):
        outputs.append(runner.step(*chunk, recurrent_state))
        recurrent_state = outputs[-1].next_memory
    for name in NetworkOutput._fields[:-1]:
        streamed = np.concatenate([getattr(output, name) for output in outputs])
        np.testing.assert_allclose(streamed, getattr(expected, name), atol=2e-4, rtol=1e-3, err_msg=name)


def test_paper_preset_has_published_sizes():
    architecture = PRESETS["paper"]
    assert (architecture.channels, architecture.kernel_size, architecture.window_ticks, architecture.dropout) == (
        (32, 64, 128),
        5,
        50,
        0.2,
    )
    assert (architecture.layer_count, architecture.head_count, architecture.width, architecture.feed_forward_width) == (
        4,
        8,
        256,
        512,
    )


def test_heads_do_not_saturate_with_large_transformer_output():
    network, features, context = create_network_and_inputs("paper")
    network.stages[-1].merge.bias += 100 * torch.randn(network.stages[-1].merge.bias.shape)
    assert network(features[:8], context[:8], network.create_state(ASSET_COUNT)).logits.std(dim=0).mean() > 0.2


def test_flagged_sensor_has_zero_weight():
    network, features, context = create_network_and_inputs("default")
    context[..., 0, LINEAR_WEIGHT] = 0
    weights = network(features, context, network.create_state(ASSET_COUNT)).weights
    assert weights[..., 0].max() < 1e-9
    np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-6)
