"""Reads a connection's messages in batches.

A fleet's messages arrive in bursts. A wake-up for each would cost both ends more than the message itself, so during a
burst the reader sleeps briefly, and then reads the accumulated messages as one batch.
"""

import math
import select
import ssl
import time
from collections import deque
from typing import Any

import paho.mqtt.client as mqtt

MAX_BATCH_S = 0.02  # of reading before the service is stepped
BURST_MESSAGE_COUNT = 16  # a burst is this many messages within `BURST_WINDOW_S`
BURST_WINDOW_S = 0.005
COALESCING_SLEEP_S = 0.0005
MAX_COALESCING_S = 0.005


class BatchReader:
    """Times are seconds on a monotonic clock."""

    def __init__(self, client: mqtt.Client) -> None:
        self._client = client
        # The client's message callback appends each arrival time.
        self.arrival_times_s = deque([-math.inf] * BURST_MESSAGE_COUNT, maxlen=BURST_MESSAGE_COUNT)
        self.has_backlog = False  # whether the last batch left messages unread
        self._watched_client: mqtt.Client | None = None

    def watch_client(self, client: mqtt.Client) -> None:
        """End each wait early when `client` has something to read, too."""
        self._watched_client = client

    def read_batch(self, timeout_s: float) -> bool:
        """Wait up to `timeout_s` for a batch, while writing any pending output. Return whether anything was read."""
        client = self._client
        sock = self._client.socket()
        deadline_s = time.monotonic() + timeout_s
        watched_socket = self._watched_client.socket() if self._watched_client else None
        is_readable, is_writable = _wait_for_socket(sock, client.want_write(), timeout_s, watched_socket)
        if is_writable:
            client.loop_write()
        self.has_backlog = is_readable and self._read_messages(sock, deadline_s)
        return is_readable

    def _read_messages(self, sock: Any, deadline_s: float) -> bool:
        client = self._client
        start_s = time.monotonic()
        coalescing_end_s = min(deadline_s, start_s + MAX_COALESCING_S)
        batch_end_s = start_s + MAX_BATCH_S
        while client.loop_read() == mqtt.MQTT_ERR_SUCCESS and client.socket() is sock:
            now_s = time.monotonic()
            has_data = _wait_for_socket(sock, False, 0)[0]
            if not has_data and now_s < min(coalescing_end_s, self.arrival_times_s[0] + BURST_WINDOW_S):
                time.sleep(COALESCING_SLEEP_S)
                has_data = _wait_for_socket(sock, False, 0)[0]
            if not has_data or now_s >= batch_end_s:
                return has_data
        return False


def _wait_for_socket(sock: Any, wants_write: bool, timeout_s: float, watched_socket: Any = None) -> tuple[bool, bool]:
    """Return whether `sock` is readable and writable."""
    # TLS may hold bytes that it has already read from the socket.
    if isinstance(sock, ssl.SSLSocket) and sock.pending():
        return True, wants_write
    readable, writable, _ = select.select(
        [sock, watched_socket] if watched_socket else [sock], [sock] if wants_write else [], [], timeout_s
    )
    return sock in readable, bool(writable)
