from dataclasses import replace

import numpy as np
import pytest

from benchmarks.support.process_line import simulate_process_line
from steadfuse_cloud.evaluation.holdout_metrics import compute_holdout_metrics
from steadfuse_cloud.fitting.training_data import prepare_training_data


@pytest.mark.parametrize("constant", [0.0, 0.1])  # The computed standard deviation of 0.1 is a rounding error.
def test_constant_sensor_has_no_min_detectable_bias(pump_model, monkeypatch, constant):
    monkeypatch.setattr("steadfuse_cloud.evaluation.holdout_metrics.TRIALS_PER_KIND", 1)
    recording = simulate_process_line(4, 1000, seed=0)
    recording["s0"].value[:] = constant
    data = prepare_training_data(recording, None, None, None, {})
    changes = {"sensors": data.sensors, "target": None, "period_us": data.period_us}
    description = pump_model.description.model_copy(update=changes)
    model = replace(pump_model, description=description, tables=data.tables, mixture=data.mixture)

    metrics = compute_holdout_metrics(model, data, 1, np.random.default_rng(0))

    assert metrics.sensors[0].min_detectable_bias is None
    assert not metrics.extrapolated_sensors
    assert any(sensor.min_detectable_bias for sensor in metrics.sensors[1:])
