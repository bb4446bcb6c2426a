"""Real trainings, as short as they can be. The export is the slow part, so most plants fraction one network."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.support.process_line import simulate_process_line
from steadfuse.config.sensors import SensorConfig
from steadfuse.enums import Fault
from steadfuse.errors import SteadfuseError
from steadfuse.recording import Signal
from steadfuse.simulation.fault_injection import BiasFault, FaultInjection, GainFault, StuckFault, inject_faults
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.evaluation.evaluate import evaluate
from steadfuse_cloud.evaluation.holdout_metrics import compute_holdout_metrics
from steadfuse_cloud.fitting.training_data import prepare_training_data
from steadfuse_cloud.train import train
from steadfuse_edge import replay
from steadfuse_services.reports.training_limitations import describe_limitations

pytestmark = pytest.mark.slow

HOUR_S = 3600
FAULT_START_S = 300


@pytest.fixture(scope="module")
def trained():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("steadfuse_cloud.train.TOKEN_COUNT_RANGE", (2e6, 2e6))
        patch.setattr("steadfuse_cloud.train.MAX_CALIBRATION_TICKS", 20_000)
        return train(simulate_process_line(3, 2 * HOUR_S, seed=0, unrelated_count=1), estimate="s1", minutes=60)


def refit_tables(model, recording):
    """The same network, on the tables of another plant with as many sensors."""
    data = prepare_training_data(recording, None, None, "s1", {})
    description = model.description.model_copy(update={"sensors": data.sensors, "target": data.target})
    return replace(model, description=description, tables=data.tables, mixture=data.mixture)


def inject_fault(recording, name, distortion):
    time = recording[name].time
    return recording | {
        name: inject_faults(
            name, recording[name], [FaultInjection(name, Fault.BIAS, time[FAULT_START_S], time[-1], distortion)]
        )
    }


def get_flagged_fractions(result, names, rows=slice(FAULT_START_S + 100, None)):
    return {name: fraction for name in names if (fraction := (result[f"{name}.fault_code"][rows] > 0).mean()) > 0.1}


def test_metrics_distinguish_predictable_sensors(trained):
    metrics = trained.metrics
    sensors = {sensor.name: sensor for sensor in metrics.sensors}
    assert all(
        sensors[name].explained_variance > 0.98 and sensors[name].min_detectable_bias for name in ("s0", "s1", "s2")
    )
    assert sensors["other0"].explained_variance < 0.2
    assert sensors["other0"].min_detectable_bias is None
    assert metrics.false_alarms_per_week[1] > 100
    assert trained.model.description.period_us == SECOND_US


def test_min_detectable_bias_is_extrapolated_for_untested_sensors(trained, monkeypatch):
    monkeypatch.setattr("steadfuse_cloud.evaluation.holdout_metrics.MAX_TESTED_SENSORS", 2)
    monkeypatch.setattr("steadfuse_cloud.evaluation.holdout_metrics.TRIALS_PER_KIND", 1)
    data = prepare_training_data(simulate_process_line(3, 2 * HOUR_S, seed=0, unrelated_count=1), None, None, "s1", {})
    metrics = compute_holdout_metrics(trained.model, data, 0.031, np.random.default_rng(0))
    (name,) = metrics.extrapolated_sensors
    scaled_bias, tested_bias = (
        {s.name: s.min_detectable_bias for s in f.sensors}[name] for f in (metrics, trained.metrics)
    )
    assert tested_bias / 3 < scaled_bias < 3 * tested_bias
    assert "Training progress reached only 3.1 %" in describe_limitations(metrics)[0]
    assert not describe_limitations(trained.metrics)


def test_drift_is_isolated_and_estimate_stays_accurate(trained):
    healthy = simulate_process_line(3, 1000, seed=1, unrelated_count=1)
    result = replay(trained.model, inject_fault(healthy, "s1", BiasFault(slope_per_s=0.02)))
    assert get_flagged_fractions(result, healthy) == {"s1": 1}
    for column in ("estimate", "s1.value"):
        assert np.std((result[column] - healthy["s1"].value)[FAULT_START_S + 100 :]) < 0.2 * healthy["s1"].value.std()


@pytest.mark.parametrize("distortion", [BiasFault(30), BiasFault(slope_per_s=0.02), GainFault(0.5, 20), GainFault(1.5)])
def test_unrelated_sensor_gets_no_bias_or_gain_flag(trained, distortion):
    result = replay(
        trained.model, inject_fault(simulate_process_line(3, 1000, seed=1, unrelated_count=1), "other0", distortion)
    )
    assert not {"bias", "gain"} & set(result["other0.fault"])


def test_stuck_unrelated_sensor_is_flagged_but_not_reconstructed(trained):
    result = replay(
        trained.model, inject_fault(simulate_process_line(3, 1000, seed=1, unrelated_count=1), "other0", StuckFault())
    )
    assert set(result["other0.fault"][FAULT_START_S + 50 :]) == {"stuck"}
    assert np.isnan(result["other0.value"][FAULT_START_S + 50 :]).all()


def test_disagreement_of_two_sensors_is_reported_but_not_isolated(trained):
    model = refit_tables(trained.model, simulate_process_line(2, HOUR_S, seed=0, unrelated_count=2))
    result = replay(
        model,
        inject_fault(simulate_process_line(2, 1000, seed=1, unrelated_count=2), "s1", BiasFault(slope_per_s=0.02)),
    )
    assert not get_flagged_fractions(result, ["s0", "s1"])
    assert result["anomaly"][FAULT_START_S + 200 :].min() >= 1
    assert set(result["mode"][FAULT_START_S + 200 :]) == {"safe"}


def test_unseen_shutdown_is_an_anomaly_and_rarely_a_fault(trained):
    """The briefly trained network differs between processors, and may flag a sensor in one shutdown of five."""
    flagged_shutdown_count = 0
    for seed in range(1, 6):
        day = simulate_process_line(3, 24 * HOUR_S, seed=seed, unrelated_count=1, has_stops=True)
        evening = {
            name: signal.slice_time(
                signal.time[-1] - 2.2 * HOUR_S * SECOND_US, signal.time[-1] - 1.8 * HOUR_S * SECOND_US
            )
            for name, signal in day.items()
        }
        result = replay(trained.model, evening)
        assert result["anomaly"][-500:].min() >= 1
        flagged_shutdown_count += bool(get_flagged_fractions(result, evening, slice(-500, None)))
    assert flagged_shutdown_count <= 1


def test_evaluate_detects_and_reconstructs_injected_faults(trained):
    evaluation = evaluate(trained.model, simulate_process_line(3, HOUR_S, seed=2, unrelated_count=1), trials=4)
    assert evaluation.by_scenario["stuck"].detected_fraction == 1
    assert evaluation.confusion[1:].sum() == sum(summary.fault_count for summary in evaluation.by_scenario.values())
    assert evaluation.by_sensor["s2"].validated_error < evaluation.by_sensor["s2"].raw_error / 2
    assert evaluation.roc_curves[Fault.STUCK].area > 0.9


def test_binary_column_is_an_input():
    day = simulate_process_line(3, 8 * HOUR_S, seed=0, has_stops=True, has_run_signal=True)
    assert [sensor.name for sensor in prepare_training_data(day, 10, None, None, {}).sensors if sensor.is_input] == [
        "running"
    ]


@pytest.mark.parametrize(
    ("change", "options", "expected_message"),
    [
        ({}, {"reference": "lab"}, "no usable sensor 'lab'"),
        ({}, {"reference": "s0", "estimate": "s1"}, "not both"),
        ({}, {"period": 60}, "holds 11 ticks"),
        ({}, {"period": 1e-6}, "at least 0.001 s"),
        ({}, {"sensors": {name: SensorConfig(is_input=True) for name in ("s0", "s1", "s2")}}, "no sensor to watch"),
        ({"s2": Signal(np.arange(3), np.ones(3))}, {}, "s2 has 3 valid readings"),
    ],
)
def test_train_refuses_unusable_input_with_its_cause(change, options, expected_message):
    with pytest.raises(SteadfuseError, match=expected_message):
        train(simulate_process_line(3, 600, seed=0) | change, **options)
