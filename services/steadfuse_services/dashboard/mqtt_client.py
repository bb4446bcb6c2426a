"""The dashboard's two connections to the broker.

One has a persistent session, which queues events while the dashboard is down. The other receives everything else,
because RabbitMQ would queue every status for a session. Each publishes one of the dashboard's two presence topics.
"""

import asyncio
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import aiomqtt

from steadfuse import topics
from steadfuse.errors import SteadfuseError
from steadfuse.messages.service import Presence
from steadfuse.topics import Message
from steadfuse_services.dashboard.state import DashboardState
from steadfuse_services.runtime.error_log import log
from steadfuse_services.runtime.mqtt import sessions
from steadfuse_services.runtime.mqtt.connection import (
    KEEPALIVE_S,
    RETRY_INTERVAL_S,
    create_tls_context,
    is_presence_overwritten,
)
from steadfuse_services.runtime.mqtt.subscriptions import (
    Subscription,
    defer_retained,
    downgrade_refused,
    split_into_batches,
    split_subscriptions,
)
from steadfuse_services.runtime.runner import dispatch_message

TIMEOUT_S = 5
DISCONNECT_TIMEOUT_S = 2


@dataclass
class BrokerConnection:
    client_id: str
    presence_topic: str
    subscriptions: list[Subscription]
    has_session: bool
    client: aiomqtt.Client | None = None  # set once it has subscribed


class DashboardMqttClient:
    def __init__(self, dashboard: DashboardState, secret: bytes) -> None:
        self.dashboard = dashboard
        context = dashboard.context
        self.broker = context.config.broker
        self.name = dashboard.name
        self._password = self.broker.get_password()
        self._tls_context = create_tls_context(self.broker) if self.broker.is_encrypted else None
        session_id = sessions.derive_dashboard_client_id(self.name, secret, context.group_id)
        transient_id = sessions.derive_dashboard_client_id(self.name, secret, f"{context.group_id}/transient")
        readable_topics = [topic for topic in topics.TOPICS if dashboard.role in topic.readers]
        persistent, transient = split_subscriptions(
            [(name, topic.qos) for topic in readable_topics for name in dashboard.get_filters(topic)]
        )
        group_presence_topic = topics.GROUP_PRESENCE.format_name(self.name, context.group_id)
        has_session = sessions.can_use_expiring_session(self.broker, context.clock)
        self._persistent = BrokerConnection(
            session_id, group_presence_topic, [*persistent, (group_presence_topic, 1)], has_session
        )
        self._transient = BrokerConnection(
            transient_id, topics.PRESENCE.format_name(self.name), transient, has_session=False
        )
        # A resumed session may still have these filters, from when it subscribed to every topic.
        self._obsolete_filters = [
            name
            for topic in readable_topics
            if topic.is_retained or not topic.qos
            for name in (
                dashboard.get_filters(topic)
                if topic is topics.MODEL_METADATA
                else topic.get_filters(context.assets, context.group_id)
            )
        ]

    async def listen_forever(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for connection in (self._persistent, self._transient):
                tasks.create_task(self._keep_connected(connection))

    async def publish(self, message: Message) -> None:
        """Publish `message`, or fail at once if disconnected: an operator action must not take effect minutes later."""
        topic = message.topic
        if (client := self._transient.client) is None:
            raise SteadfuseError("the broker is unreachable, so nothing was sent")
        self.dashboard.metrics_reporter.sent_count += 1
        try:
            await client.publish(
                topic.format_name(*message.names), message.payload.encode(), topic.qos, topic.is_retained
            )
        except aiomqtt.MqttError as error:
            raise SteadfuseError("the broker did not confirm the message; check whether it took effect") from error

    async def _keep_connected(self, connection: BrokerConnection) -> None:
        while True:
            presence_overwritten = asyncio.Event()
            try:
                async with self._create_client(connection, presence_overwritten) as client:
                    try:
                        await self._listen(connection, client, presence_overwritten)
                    except asyncio.CancelledError:
                        with suppress(aiomqtt.MqttError, TimeoutError):
                            await asyncio.wait_for(
                                _publish_presence(connection, client, "stopped"), DISCONNECT_TIMEOUT_S
                            )
                        raise
            except* aiomqtt.MqttError as errors:
                kind = "lost connection" if connection.client else "failed connection"
                text = f"no connection to the broker at {self.broker.url}: {errors.exceptions[0]}"
                self.dashboard.context.error_log.record_error(kind, text)
            connection.client = None
            self.dashboard.is_broker_connected = False
            _raise_if_cancelled()
            await asyncio.sleep(RETRY_INTERVAL_S)

    async def _listen(
        self, connection: BrokerConnection, client: aiomqtt.Client, presence_overwritten: asyncio.Event
    ) -> None:
        _raise_if_cancelled()
        for topic_filters in split_into_batches(self._obsolete_filters) if connection.has_session else ():
            await client.unsubscribe(topic_filters)
            _raise_if_cancelled()
        immediate, deferred = defer_retained(connection.subscriptions)
        await self._subscribe(connection, client, immediate)
        presence_overwritten.clear()
        await _publish_presence(connection, client, "online")
        connection.client = client
        if self._persistent.client and self._transient.client:
            self.dashboard.is_broker_connected = True
            log.info("online at %s", self.broker.url)
        _raise_if_cancelled()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_keep_presence_online(connection, client, presence_overwritten))
            tasks.create_task(self._subscribe(connection, client, deferred))
            await anext(client.messages)  # No message is ever queued; this raises when the connection ends.

    async def _subscribe(
        self, connection: BrokerConnection, client: aiomqtt.Client, subscriptions: list[Subscription]
    ) -> None:
        for batch in split_into_batches(subscriptions):
            reason_codes = await client.subscribe(batch)
            _raise_if_cancelled()
            if not connection.has_session and (downgraded := downgrade_refused(batch, reason_codes)):
                await self._subscribe(connection, client, downgraded)
                continue
            for (name, _), reason_code in zip(batch, reason_codes, strict=True):
                if getattr(reason_code, "is_failure", False):
                    text = f"the broker refuses a subscription to {name}"
                    self.dashboard.context.error_log.record_error("refused subscription", text)

    def _create_client(self, connection: BrokerConnection, presence_overwritten: asyncio.Event) -> aiomqtt.Client:
        dashboard = self.dashboard

        class DispatchingQueue(asyncio.Queue[aiomqtt.Message]):
            """Dispatches each message at once, because iterating over `client.messages` costs a task per message."""

            def put_nowait(self, item: aiomqtt.Message) -> None:
                if item.topic.value != connection.presence_topic:
                    dispatch_message(dashboard, item.topic.value, item.payload, item.retain, dashboard.handle_message)
                elif is_presence_overwritten(item.payload, item.retain):
                    presence_overwritten.set()

        session_options: dict[str, Any] = {}
        if connection.has_session:
            session_options = sessions.build_session_options(sessions.EVENT_SESSION_EXPIRY_S)
            session_options["protocol"] = aiomqtt.ProtocolVersion.V5
        return aiomqtt.Client(
            *self.broker.address,
            username=self.broker.username,
            password=self._password,
            tls_context=self._tls_context,
            identifier=connection.client_id,
            will=aiomqtt.Will(connection.presence_topic, Presence("offline").encode(), qos=1, retain=True),
            keepalive=KEEPALIVE_S,
            timeout=TIMEOUT_S,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
            queue_type=DispatchingQueue,
            **session_options,
        )


async def _publish_presence(
    connection: BrokerConnection, client: aiomqtt.Client, state: Literal["online", "stopped"]
) -> None:
    await client.publish(connection.presence_topic, Presence(state).encode(), qos=1, retain=True)


async def _keep_presence_online(
    connection: BrokerConnection, client: aiomqtt.Client, presence_overwritten: asyncio.Event
) -> None:
    while True:
        await presence_overwritten.wait()
        presence_overwritten.clear()
        await _publish_presence(connection, client, "online")
        _raise_if_cancelled()


def _raise_if_cancelled() -> None:
    """Raise a cancellation that aiomqtt has swallowed.

    Python 3.11's `asyncio.wait_for` drops one that arrives together with a result, and so does a failed disconnect.
    """
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError
