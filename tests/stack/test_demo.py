"""The demo's containers with their default configuration: their outputs, and their access control."""

import json
import subprocess
import time
from base64 import b64encode
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import msgpack
import pytest

from steadfuse import topics
from steadfuse.topics import Role
from tests.support.containers import IMAGE_PREFIX, ROOT, get_fused_statuses, run_command
from tests.support.live_servers import LoggedProcess, wait_until

SERVICES = [role for role in topics.SERVICE_ROLES if role not in topics.RETRAINING_ROLES]


def test_containers_are_confined(demo):
    running = demo.list_running_services()
    assert {*SERVICES, "broker", "cloud-broker", "redis"} == {*running}
    for service in [*running, "setup"]:
        container = demo.inspect_container(service)
        host_config = container["HostConfig"]
        assert container["Config"]["User"] == "10001:10001", service
        assert host_config["ReadonlyRootfs"] and host_config["CapDrop"] == ["ALL"], service
        assert host_config["Memory"] and host_config["LogConfig"]["Config"]["max-size"], service
        assert host_config["RestartPolicy"]["Name"] == ("no" if service == "setup" else "unless-stopped")
        assert {port["HostIp"] for ports in (host_config["PortBindings"] or {}).values() for port in ports} <= {
            "127.0.0.1"
        }


def test_networks_isolate_tiers(demo):
    def get_networks(service):
        return {
            name.removeprefix(f"{demo.name}_")
            for name in demo.inspect_container(service)["NetworkSettings"]["Networks"]
        }

    assert get_networks("broker") == {"edge", "cloud"}
    assert get_networks("monitor") == {"edge", "fog"}
    assert [get_networks(service) for service in ("simulator", "redis", "cloud-broker")] == [
        {"edge"},
        {"fog"},
        {"cloud"},
    ]


def test_edge_image_is_small_and_images_contain_no_keys(demo):
    assert int(run_command("docker", "image", "inspect", "--format", "{{.Size}}", f"{IMAGE_PREFIX}-edge")) < 500e6
    assert not demo.exec_in_container("fusion", "find", "/opt", "-name", "torch", "-path", "*/site-packages/torch")
    for image in ("edge", "servers"):
        assert not run_command(
            "docker", "run", "--rm", "--entrypoint", "find", f"{IMAGE_PREFIX}-{image}", "/keys", "-type", "f"
        )


def test_service_password_is_private_and_persistent(demo):
    passwords = {role: demo.exec_in_container(role, "cat", "/keys/broker.password") for role in SERVICES}
    assert len({*passwords.values()}) == len(passwords)
    assert passwords["controller"] not in demo.exec_in_container("fusion", "grep", "-r", "", "/keys")
    demo.start_containers()
    assert demo.get_credentials("controller")[1] == passwords["controller"]
    assert subprocess.run(["git", "grep", "--untracked", "-qF", passwords["controller"]], cwd=ROOT).returncode


def test_mosquitto_sub_receives_injected_fault(demo, tmp_path):
    port = demo.ports["MQTT"]
    login = "-u", "viewer", "-P", demo.get_credentials("viewer")[1]
    subscriber = LoggedProcess(
        ["mosquitto_sub", "-p", port, *login, "-t", "steadfuse/pump/fault/pressure"], tmp_path / "received"
    )
    try:
        wait_until(lambda: '"fault":"ok"' in subscriber.log_text, "the retained alarm")
        request = json.dumps({"sensor": "pressure", "kind": "stuck", "seconds": 30})
        user, password = demo.get_credentials("operator")
        login = "-u", user, "-P", password
        run_command("mosquitto_pub", "-p", port, *login, "-t", "steadfuse/pump/inject", "-m", request, "-q", 1)
        wait_until(lambda: '"fault":"stuck"' in subscriber.log_text, "the alarm")
    finally:
        subscriber.stop()
    demo.connect_client(port_name="CLOUD").wait_for_json("steadfuse/pump/fault/pressure", fault="stuck")


def test_loop_tracks_operator_setpoint(demo):
    operator = demo.connect_client("operator")
    operator.publish("steadfuse/pump/setpoint", "1", qos=1)
    operator.wait_for_json("steadfuse/pump/loop", setpoint=1, station="automatic")
    wait_until(
        lambda: any(abs(truth["value"] - 1) < 0.1 for truth in operator.get_json_payloads("steadfuse/pump/truth")),
        "the load",
    )
    operator.publish("steadfuse/pump/setpoint", "0", qos=1)
    operator.wait_for_json("steadfuse/pump/loop", setpoint=0)


@pytest.mark.parametrize("user", [Role.VIEWER, Role.OPERATOR, *SERVICES, Role.COURIER])
def test_forbidden_publish_is_refused_and_logged(demo, user):
    forbidden = [topic.format_name("pump", "x") for topic in topics.TOPICS if user not in topic.writers]
    forbidden += ["steadfuse/_service/another", "steadfuse/pump/operator/another"]
    forbidden += ["steadfuse/pump/_operator_state/another", "elsewhere"]
    assert ("steadfuse/pump/command" in forbidden) == (user != "controller")
    assert ("steadfuse/pump/setpoint" in forbidden) == (user != "operator")
    name = f"intruder-{user}"
    client = demo.connect_client(user, session=name)
    observer = demo.connect_client("operator")
    for topic in forbidden:
        client.publish(topic, b"forged", qos=1)
    demo.wait_for_log("broker", f"Denied PUBLISH from {name} (d0, q1, r0, m{len(forbidden) + 1}, 'elsewhere'")
    denials = [line for line in demo.read_log("broker").splitlines() if f"Denied PUBLISH from {name} " in line]
    assert [line.split("'")[1] for line in denials] == forbidden
    now_s = time.time()
    wait_until(lambda: get_fused_statuses(observer, now_s), "a later status")
    assert b"forged" not in [payload for _, payload in observer.received]


def test_viewer_reads_only_outputs(demo):
    edge_viewer = demo.connect_client(topic_filter="#")
    cloud_viewer = demo.connect_client(port_name="CLOUD", topic_filter="#")
    wait_until(lambda: len(cloud_viewer.get_payloads("steadfuse/pump/status")) > 20, "statuses in the cloud")
    wait_until(lambda: edge_viewer.get_payloads("steadfuse/pump/command"), "a command")
    assert all(
        Role.VIEWER in topics.match_topic(topic)[0].readers for topic, _ in edge_viewer.received + cloud_viewer.received
    )
    assert not cloud_viewer.get_payloads("steadfuse/pump/command")
    cloud_viewer.publish("steadfuse/pump/setpoint", "1", qos=1)
    demo.wait_for_log("cloud-broker", "Denied PUBLISH")


@pytest.mark.parametrize(
    ("broker", "port", "user"), [("broker", "MQTT", "operator"), ("cloud-broker", "CLOUD", "bridge")]
)
def test_wrong_password_is_refused_and_logged(demo, broker, port, user):
    refusal_count = demo.read_log(broker).count("not authorised")
    login = "-u", user, "-P", "wrong"
    command = ["mosquitto_pub", "-p", str(demo.ports[port]), *login, "-t", "steadfuse/pump/setpoint", "-n"]
    assert "not authorised" in subprocess.run(command, capture_output=True, text=True).stderr
    wait_until(lambda: demo.read_log(broker).count("not authorised") > refusal_count, "the log line")


@pytest.mark.parametrize("port", ["MQTT", "CLOUD"])
def test_anonymous_client_is_refused(demo, port):
    command = ["mosquitto_sub", "-p", str(demo.ports[port]), "-i", "historian", "-t", "x", "-W", "5"]
    assert "not authorised" in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.parametrize("service", topics.EXECUTOR_ROLES)
def test_service_with_operator_state_has_writable_volume(demo, service):
    mount_types = {mount["Destination"]: mount["Type"] for mount in demo.inspect_container(service)["Mounts"]}
    assert mount_types["/data"] == "volume"
    demo.exec_in_container(service, "test", "-w", "/data")


def test_dashboard_allows_guests_to_view_and_operator_to_act(demo):
    url = f"http://127.0.0.1:{demo.ports['DASHBOARD']}"
    viewer = demo.connect_client()
    with urlopen(f"{url}/metrics", timeout=60) as page:
        assert 'asset="pump"' in page.read().decode()
    action = json.dumps({"asset": "pump", "action": "release", "note": "from the page"}).encode()
    request = Request(f"{url}/act", action, {"Content-Type": "application/json"})
    with pytest.raises(HTTPError, match=r"40[13]"):
        urlopen(request, timeout=60)
    request.add_header(
        "Authorization", f"Basic {b64encode(':'.join(demo.get_credentials('operator')).encode()).decode()}"
    )
    urlopen(request, timeout=60).close()
    wait_until(lambda: b"from the page" in b"".join(viewer.get_payloads("steadfuse/pump/event")), "the action's event")


def test_redis_requires_password(demo):
    assert "NOPERM" in demo.exec_in_container("redis", "redis-cli", "set", "steadfuse/pump/loop", "{}")


def test_life_state_survives_kill_and_resets_on_overhaul(demo):
    operator = demo.connect_client("operator")
    topic = "steadfuse/pump/life"
    life_before = wait_until(
        lambda: [life for life in operator.get_json_payloads(topic) if life["cycle"] > 2], "three cycles", 120
    )[-1]
    demo.kill_service("prognosis")
    life_count = len(operator.get_json_payloads(topic))
    life_after = wait_until(
        lambda: operator.get_json_payloads(topic)[life_count:], "a life from the new container", 120
    )[0]
    assert life_after["cycle"] >= life_before["cycle"] - 1 and life_after["rul"] is not None
    operator.publish("steadfuse/pump/operator", {"action": "overhaul"}, qos=1)
    wait_until(lambda: operator.get_json_payloads(topic)[-1]["overhauled"], "the overhaul")
    assert operator.get_json_payloads(topic)[-1]["cycle"] < life_after["cycle"]


def test_invalid_messages_do_not_disturb_services(demo):
    device = demo.connect_client("simulator")
    operator = demo.connect_client("operator")
    start_times = {
        service: demo.inspect_container(service)["State"]["StartedAt"] for service in demo.list_running_services()
    }
    now_us = time.time_ns() // 1000
    sensor = "steadfuse/pump/sensor/current"

    def encode_block(offset_s, values=(1e6,) * 5, dt=2000):
        return msgpack.packb({"t": now_us + offset_s * 10**6, "dt": dt, "values": list(values)})

    malformed = [b"\xc1", b"\xff" * 1000, b"[" * 100_000, b"\x91" * 100_000, b"NaN", b"\xdd\xff\xff\xff\xff", b"{}"]
    oversized = [b"x" * (2 << 20), encode_block(0, [1] * 100_001)]
    late_repeated_and_out_of_order = [
        encode_block(-10),
        encode_block(-10),
        encode_block(-20),
        encode_block(-3600),
        encode_block(3600),
        encode_block(0, dt=-1),
    ]
    for payload in malformed + oversized + late_repeated_and_out_of_order:
        device.publish(sensor, payload)
    device.publish("steadfuse/pump/sensor/unknown", encode_block(0))
    for payload in [*malformed, oversized[0], b"1e9"]:
        for topic in ("setpoint", "operator", "inject"):
            operator.publish(f"steadfuse/pump/{topic}", payload, qos=1)
    demo.connect_client("operator").publish("steadfuse/pump/operator", b"x" * (17 << 20))
    demo.wait_for_log("broker", "oversize packet")
    for service in ("preprocess", "controller", "simulator"):
        demo.wait_for_log(service, "refused a message")
    demo.wait_for_log("monitor", "refused an action")

    after_s = time.time()
    wait_until(lambda: len(get_fused_statuses(operator, after_s)) > 30, "statuses")
    assert max(abs(status["current.reading"] or 0) for status in get_fused_statuses(operator, 0)) < 1000
    assert {loop["setpoint"] for loop in operator.get_json_payloads("steadfuse/pump/loop")} == {0}
    assert start_times == {service: demo.inspect_container(service)["State"]["StartedAt"] for service in start_times}
    assert "Traceback" not in demo.run_compose("logs")
