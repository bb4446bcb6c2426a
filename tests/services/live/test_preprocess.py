"""Missing, duplicate and invalid readings from devices, through the edge services on the demo's pump."""

import json

import numpy as np
import pytest

from steadfuse import topics
from steadfuse.config.loader import load_config
from steadfuse.timestamps import SECOND_US, to_datetime
from steadfuse_services.demo.tour import DEMO_CONFIG_FILE, DEMO_MODEL_DIRECTORY
from steadfuse_services.service_registry import EDGE_SERVICES
from tests.support.live_servers import wait_until
from tests.support.service_harness import PumpHarness, ServiceHarness

TEMPERATURE_TOPIC = "steadfuse/pump/in/temperature"


class ThermometerHarness(PumpHarness):
    """A healthy pump, whose temperature the test sends as a plain device would."""

    def send_readings(self, *readings):
        """Send one of `readings` each second: a payload, a list of them, or a function of the true temperature."""
        for reading in readings:

            def send(values, reading=reading):
                self.true_temperature = float(values[-1])
                payloads = reading(self.true_temperature) if callable(reading) else reading
                for payload in payloads if isinstance(payloads, list) else [payloads]:
                    self.publish(TEMPERATURE_TOPIC, payload)

            self.run_pump(1, temperature=send)

    def send_healthy_readings(self, seconds):
        self.send_readings(*[float] * seconds)

    def get_column(self, name):
        return [status[name] for status in self.get_json_payloads("status")]


def build_timed_reading(harness, value, seconds_ago=0):
    return {"value": value, "time": to_datetime(harness.now_us - seconds_ago * SECOND_US).isoformat()}


def test_retained_reading_without_time_is_ignored():
    harness = ServiceHarness()
    harness.publish(TEMPERATURE_TOPIC, "1500", is_retained=True)
    harness.publish("steadfuse/pump/in/pressure", build_timed_reading(harness, 4, seconds_ago=600), is_retained=True)
    for _ in range(30):
        harness.advance_time(0.1)
    assert len(harness.get_samples("temperature")[0]) == 0
    statuses = harness.get_json_payloads("status")
    assert {(status["temperature.fault"], status["pressure.fault"], status["estimate"]) for status in statuses} == {
        ("dropout", "dropout", None)
    }


def test_duplicates_and_backlog_change_no_status():
    plain = ThermometerHarness()
    noisy = ThermometerHarness()
    plain.send_readings(*[lambda temperature: build_timed_reading(plain, temperature)] * 6)
    noisy.send_readings(lambda temperature: build_timed_reading(noisy, temperature))
    noisy.send_readings(
        *[
            lambda temperature: [
                build_timed_reading(noisy, temperature),
                build_timed_reading(noisy, 19, seconds_ago=60),
                build_timed_reading(noisy, temperature),
            ]
        ]
        * 5
    )
    assert noisy.get_json_payloads("status") == plain.get_json_payloads("status")
    assert noisy.context.error_log.error_counts["old block"] == 10


def test_unset_clock_keeps_values_and_is_reported():
    harness = ThermometerHarness()
    harness.send_readings(
        *(
            lambda temperature, second=second: {"value": temperature, "time": f"1970-01-01T00:00:0{second}Z"}
            for second in range(8)
        )
    )
    harness.send_readings(*[lambda temperature: build_timed_reading(harness, temperature)] * 4)
    assert np.diff(harness.get_samples("temperature")[0]).tolist() == [SECOND_US] * 11
    plain = ThermometerHarness()
    plain.send_healthy_readings(12)
    assert harness.get_json_payloads("status") == plain.get_json_payloads("status")
    assert [event["state"] for event in harness.get_events("input")] == ["clock"]


def test_report_on_change_sensor_is_valid_within_dropout_timeout():
    harness = ThermometerHarness(sensors={"temperature": {"silence": 10}})
    harness.pump.sample_demand = lambda: 0.0
    harness.send_healthy_readings(8)
    last_temperature = harness.true_temperature
    harness.send_readings(*[[]] * 8)
    assert (
        harness.get_last_json("status")["temperature.fault"],
        harness.get_last_json("status")["temperature.value"],
    ) == (
        "ok",
        last_temperature,
    )
    harness.send_readings([], [], [])
    assert harness.get_last_json("status")["temperature.fault"] == "dropout"


def test_total_dropout_moves_loop_to_fallback():
    controller = load_config(DEMO_CONFIG_FILE).controller.model_copy(update={"fallback": 0.25, "setpoint": 1.0})
    harness = PumpHarness(services=(*EDGE_SERVICES, "controller"), controller=controller)
    harness.run_pump(4)
    assert harness.get_last_json("command")["value"] != 0.25
    for _ in range(200):
        harness.advance_time(0.05)
    assert harness.get_last_json("command").items() >= {"value": 0.25, "mode": "safe"}.items()
    assert (
        harness.get_last_json("status").items()
        >= {"estimate": None, "pressure.fault": "dropout", "mode": "safe"}.items()
    )
    assert harness.get_last_json("fault/pressure")["quality"] == "bad"
    # The viewer's payloads are flat, strict JSON even without any data.
    for topic, payload in harness.published:
        if topics.Role.VIEWER in topics.match_topic(topic)[0].readers:
            fields = json.loads(payload, parse_constant=pytest.fail)
            assert not topic.startswith("/")
            assert not any(isinstance(value, dict | list) for value in fields.values())


@pytest.mark.parametrize("invalid_payload", ["nan", "85.0", "65535"])
def test_nan_or_error_code_is_flagged_and_does_not_affect_estimate(invalid_payload):
    limits = {"temperature": {"error_codes": [85, -127], "valid_range": [-200, 200]}}
    clean = ThermometerHarness(sensors=limits)
    corrupted = ThermometerHarness(sensors=limits)
    for harness, payload in ((clean, float), (corrupted, invalid_payload)):
        harness.send_healthy_readings(6)
        harness.send_readings(payload)
        harness.send_healthy_readings(8)
    assert [harness.get_column("temperature.fault").count("invalid") > 0 for harness in (clean, corrupted)] == [
        False,
        True,
    ]
    assert corrupted.get_last_json("status")["temperature.fault"] == "ok"
    assert corrupted.get_column("estimate")[40:] == pytest.approx(clean.get_column("estimate")[40:], abs=0.15)


def test_one_good_reading_does_not_clear_fault():
    harness = PumpHarness()
    harness.run_pump(4)
    for seconds, offset in ((10, 10), (0.1, 0), (5, 10)):
        harness.run_pump(seconds, pressure=lambda values, offset=offset: values + offset)
    flagged = {
        name
        for status in harness.get_json_payloads("status")[50:]
        for name, fault in status.items()
        if name.endswith(".fault") and fault != "ok"
    }
    assert flagged == {"pressure.fault"}
    assert "ok" not in [status["pressure.fault"] for status in harness.get_json_payloads("status")[50:]]
    harness.run_pump(1)
    assert harness.get_last_json("status")["pressure.fault"] != "ok"
    harness.run_pump(20)
    assert harness.get_last_json("fault/pressure")["fault"] == "ok"


def test_reading_that_chatters_at_limit_raises_one_alarm():
    harness = ThermometerHarness(sensors={"temperature": {"valid_range": [-100, 100]}})
    harness.send_healthy_readings(15)
    harness.published.clear()
    harness.send_readings(*[float, "100.1"] * 10)
    harness.send_healthy_readings(12)
    assert [event["kind"] for event in harness.get_events("raise", "clear")] == [
        "raise",
        "clear",
    ]


def test_readings_are_used_after_broker_restart(site):
    client = site.connect_client()
    site.start_steadfuse("run", "--model", DEMO_MODEL_DIRECTORY, "--asset", "pump")
    client.wait_for_presence("online", *EDGE_SERVICES)
    site.broker.kill()
    wait_until(lambda: not client.mqtt.is_connected(), "the broker to go")
    client.received.clear()
    site.broker.start()

    def is_reading_used():
        client.publish(TEMPERATURE_TOPIC, "20.3")
        return [
            status
            for status in client.get_json_payloads("steadfuse/pump/status")
            if status["temperature.reading"] == 20.3
        ]

    wait_until(is_reading_used, "the reading in a status")
    client.wait_for_json("steadfuse/pump/health", mode="safe")
