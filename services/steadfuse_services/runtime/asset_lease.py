"""Keeps two processes of one service from working on the same asset.

The broker is the only resource that such rivals are sure to share, so it decides their order. Each process publishes a
retained claim, and the claims that it receives before the echo of its own have priority. A claim has its own
connection, whose last will clears it. The lease therefore ends with its process, after that has saved its state.

RabbitMQ sends no retained message to a wildcard filter. The holder therefore also publishes a retained pointer to its
claim for each asset, on a topic that a new process can subscribe to exactly.
"""

import hashlib
import os
import secrets
import socket
import time
from collections.abc import Callable

from paho.mqtt.client import MQTTMessage

from steadfuse import topic_filters, topics
from steadfuse.errors import SteadfuseError
from steadfuse.formatting import format_count
from steadfuse.messages.service import LeaseClaim
from steadfuse_services.runtime import shutdown
from steadfuse_services.runtime.error_log import log
from steadfuse_services.runtime.mqtt.connection import KEEPALIVE_S, RETRY_INTERVAL_S, MqttConnection
from steadfuse_services.runtime.service import Service

# By then the broker has dropped a rival that hangs, so a remaining claim has survived a crash of the broker.
RESPONSE_TIMEOUT_S = 2 * KEEPALIVE_S
HANDOVER_TIMEOUT_S = 3  # a new process waits this long, since the holder may be shutting down
ECHO_TIMEOUT_S = 1
POINTER_PREFIX = "asset-"  # a pointer is a claim to no assets, whose `holder` is the id of the real claim


class AssetLease:
    def __init__(self, service: Service) -> None:
        self.role = service.role
        self.assets = service.context.assets
        self.error_log = service.context.error_log
        # If two processes ever hold an asset, the one whose id sorts first keeps it.
        self._id = f"{time.time_ns()}-{secrets.token_hex(4)}"
        self.topic = topics.LEASE.format_name(self.role, self._id)
        self._pointer_ids = [POINTER_PREFIX + hashlib.sha256(asset.encode()).hexdigest()[:16] for asset in self.assets]
        self._pointer_topics = {topics.LEASE.format_name(self.role, pointer_id) for pointer_id in self._pointer_ids}
        self._fetched_topics: set[str] = set()
        self._has_stale_pointers = False
        filters = [(name, 0) for name in (topics.LEASE.format_name(self.role), *sorted(self._pointer_topics))]
        broker = service.context.config.broker
        self.connection = MqttConnection(
            broker, None, filters, self._handle_message, self._reset_election, self.error_log, will_topic=self.topic
        )
        self._rival_deadlines_s: dict[str, float] = {}  # by topic, for the rivals that have priority
        self._holders: dict[str, LeaseClaim] = {}  # the rivals that have answered
        self._is_queued = False
        self._is_echoed = False
        self._is_held = False
        self._must_publish_claim = False
        self._next_poll_s = 0.0
        self._connect_time_s = 0.0

    def acquire(self, is_standby: bool = False, watchdog: Callable[[bool], None] | None = None) -> bool:
        """Wait for the lease, and return whether it was acquired.

        If another process holds one of the assets, raise SteadfuseError or, if `is_standby`, wait for their release.
        With a `watchdog`, wait for a broker that is unreachable or unresponsive. Without one, return False.
        """
        conflict_start_s = None
        start_s = time.monotonic()
        while not self._is_held:
            shutdown.raise_if_requested()
            self._poll_connection(RETRY_INTERVAL_S)
            timeout_s = KEEPALIVE_S if self.connection.is_open else ECHO_TIMEOUT_S
            if watchdog:
                watchdog(is_standby and self._is_queued and self.connection.is_ready)
            elif not self._is_queued and time.monotonic() > start_s + timeout_s:
                return False
            if not self._holders:
                conflict_start_s = None
            elif conflict_start_s is None:
                conflict_start_s = time.monotonic()
                log.info("waiting: %s", self._describe_conflict())
            elif not is_standby and time.monotonic() - conflict_start_s > HANDOVER_TIMEOUT_S:
                raise SteadfuseError(self._describe_conflict())
        return True

    def confirm_held(self) -> bool:
        """Return whether the lease is still held. After a disconnection, another process may have taken it."""
        self._is_echoed = False
        deadline_s = time.monotonic() + ECHO_TIMEOUT_S
        self._publish_claim()
        while not self._is_echoed and time.monotonic() < deadline_s:
            self._poll_connection(0.01)
            if not self.connection.is_open:
                break
        self._raise_if_held_by_rival()
        return self._is_held and self._is_echoed

    def poll(self, is_connected: bool) -> None:
        """Answer new claims if the service `is_connected`. A disconnected one calls `confirm_held` instead."""
        if is_connected and (now_s := time.monotonic()) >= self._next_poll_s:
            self._next_poll_s = now_s + RETRY_INTERVAL_S
            self._poll_connection(0)
            self._raise_if_held_by_rival()

    def release(self) -> None:
        self.connection.clear_retained(self.topic)
        self.connection.close()

    def _raise_if_held_by_rival(self) -> None:
        if self._holders:
            raise SteadfuseError(self._describe_conflict())

    def _describe_conflict(self) -> str:
        claim = next(iter(self._holders.values()))
        first_asset, *other_assets = sorted({*claim.assets} & {*self.assets})
        suffix = f" and {format_count(len(other_assets), 'other asset')}" if other_assets else ""
        return f"{first_asset!r}{suffix} already {'have' if other_assets else 'has'} a {self.role}: {claim.holder!r}"

    def _poll_connection(self, timeout_s: float) -> None:
        self.connection.poll(timeout_s)
        for topic in [topic for topic, deadline_s in self._rival_deadlines_s.items() if time.monotonic() > deadline_s]:
            del self._rival_deadlines_s[topic]
            self.connection.clear_retained(topic)
        if (
            self.connection.is_ready
            and not self._is_queued
            and time.monotonic() > self._connect_time_s + RESPONSE_TIMEOUT_S
        ):
            self.error_log.record_error("refused publish", f"cannot start: the broker does not pass on {self.topic}")
        has_rivals = bool(self._rival_deadlines_s or self._holders or self.connection.is_fetching)
        is_held = self.connection.is_ready and self._is_queued and not has_rivals
        was_held = self._is_held
        self._is_held = is_held
        if is_held and (self._has_stale_pointers or not was_held):
            self._publish_pointers()
        if self._must_publish_claim or (is_held and not was_held):
            self._publish_claim()

    def _reset_election(self) -> None:
        self._rival_deadlines_s = {}
        self._holders = {}
        self._is_queued = False
        self._is_held = False
        self._connect_time_s = time.monotonic()
        self._must_publish_claim = True
        self._fetched_topics = set()

    def _publish_pointers(self) -> None:
        pointer = LeaseClaim(holder=self._id, assets=[], held=True)
        self.connection.publish_all(
            [topics.LEASE.create_message(pointer, self.role, pointer_id) for pointer_id in self._pointer_ids]
        )
        self._has_stale_pointers = False

    def _follow_pointer(self, pointer: LeaseClaim) -> None:
        topic_filters.check_name(pointer.holder)
        topic = topics.LEASE.format_name(self.role, pointer.holder)
        if not self._is_queued and topic != self.topic and topic not in self._fetched_topics:
            self._fetched_topics.add(topic)
            self.connection.fetch_retained(topic)

    def _publish_claim(self) -> None:
        claim = LeaseClaim(
            holder=f"process {os.getpid()} on {socket.gethostname()}", assets=[*self.assets], held=self._is_held
        )
        self.connection.publish(topics.LEASE.create_message(claim, self.role, self._id))
        self._must_publish_claim = False

    def _handle_message(self, message: MQTTMessage) -> None:
        topic = message.topic
        if not message.payload:
            self._rival_deadlines_s.pop(topic, None)
            self._holders.pop(topic, None)
            self._must_publish_claim |= topic == self.topic  # an earlier connection's last will cleared it
        elif topic == self.topic:
            if not message.retain:
                self._is_queued = True
                self._is_echoed = True
        else:
            try:
                claim = LeaseClaim.decode(bytes(message.payload))
                if topic in self._pointer_topics:
                    self._follow_pointer(claim)
                else:
                    self._handle_rival_claim(topic, claim, message.retain)
            except ValueError:
                self.error_log.record_error("bad message", f"refused a message on {topic}: the payload is not a claim")

    def _handle_rival_claim(self, topic: str, claim: LeaseClaim, is_retained: bool) -> None:
        if {*claim.assets}.isdisjoint(self.assets):
            return
        if self._is_held and (not claim.held or self.topic < topic):
            self._must_publish_claim = True
            self._has_stale_pointers |= claim.held
        elif claim.held and not is_retained:
            self._rival_deadlines_s.pop(topic, None)
            self._holders[topic] = claim
        elif topic not in self._holders and (not self._is_queued or (is_retained and topic in self._fetched_topics)):
            self._rival_deadlines_s[topic] = time.monotonic() + RESPONSE_TIMEOUT_S
