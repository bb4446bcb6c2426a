"""The controller among the other services, on a simulated clock."""

from datetime import datetime

import numpy as np
import pytest

from steadfuse.errors import SteadfuseError
from steadfuse.timestamps import SECOND_US, to_microseconds
from steadfuse_services.live.controller import ControllerService
from tests.support.control_loops import PUMP_CONTROLLER
from tests.support.service_harness import ServiceHarness

SERVICES = ("simulator", "preprocess", "fusion", "monitor", "controller")


class ControllerHarness(ServiceHarness):
    def __init__(self, services=SERVICES, assets=("pump",), **changes):
        super().__init__(services, assets=assets, controller=PUMP_CONTROLLER | changes)
        for asset in self.services["simulator"].simulated_assets.values() if "simulator" in services else ():
            asset.pump.rng = np.random.default_rng(0)

    def run_for(self, duration_s):
        for _ in range(round(duration_s / 0.05)):
            self.advance_time(0.05)
        return self

    def send_action(self, action, is_retained=False, **fields):
        self.publish("steadfuse/pump/operator", {"action": action} | fields, is_retained)

    def send_setpoint(self, setpoint, is_retained=False):
        self.publish("steadfuse/pump/setpoint", setpoint, is_retained)
        return self

    def restart_controller(self, downtime_s):
        saved_state = self.services.pop("controller").collect_unsaved_state(self.now_us, is_forced=True)
        self.run_for(min(downtime_s, 1))
        self.now_us += max(downtime_s - 1, 0) * SECOND_US
        self.services["controller"] = ControllerService(self.context)
        self.services["controller"].restore_state(saved_state, self.now_us)
        self.published.clear()
        return self


def test_manual_sends_no_command_and_automatic_starts_from_actuator():
    harness = ControllerHarness(start="manual").send_setpoint(1).run_for(3)
    assert not harness.get_json_payloads("command")
    assert harness.get_last_json("loop")["station"] == "manual"
    assert harness.get_last_json("loop")["advice"] > 0.5
    harness.send_action("automatic", output=0.6)
    commands = harness.run_for(4).get_json_payloads("command")
    assert len(commands) == 40
    assert 0.6 < commands[0]["value"] < 1
    assert harness.get_last_json("truth")["value"] == pytest.approx(1, abs=0.25)
    harness.send_action("manual")
    assert harness.run_for(1).get_json_payloads("command") == commands


def test_each_asset_has_independent_loop():
    harness = ControllerHarness(assets=("other", "pump")).send_setpoint(-1).run_for(4)
    loads = [asset.pump.load for asset in harness.services["simulator"].simulated_assets.values()]
    assert loads == pytest.approx([0, -1], abs=0.25)


def test_interlock_forces_fallback_before_next_tick():
    harness = ControllerHarness(fallback=-0.2).send_setpoint(1).run_for(3)
    harness.send_action("interlock")
    harness.advance_time(0.001)
    assert harness.get_last_json("command")["value"] == -0.2
    assert {command["value"] for command in harness.run_for(1).get_json_payloads("command")[-10:]} == {-0.2}
    harness.send_action("release")
    assert harness.run_for(0.1).get_last_json("command")["value"] < 0.4
    assert harness.run_for(4).get_last_json("truth")["value"] == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("lost_service", SERVICES[:-1])
def test_commands_continue_in_safe_mode_after_service_loss(lost_service):
    harness = ControllerHarness().send_setpoint(1).run_for(3)
    del harness.services[lost_service]
    harness.published.clear()
    # The temperature's last reading is valid for 3 s, and the ramp to the fallback may take another 3 s.
    commands = harness.run_for(6.5).get_json_payloads("command")
    assert len(commands) >= 64
    assert {command["mode"] for command in commands[7:]} == {"safe"}
    command_steps = np.diff([command["value"] for command in commands[7:]])
    assert commands[-1]["value"] == 0
    assert -0.1001 < command_steps.min() < 0
    assert "there is no estimate" in harness.get_events("control")[-1]["text"]


def test_stalled_controller_ignores_old_statuses():
    harness = ControllerHarness().send_setpoint(1).run_for(3)
    stalled = harness.services.pop("controller")
    harness.published.clear()
    backlog = harness.run_for(2).get_json_payloads("status")[:5]
    harness.services = {"controller": stalled}
    for status in backlog:
        harness.publish("steadfuse/pump/status", status)
    (command,) = harness.run_for(0.05).get_json_payloads("command")
    assert command["mode"] == "safe"
    assert harness.now_us - to_microseconds(datetime.fromisoformat(command["time"])) < SECOND_US / 10


def test_tracking_failure_raises_one_alarm():
    harness = ControllerHarness(follow_time=1).run_for(2)
    harness.services["simulator"].handle_message = lambda message, now_us: None
    assert harness.send_setpoint(1).run_for(4).get_last_json("loop")["not_following"]
    assert [event["state"] for event in harness.get_events("control")].count("not_following") == 1


def test_invalid_message_is_refused_without_state_change():
    harness = ControllerHarness().send_setpoint(0.5).run_for(3)
    status = harness.get_last_json("status")
    del harness.services["monitor"]
    invalid_changes = [{"estimate": 1e308}, {"estimate": "high"}, {"estimate": [1, 2]}, {"mode_code": 7}, {"sigma": {}}]
    invalid_changes += [{"time": "2099-01-01T00:00:00Z"}, {"time": "2026-03-14T09:30:03"}, {"time": 5}]
    messages = [("status", status | change) for change in invalid_changes] + [
        ("status", {"time": status["time"], "mode": 0})
    ]
    messages += [("setpoint", payload) for payload in ("NaN", '"1"', "true")]
    state_before = repr(harness.services["controller"].state)
    for topic, payload in messages:
        with pytest.raises(ValueError):
            harness.publish(f"steadfuse/pump/{topic}", payload)
    harness.send_setpoint(1.6)
    harness.send_action("manual", is_retained=True)
    assert repr(harness.services["controller"].state) == state_before
    assert [event["text"] for event in harness.run_for(0.05).get_events("operator")[1:]] == [
        "refused: set point 1.6; the set point is a number from -1.5 to 1.5",
        "refused: manual; a retained action would be repeated at every start",
    ]


def test_restart_resumes_automatic_only_after_short_downtime():
    harness = ControllerHarness(start="manual")
    harness.send_action("automatic")
    output = harness.send_setpoint(-1, is_retained=True).send_setpoint(1).run_for(3).get_last_json("command")["value"]
    harness.restart_controller(downtime_s=0).send_setpoint(-1, is_retained=True).run_for(0.3)
    assert harness.get_json_payloads("command")[0]["value"] == pytest.approx(output, abs=0.15)
    assert harness.get_last_json("loop")["setpoint"] == 1
    loop_status = harness.restart_controller(downtime_s=60).run_for(1).get_last_json("loop")
    assert not harness.get_json_payloads("command")
    assert (loop_status["station"], loop_status["setpoint"], loop_status["output"]) == (
        "manual",
        1,
        0,
    )


def test_interlock_survives_restart():
    harness = ControllerHarness(("controller",), fallback=0.3)
    harness.send_action("interlock")
    assert harness.restart_controller(downtime_s=600).run_for(0.2).get_last_json("loop")["interlock"]


def test_unsafe_config_is_refused_at_start():
    with pytest.raises(SteadfuseError, match="--clock data"):
        ServiceHarness(["controller"], controller=PUMP_CONTROLLER, clock="data")
    with pytest.raises(SteadfuseError, match="unstable"):
        ControllerHarness(gains={"nominal": {"kp": -1, "ki": -2}})
    with pytest.raises(SteadfuseError, match="readback 'valve'"):
        ControllerHarness(readback="valve")
