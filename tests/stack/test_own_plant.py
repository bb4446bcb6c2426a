"""A user's own config and model, devices on TLS, and a user's own broker."""

import ssl
import subprocess
import time
from contextlib import ExitStack, closing

import msgpack
import pytest

from tests.support.containers import (
    OWN_BROKER_COMPOSE_FILE,
    OWN_PLANT_COMPOSE_FILE,
    ComposeStack,
    flood_topic,
    get_fused_statuses,
    get_timestamp_s,
    write_plant_directory,
)
from tests.support.live_servers import STEADFUSE_COMMAND, LoggedProcess, wait_until

DEVICES_CONFIG = """
[access.devices]
plc = { assets = ["left", "right/2"] }
meter = { assets = ["right/2"], topics = ["meters/7/#"] }
"""
EXTERNAL_BROKER_SERVICE = """
services:
  external:
    image: ${STEADFUSE_IMAGES}-servers
    command: mosquitto -c /plant/external.conf
    networks: [edge]
    volumes: ["${STEADFUSE_PLANT}:/plant:ro"]
    ports: ["127.0.0.1:${STEADFUSE_MQTT_PORT}:1883"]
"""


@pytest.fixture(scope="module")
def plant_directory(tmp_path_factory):
    return write_plant_directory(
        tmp_path_factory.mktemp("plant"), ["left", "right/2"], DEVICES_CONFIG, config_prefix="lateness = 1\n"
    )


@pytest.fixture(scope="module")
def plant_stack(plant_directory):
    """The simulator runs on the host, as a device that connects through TLS."""
    with ExitStack() as cleanup:
        stack = cleanup.enter_context(closing(ComposeStack(OWN_PLANT_COMPOSE_FILE, plant_directory=plant_directory)))
        stack.start_containers()
        (plant_directory / "ca.crt").write_text(stack.run_compose("run", "--rm", "setup", "certificate"))
        (plant_directory / "plc.password").write_text(stack.get_credentials("plc")[1])
        login = f'url = "mqtts://localhost:{stack.ports["MQTTS"]}"\nusername = "plc"\npassword_file = "plc.password"'
        config = plant_directory / "device.toml"
        config.write_text(f'{(plant_directory / "plant.toml").read_text()}\n[broker]\n{login}\nca_file = "ca.crt"\n')
        cleanup.callback(
            LoggedProcess([*STEADFUSE_COMMAND, "serve", "simulator", config], plant_directory / "device.log").stop
        )
        yield stack


@pytest.fixture
def plant(plant_stack):
    with plant_stack.use_in_test():
        yield plant_stack


def try_publish(plant, plant_directory, *login):
    """Publish through TLS with the options `login`, and return the error output of mosquitto_pub."""
    tls_options = "-p", plant.ports["MQTTS"], "--cafile", plant_directory / "ca.crt"
    command = ["mosquitto_pub", *tls_options, "-t", "meters/7/x", "-n", *login]
    return subprocess.run([*map(str, command)], capture_output=True, text=True).stderr


def test_device_closes_loop_through_tls(plant, plant_directory):
    assert "simulator" not in plant.list_running_services()
    operator = plant.connect_client("operator", "MQTTS", ca_file=plant_directory / "ca.crt")
    wait_until(
        lambda: get_fused_statuses(operator, 0, "left") and operator.get_payloads("steadfuse/left/loop"),
        "the loop",
        120,
    )
    operator.publish("steadfuse/left/setpoint", "1", qos=1)
    wait_until(lambda: abs(get_fused_statuses(operator, 0, "left")[-1]["estimate"] - 1) < 0.1, "the load to follow")


def test_device_accesses_only_its_own_topics(plant, plant_directory):
    meter = plant.connect_client("meter", "MQTTS", ca_file=plant_directory / "ca.crt")
    forbidden = [
        "steadfuse/left/sensor/current",
        "steadfuse/right%2F2/command",
        "steadfuse/right%2F2/setpoint",
        "meters/8",
    ]
    for topic in ["steadfuse/right%2F2/sensor/current", "meters/7/flow", *forbidden]:
        meter.publish(topic, b"1", qos=1)
    plant.wait_for_log("broker", "'meters/8'")
    assert [
        line.split("'")[1] for line in plant.read_log("broker").splitlines() if "PUBLISH from meter " in line
    ] == forbidden
    wait_until(lambda: len(meter.received) > 20, "commands")
    assert {topic for topic, _ in meter.received} == {"steadfuse/right%2F2/command"}


def test_tls_port_refuses_invalid_logins(plant, plant_directory):
    for login in (
        [],
        ["-u", "meter", "-P", "wrong"],
        ["-u", "meter"],
        ["-u", "", "-P", "x"],
        ["-u", "nobody", "-P", "x"],
    ):
        assert "not authorised" in try_publish(plant, plant_directory, *login)
    with pytest.raises(ssl.SSLCertVerificationError):
        ssl.get_server_certificate(("127.0.0.1", plant.ports["MQTTS"]), ca_certs=ssl.get_default_verify_paths().cafile)


def test_flood_from_one_asset_does_not_starve_another(plant):
    viewer = plant.connect_client()
    block = msgpack.packb({"t": time.time_ns() // 1000, "dt": 2000, "values": [1.0] * 4})
    # A flood through TLS could saturate the broker on a busy machine; benchmarks/services/stack.py measures that.
    meter = plant.connect_client("meter", topic_filter="nothing")
    with flood_topic(meter, "steadfuse/right%2F2/sensor/current", block, messages_per_s=20_000) as sent:
        plant.wait_for_log("preprocess", "messages a second on steadfuse/right%2F2/sensor/+")
        start_s = time.time()
        initial_count = sent[0]

        def get_ticks_with_reading(asset, sensor):
            statuses = get_fused_statuses(viewer, start_s, asset)
            return {
                round(10 * get_timestamp_s(status)) for status in statuses if status[f"{sensor}.reading"] is not None
            }

        wait_until(
            lambda: len(get_ticks_with_reading("left", "current")) > 80 or time.sleep(0.5), "the other asset's statuses"
        )
        wait_until(
            lambda: len(get_ticks_with_reading("right/2", "pressure")) > 30 or time.sleep(0.5),
            "the flooded asset's other sensors",
        )
        assert sent[0] > initial_count
    viewer.wait_for_json("steadfuse/right%2F2/status", 90, **{"current.fault": "ok"})


def test_revoked_device_is_refused_without_broker_restart(plant, plant_directory):
    user, password = plant.get_credentials("meter")
    start_time = plant.inspect_container("broker")["State"]["StartedAt"]
    assert not try_publish(plant, plant_directory, "-u", user, "-P", password)
    plant.run_compose("run", "--rm", "setup", "revoke", "meter")
    plant.start_containers()
    wait_until(
        lambda: "not authorised" in try_publish(plant, plant_directory, "-u", user, "-P", password) or time.sleep(0.3),
        "refusal",
    )
    assert not try_publish(
        plant, plant_directory, "-u", user, "-P", plant.run_compose("run", "--rm", "setup", "password", user).strip()
    )
    assert plant.inspect_container("broker")["State"]["StartedAt"] == start_time


def test_services_use_external_broker(tmp_path):
    write_plant_directory(tmp_path, ["left"], '\n[broker]\nurl = "mqtt://external"\n')
    (tmp_path / "external.conf").write_text("listener 1883\nallow_anonymous true\n")
    (tmp_path / "external.conf").chmod(0o644)
    (override_path := tmp_path / "external.yaml").write_text(EXTERNAL_BROKER_SERVICE)
    with closing(
        ComposeStack(OWN_PLANT_COMPOSE_FILE, OWN_BROKER_COMPOSE_FILE, override_path, plant_directory=tmp_path)
    ) as stack:
        del stack.env["COMPOSE_PROFILES"]
        stack.start_containers()
        assert not {"broker", "cloud-broker", "simulator", "controller"} & {*stack.list_running_services()}
        client = stack.connect_client(None)
        client.wait_for_presence("online", "preprocess", "fusion", "monitor")
        client.wait_for_json("steadfuse/left/status", mode="safe", estimate=None)
