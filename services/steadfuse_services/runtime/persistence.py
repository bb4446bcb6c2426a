"""Restores and saves what a service must keep across a restart: its state, its recent events and the operator state."""

import time
from collections.abc import Callable
from concurrent.futures import wait

from steadfuse.timestamps import SECOND_US
from steadfuse.topics import Message
from steadfuse_services.runtime import shutdown
from steadfuse_services.runtime.actions.action_connection import ActionConnection
from steadfuse_services.runtime.actions.file_replica import StateFiles
from steadfuse_services.runtime.actions.replicator import Replicator, get_replica_key
from steadfuse_services.runtime.actions.storage_alarms import StorageMonitor, report_unreadable
from steadfuse_services.runtime.connection_setup import ConnectionSetup
from steadfuse_services.runtime.mqtt.connection import MqttConnection
from steadfuse_services.runtime.mqtt.event_outbox import OutboxEntry, decode_outbox
from steadfuse_services.runtime.redis_store import RedisStore
from steadfuse_services.runtime.service import Service

REPLICATOR_POLL_INTERVAL_US = 5000  # while the replicator waits for a store's thread or for the broker
SYNCHRONIZATION_TIMEOUT_S = 2
REDIS_START_TIMEOUT_S = 10  # a host that boots starts its containers in any order


class ServicePersistence:
    """Without Redis there is no `store`, and without operator actions no `replicator`. Every method allows for that."""

    def __init__(
        self,
        service: Service,
        setup: ConnectionSetup,
        connection: MqttConnection,
        connect_condition: Callable[[], bool],
        get_time_us: Callable[[], int],
    ) -> None:
        """`connection` is the service's main connection. `connect_condition` gates the action connection."""
        self._service = service
        self._connection = connection
        self._get_time_us = get_time_us
        self._outbox_key = f"steadfuse/_events/{setup.identity}"
        self._is_restored = False
        self.store: RedisStore | None = None
        self.replicator: Replicator | None = None
        self._storage_monitor: StorageMonitor | None = None
        context = service.context
        config = context.config
        role = service.role
        actions = service.actions if setup.has_action_connection else None
        if config.redis.url and service.get_state_keys() and context.clock.keeps_state:
            replica_keys = [get_replica_key(asset, role) for asset in context.assets] if actions else []
            keys = [*service.get_state_keys(), *replica_keys, self._outbox_key]
            self.store = RedisStore(config.redis, keys, context.error_log)
        if actions:
            action_connection = ActionConnection(context, role, connect_condition)
            action_connection.interrupt_polls_of(connection)
            files = StateFiles(config.state_directory / "operator_state", role)
            self.replicator = Replicator(actions, role, action_connection, files, self.store)
            self._storage_monitor = StorageMonitor(context.assets, role, [files, self.store] if self.store else [files])

    def wait_for_redis(self, on_wait: Callable[[], None]) -> None:
        """Restore the state if Redis answers within `REDIS_START_TIMEOUT_S`. Call `on_wait` ten times a second."""
        if self.store:
            deadline_s = time.monotonic() + REDIS_START_TIMEOUT_S
            while wait([self.store.initial_state], 0.1).not_done and time.monotonic() < deadline_s:
                shutdown.raise_if_requested()
                on_wait()
            self.save_state(is_forced=False)

    def wait_for_actions(self) -> None:
        """Read the operator state and execute the queued actions, for up to `SYNCHRONIZATION_TIMEOUT_S`."""
        if self.replicator:
            deadline_s = time.monotonic() + SYNCHRONIZATION_TIMEOUT_S
            self.replicator.poll(0, self._get_time_us)
            while self.replicator.is_busy and time.monotonic() < deadline_s and not shutdown.is_shutdown_requested():
                self.replicator.poll(REPLICATOR_POLL_INTERVAL_US / SECOND_US, self._get_time_us)

    @property
    def is_busy(self) -> bool:
        """Whether `poll_actions` should be called again within `REPLICATOR_POLL_INTERVAL_US`."""
        return self.replicator is not None and self.replicator.is_busy

    def poll_actions(self, has_connected: bool) -> None:
        """Execute and replicate the actions that have arrived. `has_connected` refers to the main connection."""
        if self.replicator and (self._connection.is_ready or self.replicator.is_connected):
            self.replicator.poll(0, self._get_time_us)
            # The outbox is sent on each connection, so an event added before the first would be sent twice.
            for event in self.replicator.take_sent_events() if has_connected else ():
                self._connection.outbox.add_entry(OutboxEntry.from_message(event), time.monotonic())

    def check_stores(self) -> None:
        """Publish the storage alarms, if saving has begun to fail or has recovered."""
        if self._storage_monitor:
            self._connection.publish_all(self._storage_monitor.check_stores(time.monotonic(), self._get_time_us()))

    def get_retained_messages(self) -> list[Message]:
        return self._storage_monitor.get_retained_messages(self._get_time_us()) if self._storage_monitor else []

    def save_state(self, is_forced: bool) -> None:
        """Save the state that is due, or all of it if `is_forced`. The first call after Redis answers restores it."""
        if not (self.store and self.store.initial_state.done()):
            return
        if not self._is_restored:
            self._is_restored = True
            self._restore_state(self.store, self.store.initial_state.result())
        # Both go into one write, so that an alarm is never stored as published without its event.
        encoded_outbox = self._connection.outbox.encode_if_changed()
        self.store.save(
            self._service.collect_unsaved_state(self._get_time_us(), is_forced)
            | ({self._outbox_key: encoded_outbox} if encoded_outbox else {})
        )

    def close_replicator(self) -> None:
        if self.replicator:
            self.replicator.close(self._get_time_us)

    def close_store(self) -> None:
        if self.store:
            self.store.close()

    def _restore_state(self, store: RedisStore, saved_state: dict[str, bytes]) -> None:
        context = self._service.context
        try:
            for event in decode_outbox(saved_state[self._outbox_key]) if self._outbox_key in saved_state else ():
                self._connection.publish_event(event)
        except ValueError:
            context.report_unreadable_state(context.assets[0], self._outbox_key)
        self._service.restore_state(saved_state, self._get_time_us())
        if self.replicator:
            self.replicator.read_redis(saved_state, self._get_time_us())
        for key, asset in context.unreadable_keys.items():
            copy_key = f"{key}/unreadable-{self._get_time_us()}"
            store.save({copy_key: saved_state[key]})
            self._connection.publish(
                report_unreadable(context.error_log, asset, f"{key} in Redis", copy_key, self._get_time_us())
            )
