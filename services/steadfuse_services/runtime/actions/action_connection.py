"""The broker connection for operator actions. Its session is long-lived, so they wait for a service that is down.

It is a connection of its own because some brokers also queue QoS 0 messages, such as statuses, in a session.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from steadfuse import topics
from steadfuse.topics import Message, Role
from steadfuse_services.runtime.mqtt import sessions
from steadfuse_services.runtime.mqtt.connection import MqttConnection
from steadfuse_services.runtime.service import ServiceContext

ACTION_TOPICS = (topics.OPERATOR, topics.OPERATOR_BY_LOGIN)
FORGET_TIMEOUT_S = 2
SETTLE_TIME_S = 0.1  # after subscribing; some brokers deliver from another thread than the one that answers


class Delivery(NamedTuple):
    topic: str
    payload: bytes
    qos: int
    packet_id: int
    is_retained: bool
    is_redelivery: bool
    connection_number: int


class ActionConnection(MqttConnection):
    """Acknowledges a delivery only in `acknowledge`, so the broker repeats one that a crash has interrupted."""

    def __init__(
        self, context: ServiceContext, role: Role, connect_condition: Callable[[], bool] = lambda: True
    ) -> None:
        self.deliveries: deque[Delivery] = deque()
        self.retained_states: dict[str, bytes] = {}  # by asset
        self.connection_number = 0
        self.is_session_present = False  # as of the current connection
        self.has_refused_subscription = False  # to an action topic, so that some actions do not arrive
        self._state_assets = {topics.OPERATOR_STATE.format_name(asset, role): asset for asset in context.assets}
        self._settled_at_s = 0.0
        self._probe_id: int | None = None
        self._is_drained = False
        subscriptions = [(topic.format_name(asset), topic.qos) for topic in ACTION_TOPICS for asset in context.assets]
        # At QoS 0, the retained state does not wait behind actions that have yet to be acknowledged.
        subscriptions += [(name, 0) for name in self._state_assets]
        super().__init__(
            context.config.broker,
            None,
            subscriptions,
            self._collect_message,
            self._start_settling,
            context.error_log,
            session_name=f"{context.config.get_service_name(role)}/{context.group_id}/actions",
            connect_condition=connect_condition,
        )
        self._client.manual_ack_set(True)
        self._client.on_unsubscribe = self._finish_probe

    def interrupt_polls_of(self, connection: MqttConnection) -> None:
        """End a wait in `connection.poll` as soon as this connection has something to read."""
        connection._batch_reader.watch_client(self._client)

    def check_drained(self) -> bool:
        """Return whether the broker has delivered all that it can. If that is unknown, ask, and return False.

        A broker answers in order, so a round trip during which nothing is delivered proves it.
        """
        if self.is_ready and not self._is_drained and self._probe_id is None and time.monotonic() >= self._settled_at_s:
            # paho has no ping to call, but a broker answers this too, whatever its access rules.
            self._probe_id = self._client.unsubscribe(topics.PRESENCE.format_name())[1]
        return self.is_ready and self._is_drained

    def send_message(self, message: Message) -> None:
        """Publish `message` in order with the acknowledgements."""
        self.publish(message)
        self._reset_probe()

    def acknowledge(self, delivery: Delivery) -> None:
        # A packet id means nothing on a later connection, where the broker repeats the delivery.
        if self.is_ready and delivery.connection_number == self.connection_number:
            self._client.ack(delivery.packet_id, delivery.qos)
            self._reset_probe()

    def _create_client(self, session_name: str | None) -> mqtt.Client:
        client_id = sessions.derive_action_client_id(self.broker, session_name or "")
        if not self.broker.mqtt5:
            return mqtt.Client(CallbackAPIVersion.VERSION2, client_id, clean_session=False)
        self._connect_options = sessions.build_session_options(sessions.ACTION_SESSION_EXPIRY_S)
        return mqtt.Client(CallbackAPIVersion.VERSION2, client_id, protocol=mqtt.MQTTv5)

    def _on_connect(self, client: mqtt.Client, user: Any, flags: Any, reason: ReasonCode, properties: Any) -> None:
        if not reason.is_failure:  # a refusal says nothing about the session
            self.connection_number += 1
            self.is_session_present = flags.session_present
        self._reset_probe()
        super()._on_connect(client, user, flags, reason, properties)

    def _report_refusals(self, subscriptions: Sequence[tuple[str, int]], reasons: Sequence[ReasonCode]) -> None:
        super()._report_refusals(subscriptions, reasons)
        results = zip(subscriptions, reasons, strict=False)
        self.has_refused_subscription = any(qos and reason.is_failure for (_, qos), reason in results)

    def _start_settling(self) -> None:
        self._settled_at_s = time.monotonic() + SETTLE_TIME_S

    def _collect_message(self, message: mqtt.MQTTMessage) -> None:
        payload = bytes(message.payload)
        if (asset := self._state_assets.get(message.topic)) is None:
            flags = message.retain, message.dup
            self.deliveries.append(
                Delivery(message.topic, payload, message.qos, message.mid, *flags, self.connection_number)
            )
            self._reset_probe()
        elif message.retain:
            self.retained_states[asset] = payload

    def _reset_probe(self) -> None:
        self._probe_id = None
        self._is_drained = False

    def _finish_probe(self, _client: Any, _user: Any, packet_id: int, _reasons: Any, _properties: Any) -> None:
        self._is_drained |= packet_id == self._probe_id


def forget_operator_state(context: ServiceContext) -> None:
    """Remove the sessions and the retained state that the stopped services of `context` have left on the broker."""
    deadline_s = time.monotonic() + FORGET_TIMEOUT_S
    for role in topics.EXECUTOR_ROLES:
        connection = _CleanConnection(context, role)
        while not connection.is_ready and time.monotonic() < deadline_s:
            connection.poll(0.05)
        for asset in context.assets:
            connection.clear_retained(topics.OPERATOR_STATE.format_name(asset, role))
        while not connection.check_drained() and time.monotonic() < deadline_s:
            connection.poll(0.05)
        connection.close()


class _CleanConnection(ActionConnection):
    def _create_client(self, session_name: str | None) -> mqtt.Client:
        return mqtt.Client(
            CallbackAPIVersion.VERSION2, sessions.derive_action_client_id(self.broker, session_name or "")
        )
