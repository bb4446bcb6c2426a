import logging
import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.support.regimes import USUAL_DEMAND, add_drift, drop_reference, simulate_regime
from steadfuse_cloud.onnx_export import quantise_to_int8
from steadfuse_edge import replay
from steadfuse_edge.fusion.features import CONTEXT_COLUMN_COUNT, FEATURE_COUNT
from steadfuse_edge.fusion.network import NetworkRunner


@pytest.fixture(scope="module")
def int8_model(pump_model):
    return replace(pump_model, graph=quantise_to_int8(pump_model.graph))


def test_int8_graph_is_smaller_with_similar_results(pump_model, int8_model):
    recording = add_drift(drop_reference(simulate_regime(USUAL_DEMAND, 40, seed=1)), "pressure", 0, 1)
    fp32_result = replay(pump_model, recording)
    int8_result = replay(int8_model, recording)
    assert len(int8_model.graph) < 0.8 * len(pump_model.graph)
    assert int8_result["pressure.fault_code"][-1]
    assert (int8_result["pressure.fault"] == fp32_result["pressure.fault"]).mean() > 0.9
    assert np.nanstd(int8_result["estimate"] - fp32_result["estimate"]) < 0.01


def test_quantisation_leaves_root_logger_unchanged(pump_model, int8_model, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.delattr("onnxruntime.quantization.matmul_nbits_quantizer")  # This forces a new import.
    monkeypatch.delitem(sys.modules, "onnxruntime.quantization.matmul_nbits_quantizer")
    quantise_to_int8(pump_model.graph)
    assert not logging.root.handlers


def test_int8_output_is_independent_of_other_assets(int8_model):
    runner = NetworkRunner(int8_model.graph)
    features = np.random.default_rng(0).standard_normal((3, 2, 4, FEATURE_COUNT), np.float32)
    features[:, 1] *= 10
    context = np.ones((3, 2, 4, CONTEXT_COLUMN_COUNT), np.float32)
    single_asset_logits = runner.step(features[:, :1].copy(), context[:, :1].copy(), runner.create_state(1)).logits
    assert runner.step(features, context, runner.create_state(2)).logits[:, :1] == pytest.approx(
        single_asset_logits, abs=1e-3
    )
