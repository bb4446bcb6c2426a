"""Keeps recent events for sending again, because a broker acknowledges a message before it saves it."""

from collections import deque
from typing import NamedTuple, Self

import msgpack

from steadfuse.topics import Message

RETENTION_S = 30  # exceeds a broker's save interval (10 s) plus the time to detect its loss (10 s)
RESEND_DELAY_S = 4  # by then the other clients of a restarted broker have reconnected too
MAX_OUTBOX_EVENTS = 10_000


class OutboxEntry(NamedTuple):
    topic: str
    payload: bytes

    @classmethod
    def from_message(cls, message: Message) -> Self:
        return cls(message.topic.format_name(*message.names), message.payload.encode())


class EventOutbox:
    """Times are seconds on a monotonic clock."""

    def __init__(self) -> None:
        self._entries: deque[tuple[float, OutboxEntry]] = deque(maxlen=MAX_OUTBOX_EVENTS)
        self._has_changed = False
        self._connect_time_s: float | None = None
        self._entries_to_resend: list[OutboxEntry] = []
        self._entries_for_bridge: list[OutboxEntry] = []

    @property
    def is_full(self) -> bool:
        return len(self._entries) == MAX_OUTBOX_EVENTS

    def get_entries(self) -> list[OutboxEntry]:
        return [entry for _, entry in self._entries]

    def add_entry(self, entry: OutboxEntry, now_s: float) -> None:
        self._entries.append((now_s, entry))
        self._has_changed = True

    def handle_connect(self, now_s: float) -> list[OutboxEntry]:
        """Return the entries to send on a new connection."""
        # A client without a session that reconnects after this one misses the first transmission.
        self._entries_to_resend = [] if self._connect_time_s is None else self.get_entries()
        self._connect_time_s = now_s
        return self.get_entries()

    def poll(self, now_s: float) -> list[OutboxEntry]:
        """Return the entries to send at `now_s` on an established connection."""
        connected_duration_s = now_s - (self._connect_time_s or now_s)
        due_entries = []
        if connected_duration_s > RESEND_DELAY_S:
            due_entries = self._entries_to_resend
            self._entries_to_resend = []
        if connected_duration_s > RETENTION_S:
            self.discard_before(now_s - RETENTION_S)
        return due_entries

    def handle_bridge_change(self, is_up: bool) -> list[OutboxEntry]:
        """Return the entries to send. The broker queues for a bridge, but the remote broker may have lost some."""
        held_entries = self._entries_for_bridge
        self._entries_for_bridge = [] if is_up else held_entries or self.get_entries()
        return held_entries if is_up else []

    def discard_before(self, time_s: float) -> None:
        while self._entries and self._entries[0][0] < time_s:
            self._entries.popleft()
            self._has_changed = True

    def encode_if_changed(self) -> bytes | None:
        has_changed = self._has_changed
        self._has_changed = False
        return msgpack.packb(self.get_entries()) if has_changed else None


def decode_outbox(encoded_outbox: bytes) -> list[OutboxEntry]:
    """Decode the result of `EventOutbox.encode_if_changed`. Raise ValueError for anything else."""
    try:
        return [
            OutboxEntry(str(topic), memoryview(payload).tobytes()) for topic, payload in msgpack.unpackb(encoded_outbox)
        ]
    except TypeError as error:
        raise ValueError(error) from error
