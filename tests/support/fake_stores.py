"""In-memory fakes of the broker session, Redis and the state files, with the failures that each can have."""

from collections import deque
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass, field

from steadfuse import topics
from steadfuse_services.runtime.actions.action_connection import Delivery

MAX_IN_FLIGHT = 20  # Mosquitto's default


@dataclass
class QueuedMessage:
    packet_id: int
    topic: str
    payload: bytes
    was_sent: bool = False


@dataclass
class Session:
    queue: list = field(default_factory=list)
    last_packet_id: int = 0


class FakeBroker:
    def __init__(self):
        self.sessions = {}  # by role
        self.retained = {}
        self.events = []  # These are the events that an always-connected subscriber receives.
        self.connections = []
        self.take_snapshot()

    def publish_action(self, topic, payload):
        for session in self.sessions.values():
            session.last_packet_id += 1
            session.queue.append(QueuedMessage(session.last_packet_id, topic, payload))

    def take_snapshot(self):
        self.snapshot = deepcopy((self.sessions, self.retained))

    def restart(self, from_snapshot):
        if not from_snapshot:
            self.snapshot = ({}, {})
        self.sessions, self.retained = deepcopy(self.snapshot)
        for connection in self.connections:
            connection.close()


class FakeConnection:
    def __init__(self, broker, role):
        self.broker = broker
        self.role = role
        self.deliveries = deque()
        self.retained_states = {}
        self.connection_number = 0
        self.is_ready = False
        self.has_refused_subscription = False
        self.drops_acknowledgements = False
        broker.connections.append(self)

    @property
    def is_open(self):
        return self.is_ready

    def poll(self, _timeout_s):
        if not self.is_ready:
            self.is_ready = True
            self.connection_number += 1
            self.is_session_present = self.role in self.broker.sessions
            self.session = self.broker.sessions.setdefault(self.role, Session())
            self.delivered_ids = set()
            self.retained_states |= {
                asset: state for (asset, role), state in self.broker.retained.items() if role == self.role
            }
        for message in self._get_deliverable():
            fields = message.topic, message.payload, 1, message.packet_id, False, message.was_sent
            self.deliveries.append(Delivery(*fields, self.connection_number))
            self.delivered_ids.add(message.packet_id)
            message.was_sent = True

    def _get_deliverable(self):
        return [
            message for message in self.session.queue[:MAX_IN_FLIGHT] if message.packet_id not in self.delivered_ids
        ]

    def check_drained(self):
        return self.is_ready and not self._get_deliverable()

    def send_message(self, message):
        if message.topic is topics.EVENT:
            self.broker.events.append(message.payload)
        else:
            self.broker.retained[message.names] = message.payload.encode()

    def acknowledge(self, delivery):
        if delivery.connection_number == self.connection_number and not self.drops_acknowledgements:
            self.session.queue = [message for message in self.session.queue if message.packet_id != delivery.packet_id]

    def close(self):
        self.is_ready = False


class FakeRedis:
    """`condition` is "up", "down" or "full". A full server still answers reads."""

    def __init__(self):
        self.records = {}
        self.condition = "up"


class FakeStore:
    """Writes take effect at `flush`, so a crash can lose them."""

    def __init__(self, redis):
        self.redis = redis
        self.unwritten = {}
        self.error = None

    def save(self, records):
        self.unwritten.update(records)

    def is_pending(self, keys):
        return self.error is None and not self.unwritten.keys().isdisjoint(keys)

    def flush(self):
        self.error = None if self.redis.condition == "up" else self.redis.condition
        if self.error is None:
            self.redis.records.update(self.unwritten)
            self.unwritten.clear()


class FakeFiles:
    """Writes take effect at `flush`, so a crash can lose them."""

    error = None

    def __init__(self, disk, role):
        self.disk = disk
        self.role = role
        self.writes = []

    def get_path(self, asset):
        return f"{self.role}/{asset}"

    def read_state(self, asset):
        return self.disk.get(self.get_path(asset))

    def keep_aside(self, asset, _content):
        return f"{self.get_path(asset)}.unreadable"

    def write_states(self, contents):
        self.writes.append((contents, Future()))
        return self.writes[-1][1]

    def flush(self):
        for contents, future in self.writes:
            self.disk.update({self.get_path(asset): content for asset, content in contents.items()})
            future.set_result(None)
        self.writes.clear()

    close = flush
