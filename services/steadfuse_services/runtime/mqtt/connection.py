"""A broker connection that reconnects automatically, polled from the caller's own loop."""

import math
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from steadfuse import topics
from steadfuse.config.servers import BrokerConfig
from steadfuse.errors import SteadfuseError
from steadfuse.messages.service import Presence
from steadfuse.topics import Message
from steadfuse_services.runtime.error_log import ErrorLog, log
from steadfuse_services.runtime.mqtt import sessions
from steadfuse_services.runtime.mqtt.batch_reader import BatchReader
from steadfuse_services.runtime.mqtt.event_outbox import MAX_OUTBOX_EVENTS, EventOutbox, OutboxEntry
from steadfuse_services.runtime.mqtt.rate_limiter import RateLimiter

RETRY_INTERVAL_S = 0.25
KEEPALIVE_S = 5
MAX_UNACKNOWLEDGED = 20_000  # QoS 1 messages
MAX_IN_FLIGHT = 10  # QoS 1 messages; some brokers allow no more


class MqttConnection:
    def __init__(
        self,
        broker: BrokerConfig,
        name: str | None,
        subscriptions: Sequence[tuple[str, int]],
        on_message: Callable[[mqtt.MQTTMessage], None],
        on_ready: Callable[[], None],
        error_log: ErrorLog,
        *,
        session_name: str | None = None,
        rate_limited_filters: Sequence[str] = (),
        period_s: float = math.inf,
        message_ttl_s: float = math.inf,
        will_topic: str | None = None,
        presence_topic: str | None = None,
        connect_condition: Callable[[], bool] = lambda: True,
    ) -> None:
        """Create a connection, which connects in `poll` whenever `connect_condition` returns true.

        Args:
            name: The service whose presence topic the connection maintains, if any.
            on_ready: Called on each connection, once the broker has answered `subscriptions`.
            session_name: Names a persistent session, which queues QoS 1 messages during a short disconnection.
            rate_limited_filters: The subscriptions that are paused if they are flooded, or if their messages cannot
                be read within `period_s`.
            message_ttl_s: QoS 0 messages are dropped before the broker has been unresponsive for this long, because
                they would wait in the socket and arrive stale.
            will_topic: A retained topic that the last will clears, on a connection without a presence topic.
            presence_topic: Maintained instead of the presence topic of `name`.
        """
        self.broker = broker
        self.name = name
        self.subscriptions = list(subscriptions)
        self.error_log = error_log
        self.on_ready = on_ready
        self.is_ready = False
        self._retry_time_s = 0.0
        self.on_message = on_message
        self.outbox = EventOutbox()
        self._connect_condition = connect_condition
        self._rate_limiter = RateLimiter(rate_limited_filters, period_s, self._resubscribe, error_log.record_error)
        self._message_ttl_s = message_ttl_s
        self._last_receive_s = 0.0
        self._probe_time_s = math.inf
        self._presence_topic = presence_topic or (topics.PRESENCE.format_name(name) if name else None)
        self._is_closing = False
        if self._presence_topic:
            self.subscriptions.append((self._presence_topic, topics.PRESENCE.qos))
        self._pending_fetch_ids: set[int | None] = set()
        self._connect_options: dict[str, Any] = {}
        client = self._create_client(session_name)
        self._client = client
        client.connect_timeout = 1
        self._batch_reader = BatchReader(client)
        client.max_queued_messages = MAX_UNACKNOWLEDGED
        client.max_inflight_messages = MAX_IN_FLIGHT
        if broker.username:
            client.username_pw_set(broker.username, broker.get_password())
        if broker.is_encrypted:
            client.tls_set_context(create_tls_context(broker))
        if self._presence_topic:
            client.will_set(self._presence_topic, Presence("offline").encode(), qos=1, retain=True)
        elif will_topic:
            client.will_set(will_topic, retain=True)
        client.on_socket_open = lambda _c, _u, _sock: self._set_no_delay(True)
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_disconnect = self._on_disconnect
        client.on_message = self._on_message
        client.on_unsubscribe = lambda _c, _u, packet_id, _reasons, _p: self._pending_fetch_ids.discard(packet_id)

    def _create_client(self, session_name: str | None) -> mqtt.Client:
        """Create the paho client, and set `_connect_options`, the keyword arguments of `connect`."""
        if not (session_name and self.broker.mqtt5):
            return mqtt.Client(CallbackAPIVersion.VERSION2)
        self._connect_options = sessions.build_session_options(sessions.COMMAND_SESSION_EXPIRY_S)
        client_id = sessions.derive_service_client_id(str(self.name), self.broker, session_name)
        return mqtt.Client(CallbackAPIVersion.VERSION2, client_id, protocol=mqtt.MQTTv5)

    def poll(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for messages, and pass one batch of them to `on_message`."""
        if not self.is_open:
            self._connect(timeout_s)
            return
        if self._batch_reader.read_batch(timeout_s):
            self._last_receive_s = time.monotonic()
            self._probe_time_s = math.inf
        self._client.loop_misc()
        if self.is_ready:
            self._run_periodic_tasks(time.monotonic())

    @property
    def has_backlog(self) -> bool:
        """Whether received messages have yet to be passed to `on_message`."""
        return self.is_ready and self._batch_reader.has_backlog

    def publish_all(self, messages: Sequence[Message]) -> None:
        """Publish `messages` in as few TCP packets as possible."""
        if len(messages) > 1:
            self._set_no_delay(False)
            for message in messages[:-1]:
                self.publish(message)
            self._set_no_delay(True)
        if messages:
            self.publish(messages[-1])

    def publish(self, message: Message) -> None:
        """Publish `message`. While disconnected, only QoS 1 messages that are not retained are queued.

        Retained state is published again on connection, and QoS 0 messages would be stale.
        """
        topic = message.topic
        if topic is topics.EVENT:
            self.publish_event(OutboxEntry.from_message(message))
        elif self.is_ready and not topic.qos and (self._client.want_write() or self._is_broker_unresponsive):
            self.error_log.record_error("dropped message", "the broker does not keep up, so messages are dropped")
        elif self.is_ready or (topic.qos and not topic.is_retained):
            self._publish_payload(
                topic.format_name(*message.names), message.payload.encode(), topic.qos, topic.is_retained
            )
        elif not topic.is_retained:
            self.error_log.error_counts["dropped message"] += 1  # the lost connection is in the log already

    def clear_retained(self, topic: str) -> None:
        """Delete the retained message on `topic` from the broker."""
        self._publish_payload(topic, b"", 0, True)

    def fetch_retained(self, topic: str) -> None:
        """Request the retained message on an exact `topic` that one of the wildcard filters covers.

        RabbitMQ sends none to the wildcard. The message, if there is one, has arrived once `is_fetching` is false.
        """
        self._client.subscribe(topic)
        self._pending_fetch_ids.add(self._client.unsubscribe(topic)[1])

    @property
    def is_fetching(self) -> bool:
        return bool(self._pending_fetch_ids)

    def publish_event(self, event: OutboxEntry) -> None:
        if self.outbox.is_full and not self.is_ready:
            self.error_log.record_error(
                "dropped message", f"{MAX_OUTBOX_EVENTS} events wait for the broker; the oldest are dropped"
            )
        self.outbox.add_entry(event, time.monotonic())
        if self.is_ready:
            self._send_events([event])

    def handle_bridge_change(self, is_up: bool) -> None:
        self._send_events(self.outbox.handle_bridge_change(is_up))

    def close(self) -> None:
        self._is_closing = True
        if self.is_ready and self._presence_topic:
            message_info = self._client.publish(self._presence_topic, Presence("stopped").encode(), 1, True)
            deadline_s = time.monotonic() + 1
            while self.is_ready and not message_info.is_published() and time.monotonic() < deadline_s:
                self.poll(0.05)
            if self.is_ready and message_info.is_published():
                self.outbox.discard_before(math.inf)
        self.is_ready = False
        self._client.disconnect()

    @property
    def is_open(self) -> bool:
        """Whether the socket is open, even if the broker has yet to accept the connection."""
        return self._client.socket() is not None

    @property
    def _is_broker_unresponsive(self) -> bool:
        return time.monotonic() - self._probe_time_s > 2 / 3 * self._message_ttl_s

    def _set_no_delay(self, is_enabled: bool) -> None:
        sock: Any = self._client.socket()
        with suppress(OSError):  # a broken connection is detected when it is used
            if sock is not None:
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, is_enabled)

    def _publish_payload(self, topic: str, payload: bytes, qos: int, retain: bool) -> None:
        # A QoS 0 message has no acknowledgement, but paho would build one for the callback, at half the cost of
        # sending the message.
        self._client.on_publish = None
        if self._client.publish(topic, payload, qos, retain).rc == mqtt.MQTT_ERR_QUEUE_SIZE:
            self.error_log.record_error(
                "dropped message", f"{MAX_UNACKNOWLEDGED} messages wait for the broker; more are dropped"
            )
        self._client.on_publish = self._on_publish

    def _send_events(self, events: list[OutboxEntry]) -> None:
        for event in events:
            self._publish_payload(*event, topics.EVENT.qos, topics.EVENT.is_retained)

    def _run_periodic_tasks(self, now_s: float) -> None:
        self._send_events(self.outbox.poll(now_s))
        self._rate_limiter.poll(now_s, is_caught_up=not self.has_backlog)
        if now_s - self._last_receive_s > self._message_ttl_s / 3 and self._probe_time_s > now_s:
            # paho has no ping to call, but a broker answers this too, whatever its access rules.
            self._probe_time_s = now_s
            self._client.unsubscribe(topics.PRESENCE.format_name())
        if self._client.want_write():  # paho only queues what its callbacks publish
            self._client.loop_write()

    def _resubscribe(self, added_filters: Sequence[str], dropped_filters: Sequence[str]) -> None:
        if added_filters:
            self._client.subscribe([(name, 0) for name in added_filters])
        if dropped_filters:
            self._client.unsubscribe(list(dropped_filters))

    def _on_message(self, _client: Any, _user: Any, message: mqtt.MQTTMessage) -> None:
        self._batch_reader.arrival_times_s.append(now_s := time.monotonic())
        if (topic := message.topic) == self._presence_topic:
            if is_presence_overwritten(bytes(message.payload), message.retain):
                self._publish_online()
        elif self._rate_limiter.admit_message(topic, len(message.payload), now_s):
            self.on_message(message)

    def _publish_online(self) -> None:
        if self._presence_topic and self.is_ready and not self._is_closing:
            self._publish_payload(
                self._presence_topic, Presence("online").encode(), topics.PRESENCE.qos, topics.PRESENCE.is_retained
            )

    def _on_publish(self, _client: Any, _user: Any, _id: int, reason: ReasonCode, _properties: Any) -> None:
        if reason.is_failure:
            self.error_log.record_error("refused publish", f"the broker refuses a message: {reason}")

    def _connect(self, timeout_s: float) -> None:
        if (wait_s := self._retry_time_s - time.monotonic()) > 0:
            time.sleep(min(wait_s, timeout_s))
            return
        try:
            if self._connect_condition():
                self._client.connect(*self.broker.address, keepalive=KEEPALIVE_S, **self._connect_options)
        except OSError as error:
            self.error_log.record_error("failed connection", f"cannot reach the broker at {self.broker.url}: {error}")
        self._retry_time_s = time.monotonic() + RETRY_INTERVAL_S

    def _on_connect(self, client: mqtt.Client, _user: Any, _flags: Any, reason: ReasonCode, _properties: Any) -> None:
        self._rate_limiter.reset_subscriptions()
        self._pending_fetch_ids.clear()
        if reason.is_failure:
            advice = "; set `mqtt5 = false` under [broker]" if reason == "Unsupported protocol version" else ""
            text = f"the broker at {self.broker.url} refuses the connection: {reason}{advice}"
            self.error_log.record_error("refused login", text)
        elif self.subscriptions:
            client.subscribe(self.subscriptions)
        else:
            self._on_subscribe(client, None, 0, [], None)

    def _on_subscribe(self, _client: Any, _user: Any, _id: int, reasons: list[ReasonCode], _properties: Any) -> None:
        if self.is_ready:
            return  # this acknowledges a subscription of the rate limiter
        self._report_refusals(self.subscriptions, reasons)
        self.is_ready = True
        self.on_ready()
        self._send_events(self.outbox.handle_connect(time.monotonic()))
        self._publish_online()
        if self.name:
            log.info("online at %s", self.broker.url)

    def _report_refusals(self, subscriptions: Sequence[tuple[str, int]], reasons: Sequence[ReasonCode]) -> None:
        for (topic, _), reason in zip(subscriptions, reasons, strict=False):
            if reason.is_failure:
                self.error_log.record_error("refused subscription", f"the broker refuses a subscription to {topic}")

    def _on_disconnect(self, _client: Any, _user: Any, _flags: Any, reason: ReasonCode, _properties: Any) -> None:
        if self.is_ready:
            is_just_connected = time.monotonic() < self._retry_time_s + 1
            hint = (
                ", right after logging in; does it allow this login several connections?" if is_just_connected else ""
            )
            self.error_log.record_error("lost connection", f"lost the broker at {self.broker.url}{hint}")
        self.is_ready = False


def is_presence_overwritten(payload: bytes, is_retained: bool) -> bool:
    """Return whether a message on a running service's own presence topic has replaced its `online`.

    That is the last will of an earlier connection that the broker has only now dropped, or the exit of a service of
    the same name in another run. A retained message predates the subscription, and so the `online` that follows it.
    """
    return not is_retained and payload != Presence("online").encode()


def create_tls_context(broker: BrokerConfig) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=broker.ca_file)
    except OSError as error:
        raise SteadfuseError(f"cannot use the CA file {broker.ca_file}: {error}") from error
