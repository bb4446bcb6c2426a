"""Margins, step responses, tuning, certificates and plant identification."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadfuse.errors import SteadfuseError
from steadfuse.recording import Signal
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.verification.criteria import evaluate_criteria
from steadfuse_cloud.verification.linear.certificate import analyse_switching, compute_min_decrease
from steadfuse_cloud.verification.linear.margins import FrequencyResponse, compute_margins
from steadfuse_cloud.verification.linear.plant_identification import fit_step
from steadfuse_cloud.verification.linear.step_response import StepResponse
from steadfuse_cloud.verification.verify import verify_loop
from steadfuse_edge.control.controller_input import ControllerInput
from steadfuse_edge.control.state_space import build_closed_loop, compute_spectral_radius, discretise_plant
from steadfuse_edge.control.supervisor import ControlSupervisor
from tests.support.control_loops import SWITCHING_UNSTABLE_GAINS, make_controller_parameters

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"delay": 0},
        {"plant": {"gain": 1, "lag": 1, "dead_time": 0.25}, "gains": {"nominal": {"kp": 1, "ki": 1, "kd": 0.1}}},
    ],
)
def test_margins_match_pole_crossing_of_unit_circle(overrides):
    parameters = make_controller_parameters(**overrides)
    gains = parameters.gains[0]
    margins = compute_margins(parameters, FrequencyResponse(parameters), gains)
    for fraction, is_stable in ((0.96, True), (1.04, False)):
        scaled_gains = gains.scale_by(fraction * 10 ** (margins.gain_margin_db / 20))
        delayed_parameters = make_controller_parameters(
            **overrides | {"delay": parameters.delay_s + fraction * margins.delay_margin_s}
        )
        assert (compute_spectral_radius(build_closed_loop(parameters, scaled_gains).a) < 1) == is_stable
        assert (compute_spectral_radius(build_closed_loop(delayed_parameters, gains).a) < 1) == is_stable


def test_step_response_metrics_match_analytic_values():
    time = np.arange(0, 30, 0.001)
    assert StepResponse.from_response(1 - np.exp(-time), 0.001)[:3] == pytest.approx(
        (np.log(9), 0, np.log(50)), abs=0.002
    )
    phase = 0.75**0.5 * time
    underdamped = 1 - np.exp(-time / 2) * (np.cos(phase) + np.sin(phase) / 3**0.5)
    assert StepResponse.from_response(underdamped, 0.001).overshoot == pytest.approx(np.exp(-np.pi / 3**0.5), abs=1e-4)
    assert StepResponse.from_response(np.full(10, 0.5), 1)[:3] == (np.inf, 0, np.inf)


@settings(max_examples=10)
@given(
    gain=st.sampled_from([-2000, -1, 1e-4, 3]),
    lag=st.floats(0.01, 20),
    second_lag=st.sampled_from([0, 0.3, 2]),
    dead_time=st.floats(0, 1.2),
    integrating=st.booleans(),
)
def test_proposed_gains_pass_every_criterion(**plant):
    verification = verify_loop(make_controller_parameters(plant=plant, gains=None, settling_limit=None), trial_count=0)
    assert verification.has_proposed_gains
    assert [result for result in evaluate_criteria(verification) if not result.has_passed] == []


@pytest.mark.parametrize("dead_time", [0, 6])
def test_common_lyapunov_function_decreases_under_random_switching(dead_time):
    gains = {"nominal": {"kp": 0.3, "ki": 0.04, "kd": 0.1}}
    loops, certificate, *_ = analyse_switching(
        make_controller_parameters(plant={"gain": 1, "lag": 9, "dead_time": dead_time}, gains=gains)
    )
    assert certificate.dwell_ticks == 1 and ("Riccati" in certificate.method) == (dead_time > 0)
    rng = np.random.default_rng(0)
    p = certificate.lyapunov_matrices[0]
    x = rng.normal(size=len(p))
    for mode in rng.integers(3, size=1000):
        previous_lyapunov_value = x @ p @ x
        x = loops[mode] @ x
        assert 0 < x @ p @ x <= (1 - certificate.min_decrease) * previous_lyapunov_value


def test_min_decrease_is_negative_for_invalid_matrices():
    loops = [np.array([[0.5, 2], [0, 0.5]])]
    assert compute_min_decrease(loops, [np.diag([1.0, 100])], 1) > 0
    assert compute_min_decrease(loops, [np.eye(2)], 1) < 0
    assert compute_min_decrease([2 * np.eye(2)], [-np.eye(2)], 1) < 0


@pytest.fixture(scope="module")
def unstable_parameters():
    return make_controller_parameters(gains=SWITCHING_UNSTABLE_GAINS, output_range=(-1e9, 1e9), rate_limit=None)


@pytest.fixture(scope="module")
def unstable_analysis(unstable_parameters):
    return analyse_switching(unstable_parameters)


def test_unstable_cycle_is_reproduced_by_supervisor(unstable_parameters, unstable_analysis):
    loops, certificate, cycle, _ = unstable_analysis
    assert max(map(compute_spectral_radius, loops)) < 1 and certificate is None
    supervisor = ControlSupervisor(unstable_parameters)
    plant = discretise_plant(unstable_parameters)
    state = supervisor.create_state(1)
    x = np.array([0.01, 0])
    amplitudes = []
    for mode, duration_ticks in cycle.mode_durations * 20:
        for _ in range(duration_ticks):
            controller_input = ControllerInput.from_estimate(plant.c @ x)._replace(mode=np.array([mode.code]))
            state = supervisor.step(state, controller_input)
            x = plant.a @ x + plant.b * state["output"]
        amplitudes.append(np.abs(x).max())
    assert amplitudes[-1] / amplitudes[-3] == pytest.approx(cycle.growth_factor, rel=1e-3) and cycle.growth_factor > 1.3


def test_required_dwell_is_certified_and_stable(unstable_analysis):
    loops, _, _, dwell_ticks = unstable_analysis
    parameters = make_controller_parameters(gains=SWITCHING_UNSTABLE_GAINS, dwell=0.1 * dwell_ticks)
    assert analyse_switching(parameters).certificate.dwell_ticks == dwell_ticks
    for first_ticks, second_ticks in itertools.product(range(dwell_ticks, dwell_ticks + 15), repeat=2):
        transition = np.linalg.matrix_power(loops[0], first_ticks) @ np.linalg.matrix_power(loops[1], second_ticks)
        assert compute_spectral_radius(transition) < 1


def simulate_step_recording(plant, duration_s=600, noise_sigma=0.05):
    """Return a recording of a valve step from 40 to 55. The valve is logged only when it moves."""
    output_changes = 15.0 * (np.arange(duration_s) >= 50)
    value = (
        70
        + discretise_plant(make_controller_parameters(1, plant=plant, delay=0)).simulate_response(output_changes)[:, 0]
    )
    value += np.random.default_rng(0).normal(0, noise_sigma, duration_s)
    valve = Signal(np.array([0, 50]) * SECOND_US, np.array([40.0, 55]))
    return {"outlet": Signal(np.arange(duration_s) * SECOND_US, value), "valve": valve}


@pytest.mark.parametrize(
    "plant",
    [
        {"gain": 0.6, "lag": 60, "dead_time": 10},
        {"gain": -2, "lag": 50, "second_lag": 20, "dead_time": 6},
        {"gain": 0.004, "lag": 25, "dead_time": 12, "integrating": True},
    ],
)
def test_fit_step_recovers_plant(plant):
    fit = fit_step(simulate_step_recording(plant), None, None)
    assert fit.column_names == ("valve", "outlet") and fit.plant.rest == pytest.approx((40, 70), abs=0.2)
    assert fit.plant.model_dump(exclude_defaults=True, exclude={"rest"}) == pytest.approx(plant, rel=0.1)


def test_fit_step_rejects_inadequate_recording():
    plant = {"gain": 0.6, "lag": 60, "dead_time": 10}
    with pytest.raises(SteadfuseError, match="explain only"):
        fit_step(simulate_step_recording(plant, noise_sigma=5), "valve", "outlet")
    with pytest.raises(SteadfuseError, match="far from settled"):
        fit_step(simulate_step_recording(plant, duration_s=130), "valve", "outlet")
    with pytest.raises(SteadfuseError, match="valve never changes"):
        fit_step(simulate_step_recording(plant) | {"valve": Signal(np.array([0]), np.array([40.0]))}, "valve", None)
    with pytest.raises(SteadfuseError, match="--output and --value"):
        fit_step(simulate_step_recording(plant) | {"inlet": simulate_step_recording(plant)["outlet"]}, "valve", None)
