"""Wrong device clocks, late data and steps of the host's clock, through the live services."""

import csv
import functools
import io

import numpy as np
import pytest

from steadfuse.messages.samples import SampleBlock
from steadfuse.simulation.pump import PUMP_PERIOD_US, PUMP_SENSORS
from steadfuse.timestamps import SECOND_US, to_datetime
from steadfuse_services.clients.csv_recorder import CsvRecorder
from tests.support.device_harness import DEMO_CONTROLLER, DeviceHarness, get_time_us

JITTER_S = 0.02


def get_tracking_error(harness):
    return np.sqrt(np.mean(np.square(harness.tracking_errors)))


@functools.cache
def get_reference_error():
    return get_tracking_error(DeviceHarness(has_loop=True, jitter_s=JITTER_S).run_for(8))


def start_harness(**options):
    """Return a harness whose slowest sensor has been received and is trusted."""
    return DeviceHarness(**options).run_for(3.05).clear_history()


def get_status_times_us(harness):
    return np.array([get_time_us(status) for status in harness.get_json_payloads("status")])


@pytest.mark.parametrize(
    ("route", "offset_s", "sensors"),
    [
        ("blocks", 0.5, PUMP_SENSORS),
        ("in", 3, PUMP_SENSORS),
        ("sources", 300, PUMP_SENSORS),
        ("blocks", 2, ["pressure"]),
    ],
)
def test_fast_clock_is_corrected_and_reported_once(route, offset_s, sensors):
    harness = DeviceHarness(has_loop=True, route=route, jitter_s=JITTER_S).set_clock(offset_s, sensors).run_for(8)
    assert get_tracking_error(harness) == pytest.approx(get_reference_error(), rel=0.1)
    assert harness.get_alarms() == []
    assert {
        status[f"{name}.fault"] for status in harness.get_json_payloads("status")[40:] for name in PUMP_SENSORS
    } == {"ok"}
    (event,) = harness.get_clock_events()
    assert "ahead of the host's" in event["text"]
    assert [name for name in PUMP_SENSORS if name in event["text"]] == list(sensors)


def test_temporary_clock_offset_raises_no_alarm():
    harness = start_harness(has_loop=True, jitter_s=JITTER_S).set_clock(300).run_for(5).set_clock(0).run_for(5)
    assert harness.get_alarms() == []
    assert {loop["basis"] for loop in harness.get_json_payloads("loop")} <= {"measured", "rebuilt"}
    assert ["ahead" in event["text"] for event in harness.get_clock_events()] == [True, False]


def test_blocks_from_unset_clock_stay_contiguous():
    harness = DeviceHarness(route="sources", jitter_s=JITTER_S).set_clock(-20 * 365 * 86400).run_for(2)
    times_us, _ = harness.get_samples("vibration")
    assert set(np.diff(times_us)) == {1000}
    assert abs(times_us[-1] - harness.now_us) < 2 * PUMP_PERIOD_US


def test_retained_reading_from_fast_clock_is_ignored():
    harness = DeviceHarness()
    reading = {"value": 4, "time": to_datetime(harness.now_us + 100 * SECOND_US).isoformat()}
    harness.publish("steadfuse/pump/in/pressure", reading, is_retained=True)
    harness.publish(
        "steadfuse/pump/sensor/current", SampleBlock(t=harness.now_us + 100 * SECOND_US, values=[9.0]).encode(), True
    )
    harness.muted_sensors = set(PUMP_SENSORS)
    assert {status["estimate"] for status in harness.run_for(1).get_json_payloads("status")} == {None}


@pytest.mark.parametrize(("offset_s", "delay_s", "batch_s"), [(-1, 0, 0), (0, 2, 0), (0, 0, 1), (300, 0, 1)])
def test_late_data_gives_status_for_every_tick(offset_s, delay_s, batch_s):
    harness = DeviceHarness(jitter_s=JITTER_S).set_clock(offset_s).set_delay(delay_s)
    harness.batch_s = batch_s
    harness.run_for(8)
    assert any("before they arrive, so the statuses wait" in event["text"] for event in harness.get_clock_events())
    harness.clear_history().run_for(2)
    assert harness.get_faults() == set()
    assert np.diff(get_status_times_us(harness)).tolist() == pytest.approx([PUMP_PERIOD_US] * 19)


def test_late_asset_delays_no_other_and_dropout_is_detected():
    harness = DeviceHarness(assets=["pump", "other"]).set_delay(1)
    harness.punctual_assets = ["other"]
    harness.run_for(5).clear_history().run_for(0.5)
    newest = {topic: payload for topic, payload in harness.published if topic.endswith("/status")}
    assert to_datetime(harness.now_us).isoformat()[:21].encode() in newest["steadfuse/other/status"]
    assert (min(harness.status_ages_s), harness.get_faults()) == (pytest.approx(1, abs=0.05), set())
    harness.muted_sensors = {"pressure"}
    assert harness.run_for(2).get_faults() == {("pressure", "dropout")}


@pytest.mark.parametrize("service", ["fusion", "preprocess"])
def test_lost_service_is_detected_while_data_is_late(service):
    harness = DeviceHarness().set_delay(1).run_for(5)
    assert harness.get_last_json("status")["estimate"] is not None
    del harness.services[service]
    assert harness.run_for(1).get_last_json("status")["estimate"] is None


def test_single_backlog_does_not_delay_dropout_detection():
    harness = start_harness().set_delay(2).run_for(0.1).set_delay(0).run_for(3)
    harness.muted_sensors = {"pressure"}
    harness.clear_history().run_for(0.6)
    assert harness.get_last_json("status")["pressure.fault"] == "dropout"
    assert max(harness.status_ages_s) <= 0.15


@pytest.mark.parametrize("first_contact_s", [0, 2])
def test_alarm_reports_data_beyond_max_wait_as_late(first_contact_s):
    harness = DeviceHarness().run_for(first_contact_s).set_clock(-300, ["pressure"]).run_for(5)
    assert (
        harness.get_last_json("fault/pressure")["evidence"]
        == "pressure is late: its samples are dated 5 min before they arrive"
    )
    assert "sent nothing" not in str(harness.get_json_payloads("fault/pressure"))
    assert "a tick waits at most 1 min" in harness.get_clock_events()[0]["text"]


def test_dropout_alarm_updates_evidence_when_late_data_arrives():
    harness = start_harness(has_loop=True).set_delay(2.5, ["pressure"]).run_for(4)
    assert "has sent nothing" in harness.get_events("raise")[0]["evidence"]
    assert "its samples are dated 2.5 s before they arrive" in harness.get_last_json("fault/pressure")["evidence"]
    assert harness.get_last_json("loop")["basis"] == "rebuilt"
    assert max(harness.status_ages_s) <= 0.15


def test_loop_ignores_late_sensor_within_dropout_timeout():
    harness = DeviceHarness(has_loop=True, sensors={"pressure": {"silence": 1}}).set_delay(0.6, ["pressure"]).run_for(5)
    assert harness.get_last_json("status")["pressure.fault"] == "dropout"
    assert "too late for the control loop" in harness.get_clock_events()[0]["text"]


@pytest.mark.parametrize(("delay_s", "batch_s"), [(0.25, 0), (0, 1)])
def test_loop_stays_open_and_reports_late_data(delay_s, batch_s):
    harness = start_harness(has_loop=True).set_delay(delay_s)
    harness.batch_s = batch_s
    harness.run_for(6)
    assert {loop["basis"] for loop in harness.get_json_payloads("loop")[-20:]} == {"no_data"}
    assert harness.get_last_json("status")["estimate"] is not None
    (event,) = [event for event in harness.get_events("control") if event["state"] == "late_data"]
    assert "verified for a `delay` of 0.1 s" in event["text"]
    harness.batch_s = 0
    assert harness.set_delay(0).run_for(2).get_last_json("loop")["basis"] == "measured"


@pytest.mark.parametrize(
    "config",
    [
        {"sensors": {name: {"time": "arrival"} for name in PUMP_SENSORS}},
        {"controller": DEMO_CONTROLLER.model_copy(update={"delay": 0.6, "plant": None})},
    ],
)
def test_loop_uses_late_data_with_arrival_time_or_verified_delay(config):
    harness = DeviceHarness(has_loop=True, **config).set_clock(-0.6).run_for(5).clear_history().run_for(1)
    assert {loop["basis"] for loop in harness.get_json_payloads("loop")} == {"measured"}


@pytest.mark.parametrize(
    ("step_s", "devices_step_too"), [(-10, True), (10, True), (-3, False), (3600, False), (-0.25, True), (0.33, False)]
)
def test_host_clock_step_loses_no_tick(step_s, devices_step_too):
    harness = start_harness(has_loop=True, jitter_s=0.01)
    harness.step_host_clock(step_s)
    harness.set_clock(step_s * devices_step_too).run_for(2)
    assert 19 <= len(harness.get_json_payloads("status")) <= 21
    assert 19 <= len(harness.get_json_payloads("command")) <= 21
    assert harness.get_faults() == set()
    assert {(loop["basis"], loop["mode"]) for loop in harness.get_json_payloads("loop")} == {("measured", "nominal")}
    assert "the host's clock was set" in harness.get_clock_events()[0]["text"]


def test_dropout_detection_and_saving_survive_backward_step():
    harness = start_harness()
    harness.step_host_clock(-70)
    harness.muted_sensors = {"pressure"}
    assert harness.set_clock(-70).run_for(2).get_alarms() == [("pressure", "dropout")]
    harness.now_us += 6 * SECOND_US
    assert all(
        harness.services[name].collect_unsaved_state(harness.now_us, is_forced=False)
        for name in ("preprocess", "fusion")
    )


def test_simulator_keeps_injected_fault_after_backward_step():
    harness = DeviceHarness(extra_services=["simulator"])
    harness.muted_sensors = set(PUMP_SENSORS)
    harness.run_for(2).publish("steadfuse/pump/inject", {"sensor": "pressure", "kind": "dropout", "seconds": 5})
    harness.run_for(1).clear_history().step_host_clock(-1.5)
    assert len(harness.run_for(1).get_json_payloads("truth")) == 10
    assert {status["pressure.fault"] for status in harness.get_json_payloads("status")} == {"dropout"}
    assert {status["current.fault"] for status in harness.get_json_payloads("status")} == {"ok"}


def test_uploader_records_corrected_times_and_no_gap_for_step(tmp_path):
    harness = (
        DeviceHarness(extra_services=["courier"], retraining={}, state=tmp_path).set_clock(3, ["pressure"]).run_for(1)
    )
    samples = harness.services["courier"].batch_builder.build_contents().samples["pump"]
    assert samples["pressure"].to_signal().time[-1] == samples["current"].to_signal().time[-1] == harness.now_us
    harness.step_host_clock(10)
    harness.run_for(0.5)
    assert "unrecorded tick" not in harness.context.error_log.error_counts


@pytest.mark.parametrize("route", ["blocks", "sources"])
def test_csv_recorder_writes_corrected_times(route):
    harness = DeviceHarness(route=route).set_clock(3, ["pressure"])
    file = io.StringIO()
    harness.services = {"record": CsvRecorder(harness.context, file)}
    harness.run_for(1)
    last_times = {row["sensor"]: row["time"] for row in csv.DictReader(io.StringIO(file.getvalue()))}
    assert last_times["pressure"] == last_times["current"]


def test_dashboard_does_not_mark_delayed_status_stale():
    harness = DeviceHarness(extra_services=["dashboard"]).set_delay(3).run_for(8)
    dashboard = harness.services["dashboard"]
    assert harness.status_ages_s[-1] >= 3
    assert dashboard.assets["pump"].status_time_us >= dashboard.get_stale_cutoff(harness.now_us)
    del harness.services["monitor"]
    assert dashboard.assets["pump"].status_time_us < dashboard.get_stale_cutoff(harness.run_for(3.5).now_us)
