"""Real services start on the released Redis records and logbook, and publish what those hold."""

import csv
import json
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.request import urlopen

import msgpack
import paho.mqtt.client as mqtt
import pytest
import redis
from safetensors.numpy import load, save

from released import adapters
from released.support import DATA, MODEL_ID, assert_fields, copy_state, wait_until

HOST = "127.0.0.1"
PUMP = "steadfuse/pump"
LINE = "steadfuse/line%2F2.b"
STATEFUL_SERVICES = ("controller", "monitor", "prognosis", "fusion", "preprocess")
# No sensor sends. With this `silence`, the stored readings are still current.
CONFIG = """
model = "{data}/model"
assets = ["pump", "line/2.b"]
state = "state"
broker.url = "mqtt://{host}:{broker_port}"
redis.url = "redis://{host}:{redis_port}"
dashboard.port = {dashboard_port}
prognosis = {{ model = "{data}/life", cycle = 3, output = "drive" }}

[sensors]
vibration.silence = 3600
temperature.silence = 3600
pressure.silence = 3600
current.silence = 3600

[controller]
start = "automatic"
setpoint = 0
setpoint_range = [-1.5, 1.5]
output_range = [-2.5, 2.5]
rate_limit = 20
fallback = 0
gains.nominal = {{ kp = 1.2, ki = 2.6 }}
gains.degraded = {{ kp = 0.72, ki = 1.56 }}
gains.safe = {{ kp = 0.36, ki = 0.78 }}
"""
METRIC_NAMES = """
    alarm_fault alarm_state anomaly asset_up bridge_up dashboard_viewers estimate estimate_sigma life_cycles life_due
    life_remaining_cycles life_remaining_high_cycles life_remaining_low_cycles loop_automatic loop_interlock
    loop_not_following loop_output loop_setpoint mode sensor_flag sensor_reading sensor_value sensor_weight
    service_cpu_seconds_total service_delay_seconds service_memory_bytes service_sent_messages_total
    service_troubles_total service_up service_worst_delay_seconds severity status_age_seconds
"""


def find_free_port():
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection((HOST, port)):
        return True
    return False


def read_records():
    """Return the Redis records by key, with the times that expire moved to the present, as after a quick upgrade."""
    paths = [path for path in (DATA / "redis").rglob("*") if path.is_file()]
    records = {path.relative_to(DATA / "redis").as_posix(): path.read_bytes() for path in paths}
    now_us = time.time_ns() // 1000
    for asset in (PUMP, LINE):
        records[f"{asset}/loop"] = records[f"{asset}/loop"].replace(b"1773480701400000", b"%d" % now_us)
        frames = {name: array.copy() for name, array in load(records[f"{asset}/frames/{MODEL_ID}"]).items()}
        frames["heard"][:] = frames["changed"][:] = now_us
        records[f"{asset}/frames/{MODEL_ID}"] = save(frames)
    records[f"{PUMP}/alarms"] = records[f"{PUMP}/alarms"].replace(b"2026-03-14T10:31:40Z", b"2126-03-14T10:31:40Z")
    return records


class Deployment:
    """A broker, Redis and the services, as processes on loopback."""

    def __init__(self, directory, exit_stack):
        self._directory = directory
        self._exit_stack = exit_stack
        self._messages = []
        self._ports = {f"{name}_port": find_free_port() for name in ("broker", "redis", "dashboard")}
        self._start_servers()
        self._subscribe()
        copy_state(directory)
        (directory / "plant.toml").write_text(CONFIG.format(data=DATA, host=HOST, **self._ports))
        self.redis.mset(read_records())
        self.redis.slowlog_reset()
        for name in (*STATEFUL_SERVICES, "dashboard"):
            self._start_process(Path(sys.executable).with_name("steadfuse"), "serve", name, "plant.toml")

    def _start_process(self, *command):
        process = self._exit_stack.enter_context(subprocess.Popen(list(map(str, command)), cwd=self._directory))
        self._exit_stack.callback(process.kill)

    def _start_servers(self):
        mosquitto, redis_server = adapters.find_servers()
        broker_port = self._ports["broker_port"]
        redis_port = self._ports["redis_port"]
        (self._directory / "mosquitto.conf").write_text(f"listener {broker_port} {HOST}\nallow_anonymous true\n")
        self._start_process(mosquitto, "-c", "mosquitto.conf")
        log_every_command = ["--slowlog-log-slower-than", 0, "--slowlog-max-len", 100_000]
        self._start_process(redis_server, "--bind", HOST, "--port", redis_port, "--save", "", *log_every_command)
        wait_until(lambda: is_listening(broker_port) and is_listening(redis_port), "the servers")
        self.redis = self._exit_stack.enter_context(redis.Redis(HOST, redis_port))

    def _subscribe(self):
        acknowledgements = []
        self.client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        self.client.on_subscribe = lambda *arguments: acknowledgements.append(arguments)
        self.client.on_message = lambda _client, _data, message: self._messages.append((message.topic, message.payload))
        self.client.connect(HOST, self._ports["broker_port"])
        self.client.subscribe("steadfuse/#")
        self.client.loop_start()
        self._exit_stack.callback(self.client.loop_stop)
        self._exit_stack.callback(self.client.disconnect)
        wait_until(lambda: acknowledgements, "the subscription")

    def get_messages(self, topic, decode=json.loads):
        return [decode(payload) for name, payload in list(self._messages) if name == topic and payload]

    def wait_for_message(self, topic, is_match=bool, decode=json.loads):
        """Return the first message on `topic` for which `is_match` is true."""
        return wait_until(lambda: next(filter(is_match, self.get_messages(topic, decode)), None), topic)

    def fetch_page(self, path):
        port = self._ports["dashboard_port"]
        wait_until(lambda: is_listening(port), "the dashboard")
        with urlopen(f"http://{HOST}:{port}{path}", timeout=60) as response:
            return response.read().decode()


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with ExitStack() as exit_stack:
        yield Deployment(tmp_path_factory.mktemp("released"), exit_stack)


def test_the_interlock_manual_and_set_points_are_restored(deployment):
    assert_fields(deployment.wait_for_message(f"{PUMP}/loop"), interlock=True, setpoint=0.25, output=0)
    line_loop = deployment.wait_for_message(f"{LINE}/loop")
    assert_fields(line_loop, station="manual", interlock=False, setpoint=-0.4, output=0.7)
    deployment.wait_for_message(f"{PUMP}/status", lambda status: status["estimate"] is not None)
    assert {command["value"] for command in deployment.get_messages(f"{PUMP}/command")} <= {0}
    assert not deployment.get_messages(f"{LINE}/command")


def test_alarms_shelving_out_of_service_and_a_replacements_offset_are_restored(deployment):
    expected_alarms = {
        f"{PUMP}/fault/pressure": {"fault": "bias", "state": "acknowledged", "since": "2026-03-14T09:31:27.200000Z"},
        f"{PUMP}/fault/temperature": {"state": "shelved", "shelved_until": "2126-03-14T10:31:40Z"},
        f"{LINE}/fault/pressure": {"state": "unacknowledged", "raises": 1, "offset": 0.260950114576068},
        f"{LINE}/fault/current": {"state": "out_of_service"},
        f"{LINE}/health": {"mode": "degraded", "faulty_sensors": "pressure", "out_of_service_sensors": "current"},
    }
    for topic, expected in expected_alarms.items():
        assert_fields(deployment.wait_for_message(topic), **expected)


def test_the_last_readings_and_a_latched_fault_are_restored(deployment):
    status = deployment.wait_for_message(f"{PUMP}/status", lambda status: status["pressure.reading"] is not None)
    assert_fields(status, **{"temperature.reading": 58.7, "pressure.fault": "bias"})


def test_the_wear_cycles_are_restored(deployment):
    assert_fields(deployment.wait_for_message(f"{PUMP}/life"), cycle=30, overhauled="2026-03-14T09:30:10Z")
    life = deployment.wait_for_message(f"{LINE}/life")
    assert_fields(life, cycle=33, overhauled=None, rul=pytest.approx(56.312, abs=0.01))
    trend = deployment.wait_for_message(f"{LINE}/life/trend", decode=msgpack.unpackb)
    assert_fields(trend["points"][0], time=1773480603000000, rul=60, rul_low=47.97805497765541)


def test_recent_events_are_sent_again(deployment):
    event = deployment.wait_for_message(f"{PUMP}/event", lambda event: event["state"] == "interlock")
    assert_fields(event, id="7a70727594c0582486375e7dfae2ed9d", text="interlock, by: ann, note: guard open")


def test_every_record_is_read_and_none_is_refused(deployment):
    for name in STATEFUL_SERVICES:
        assert "unusable state" not in deployment.wait_for_message(f"steadfuse/_vitals/{name}")["troubles"]
    commands = [entry["command"].split(b" ") for entry in deployment.redis.slowlog_get(100_000)]
    read_keys = {key for name, *keys in commands if name.upper() in (b"GET", b"MGET") for key in keys}
    assert not {key.encode() for key in read_records()} - read_keys


def test_the_logbook_serves_its_events_and_the_ticks_around_an_alarm(deployment):
    events = {row["id"]: row for row in csv.DictReader(deployment.fetch_page("/events.csv").splitlines())}
    assert sum(event["time"].startswith("2026-03-14") for event in events.values()) == 21
    assert_fields(
        events["fc001b4ad39d562dbab6d61cfaf62482"],
        time="2026-03-14T09:30:32.900000Z",
        asset="line/2.b",
        kind="raise",
        sensor="pressure",
        state="bias",
        evidence="pressure has read 0.25 bar above what vibration and current imply for 2.9 s",
    )
    page = deployment.fetch_page("/alarm.csv?asset=pump&id=55261acd9a73533daf60b198d42ae962")
    ticks = list(csv.DictReader(page.splitlines()))
    assert len(ticks) == 1014
    expected = {"time": "2026-03-14T09:31:41.400000Z", "temperature.reading": "58.7", "pressure.fault_code": "1"}
    assert_fields(ticks[-1], **expected)
    assert float(ticks[-1]["setpoint"]) == pytest.approx(0.25)


def test_the_metrics_keep_their_names_and_labels(deployment):
    deployment.client.publish("steadfuse/_bridge", "1", retain=True)
    deployment.client.publish(f"{PUMP}/sensor/pressure", "not msgpack", retain=True)
    missing = {f"steadfuse_{name}" for name in METRIC_NAMES.split()} | {
        'steadfuse_service_troubles_total{kind="bad message",service="preprocess"}',
        'steadfuse_alarm_state{asset="line/2.b",sensor="current"}',
    }

    def has_every_metric():
        page = deployment.fetch_page("/metrics")
        missing.difference_update(re.findall(r"^\w+", page, re.M), re.findall(r"^\w+{.*}", page, re.M))
        return not missing

    with suppress(AssertionError):  # the assertion below names what is missing
        wait_until(has_every_metric, "the metrics")
    assert not missing
