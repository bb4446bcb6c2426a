"""Operator actions through failures of real services, a real broker and a real Redis."""

import json
import sys
import time

import pytest
import tomli_w

from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from tests.support.control_loops import PUMP_CONTROLLER
from tests.support.live_servers import wait_until

LOOP = "steadfuse/pump/loop"
COMMAND = "steadfuse/pump/command"
EVENT = "steadfuse/pump/event"
LOOP_KEY = "steadfuse/pump/loop"
# Shortens the waits that would otherwise slow the scenarios down.
LAUNCHER = """
from steadfuse_services.cli import main
from steadfuse_services.runtime.mqtt import sessions
from steadfuse_services.runtime import persistence
sessions.COMMAND_SESSION_EXPIRY_S = 1
persistence.REDIS_START_TIMEOUT_S = 0.5
main()
"""


class Plant:
    def __init__(self, site, state_directory=None, mqtt5=True):
        self.site = site
        self.server, redis_url, self.redis = site.start_redis()
        self.client = site.connect_client()
        self.state_directory = state_directory or site.directory / "state"
        self.config_path = site.directory / "plant.toml"
        config = {
            "model": str(DEMO_MODEL_DIRECTORY),
            "assets": ["pump"],
            "state": str(self.state_directory),
            "controller": PUMP_CONTROLLER,
        }
        servers = {"broker": {"url": site.broker_url, "mqtt5": mqtt5}, "redis": {"url": redis_url}}
        self.config_path.write_text(tomli_w.dumps(config | servers))
        self.processes = {}

    def start(self, *roles):
        self.client.received.clear()
        for role in roles:
            self.processes[role] = self.site.start_process(
                sys.executable, "-c", LAUNCHER, "serve", role, self.config_path
            )
        self.client.wait_for_presence("online", *roles)

    def kill(self, *roles):
        for role in roles:
            self.processes[role].kill()
        self.client.wait_for_presence("offline", *roles)

    def send_action(self, action, retain=False, **fields):
        payload = json.dumps({"action": action} | fields)
        self.client.mqtt.publish("steadfuse/pump/operator", payload, qos=1, retain=retain).wait_for_publish(30)

    def execute_action(self, action, **fields):
        self.send_action(action, **fields)
        return self.wait_for_event("operator", action)

    def get_events(self, kind):
        return [event for event in self.client.get_json_payloads(EVENT) if event["kind"] == kind]

    def wait_for_event(self, kind, state):
        def find_events():
            return [event for event in self.get_events(kind) if event["state"] == state]

        return wait_until(find_events, f"the {kind} event {state}", 30)[-1]

    def wait_for_ticks(self, tick_count=5):
        """Return the loop's state once `tick_count` more ticks have passed."""
        expected_count = len(self.client.get_payloads(LOOP)) + tick_count
        wait_until(lambda: len(self.client.get_payloads(LOOP)) >= expected_count, "ticks")
        return self.client.get_json_payloads(LOOP)[-1]

    def assert_manual_and_interlocked(self):
        loop = self.wait_for_ticks()
        assert (loop["station"], loop["interlock"]) == ("manual", True)
        assert self.client.get_payloads(COMMAND) == []


@pytest.mark.parametrize("mqtt5", [True, False])
def test_actions_are_queued_while_controller_is_down(site, mqtt5):
    plant = Plant(site, mqtt5=mqtt5)
    plant.start("controller")
    plant.wait_for_ticks(12)
    plant.kill("controller")
    for action in ("interlock", "manual", "release"):
        plant.send_action(action, by="ada")
    record = json.loads(plant.redis.get(LOOP_KEY))
    plant.redis.set(LOOP_KEY, json.dumps(record | {"time": record["time"] - 300_000_000}))
    time.sleep(2.5)  # past the expiry of the short session
    plant.start("controller")
    plant.assert_manual_and_interlocked()
    assert [event["text"] for event in plant.get_events("operator")] == [
        "interlock, by: ada",
        "manual, by: ada",
        "refused: release, by: ada; it may have waited for over 30 s; send it again",
    ]


def test_settings_survive_emptied_and_absent_redis(site):
    plant = Plant(site)
    plant.start("controller", "monitor")
    plant.execute_action("interlock")
    plant.execute_action("out_of_service", sensor="pressure")
    plant.execute_action("shelve", sensor="current")
    wait_until(lambda: plant.redis.exists("steadfuse/pump/alarms"), "the alarms in Redis")
    plant.redis.flushall()
    wait_until(lambda: plant.redis.exists("steadfuse/pump/alarms"), "the alarms to be written again", 10)

    plant.kill("controller", "monitor")
    plant.server.kill()
    plant.start("controller", "monitor")
    plant.wait_for_ticks()
    assert {loop["interlock"] for loop in plant.client.get_json_payloads(LOOP)} == {True}
    plant.client.wait_for_json("steadfuse/pump/storage/controller", state="failing")
    assert {alarm["state"] for alarm in plant.client.get_json_payloads("steadfuse/pump/fault/pressure")} == {
        "out_of_service"
    }
    assert {alarm["state"] for alarm in plant.client.get_json_payloads("steadfuse/pump/fault/current")} == {"shelved"}
    plant.server.start()
    plant.client.wait_for_json("steadfuse/pump/storage/controller", state="ok")


def test_manual_and_interlock_survive_full_disk(site, small_disk):
    plant = Plant(site, state_directory=small_disk)
    plant.start("controller")
    plant.wait_for_ticks(12)
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(1 << 20))
    plant.redis.config_set("min-replicas-to-write", 1)  # like a full disk: it refuses writes and answers reads
    plant.execute_action("interlock")
    plant.execute_action("manual")
    assert "cannot save its state: cannot use Redis" in plant.wait_for_event("storage", "failing")["text"]
    plant.kill("controller")
    assert json.loads(plant.redis.get(LOOP_KEY))["automatic"]
    plant.start("controller")
    plant.assert_manual_and_interlocked()
    assert plant.client.get_json_payloads(LOOP)[-1]["manual_reason"] == ""  # restored, and not merely in doubt


def test_unreadable_state_is_copied_aside_and_loop_reports_manual_reason(site):
    plant = Plant(site)
    plant.start("controller")
    plant.wait_for_ticks(12)
    plant.kill("controller")
    (state_file,) = plant.state_directory.glob("operator_state/*")
    state_file.write_bytes(b"damaged file")
    plant.redis.mset({LOOP_KEY: b"damaged loop", "steadfuse/pump/operator_state/controller": b'{"version": 2}'})
    plant.start("controller")
    plant.assert_manual_and_interlocked()
    assert "send release and automatic" in plant.wait_for_event("control", "manual")["text"]
    assert [event["state"] for event in plant.get_events("storage")] == ["unreadable"] * 3
    assert {plant.redis.get(key) for key in plant.redis.keys("*unreadable*")} == {b"damaged loop", b'{"version": 2}'}
    assert [path.read_bytes() for path in state_file.parent.glob("*.unreadable-*")] == [b"damaged file"]
    plant.execute_action("release")
    plant.execute_action("automatic")
    assert plant.wait_for_ticks()["manual_reason"] == "" and plant.client.get_payloads(COMMAND)


def test_loop_holds_while_redis_has_newer_format(site):
    plant = Plant(site)
    wait_until(lambda: plant.server.log_text.count("Ready to accept"), "Redis")
    plant.redis.set("steadfuse/_format", 2)
    plant.start("controller")
    assert "Redis cannot be read" in plant.wait_for_ticks()["manual_reason"]
    assert plant.client.get_payloads(COMMAND) == [] and plant.redis.keys() == [b"steadfuse/_format"]
    plant.redis.flushall()
    plant.wait_for_event("control", "resumed")
    wait_until(lambda: plant.client.get_payloads(COMMAND), "commands")


def test_released_retained_interlock_is_not_repeated(site):
    plant = Plant(site)
    plant.send_action("interlock", retain=True)
    plant.start("controller")
    plant.wait_for_event("operator", "interlock")
    plant.execute_action("release")
    assert plant.processes["controller"].stop() == 0
    plant.start("controller")
    assert not plant.wait_for_ticks()["interlock"]
