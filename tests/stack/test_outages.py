"""Containers that are killed or disconnected. benchmarks/services/stack.py measures their recovery time."""

import json
import signal
import time

import pytest

from steadfuse.topics import RETRAINING_ROLES
from steadfuse_services.service_registry import SERVICE_NAMES
from tests.support.containers import get_fused_statuses, get_timestamp_s
from tests.support.live_servers import wait_until

ALARM_TOPIC = "steadfuse/pump/fault/temperature"
EVENT_TOPIC = "steadfuse/pump/event"
COMMAND_TOPIC = "steadfuse/pump/command"
# The simulator is last, because its injected fault ends when it is killed.
KILLED_SERVICES = [
    "broker",
    "cloud-broker",
    "redis",
    *sorted((name for name in SERVICE_NAMES if name not in RETRAINING_ROLES), key="simulator".__eq__),
]


@pytest.fixture(scope="module")
def alarm(demo_stack):
    """An alarm that stays active while the containers are killed."""
    operator = demo_stack.connect_client("operator")
    operator.publish("steadfuse/pump/inject", {"sensor": "temperature", "kind": "dropout", "seconds": 3600}, qos=1)
    operator.publish("steadfuse/pump/setpoint", "0.5", qos=1)
    return operator.wait_for_json(ALARM_TOPIC, fault="dropout")


def publish_note(operator, text):
    """Cause an event that `text` identifies."""
    operator.publish("steadfuse/pump/operator", {"action": "release", "note": text}, qos=1)


def wait_for_note(client, text):
    """Return the first event that `client` receives with the operator's note `text`."""
    expected_text = f"note: {text}, login: operator"
    return wait_until(
        lambda: [event for event in client.get_json_payloads(EVENT_TOPIC) if expected_text in event["text"]],
        f"the event {text!r}",
    )[0]


def create_offline_subscriber(stack, port, name):
    """Create the persistent session `name` and disconnect. Return a function that resumes the session."""
    stack.connect_client("viewer", port, session=name, topic_filter=EVENT_TOPIC).close()
    stack.send_signal("broker" if port == "MQTT" else "cloud-broker", signal.SIGUSR1)  # saves the session now
    return lambda: stack.connect_client("viewer", port, session=name, topic_filter=EVENT_TOPIC)


@pytest.mark.parametrize("service", KILLED_SERVICES)
def test_killed_container_loses_no_events_or_state(demo, alarm, service):
    operator = demo.connect_client("operator")
    cloud_viewer = demo.connect_client(port_name="CLOUD", topic_filter=EVENT_TOPIC)
    reconnect_functions = [create_offline_subscriber(demo, port, f"{service}-reader") for port in ("MQTT", "CLOUD")]
    wait_until(lambda: len(operator.get_payloads(COMMAND_TOPIC)) > 10, "commands")
    # Both brokers have acknowledged this event and, nine times in ten, not yet saved it.
    publish_note(operator, f"before {service}")
    first_event = wait_for_note(cloud_viewer, f"before {service}")

    kill_time_s, restart_time_s = demo.kill_service(service)
    publish_note(operator, f"during {service}")  # A service that executes it may still be starting.
    wait_until(lambda: get_fused_statuses(operator, restart_time_s), "statuses")
    wait_until(
        lambda: any(
            get_timestamp_s(command) > restart_time_s and command["mode"] != "safe"
            for command in operator.get_json_payloads(COMMAND_TOPIC)
        ),
        "control",
    )
    if service in SERVICE_NAMES:
        wait_until(
            lambda: operator.get_payloads(f"steadfuse/_service/{service}")[-2:] == [b"offline", b"online"], service
        )

    event_ids = {
        event["id"]
        for event in operator.get_json_payloads(EVENT_TOPIC)
        if get_timestamp_s(event) >= get_timestamp_s(first_event)
    }
    for subscriber in [reconnect() for reconnect in reconnect_functions]:
        wait_for_note(subscriber, f"during {service}")
        wait_until(
            lambda client=subscriber: (
                event_ids | {first_event["id"]} <= {event["id"] for event in client.get_json_payloads(EVENT_TOPIC)}
            ),
            "every event",
        )

    times_s = [get_timestamp_s(command) for command in operator.get_json_payloads(COMMAND_TOPIC)]
    assert times_s == sorted(set(times_s))
    if service in ("broker", "controller"):
        assert not [time_s for time_s in times_s if kill_time_s + 0.1 < time_s < restart_time_s - 0.2]
    operator.wait_for_json("steadfuse/pump/loop", station="automatic", setpoint=0.5)

    if service != "simulator":
        demo.connect_client().wait_for_json(ALARM_TOPIC, fault="dropout", since=alarm["since"])
        assert {message["fault"] for message in operator.get_json_payloads(ALARM_TOPIC)} == {"dropout"}
    assert "Traceback" not in demo.read_log(service)


def test_edge_runs_without_redis_and_cloud_and_catches_up(demo):
    operator = demo.connect_client("operator")
    cloud_viewer = demo.connect_client("viewer", "CLOUD", session="cut-off", topic_filter=EVENT_TOPIC)
    cloud_viewer.close()
    operator.wait_for_json(ALARM_TOPIC, fault="ok")

    with demo.disconnect_network("redis", "fog"), demo.disconnect_network("cloud-broker", "cloud"):
        start_s = time.time()
        publish_note(operator, "at the disconnection")
        operator.publish("steadfuse/pump/inject", {"sensor": "temperature", "kind": "dropout", "seconds": 600}, qos=1)
        operator.publish("steadfuse/pump/setpoint", "-1", qos=1)
        raised_alarm = operator.wait_for_json(ALARM_TOPIC, fault="dropout")
        wait_until(lambda: operator.get_json_payloads("steadfuse/pump/truth")[-1]["value"] < -0.8, "the loop to follow")
        wait_until(lambda: operator.get_payloads("steadfuse/_bridge")[-1:] == [b"0"], "the bridge to be reported down")
        time.sleep(max(start_s + 60 - time.time(), 0))
        wait_until(lambda: get_fused_statuses(operator, start_s + 60), "statuses")
        fused_times_s = [get_timestamp_s(status) for status in get_fused_statuses(operator, start_s)]
        assert {int((time_s - start_s) // 10) for time_s in fused_times_s} >= set(range(6))
        assert not [topic for topic, payload in operator.received if payload == b"offline"]
        event_ids = {
            event["id"] for event in operator.get_json_payloads(EVENT_TOPIC) if get_timestamp_s(event) > start_s
        }
    demo.wait_for_log("monitor", "cannot use Redis")

    def read_redis_key(key):
        password = demo.exec_in_container("monitor", "cat", "/keys/redis.password")
        login = "--no-auth-warning", "--user", "steadfuse", "--pass", password
        return json.loads(demo.exec_in_container("redis", "redis-cli", *login, "get", f"steadfuse/pump/{key}"))

    wait_until(lambda: read_redis_key("loop")["setpoint"] == -1 or time.sleep(1), "the set point in Redis")
    wait_until(
        lambda: raised_alarm["since"] in json.dumps(read_redis_key("alarms")) or time.sleep(1), "the alarm in Redis"
    )
    cloud_viewer = demo.connect_client("viewer", "CLOUD", session="cut-off")
    cloud_viewer.wait_for_json(ALARM_TOPIC, fault="dropout", since=raised_alarm["since"])
    wait_until(
        lambda: event_ids <= {event["id"] for event in cloud_viewer.get_json_payloads(EVENT_TOPIC)},
        "every event in the cloud",
    )
    assert len(event_ids) >= 2
