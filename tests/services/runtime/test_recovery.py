"""Services against a broker and a Redis that keep nothing on disk."""

import json
from contextlib import suppress

import redis

from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from tests.support.live_servers import wait_until

EVENT = "steadfuse/pump/event"


def send_note(client, text):
    client.publish("steadfuse/pump/operator", {"action": "acknowledge", "note": text}, qos=1)


def get_event_ids(client, text):
    return [event["id"] for event in client.get_json_payloads(EVENT) if event["text"].endswith(text)]


def read_records(store):
    with suppress(redis.ConnectionError):
        return {key.decode(): store.get(key) for key in store.scan_iter()}
    return {}


def test_events_survive_restarts_of_broker_redis_and_monitor(site):
    server, url, store = site.start_redis()
    client = site.connect_client()
    monitor = site.start_steadfuse(
        "serve", "monitor", "--model", DEMO_MODEL_DIRECTORY, "--asset", "pump", "--redis", url
    )
    client.wait_for_presence("online", "monitor")
    send_note(client, "first")
    first_id = wait_until(lambda: get_event_ids(client, "first"), "the event")[0]

    def is_in_outbox(text):
        return any(text.encode() in value for key, value in read_records(store).items() if "_events" in key)

    wait_until(lambda: is_in_outbox("first") and "steadfuse/pump/alarms" in read_records(store), "the state in Redis")
    server.kill()
    server.start()
    wait_until(
        lambda: is_in_outbox("first") and "steadfuse/pump/alarms" in read_records(store), "an empty Redis to be filled"
    )

    # As in a power cut. The new broker has nothing, so the event can only come from the monitor's outbox.
    monitor.kill()
    site.broker.kill()
    site.broker.start()
    client = site.connect_client()
    monitor.start()
    assert wait_until(lambda: get_event_ids(client, "first"), "the event again")[0] == first_id
    client.wait_for_presence("online", "monitor")

    monitor.kill()
    client.wait_for_presence("offline", "monitor")
    send_note(client, "while it was away")
    monitor.start()
    second_id = wait_until(lambda: get_event_ids(client, "away"), "the queued action")[0]

    site.broker.kill()
    site.broker.start()
    client = site.connect_client()
    assert wait_until(lambda: get_event_ids(client, "away"), "the event, for a client that came late")[0] == second_id
    assert (
        json.loads(wait_until(lambda: client.get_payloads("steadfuse/pump/health"), "retained state")[0])["mode"]
        == "safe"
    )
    assert monitor.stop() == 0
