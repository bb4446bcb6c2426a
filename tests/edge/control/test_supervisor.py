import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from steadfuse.enums import FeedbackSource, Mode
from steadfuse.errors import SteadfuseError
from steadfuse_cloud.verification.linear.step_response import compute_setpoint_response
from steadfuse_edge.control.controller_input import ControllerInput
from steadfuse_edge.control.state_space import build_closed_loop, check_stability, discretise_plant
from steadfuse_edge.control.supervisor import ControlSupervisor
from tests.support.control_loops import make_controller_parameters

PID = {"nominal": {"kp": 1.0, "ki": 1.5, "kd": 0.1}}
TWO_LAGS = {"gain": 1, "lag": 0.5, "second_lag": 0.2, "dead_time": 0.13}


class SupervisorHarness:
    """The supervisor in closed loop with its own plant model."""

    def __init__(self, **changes):
        self.parameters = make_controller_parameters(**changes)
        self.supervisor = ControlSupervisor(self.parameters)
        self.plant = discretise_plant(self.parameters)
        self.state = self.supervisor.create_state(1)
        self.plant_state = np.zeros(len(self.plant.a))
        self.values = []
        self.outputs = []

    def set_state(self, **values):
        self.state |= {name: np.array([value]) for name, value in values.items()}
        return self

    def run_ticks(self, tick_count, error=0.0, is_jammed=False, **input_fields):
        for _ in range(tick_count):
            value = self.plant.c @ self.plant_state
            inputs = ControllerInput.from_estimate(value + error)._replace(
                **{name: np.array([field_value]) for name, field_value in input_fields.items()}
            )
            self.state = self.supervisor.step(self.state, inputs)
            self.plant_state = (
                self.plant_state if is_jammed else self.plant.a @ self.plant_state + self.plant.b * self["output"]
            )
            self.values.append(value.item())
            self.outputs.append(self["output"])
        return self

    def __getitem__(self, name):
        return self.state[name].item()


@pytest.mark.parametrize("is_integrating", [False, True])
def test_discretised_plant_matches_continuous_step_response(is_integrating):
    parameters = make_controller_parameters(plant=TWO_LAGS | {"gain": -3, "integrating": is_integrating})
    times_s = np.arange(0, 3, 0.01)
    step_response = signal.step(([-3], np.polymul([0.1, 0.7, 1], [1, 0] if is_integrating else [1])), T=times_s)[1]
    expected = np.interp(0.1 * np.arange(30) - 0.23, times_s, step_response)
    assert discretise_plant(parameters).simulate_response(np.ones(30))[:, 0] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("mode", Mode)
def test_closed_loop_matrices_match_supervisor_setpoint_response(mode):
    loop = SupervisorHarness(plant=TWO_LAGS, gains=PID, feedforward=False).run_ticks(9, mode=mode.code)
    loop.set_state(setpoint=0.3).run_ticks(60, mode=mode.code)
    assert loop.values[9:] == pytest.approx(
        0.3 * compute_setpoint_response(loop.parameters, loop.parameters.gains[mode.code], 60)
    )


@pytest.mark.parametrize("mode", Mode)
def test_closed_loop_matrices_match_supervisor_error_response(mode):
    loop = SupervisorHarness(plant=TWO_LAGS, gains=PID).run_ticks(9, mode=mode.code)
    errors = np.random.default_rng(0).normal(0, 0.1, 40)
    for error in errors:
        loop.run_ticks(1, error, mode=mode.code)
    expected = build_closed_loop(loop.parameters, loop.parameters.gains[mode.code]).simulate_response(errors)
    assert np.column_stack([loop.values, loop.outputs])[9:] == pytest.approx(expected)


def test_feedforward_gives_degraded_mode_nominal_setpoint_response():
    def compute_responses(mode, **changes):
        loop = SupervisorHarness(plant=TWO_LAGS, gains=PID, **changes).run_ticks(9, mode=mode.code)
        loop.set_state(setpoint=0.4).run_ticks(7, mode=mode.code).set_state(setpoint=-0.2).run_ticks(
            200, mode=mode.code
        )
        return loop.values[:200], loop.run_ticks(1, error=0.1, mode=mode.code)["output"] - loop.outputs[-2]

    (nominal, nominal_move) = compute_responses(Mode.NOMINAL)
    (degraded, degraded_move) = compute_responses(Mode.DEGRADED)
    assert degraded == pytest.approx(nominal)
    assert degraded_move == pytest.approx(0.6 * nominal_move, rel=1e-3)
    assert compute_responses(Mode.DEGRADED, feedforward=False)[0][15] < 0.7 * nominal[15]


def test_gain_and_automatic_transfers_are_bumpless():
    loop = SupervisorHarness().set_state(setpoint=1.0).run_ticks(100)
    for mode in (Mode.DEGRADED, Mode.SAFE, Mode.NOMINAL):
        assert loop.run_ticks(6, mode=mode.code)["mode"] == mode.code
    assert loop.outputs[-18:] == pytest.approx([1] * 18, abs=1e-6)

    loop.set_state(automatic=False, setpoint=0.0).run_ticks(50, actuator_position=0.8)
    assert loop["output"] == 0.8 > loop.supervisor.recommend_output(loop.state)
    # Only one tick's integral, and no proportional kick, although the error is large.
    assert loop.set_state(automatic=True).run_ticks(1)["output"] == pytest.approx(0.8 - 2.6 * 0.1 * 0.8, abs=1e-3)


def test_saturation_causes_no_windup():
    short, long = (
        SupervisorHarness(output_range=(-1, 1)).set_state(setpoint=1.5).run_ticks(tick_count)
        for tick_count in (60, 600)
    )
    for loop in (short, long):
        assert loop["output"] == 1
        assert loop.set_state(setpoint=0.5).run_ticks(15).values[-1] == pytest.approx(0.5, abs=0.03)
    assert long.values[-15:] == pytest.approx(short.values[-15:], abs=1e-3)


@given(
    st.lists(
        st.tuples(st.floats(-1.5, 1.5), st.floats(-50, 50) | st.just(np.nan), st.integers(0, 2), st.booleans()),
        max_size=40,
    )
)
def test_limits_and_dwell_time_hold_for_any_input(ticks):
    loop = SupervisorHarness(rate_limit=3, gains=PID)
    ticks_in_mode = 99
    for setpoint, error, mode, is_uncertain in ticks:
        output = loop["output"]
        previous_mode = loop["mode"]
        loop.set_state(setpoint=setpoint).run_ticks(1, error, mode=mode, is_uncertain=is_uncertain)
        assert abs(loop["output"]) <= 2.5 and abs(loop["output"] - output) <= 0.3 + 1e-12
        assert (
            loop["mode"] == Mode.SAFE.code if np.isnan(error) else loop["mode"] == previous_mode or ticks_in_mode >= 5
        )
        ticks_in_mode = ticks_in_mode + 1 if loop["mode"] == previous_mode else 1


def test_missing_estimate_ramps_to_fallback_and_resumes():
    loop = (
        SupervisorHarness(fallback=-0.5, fallback_rate=1).set_state(setpoint=1.0).run_ticks(100).run_ticks(20, np.nan)
    )
    assert loop.outputs[100:] == pytest.approx(np.maximum(1 - 0.1 * np.arange(1, 21), -0.5), abs=1e-6)
    assert (loop["mode"], loop["basis"]) == (Mode.SAFE.code, FeedbackSource.NO_DATA.code)
    assert -0.5 < loop.run_ticks(1)["output"] < 0
    assert loop.run_ticks(60).values[-1] == pytest.approx(1, abs=0.01)


def test_integrating_plant_recovers_quickly_from_fallback():
    tank = {"plant": {"gain": 0.5, "lag": 0.2, "integrating": True}, "gains": {"nominal": {"kp": 2, "ki": 0.05}}}
    loop = SupervisorHarness(fallback=-1, **tank).set_state(output=0.0).run_ticks(20).run_ticks(30, np.nan)
    assert loop.values[-1] < -0.7 and loop.run_ticks(1)["output"] < 0
    assert abs(loop.run_ticks(60).values[-1]) < 0.06
    loop.set_state(automatic=False).run_ticks(300, actuator_position=0.0)
    assert loop.set_state(automatic=True, setpoint=1.0, error=1 - loop.values[-1]).run_ticks(3)["output"] < 0.05


def test_outage_does_not_reset_reconstruction_time_limit():
    loop = (
        SupervisorHarness(rebuilt_limit=3)
        .set_state(setpoint=1.0)
        .run_ticks(50)
        .run_ticks(20, is_reconstructed=True)
        .run_ticks(5, np.nan)
    )
    assert loop.run_ticks(10, is_reconstructed=True)["basis"] == FeedbackSource.REBUILT.code
    assert loop.run_ticks(1, is_reconstructed=True)["basis"] == FeedbackSource.TIMED_OUT.code
    assert loop.run_ticks(30, is_reconstructed=True)["output"] == 0
    assert loop.run_ticks(1)["basis"] == FeedbackSource.MEASURED.code


def test_control_on_reconstruction_stays_ended_after_leaving_range():
    loop = SupervisorHarness().set_state(setpoint=1.0).run_ticks(50, is_out_of_range=True)
    assert loop["basis"] == FeedbackSource.MEASURED.code
    assert (
        loop.run_ticks(4, is_reconstructed=True, is_out_of_range=True).run_ticks(1, is_reconstructed=True)["basis"]
        == FeedbackSource.REBUILT.code
    )
    loop.run_ticks(5, is_reconstructed=True, is_out_of_range=True).run_ticks(40, is_reconstructed=True)
    assert (loop["basis"], loop["mode"], loop["output"]) == (FeedbackSource.OUT_OF_RANGE.code, Mode.SAFE.code, 0)


def test_fluctuating_sigma_keeps_loop_open():
    loop = SupervisorHarness().run_ticks(10)
    assert {loop.run_ticks(1, is_uncertain=tick % 3 == 0)["basis"] for tick in range(20)} == {
        FeedbackSource.TOO_VAGUE.code
    }
    assert loop.run_ticks(5)["basis"] == FeedbackSource.MEASURED.code


def test_tracking_alarm_detects_jammed_actuator_but_not_large_steps():
    loop = SupervisorHarness(rate_limit=0.4)
    for setpoint in (1.5, -1.5):
        assert not any(loop.set_state(setpoint=setpoint).run_ticks(1)["not_following"] for _ in range(150))
    assert not loop.set_state(setpoint=0.0).run_ticks(45, is_jammed=True)["not_following"]
    assert loop.run_ticks(10, is_jammed=True)["not_following"]
    assert not loop.run_ticks(300)["not_following"]


def test_check_stability_names_unstable_mode():
    check_stability(make_controller_parameters())
    with pytest.raises(SteadfuseError, match="the safe gains make the configured plant unstable"):
        check_stability(make_controller_parameters(gains={"nominal": {"kp": 1, "ki": 2}, "safe": {"kp": 9, "ki": 2}}))
