"""Which service logs an operator action, and how, on the test's own clock."""

from datetime import datetime

import pytest

from steadfuse.timestamps import SECOND_US
from tests.support.control_loops import PUMP_CONTROLLER
from tests.support.service_harness import PumpHarness, ServiceHarness


@pytest.fixture
def harness():
    harness = ServiceHarness(("monitor", "controller"), controller=PUMP_CONTROLLER)
    harness.advance_time()
    return harness


def send_message(harness, topic, payload):
    harness.publish(f"steadfuse/pump/{topic}", payload)
    harness.advance_time(0.05)
    harness.advance_time(0.05)


def get_operator_event_texts(harness):
    return [event["text"] for event in harness.get_events("operator")]


def test_only_executing_service_logs_action(harness):
    controller = harness.services.pop("controller")
    send_message(harness, "operator", {"action": "interlock"})
    assert get_operator_event_texts(harness) == []
    harness.services = {"controller": controller}
    send_message(harness, "operator", {"action": "release", "by": "ada"})
    assert get_operator_event_texts(harness) == ["release, by: ada"]


def test_loop_action_is_refused_without_controller():
    harness = ServiceHarness(("monitor",))
    send_message(harness, "operator", {"action": "interlock"})
    assert get_operator_event_texts(harness) == ["refused: interlock; no controller is configured"]


def test_event_names_login_and_claimed_author():
    harness = ServiceHarness(("controller",), controller=PUMP_CONTROLLER, broker={"operator_login": "operator"})
    send_message(harness, "operator/eve", {"action": "manual", "by": "ada"})
    send_message(harness, "operator", {"action": "interlock"})
    send_message(harness, "setpoint/eve", "0.5")
    assert get_operator_event_texts(harness) == [
        "manual, by: ada, login: eve",
        "interlock, login: operator",
        "set point 0.5, login: eve",
    ]
    assert [event["login"] for event in harness.get_events("operator")] == ["eve", "operator", "eve"]


def test_repeated_id_is_answered_but_not_executed(harness):
    for action in ({"action": "release", "id": "1"}, {"action": "interlock"}, {"action": "release", "id": "1"}):
        send_message(harness, "operator", action)
    first, _, repeat = harness.get_events("operator")
    assert repeat == first and first["action_id"] == "1"
    assert harness.get_last_json("loop")["interlock"]


def test_manual_with_invalid_output_stops_commands(harness):
    send_message(harness, "operator", {"action": "manual", "output": 9})
    assert (harness.get_last_json("loop")["station"], harness.get_last_json("loop")["output"]) == ("manual", 0)
    send_message(harness, "operator", {"action": "automatic", "output": 9})
    assert (
        harness.get_last_json("loop")["station"] == "manual"
        and harness.get_events("operator")[-1]["state"] == "refused"
    )


def test_setpoint_stream_is_applied_but_not_logged(harness):
    for index in range(50):
        send_message(harness, "setpoint", index / 100)
    assert harness.get_last_json("loop")["setpoint"] == 0.49
    assert len(get_operator_event_texts(harness)) == 5
    assert [event["state"] for event in harness.get_events("control")].count("setpoint_stream") == 1


def test_cleared_unacknowledged_alarm_stays_visible():
    harness = PumpHarness()
    harness.run_pump(4)
    harness.run_pump(3, pressure=lambda _values: None)
    harness.run_pump(12)
    expected = {"state": "returned_unacknowledged", "fault": "ok", "cleared_fault": "dropout", "quality": "good"}
    assert harness.get_last_json("fault/pressure").items() >= expected.items()
    assert (
        harness.get_last_json("health").items() >= {"unacknowledged_sensors": "pressure", "faulty_sensors": ""}.items()
    )
    assert [event["kind"] for event in harness.get_events("raise", "clear")] == ["raise", "clear"]
    harness.send_action("acknowledge")
    assert harness.get_last_json("fault/pressure").items() >= {"state": "normal", "cleared_fault": None}.items()
    assert harness.get_last_json("health")["unacknowledged_sensors"] == ""


def test_retained_setpoint_action_is_refused_but_retained_bare_setpoint_is_applied(harness):
    harness.publish("steadfuse/pump/setpoint", 0.5, is_retained=True)
    harness.publish("steadfuse/pump/operator", {"action": "setpoint", "value": -1}, is_retained=True)
    harness.advance_time(0.1)
    assert get_operator_event_texts(harness) == [
        "set point 0.5",
        "refused: set point -1; a retained action would be repeated at every start",
    ]
    assert harness.get_last_json("loop")["setpoint"] == 0.5


@pytest.mark.parametrize("step_s", [3600, -3600])
def test_shelving_keeps_its_duration_across_host_clock_step(step_s):
    harness = PumpHarness()
    harness.run_pump(1)
    harness.send_action("shelve", "pressure", seconds=60)
    monitor = harness.services["monitor"]
    expiry = datetime.fromisoformat(harness.get_last_json("fault/pressure")["shelved_until"])
    revision = monitor.actions.get_state("pump").settings["pressure"].revision
    harness.now_us += step_s * SECOND_US
    monitor.handle_clock_step(step_s * SECOND_US, harness.now_us)
    harness.publish_messages(monitor.step(harness.now_us))
    new_expiry = datetime.fromisoformat(harness.get_last_json("fault/pressure")["shelved_until"])
    assert (new_expiry - expiry).total_seconds() == step_s
    assert monitor.actions.get_state("pump").settings["pressure"].revision > revision
