"""Checks the permissions of a login on a real Mosquitto."""

import subprocess
from contextlib import closing
from queue import SimpleQueue

import paho.mqtt.client as mqtt

from steadfuse_services.launcher.servers import LOOPBACK
from tests.support.live_servers import RecordingClient


def find_writable_topics(port, login, topic_names):
    """Publish on each of `topic_names` as `login`, and return those that the broker accepts."""
    reason_codes = SimpleQueue()
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, protocol=mqtt.MQTTv5)
    if login:
        client.username_pw_set(*login)
    client.on_publish = lambda _client, _data, _id, reason_code, _properties: reason_codes.put(reason_code)
    client.connect(LOOPBACK, port)
    client.loop_start()
    try:
        for name in topic_names:
            client.publish(name, b"", qos=1)
        return {name for name in topic_names if not reason_codes.get(timeout=30).is_failure}
    finally:
        client.disconnect()
        client.loop_stop()


def connect_anonymously(port, client_id):
    """Connect with a clean session as `client_id`, and return the error output of mosquitto_sub."""
    command = ["mosquitto_sub", "-h", LOOPBACK, "-p", str(port), "-i", client_id, "-t", "x", "-E"]
    return subprocess.run(command, capture_output=True, text=True, timeout=30).stderr


def open_client(port, login=None, **options):
    return closing(RecordingClient(port, login, **options))
