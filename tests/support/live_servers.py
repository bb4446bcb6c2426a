"""Real servers and real service processes on loopback, for the tests that cross a broker."""

import json
import subprocess
import sys
import time

import paho.mqtt.client as mqtt
import redis

from steadfuse_services.launcher import server_binaries, servers

STEADFUSE_COMMAND = [sys.executable, "-m", "steadfuse_services"]


def wait_until(condition, description, timeout_s=60):
    """Poll `condition` and return its first true value. After `timeout_s`, fail with `description`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {description}"
        time.sleep(0.02)
    return value


class LoggedProcess:
    def __init__(self, command, log_file):
        self.command = [str(argument) for argument in command]
        self.log_file = log_file
        self.start()

    def start(self):
        with self.log_file.open("ab") as log:
            self.popen = subprocess.Popen(self.command, stdout=log, stderr=log)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def stop(self):
        self.popen.terminate()
        return self.popen.wait(30)

    @property
    def log_text(self):
        return self.log_file.read_text()


class RecordingClient:
    """Records every message that matches `topic_filter`, and subscribes again after a reconnection."""

    def __init__(self, port, login=None, ca_file=None, session=None, topic_filter="steadfuse/#"):
        self.received = []
        self.subscription_count = 0
        self.mqtt = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, session, clean_session=session is None)
        if login:
            self.mqtt.username_pw_set(*login)
        if ca_file:
            self.mqtt.tls_set(ca_file)
        self.mqtt.on_connect = lambda client, *_: client.subscribe(topic_filter, qos=1)
        self.mqtt.on_subscribe = lambda *_: setattr(self, "subscription_count", self.subscription_count + 1)
        self.mqtt.on_message = lambda _c, _u, message: self.received.append((message.topic, message.payload))
        self.mqtt.reconnect_delay_set(0.05, 0.05)
        self.mqtt.connect_async(servers.LOOPBACK, port)
        self.mqtt.loop_start()
        wait_until(lambda: self.subscription_count, "the broker")

    def publish(self, topic, payload, **options):
        self.mqtt.publish(topic, json.dumps(payload) if isinstance(payload, dict) else payload, **options)

    def get_payloads(self, topic):
        return [payload for published_topic, payload in list(self.received) if published_topic == topic]

    def get_json_payloads(self, topic):
        return [json.loads(payload) for payload in self.get_payloads(topic)]

    def wait_for_json(self, topic, timeout_s=60, **fields):
        """Wait until the newest message on `topic` has `fields`, and return that message."""

        def match_newest():
            message = json.loads((self.get_payloads(topic) or [b"{}"])[-1])
            return message if fields.items() <= message.items() else None

        return wait_until(match_newest, f"{fields} on {topic}", timeout_s)

    def wait_for_presence(self, state, *services):
        for name in services:
            topic = f"steadfuse/_service/{name}"
            wait_until(
                lambda topic=topic: self.get_payloads(topic)[-1:] == [state.encode()], f"{name} to be {state}", 180
            )

    def close(self):
        self.mqtt.disconnect()
        self.mqtt.loop_stop()


class LocalSite:
    """A broker, and the processes and clients that a test starts around it."""

    def __init__(self, directory):
        self.directory = directory
        self.processes = []
        self.clients = []
        self.port = servers.find_free_port(0)
        self.broker_url = f"mqtt://{servers.LOOPBACK}:{self.port}"
        self.broker = self.start_process(*servers.create_broker_child(directory, self.port).command)

    def start_process(self, *command):
        self.processes.append(LoggedProcess(command, self.directory / f"process{len(self.processes)}.log"))
        return self.processes[-1]

    def start_steadfuse(self, *arguments):
        return self.start_process(*STEADFUSE_COMMAND, *arguments, "--broker", self.broker_url)

    def start_redis(self):
        """Start Redis without persistence, and return its process, its URL and a client."""
        port = servers.find_free_port(0)
        server = self.start_process(
            server_binaries.find_program(server_binaries.REDIS),
            "--bind",
            servers.LOOPBACK,
            "--port",
            port,
            "--save",
            "",
        )
        return server, f"redis://{servers.LOOPBACK}:{port}", redis.Redis(servers.LOOPBACK, port)

    def connect_client(self):
        self.clients.append(RecordingClient(self.port))
        return self.clients[-1]

    def close(self):
        for client in self.clients:
            client.close()
        for process in reversed(self.processes):
            process.stop()
            print(*process.command, "\n", process.log_text)  # pytest shows this on a failure.
