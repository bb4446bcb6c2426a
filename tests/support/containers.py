"""Runs the real containers through `docker compose`, with unique ports and names."""

import json
import os
import random
import re
import secrets
import signal
import subprocess
import threading
import time
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path

from steadfuse import topics
from steadfuse_services.demo.tour import DEMO_CONFIG_FILE, DEMO_MODEL_DIRECTORY
from steadfuse_services.launcher import servers
from tests.support.live_servers import RecordingClient, wait_until

ROOT = Path(__file__).parents[2]
IMAGE_PREFIX = "steadfuse-test"
BASE_IMAGE = "steadfuse-test-base"
OWN_PLANT_COMPOSE_FILE = ROOT / "compose/own-plant.yaml"
OWN_BROKER_COMPOSE_FILE = ROOT / "compose/own-broker.yaml"
PORT_NAMES = ("MQTT", "MQTTS", "CLOUD", "DASHBOARD")


def run_command(*command, env=None):
    result = subprocess.run([str(argument) for argument in command], capture_output=True, text=True, env=env, cwd=ROOT)
    assert result.returncode == 0, f"{command}\n{result.stdout[-5000:]}\n{result.stderr[-5000:]}"
    return result.stdout


@cache
def build_images(profiles):
    """Build the images for `profiles` from STEADFUSE_BASE if that is set, or else from a locally built base."""
    if "STEADFUSE_BASE" not in os.environ:
        run_command(ROOT / "tests/stack/make-base.sh", BASE_IMAGE)
    variables = {"STEADFUSE_IMAGES": IMAGE_PREFIX, "COMPOSE_PROFILES": profiles}
    run_command("docker", "compose", "build", env={"STEADFUSE_BASE": BASE_IMAGE} | os.environ | variables)


def write_plant_directory(directory, assets, config_suffix="", config_prefix=""):
    """Write the demo's model and config to `directory`, for `assets` and without prognosis."""
    directory.chmod(0o755)
    run_command("cp", "-r", DEMO_MODEL_DIRECTORY, directory)
    config_text = re.sub(r"\[prognosis]\n(.+\n)+", "", DEMO_CONFIG_FILE.read_text())
    (directory / "plant.toml").write_text(
        config_prefix + config_text.replace('["pump"]', json.dumps(assets)) + config_suffix
    )
    run_command("chmod", "-R", "a+rX", directory)
    return directory


def get_timestamp_s(message):
    return datetime.fromisoformat(message["time"]).timestamp()


class ComposeStack:
    def __init__(self, *files, plant_directory=None):
        self.name = f"{IMAGE_PREFIX}-{secrets.token_hex(3)}"
        self.files = [ROOT / "compose.yaml", *files]
        self.clients = []
        # In the ephemeral range, an outgoing connection might take a port while its container restarts.
        free_ports = filter(None, map(servers.find_free_port, random.sample(range(20000, 30000), 100)))
        self.ports = dict(zip(PORT_NAMES, free_ports, strict=False))
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("STEADFUSE", "COMPOSE"))}
        self.env |= {f"STEADFUSE_{name}_PORT": str(port) for name, port in self.ports.items()}
        self.env |= {
            "STEADFUSE_IMAGES": IMAGE_PREFIX,
            "STEADFUSE_PLANT": str(plant_directory),
            "COMPOSE_PROFILES": "control",
        }
        self._passwords = {}

    def run_compose(self, *arguments):
        files = [argument for file in self.files for argument in ("--file", file)]
        return run_command(
            "docker", "compose", "--env-file", os.devnull, "-p", self.name, *files, *arguments, env=self.env
        )

    def start_containers(self):
        build_images(self.env.get("COMPOSE_PROFILES", ""))
        self.run_compose("up", "--detach", "--no-build")

    def close(self):
        self.close_clients()
        self.run_compose("down", "--volumes", "--timeout", 2)

    @contextmanager
    def use_in_test(self):
        """Yield the stack to one test. Afterwards, close its clients and print the logs."""
        try:
            yield self
        finally:
            self.close_clients()
            print(self.run_compose("logs", "--no-color", "--tail", 25))  # pytest shows this on a failure.

    def get_container_name(self, service):
        return f"{self.name}-{service}-1"

    def list_running_services(self):
        return self.run_compose("ps", "--services").split()

    def inspect_container(self, service):
        return json.loads(run_command("docker", "inspect", self.get_container_name(service)))[0]

    def exec_in_container(self, service, *command):
        return run_command("docker", "exec", self.get_container_name(service), *command)

    def read_log(self, service):
        return self.run_compose("logs", "--no-color", service)

    def wait_for_log(self, service, text):
        wait_until(lambda: text in self.read_log(service) or time.sleep(0.5), f"{text!r} in the log of {service}")

    def wait_until_healthy(self):
        for service in self.list_running_services():
            if "Health" not in self.inspect_container(service)["State"]:
                continue
            wait_until(
                lambda name=service: (
                    self.inspect_container(name)["State"]["Health"]["Status"] == "healthy" or time.sleep(1)
                ),
                service,
                120,
            )

    def get_credentials(self, user):
        if user not in self._passwords:
            self._passwords[user] = self.run_compose("run", "--rm", "setup", "password", user).strip()
        return user, self._passwords[user]

    def connect_client(self, user="viewer", port_name="MQTT", **options):
        self.clients.append(RecordingClient(self.ports[port_name], user and self.get_credentials(user), **options))
        return self.clients[-1]

    def close_clients(self):
        while self.clients:
            self.clients.pop().close()

    def send_signal(self, service, signal_number):
        """Signal the main process directly, because Docker does not restart a container after `docker kill`."""
        pid = self.inspect_container(service)["State"]["Pid"]
        assert pid > 1, f"{service} is not running"
        os.kill(pid, signal_number)
        return time.time()

    def kill_service(self, service):
        """Kill `service`, and return the Unix times of the kill and of Docker's restart."""
        previous_start = self.inspect_container(service)["State"]["StartedAt"]
        kill_time_s = self.send_signal(service, signal.SIGKILL)

        def get_new_start_time():
            time.sleep(0.2)
            state = self.inspect_container(service)["State"]
            return state["Running"] and state["StartedAt"] != previous_start and state["StartedAt"]

        return kill_time_s, datetime.fromisoformat(
            wait_until(get_new_start_time, f"{service} to be started again")
        ).timestamp()

    @contextmanager
    def disconnect_network(self, service, network):
        """Disconnect `service` from `network`, so that its connections drop packets without being closed."""
        names = f"{self.name}_{network}", self.get_container_name(service)
        run_command("docker", "network", "disconnect", *names)
        try:
            yield
        finally:
            run_command("docker", "network", "connect", "--alias", service, *names)


def get_fused_statuses(client, since_s, asset="pump"):
    """Return the statuses after `since_s` that have an estimate."""
    statuses = client.get_json_payloads(topics.STATUS.format_name(asset))
    return [status for status in statuses if get_timestamp_s(status) > since_s and status["estimate"] is not None]


@contextmanager
def flood_topic(client, topic, payload, messages_per_s, duration_s=90):
    """Write prebuilt packets to the socket of `client`, since paho is too slow. Yield a list that holds the count."""
    body = len(topic).to_bytes(2) + topic.encode() + payload
    assert len(body) < 128, "the packet's length must fit in one byte"
    batch = (b"\x30" + len(body).to_bytes(1) + body) * (messages_per_s // 100)
    stop = threading.Event()
    sent_count = [0]
    client.mqtt.loop_stop()
    connection = client.mqtt.socket()
    connection.settimeout(30)

    def send_packets():
        start_s = time.monotonic()
        for batch_index in range(100 * duration_s):
            if stop.wait(start_s + batch_index / 100 - time.monotonic()):
                return
            connection.sendall(batch)
            sent_count[0] += messages_per_s // 100

    thread = threading.Thread(target=send_packets)
    thread.start()
    try:
        yield sent_count
    finally:
        stop.set()
        thread.join()
