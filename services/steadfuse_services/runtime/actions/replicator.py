"""Makes operator actions durable: execute, replicate, log, and only then acknowledge to the broker.

The state of each asset is replicated on the broker, in the state directory and in Redis. The newest setting wins.
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from pydantic import ValidationError

from steadfuse import topics
from steadfuse.messages.alarms import OperatorAction
from steadfuse.messages.operator_state import MAX_RECEIPT_COUNT, OperatorState
from steadfuse.timestamps import SECOND_US
from steadfuse.topics import Message
from steadfuse.validation import format_first_error
from steadfuse_services.runtime.actions.action_connection import ActionConnection, Delivery
from steadfuse_services.runtime.actions.action_processor import ActionProcessor, ActionRequest
from steadfuse_services.runtime.actions.file_replica import StateFiles
from steadfuse_services.runtime.actions.replica_trust import SESSION_LOST, Location, Replicas
from steadfuse_services.runtime.actions.storage_alarms import report_unreadable
from steadfuse_services.runtime.asset_state_store import build_redis_key
from steadfuse_services.runtime.redis_store import RedisStore

MAX_PAYLOAD_BYTES = 16384  # a valid action has under half of it
MAX_BATCH_SIZE = MAX_RECEIPT_COUNT // 2  # two batches may be unacknowledged, and each action needs its receipt
COMMIT_TIMEOUT_S = 2.5  # for a store that neither answers nor fails
CLOSE_TIMEOUT_S = 1
RETRY_INTERVAL_S = 1  # for a file that could not be written
MAX_OUTAGE_US = 30 * SECOND_US  # without the broker, after which a lost session is a doubt


@dataclass
class Batch:
    deliveries: list[Delivery] = field(default_factory=list)
    events: list[Message] = field(default_factory=list)


@dataclass
class Commit:
    batch: Batch
    file_write: Future[None]
    redis_keys: list[str]
    deadline_s: float


def get_replica_key(asset: str, role: str) -> str:
    return build_redis_key(asset, "operator_state", role)


class Replicator:
    def __init__(
        self,
        processor: ActionProcessor,
        role: str,
        connection: ActionConnection,
        files: StateFiles,
        store: RedisStore | None,
    ) -> None:
        self.processor = processor
        self.role = role
        self.connection = connection
        self.files = files
        self.store = store
        self.context = processor.context
        processor.is_synchronized = False
        processor.unrestored_assets = set(self.context.assets)
        self._replicas = {asset: Replicas() for asset in self.context.assets}
        self._is_redis_read = False
        self._was_session_present: bool | None = None  # on every connection so far; None before the first
        # False if any connection since the last `_start_session` found no session, even one that was lost at once.
        self._is_session_intact = True
        self._is_session_present = False  # `_is_session_intact`, as of the last `_start_session`
        self._loaded_connection_number = 0
        self._last_connected_us = 0
        self._retry_time_s = 0.0
        self._is_stopped = False
        self._batch = Batch()
        self._commit: Commit | None = None
        self._sent_events: list[Message] = []

    @property
    def is_connected(self) -> bool:
        """Whether `poll` has yet to see the connection end. Once it has, the next call connects again."""
        return self.connection.is_open or self.processor.is_synchronized

    @property
    def is_busy(self) -> bool:
        """Whether `poll` has work to finish, and should be called again soon."""
        is_synchronizing = not (self.processor.is_synchronized or self.connection.has_refused_subscription)
        return self.connection.is_open and (self._commit is not None or is_synchronizing)

    def poll(self, timeout_s: float, get_time_us: Callable[[], int]) -> None:
        connection = self.connection
        connection.poll(timeout_s)
        is_new_connection = connection.connection_number != self._loaded_connection_number
        if is_new_connection:
            self._is_session_intact &= connection.is_session_present
        if not connection.is_ready or is_new_connection:
            self.processor.is_synchronized = False
            if not connection.check_drained():
                return
            self._start_session(get_time_us())
        self._last_connected_us = get_time_us()
        while connection.deliveries and len(self._batch.deliveries) < MAX_BATCH_SIZE:
            self._process_delivery(connection.deliveries.popleft(), get_time_us())
        self._advance_commit()
        if not self.processor.is_synchronized and self._commit is None and not connection.deliveries:
            self.processor.is_synchronized = connection.check_drained() and not connection.has_refused_subscription

    def read_redis(self, saved_state: Mapping[str, bytes], time_us: int) -> None:
        """Merge the replicas in `saved_state`. Call this once, after the service has restored its own state."""
        self._is_redis_read = True
        for asset in self.context.assets:
            key = get_replica_key(asset, self.role)
            if key in saved_state and not self._merge_replica(asset, Location.REDIS, saved_state[key], time_us):
                self.context.report_unreadable_state(asset, key)
        for asset in self.context.unreadable_keys.values():
            self._replicas[asset].has_unreadable = True
        if self._was_session_present is not None:
            self._decide_trust(time_us)

    def take_sent_events(self) -> list[Message]:
        events = self._sent_events
        self._sent_events = []
        return events

    def close(self, get_time_us: Callable[[], int]) -> None:
        """Finish the actions under way, and mark the replicas as those of a clean stop."""
        deadline_s = time.monotonic() + CLOSE_TIMEOUT_S
        if self._was_session_present is not None:
            self._is_stopped = True
            self.processor.unsaved_assets.update(self.context.assets)
            self._start_commit()
            while self.connection.is_ready and time.monotonic() < deadline_s:
                self.poll(0.005, get_time_us)
                if self._commit is None and self.connection.check_drained():
                    break
        self.connection.close()
        self.files.close()

    def _start_session(self, time_us: int) -> None:
        is_session_present = self._is_session_intact
        self._is_session_present = is_session_present
        self._is_session_intact = True
        is_first = self._was_session_present is None
        self._loaded_connection_number = self.connection.connection_number
        self._was_session_present = is_session_present and self._was_session_present is not False
        if is_first:
            for asset in self.context.assets:
                self._load_replica(asset, Location.FILE, self.files.read_state(asset), time_us)
                self._load_replica(asset, Location.BROKER, self.connection.retained_states.get(asset), time_us)
            self._decide_trust(time_us)
        elif not is_session_present and abs(time_us - self._last_connected_us) > MAX_OUTAGE_US:
            for asset in self.context.assets:
                self.processor.on_doubt(asset, SESSION_LOST, time_us)
        if not is_session_present:
            self.processor.forget_deliveries()
        for asset in () if is_first else self.context.assets:  # the broker may have lost it
            self.connection.send_message(topics.OPERATOR_STATE.create_message(self._get_state(asset), asset, self.role))

    def _load_replica(self, asset: str, location: Location, content: bytes | None, time_us: int) -> None:
        if content is None or self._merge_replica(asset, location, content, time_us):
            return
        is_file = location is Location.FILE
        source = str(self.files.get_path(asset)) if is_file else topics.OPERATOR_STATE.format_name(asset, self.role)
        copy_path = self.files.keep_aside(asset, content)
        self._batch.events.append(report_unreadable(self.context.error_log, asset, source, copy_path, time_us))

    def _merge_replica(self, asset: str, location: Location, content: bytes, time_us: int) -> bool:
        """Return whether `content` could be read."""
        try:
            state = OperatorState.decode(content)
            self.processor.merge_replica(asset, state, time_us)
        except ValueError:
            self._replicas[asset].has_unreadable = True
            return False
        self._replicas[asset].found[location] = state
        return True

    def _decide_trust(self, time_us: int) -> None:
        processor = self.processor
        evidence = bool(self._was_session_present), self.store is not None
        for asset in sorted(processor.unrestored_assets):
            replicas = self._replicas[asset]
            if self.store and not self._is_redis_read and not replicas.is_confirmed(*evidence):
                continue
            processor.unrestored_assets.remove(asset)
            if doubt := replicas.get_doubt(*evidence):
                processor.on_doubt(asset, doubt, time_us)
            processor.record_changes(asset, time_us)
        processor.unsaved_assets.update(self.context.assets)

    def _process_delivery(self, delivery: Delivery, time_us: int) -> None:
        self._batch.deliveries.append(delivery)
        # The session has already delivered a retained action of QoS 1, when it was published.
        is_repeat = delivery.is_retained and delivery.qos and self._is_session_present
        if not delivery.payload or is_repeat or (matched := topics.match_topic(delivery.topic)) is None:
            return
        asset, *login = matched[1]
        request = ActionRequest(
            asset,
            None,
            login[0] if login else self.context.config.broker.operator_login,
            is_retained=delivery.is_retained,
            is_queued=not self.processor.is_synchronized,
            is_redelivery=delivery.is_redelivery,
            delivery_key=f"{delivery.packet_id}/{delivery.topic}/{delivery.payload[:MAX_PAYLOAD_BYTES]!r}",
        )
        try:
            if len(delivery.payload) > MAX_PAYLOAD_BYTES:
                raise ValueError(f"the payload has over {MAX_PAYLOAD_BYTES} bytes")
            request = replace(request, operation=OperatorAction.decode(delivery.payload))
        except ValueError as error:
            request = replace(
                request, error=format_first_error(error) if isinstance(error, ValidationError) else str(error)
            )
        try:
            self._batch.events += self.processor.process_request(request, time_us)
        except Exception:  # otherwise the broker would repeat it, and end the service at every start
            self.context.error_log.record_error(
                "failed message", f"failed on a message on {delivery.topic}", has_traceback=True
            )

    def _advance_commit(self) -> None:
        if (commit := self._commit) is not None:
            is_pending = not commit.file_write.done() or (self.store and self.store.is_pending(commit.redis_keys))
            if is_pending and time.monotonic() < commit.deadline_s:
                return
            self._commit = None
            # On one connection, so that the broker has the state and the event by the time it forgets the action.
            for event in commit.batch.events:
                self.connection.send_message(event)
            self._sent_events += commit.batch.events
            for delivery in commit.batch.deliveries:
                self.connection.acknowledge(delivery)
        must_retry = self.files.error is not None and time.monotonic() >= self._retry_time_s
        if self.processor.unsaved_assets or self._batch.deliveries or must_retry:
            self._start_commit()

    def _start_commit(self) -> None:
        states = {asset: self._get_state(asset) for asset in sorted(self.processor.unsaved_assets)}
        self.processor.unsaved_assets.clear()
        contents = {asset: state.encode() for asset, state in states.items()}
        records = {get_replica_key(asset, self.role): content for asset, content in contents.items()}
        if self.store and self._is_redis_read:
            self.store.save(records)
        for asset, state in states.items():
            self.connection.send_message(topics.OPERATOR_STATE.create_message(state, asset, self.role))
        earlier_batch = self._commit.batch if self._commit else Batch()
        batch = Batch(earlier_batch.deliveries + self._batch.deliveries, earlier_batch.events + self._batch.events)
        now_s = time.monotonic()
        self._commit = Commit(batch, self.files.write_states(contents), list(records), now_s + COMMIT_TIMEOUT_S)
        self._batch = Batch()
        self._retry_time_s = now_s + RETRY_INTERVAL_S

    def _get_state(self, asset: str) -> OperatorState:
        flags = {"is_complete": asset not in self.processor.unrestored_assets, "is_stopped": self._is_stopped}
        return self.processor.get_state(asset).model_copy(update=flags)
