"""A service's two connections to the broker.

A connection has one last will, and a service has two presence topics: its own, and the one that it shares with the
services of the same name in other runs. The second connection also holds the persistent session, if there is one.
RabbitMQ queues QoS 0 messages for a session, so the data of each tick stays on the first.

A broker that allows a login only one connection closes the first when the second opens. The service then uses one.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from paho.mqtt.client import MQTTMessage
from paho.mqtt.reasoncodes import ReasonCode

from steadfuse import topics
from steadfuse.config.servers import BrokerConfig
from steadfuse.messages.service import Presence
from steadfuse_services.runtime.error_log import ErrorLog, log
from steadfuse_services.runtime.mqtt.connection import MqttConnection
from steadfuse_services.runtime.mqtt.subscriptions import (
    Subscription,
    defer_retained,
    downgrade_refused,
    split_into_batches,
    split_subscriptions,
)

SETUP_TIMEOUT_S = 1  # for the second connection and the deferred subscriptions; the service then runs without them
EVICTION_WINDOW_S = 1  # a loss of the first connection this soon after the second has opened is an eviction
MAX_EVICTION_COUNT = 3  # in a row


class ServiceConnection(MqttConnection):
    def __init__(
        self,
        broker: BrokerConfig,
        name: str | None,
        subscriptions: Sequence[tuple[str, int]],
        on_message: Callable[[MQTTMessage], None],
        on_ready: Callable[[], None],
        error_log: ErrorLog,
        *,
        group_id: str,
        session_name: str | None = None,
        **options: Any,
    ) -> None:
        """See `MqttConnection`. Without a `name` there is no presence, no session and no second connection."""
        persistent, transient = split_subscriptions(subscriptions) if name and session_name else ([], subscriptions)
        immediate, deferred = defer_retained(transient) if name else (transient, [])
        self._deferred_batches = split_into_batches(deferred)
        self._pending_batches: deque[list[Subscription]] = deque()  # the first awaits its SUBACK
        self._pending_packet_id: int | None = None
        presence_topic = topics.GROUP_PRESENCE.format_name(name, group_id) if name else None
        super().__init__(
            broker, None, immediate, on_message, on_ready, error_log, presence_topic=presence_topic, **options
        )
        self._secondary: MqttConnection | None = None
        self._secondary_ready_s = -math.inf
        self._eviction_count = 0
        self._abandoned_presence_topic: str | None = None
        if name:
            self._secondary = MqttConnection(
                broker,
                name,
                persistent,
                on_message,
                self._handle_secondary_ready,
                error_log,
                session_name=session_name and f"{session_name}/persistent",
                # Connecting takes the session over, which a process that has lost its lease must not do.
                connect_condition=lambda: self.is_ready and self._connect_condition(),
            )

    def poll(self, timeout_s: float) -> None:
        was_ready = self.is_ready
        super().poll(timeout_s)
        if was_ready and not self.is_ready:
            self._count_eviction()
        if self._secondary is None or not self.is_ready:
            return
        self._secondary.poll(0)
        if not was_ready:
            # The service should not act before it has its retained messages, and those that its session has queued.
            deadline_s = time.monotonic() + SETUP_TIMEOUT_S
            while self.is_ready and self._pending_batches and time.monotonic() < deadline_s:
                super().poll(0.01)
            while self.is_ready and not self._secondary.is_ready and time.monotonic() < deadline_s:
                self._secondary.poll(0.01)

    def close(self) -> None:
        secondary = self._secondary
        self._secondary = None
        if secondary:
            secondary.close()
        super().close()

    def _on_subscribe(self, client: Any, user: Any, packet_id: int, reasons: list[ReasonCode], properties: Any) -> None:
        if not self.is_ready:
            self._pending_batches = deque(self._deferred_batches)
            super()._on_subscribe(client, user, packet_id, reasons, properties)
        elif packet_id == self._pending_packet_id:
            batch = self._pending_batches.popleft()
            if downgraded := downgrade_refused(batch, reasons):
                self._pending_batches.appendleft(downgraded)
            else:
                self._report_refusals(batch, reasons)
        else:
            return  # this acknowledges a subscription of the rate limiter
        self._pending_packet_id = client.subscribe(self._pending_batches[0])[1] if self._pending_batches else None

    def _handle_secondary_ready(self) -> None:
        self._secondary_ready_s = time.monotonic()
        self._publish_online()

    def _count_eviction(self) -> None:
        is_eviction = time.monotonic() - self._secondary_ready_s < EVICTION_WINDOW_S
        self._eviction_count = self._eviction_count + 1 if is_eviction else 0
        if self._secondary and self._eviction_count >= MAX_EVICTION_COUNT:
            self._merge_secondary(self._secondary)

    def _merge_secondary(self, secondary: MqttConnection) -> None:
        """Take over the subscriptions and the shared presence topic of `secondary`, without its session."""
        log.warning("the broker at %s allows this login only one connection, so the service uses one", self.broker.url)
        self._secondary = None
        secondary.close()
        self._abandoned_presence_topic = self._presence_topic
        self._presence_topic = topics.PRESENCE.format_name(str(secondary.name))
        self._client.will_set(self._presence_topic, Presence("offline").encode(), qos=1, retain=True)
        own_subscriptions = [entry for entry in self.subscriptions if entry[0] != self._abandoned_presence_topic]
        self.subscriptions = own_subscriptions + secondary.subscriptions

    def _publish_online(self) -> None:
        """`online` means that every connection has subscribed."""
        if self._abandoned_presence_topic:
            self.clear_retained(self._abandoned_presence_topic)
        if self._secondary is None or self._secondary.is_ready:
            super()._publish_online()
