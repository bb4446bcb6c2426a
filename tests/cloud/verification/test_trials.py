"""Closed-loop simulation and its metrics."""

import numpy as np
import pytest

from steadfuse.enums import Fault
from steadfuse.simulation.fault_injection import BiasFault, FaultInjection
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.verification.simulation.closed_loop import (
    TrialInputs,
    read_true_value,
    sample_setpoint_steps,
    simulate_closed_loop,
)
from steadfuse_cloud.verification.simulation.feedback import FusionFeedback, KalmanBaseline
from steadfuse_cloud.verification.simulation.plants import LinearPlantBatch, PumpRig
from steadfuse_cloud.verification.simulation.sensor_model import RecordedSensorRig
from steadfuse_cloud.verification.trials.loop_metrics import LoopMetrics
from steadfuse_cloud.verification.trials.recovery_time import find_recovered_ticks
from tests.support.control_loops import make_controller_parameters

PARAMETERS = make_controller_parameters()


@pytest.fixture(scope="module")
def pump_rig():
    return PumpRig(300)


def make_rng():
    return np.random.default_rng(0)


def compute_settled_rms(errors):
    return np.sqrt(np.mean(errors[60:] ** 2))


def test_loop_metrics_count_dwell_violations_and_unbounded_trials():
    inputs = TrialInputs.from_setpoints(sample_setpoint_steps(PARAMETERS, 3, 4, make_rng()))
    trajectory = simulate_closed_loop(PARAMETERS, LinearPlantBatch(PARAMETERS, 4, make_rng()), read_true_value, inputs)
    assert LoopMetrics.from_trajectory(PARAMETERS, inputs, trajectory) == (4, 0, 0, 0, 0, 0)
    trajectory.mode[70:74, 0] = 1
    trajectory.mode[70:75, 1] = 1
    trajectory.mode[70:72, 2] = 1
    trajectory.mode[72:80, 2] = 2
    trajectory.is_data_lost[72, 2] = True
    trajectory.value[100, 0] = 3.1
    trajectory.value[-20:, 1] = 0
    trajectory.value[100, 2] = np.nan
    assert LoopMetrics.from_trajectory(PARAMETERS, inputs, trajectory)[:5] == (4, 7, 3, 1, 1)


def test_recovery_ignores_short_interval_of_low_error():
    errors = np.repeat([5, 1, 5, 1.09], [10, 15, 5, 40])[:, None]
    assert find_recovered_ticks(errors, np.ones_like(errors))[:, 0].argmax() == 30


def test_kalman_baseline_matches_fusion_without_faults(pump_rig, pump_model):
    inputs = TrialInputs.from_setpoints(sample_setpoint_steps(PARAMETERS, 4, 6, make_rng()))
    errors = []
    for feedback in (
        FusionFeedback(pump_model, PARAMETERS.config, 6),
        KalmanBaseline(pump_model, pump_rig).create_feedback(6),
    ):
        trajectory = simulate_closed_loop(PARAMETERS, pump_rig.create_plants(6, make_rng()), feedback, inputs)
        errors.append(compute_settled_rms(trajectory.estimate - trajectory.value))
    assert errors[1] < 1.4 * errors[0] < 0.07


def test_recorded_sensor_rig_matches_simulated_pump(pump_rig, pump_model):
    recorded_rig = RecordedSensorRig(PARAMETERS, pump_model, pump_rig.healthy_recording | {"load": pump_rig.true_value})
    inputs = TrialInputs.from_setpoints(sample_setpoint_steps(PARAMETERS, 5, 8, make_rng()))
    errors = []
    for rig in (pump_rig, recorded_rig):
        trajectory = simulate_closed_loop(
            PARAMETERS, rig.create_plants(8, make_rng()), FusionFeedback(pump_model, PARAMETERS.config, 8), inputs
        )
        assert np.mean(trajectory.mode[60:] > 0) < 0.1
        errors.append(compute_settled_rms(trajectory.estimate - trajectory.value))
    assert errors[1] == pytest.approx(errors[0], rel=0.5)


def test_closed_loop_drift_is_isolated_before_large_excursion(pump_rig, pump_model):
    drifts = {"pressure": BiasFault(slope_per_s=0.008), "current": BiasFault(slope_per_s=-0.024)}
    faults = [
        [FaultInjection(name, Fault.BIAS, 10 * SECOND_US, 99 * SECOND_US, drift)] for name, drift in drifts.items()
    ]
    fusion = FusionFeedback(pump_model, PARAMETERS.config, 2)
    inputs = TrialInputs.from_setpoints(np.full((700, 2), 0.5))
    trajectory = simulate_closed_loop(
        PARAMETERS, pump_rig.create_plants(2, make_rng()), fusion, inputs._replace(injections=faults)
    )
    assert (fusion.get_history("fault")[-1] > 0).tolist() == [
        [name == faulty_name for name in pump_model.description.sensor_names] for faulty_name in drifts
    ]
    assert np.abs(trajectory.value[60:] - 0.5).max() < 0.35
