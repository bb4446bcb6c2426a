"""The monitor's alarms and the operator actions on them, among the other edge services."""

import numpy as np
import pytest

from steadfuse.messages.alarms import OperatorAction
from steadfuse_services.live.monitor import MonitorService
from tests.support.service_harness import PumpHarness


def drop_samples(_values):
    return None


@pytest.fixture
def harness():
    harness = PumpHarness()
    harness.run_pump(4)
    return harness


def test_acknowledged_alarm_stays_until_fault_clears(harness):
    harness.run_pump(3, pressure=drop_samples)
    assert harness.get_last_json("fault/pressure")["state"] == "unacknowledged"
    assert harness.get_last_json("health")["unacknowledged_sensors"] == "pressure"
    harness.send_action("acknowledge", by="night shift")
    assert harness.get_last_json("fault/pressure").items() >= {"state": "acknowledged", "fault": "dropout"}.items()
    assert (
        harness.get_last_json("health").items() >= {"unacknowledged_sensors": "", "faulty_sensors": "pressure"}.items()
    )
    harness.run_pump(12)
    assert (
        harness.get_last_json("fault/pressure").items()
        >= {"state": "normal", "ne107": "normal", "opcua_code": 0}.items()
    )
    texts = [event["text"] for event in harness.get_events("operator")]
    assert texts == ["acknowledge, by: night shift"]
    assert [event["kind"] for event in harness.get_events("raise", "clear")] == ["raise", "clear"]


def test_shelved_alarm_is_suppressed_until_expiry(harness):
    harness.send_action("shelve", "pressure", seconds=5)
    harness.run_pump(4, pressure=drop_samples)
    assert harness.get_last_json("fault/pressure").items() >= {"state": "shelved", "fault": "dropout"}.items()
    assert (harness.get_events("raise"), harness.get_last_json("status")["mode"]) == ([], "degraded")
    harness.run_pump(2, pressure=drop_samples)
    assert harness.get_last_json("fault/pressure").items() >= {"state": "unacknowledged", "shelved_until": None}.items()
    assert len(harness.get_events("raise")) == 1


def test_out_of_service_sensor_is_shown_but_not_used_or_flagged(harness):
    harness.send_action("out_of_service", "pressure")
    harness.run_pump(4, pressure=lambda values: values + 500)
    status = harness.get_last_json("status")
    assert status["pressure.reading"] == pytest.approx(status["pressure.value"] + 500, abs=2)
    assert status["estimate"] == pytest.approx(harness.pump.load, abs=0.3)
    expected = {"state": "out_of_service", "ne107": "function_check", "opcua": "UncertainSubstituteValue"}
    assert harness.get_last_json("fault/pressure").items() >= expected.items()
    harness.run_pump(1)
    harness.send_action("in_service", "pressure")
    harness.run_pump(10)
    assert (harness.get_last_json("fault/pressure")["quality"], harness.get_last_json("status")["mode"]) == (
        "good",
        "nominal",
    )
    assert harness.get_events("raise") == []


@pytest.mark.parametrize("sensor", ["pressure", "vibration"])
def test_replaced_sensor_learns_its_offset(harness, pump_model, sensor):
    offset = 1.5 * float(pump_model.tables.scale[pump_model.description.sensor_names.index(sensor), 0])
    shifted = {sensor: lambda values: values + offset}
    harness.run_pump(8, **shifted)
    assert harness.get_last_json(f"fault/{sensor}")["fault"] != "ok"
    harness.send_action("replaced", sensor)
    assert harness.get_last_json(f"fault/{sensor}")["state"] == "learning"
    harness.run_pump(35, **shifted)
    assert not {"bias", "gain"} & {status[f"{sensor}.fault"] for status in harness.get_json_payloads("status")[-340:]}
    alarm = harness.get_last_json(f"fault/{sensor}")
    status = harness.get_last_json("status")
    assert (alarm["state"], alarm["quality"], status["mode"]) == ("normal", "good", "nominal")
    assert alarm["offset"] == pytest.approx(offset, rel=0.15)
    assert status[f"{sensor}.value"] == pytest.approx(status[f"{sensor}.reading"])
    assert status["estimate"] == pytest.approx(harness.pump.load, abs=0.2)
    assert [event["state"] for event in harness.get_events("operator")] == ["replaced", "learned"]


def test_operator_states_survive_restart(harness):
    harness.send_action("out_of_service", "current")
    harness.send_action("shelve", "pressure")
    monitor = MonitorService(harness.context)
    monitor.restore_state(
        harness.services["monitor"].collect_unsaved_state(harness.now_us, is_forced=False), harness.now_us
    )
    states = {message.names[-1]: getattr(message.payload, "state", None) for message in monitor.get_retained_messages()}
    assert (states["current"], states["pressure"]) == ("out_of_service", "shelved")


def test_invalid_action_is_refused_with_reason(harness):
    harness.send_action("shelve", "presure")
    assert harness.get_last_json("event")["state"] == "refused"
    assert "the sensors are" in harness.get_last_json("event")["text"]
    with pytest.raises(ValueError, match="replaced needs a sensor"):
        OperatorAction(action="replaced")


def test_recurring_alarm_requires_maintenance(harness):
    for _ in range(3):
        harness.run_pump(2, current=lambda values: values * np.nan)
        harness.run_pump(10)
    assert harness.get_last_json("fault/current").items() >= {"fault": "ok", "ne107": "maintenance_required"}.items()
    harness.send_action("acknowledge", "current")
    assert harness.get_last_json("fault/current")["ne107"] == "normal"


@pytest.mark.parametrize(
    ("distortion", "expected"),
    [
        (lambda _values: None, {"reason": "timeout", "reason_code": 6}),
        (lambda values: values + 3, {"reason": "network", "reason_code": 1}),
    ],
)
def test_fault_topic_gives_reason_until_alarm_clears(distortion, expected):
    harness = PumpHarness()
    harness.run_pump(4)
    harness.run_pump(5, current=distortion)
    assert harness.get_last_json("fault/current").items() >= expected.items()
    harness.run_pump(20)
    assert harness.get_last_json("fault/current").items() >= {"fault": "ok", "reason": "none", "reason_code": 0}.items()
