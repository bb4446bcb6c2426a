"""The pods of deploy/kubernetes as plain containers, with an external broker."""

import json
import signal
import time
from contextlib import ExitStack, closing

import pytest

from steadfuse.sharding import get_shard
from tests.support import kubernetes_pods
from tests.support.containers import (
    IMAGE_PREFIX,
    ComposeStack,
    build_images,
    get_fused_statuses,
    get_timestamp_s,
    run_command,
    write_plant_directory,
)
from tests.support.live_servers import STEADFUSE_COMMAND, LoggedProcess, RecordingClient, wait_until

ASSETS = ["pump1", "pump2"]
PASSWORDS = {"broker": "for the broker", "redis": 'for $Redis"', "dashboard": "for the operator"}
BROKER_CONFIG = '\n[broker]\nurl = "mqtt://broker"\nusername = "steadfuse"\n'
SERVICES = [container["name"] for container in kubernetes_pods.get_pod_spec("shard")["containers"]]


def deploy_pods(stack, directory, shard_count):
    """Build the image and write the compose file, as `docker build` and `kubectl apply` would deploy the pods."""
    write_plant_directory(directory, ASSETS, BROKER_CONFIG, config_prefix=f"shards = {shard_count}\nlateness = 1\n")
    images = {"steadfuse-plant": f"{IMAGE_PREFIX}-plant{shard_count}", "steadfuse-servers": f"{IMAGE_PREFIX}-servers"}
    options = "--file", kubernetes_pods.MANIFEST_DIRECTORY / "Dockerfile", "--build-arg", f"EDGE={IMAGE_PREFIX}-edge"
    run_command("docker", "build", *options, "--tag", images["steadfuse-plant"], directory)
    services = {
        "broker": {
            "image": images["steadfuse-servers"],
            "command": "mosquitto -c /plant/broker.conf",
            "volumes": [f"{directory}:/plant:ro"],
            "ports": [f"127.0.0.1:{stack.ports['MQTT']}:1883"],
        }
    }
    passwords = {name: password.replace("$", "$$") for name, password in PASSWORDS.items()}
    for name, ordinal in [("redis", 0), ("dashboard", 0), *(("shard", shard) for shard in range(shard_count))]:
        services |= kubernetes_pods.convert_to_compose(name, ordinal, images, passwords, directory)
    stack.files[0].write_text(json.dumps({"services": services}))


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    (tmp_path / "broker.conf").write_text("listener 1883\npassword_file /plant/passwords\n")
    run_command("mosquitto_passwd", "-c", "-b", tmp_path / "passwords", "steadfuse", PASSWORDS["broker"])
    stack = ComposeStack()
    build_images(stack.env["COMPOSE_PROFILES"])
    stack.files = [tmp_path / "pods.json"]
    deploy_pods(stack, tmp_path, shard_count=2)
    with ExitStack() as cleanup:
        cleanup.enter_context(closing(stack))
        cleanup.enter_context(stack.use_in_test())
        stack.start_containers()
        monkeypatch.setenv("STEADFUSE_BROKER_PASSWORD", PASSWORDS["broker"])
        device_config_path = tmp_path / "device.toml"
        device_config_path.write_text((tmp_path / "plant.toml").read_text().replace("shards = 2\n", ""))
        arguments = "serve", "simulator", device_config_path, "--broker", f"mqtt://127.0.0.1:{stack.ports['MQTT']}"
        cleanup.callback(LoggedProcess([*STEADFUSE_COMMAND, *arguments], tmp_path / "device.log").stop)
        stack.clients.append(RecordingClient(stack.ports["MQTT"], ("steadfuse", PASSWORDS["broker"])))
        yield stack


def test_shard_failure_is_isolated_and_asset_moves_with_its_alarm(cluster, tmp_path):
    (client,) = cluster.clients
    (kept_asset, moved_asset) = sorted(ASSETS, key=lambda asset: get_shard(asset, 2))
    client.wait_for_presence("online", "dashboard", *(f"{name}-{shard}" for name in SERVICES for shard in (0, 1)))
    cluster.wait_until_healthy()
    for name, service in (("shard", "fusion0"), ("dashboard", "dashboard")):
        cluster.exec_in_container(
            service, *kubernetes_pods.get_pod_spec(name)["containers"][0]["livenessProbe"]["exec"]["command"]
        )
    assert cluster.exec_in_container("fusion0", "ls", "/site").split() == ["model", "plant.toml"]  # and no password
    with pytest.raises(AssertionError, match="NOAUTH"):
        cluster.exec_in_container("redis", "env", "-u", "REDISCLI_AUTH", "redis-cli", "-e", "ping")

    fault_topic = f"steadfuse/{moved_asset}/fault/temperature"
    client.publish(
        f"steadfuse/{moved_asset}/inject", {"sensor": "temperature", "kind": "dropout", "seconds": 3600}, qos=1
    )
    client.publish(f"steadfuse/{moved_asset}/setpoint", "0.5", qos=1)
    client.wait_for_json(fault_topic, fault="dropout")
    client.publish(f"steadfuse/{moved_asset}/operator", {"action": "acknowledge"}, qos=1)
    alarm = client.wait_for_json(fault_topic, state="acknowledged")
    client.wait_for_json(f"steadfuse/{moved_asset}/loop", setpoint=0.5)
    key = f"steadfuse/{moved_asset}/alarms"
    wait_until(
        lambda: '"acknowledged"' in cluster.exec_in_container("redis", "redis-cli", "get", key), "the alarm to be saved"
    )

    kill_time_s = max(cluster.send_signal(f"{name}1", signal.SIGKILL) for name in SERVICES)
    client.wait_for_presence("offline", *(f"{name}-1" for name in SERVICES))
    wait_until(lambda: get_fused_statuses(client, kill_time_s + 3, kept_asset), "the other shard's estimates", 120)
    assert not get_fused_statuses(client, kill_time_s + 3, moved_asset)
    assert all(client.get_payloads(f"steadfuse/_service/{name}-0") == [b"online"] for name in SERVICES)

    deploy_pods(cluster, tmp_path, shard_count=1)
    cluster.run_compose("up", "--detach", "--remove-orphans")
    client.wait_for_presence("online", *SERVICES)
    now_s = time.time()
    wait_until(lambda: all(get_fused_statuses(client, now_s, asset) for asset in ASSETS), "both assets' estimates", 120)
    assert client.wait_for_json(fault_topic, state="acknowledged")["since"] == alarm["since"]
    wait_until(
        lambda: get_timestamp_s(client.wait_for_json(f"steadfuse/{moved_asset}/loop", setpoint=0.5)) > now_s,
        "the set point",
    )
    for asset in ASSETS:
        times = [command["time"] for command in client.get_json_payloads(f"steadfuse/{asset}/command")]
        assert len(times) == len({*times})
