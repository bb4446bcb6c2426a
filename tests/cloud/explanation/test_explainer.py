"""Tests that an explanation comes from the network, and covers the ticks that the edge diagnosed."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from steadfuse.enums import Fault
from steadfuse.simulation import pump
from steadfuse.simulation.fault_injection import BiasFault, FaultInjection, inject_faults
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.explanation import explain_faults
from steadfuse_cloud.explanation.faithfulness import FaithfulnessScore
from steadfuse_cloud.explanation.probe import NetworkInputs, NetworkProbe
from steadfuse_cloud.training.network import PRESETS, FusionNetwork
from steadfuse_edge.fusion.features import CONTEXT_COLUMN_COUNT, FEATURE_COUNT

START_US = 1_773_480_600 * SECOND_US


@pytest.fixture(scope="module")
def explanation(pump_model):
    fault = FaultInjection("current", Fault.BIAS, START_US + 70 * SECOND_US, START_US + 80 * SECOND_US, BiasFault(2.0))
    recording = pump.simulate_recording(85, START_US, np.random.default_rng(3))
    return explain_faults(
        pump_model, {name: inject_faults(name, signal, [fault]) for name, signal in recording.items()}, trial_count=20
    )


def test_attribution_covers_same_ticks_as_replay(explanation, pump_model):
    explained = explanation.episodes[-1]
    attribution = explained.attribution
    first_row = explained.episode.first_row - explained.attribution.onset_index
    assert pump_model.description.sensor_names[attribution.most_salient_sensor] == "current" and attribution.is_faithful
    replayed = [
        explanation.result[f"{name}.weight"][first_row:][: len(attribution.weights)]
        for name in pump_model.description.sensor_names
    ]
    assert pytest.approx(np.array(replayed), abs=1e-3) == attribution.weights.T
    # The saliency lies in the ticks after the fault began.
    saliency = attribution.probe_result.saliency[:, attribution.most_salient_sensor]
    assert saliency[700 - first_row :].sum() > 0.8 * saliency.clip(min=0).sum()
    assert attribution.probe_result.attention.sum(axis=1) == pytest.approx(1, abs=1e-4)


def test_attribution_locates_injected_faults(explanation):
    score = FaithfulnessScore.from_trials(explanation.trials)
    assert score.detected_count == 20 and min(score.saliency_accuracy, score.faithful_fraction) >= 0.9
    assert score.salient_score_drop > score.other_score_drop + 0.5
    assert explanation.clusters.member_counts.sum() == 40 and explanation.clusters.purity > 0.6


def test_saliency_sums_to_log_odds_change_with_windowed_attention(pump_model):
    torch.manual_seed(0)
    architecture = PRESETS["paper"].model_copy(
        update={"layer_count": 2, "width": 16, "feed_forward_width": 16, "window_ticks": 5}
    )
    network = FusionNetwork(4, architecture).eval()
    description = pump_model.description.model_copy(update={"architecture": architecture})
    probe = NetworkProbe(
        replace(pump_model, description=description, weights=safetensors.torch.save(network.state_dict()))
    )
    features = torch.randn(12, 1, 4, FEATURE_COUNT)
    context = torch.ones(12, 1, 4, CONTEXT_COLUMN_COUNT)
    recurrent_state = network.create_state(1)
    probe_result = probe.compute_attribution(
        NetworkInputs(features.numpy(), context.numpy(), recurrent_state.numpy()), slice(8, None), np.ones(4, bool)
    )

    def compute_log_odds(inputs):
        logits = network(inputs, context, recurrent_state).logits[8:]
        return (logits[..., 1:].logsumexp(-1) - logits[..., 0]).logsumexp(-1).mean().item()

    assert probe_result.saliency.sum() == pytest.approx(
        compute_log_odds(features) - compute_log_odds(features[:4].median(0).values.expand_as(features)), abs=0.01
    )
    assert probe_result.attention.shape == (12, 4) and probe_result.attention.sum() == pytest.approx(12, abs=1e-3)
