"""Publishes an event on each asset when a file of Mosquitto or Redis was damaged."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from paho.mqtt.client import MQTTMessage

from steadfuse import topics
from steadfuse.config.root import Config
from steadfuse.messages.alarms import Event
from steadfuse.messages.service import Presence
from steadfuse.topics import Message, Role
from steadfuse_services.launcher.file_recovery import DAMAGED_DIRECTORY, REDIS_COPY_PREFIX
from steadfuse_services.runtime.error_log import ErrorLog, log
from steadfuse_services.runtime.mqtt.connection import MqttConnection

SUBSCRIBER_TIMEOUT_S = 60
LINGER_S = 30  # during which the connection can resend the events to a broker that restarts
SCAN_INTERVAL_S = 1


class DamageReporter:
    """A repair usually precedes the services' start, so the events wait until the dashboard can log them."""

    def __init__(self, assets: Sequence[str], error_log: ErrorLog) -> None:
        self.assets = assets
        self.error_log = error_log
        self._events: list[Message] = []
        self._connection: MqttConnection | None = None
        self._deadline_s = 0.0
        self._is_due = False
        self._is_sent = False
        self._copies_directory: Path | None = None
        self._known_copies: set[Path] = set()
        self._next_scan_s = 0.0

    def add_report(self, text: str) -> None:
        log.warning("%s", text)
        time_us = time.time_ns() // 1000
        for asset in self.assets:
            self._events.append(
                topics.EVENT.create_message(Event.create_for_asset(asset, time_us, "storage", text, "damaged"), asset)
            )
        self._deadline_s = time.monotonic() + SUBSCRIBER_TIMEOUT_S
        self._is_sent = False
        self.close()  # A new connection receives the retained presence again.

    def watch_redis(self, state_directory: Path) -> None:
        """Report each new copy of damaged Redis files. Any run that shares `state_directory` may have made it."""
        self._copies_directory = state_directory / DAMAGED_DIRECTORY
        self._known_copies = self._list_copies()

    def publish_reports(self, config: Config) -> None:
        """Advance without blocking. `config.broker` has a login that may publish events."""
        now_s = time.monotonic()
        if now_s >= self._next_scan_s:
            self._next_scan_s = now_s + SCAN_INTERVAL_S
            for path in sorted(self._list_copies() - self._known_copies):
                self._known_copies.add(path)
                self.add_report(
                    "Redis's append-only file was damaged, so the state saved after the damage is lost;"
                    f" a copy is in {path}"
                )
        if not self._events:
            return
        if self._connection is None:
            role = Role.DASHBOARD if config.dashboard.enabled else Role.MONITOR
            name = config.split_by_shard(role)[0].get_service_name(role)
            subscriptions = [(topics.PRESENCE.format_name(name), topics.PRESENCE.qos)]
            self._connection = MqttConnection(
                config.broker, None, subscriptions, self._receive_presence, lambda: None, self.error_log
            )
        self._connection.poll(0)
        if not self._connection.is_ready:
            return
        if self._is_due or (not self._is_sent and now_s > self._deadline_s):
            self._connection.publish_all(self._events)
            self._is_due = False
            self._is_sent = True
            self._deadline_s = max(self._deadline_s, now_s + LINGER_S)
        elif now_s > self._deadline_s:
            self._events.clear()
            self.close()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _receive_presence(self, message: MQTTMessage) -> None:
        # After a power cut the retained `online` is stale, so each later one repeats the events, with the same ids.
        self._is_due |= message.payload == Presence("online").encode()

    def _list_copies(self) -> set[Path]:
        with suppress(OSError):
            if self._copies_directory:
                return set(self._copies_directory.glob(f"{REDIS_COPY_PREFIX}*"))
        return set()
