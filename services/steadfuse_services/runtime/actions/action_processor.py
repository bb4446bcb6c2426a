"""Executes operator actions for one service, logs each once, and versions the settings that result. It has no I/O."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Protocol, Self

from pydantic import JsonValue

from steadfuse import topic_filters, topics
from steadfuse.messages.alarms import Event, OperatorAction
from steadfuse.messages.operator_state import MAX_RECEIPT_COUNT, ActionReceipt, OperatorState, StoredSetting
from steadfuse.topics import Message
from steadfuse_services.runtime.service import ServiceContext

PROTECTIVE_ACTIONS = ("manual", "interlock")
ID_KEY_PREFIX = "id-"  # marks the receipt of an action with an `id`, which is valid in any broker session
MAX_REFUSAL_LENGTH = 300  # characters

Settings = Mapping[str, JsonValue]  # by name; None is a setting's default


@dataclass(frozen=True)
class ActionRequest:
    """One delivery of an action. `operation` is None if the payload is invalid, and `error` then says why."""

    asset: str
    operation: OperatorAction | None
    login: str | None = None
    error: str = ""
    is_retained: bool = False
    is_bare_setpoint: bool = False  # it came as a number on a setpoint topic, where it may be retained
    is_queued: bool = False  # it waited at the broker while the service was down
    is_redelivery: bool = False  # the broker says that it has sent it before
    delivery_key: str = ""  # equal for a delivery and its repeats

    @classmethod
    def from_message(cls, message: Message, operation: OperatorAction, default_login: str | None) -> Self:
        """`default_login` is the only login that may write a topic without a login level, if that is known."""
        asset, *login = message.names
        return cls(
            asset,
            operation,
            login[0] if login else default_login,
            is_retained=message.is_retained,
            is_bare_setpoint=not isinstance(message.payload, OperatorAction),
        )

    def get_operation(self) -> OperatorAction:
        if self.operation is None:
            raise ValueError(self.error)
        return self.operation


class ActionExecutor(Protocol):
    def execute_action(self, request: ActionRequest, time_us: int) -> Collection[str]:
        """Execute `request`, and return the names of the settings that it sets. A ValueError refuses it."""

    def get_settings(self, asset: str) -> Settings: ...

    def apply_settings(self, asset: str, settings: Settings, time_us: int) -> None:
        """Restore `settings`, leaving the others as they are. Raises ValueError if a value is invalid."""


class ActionProcessor:
    def __init__(
        self,
        context: ServiceContext,
        executor: ActionExecutor,
        actions: Collection[str | None],
        on_doubt: Callable[[str, str, int], None] = lambda asset, reason, time_us: None,
    ) -> None:
        """`executor` answers `actions`; None among them stands for an invalid payload.

        `on_doubt` is called with the asset, the reason and the time when an action may have been lost.
        """
        self.on_doubt = on_doubt
        self.context = context
        self.executor = executor
        self.actions = actions
        self.unsaved_assets: set[str] = set()
        # The two below are set by the replicator. Without one, the service's own state is all that there is.
        self.is_synchronized = True  # every action that the broker holds has been executed
        self.unrestored_assets: set[str] = set()  # a replica that may be newer has yet to be read
        self._settings: dict[str, dict[str, StoredSetting]] = defaultdict(dict)
        self._receipts: dict[str, list[ActionReceipt]] = defaultdict(list)
        self._recorded_names: dict[str, set[str]] = defaultdict(set)  # by this process
        self._events: list[Message] = []

    def receive(self, message: Message, time_us: int, operation: OperatorAction | None = None) -> None:
        """Process `operation`, by default the payload of `message`. Its event comes from `take_events`."""
        default_login = self.context.config.broker.operator_login
        request = ActionRequest.from_message(message, operation or message.payload, default_login)
        self._events += self.process_request(request, time_us)

    def take_events(self) -> list[Message]:
        events = self._events
        self._events = []
        return events

    def process_request(self, request: ActionRequest, time_us: int) -> list[Message]:
        """Execute or refuse `request`, and return its event. There is none for another service's action."""
        operation = request.operation
        if (operation and operation.action) not in self.actions:
            return []
        has_id = operation is not None and operation.id is not None
        identity = f"{request.login}/{operation}/{operation.id}" if operation and has_id else request.delivery_key
        key = (ID_KEY_PREFIX if has_id else "") + hashlib.sha256(identity.encode()).hexdigest()[:16]
        receipts = self._receipts[request.asset]
        # A broker that restarts from a snapshot queues again what it has delivered since, without saying so.
        may_be_repeat = has_id or request.is_redelivery or request.is_queued
        earlier_receipt = next(
            (receipt for receipt in reversed(receipts) if may_be_repeat and receipt.key == key), None
        )
        # Such a broker also reuses packet ids, so a manual or an interlock is not skipped on that evidence alone.
        is_protective = operation is not None and operation.action in PROTECTIVE_ACTIONS
        if earlier_receipt and (has_id or request.is_redelivery or not is_protective):
            return [_build_event(request, earlier_receipt)]
        settings_before = dict(self.executor.get_settings(request.asset))
        # An event's id is derived from its time and text, so two equal actions must differ in time.
        event_time_us = time_us
        while any(receipt.time_us == event_time_us for receipt in receipts):
            event_time_us += 1
        refusal = None
        try:
            self.record_changes(request.asset, time_us, self.executor.execute_action(request, time_us))
        except ValueError as error:
            refusal = str(error)[:MAX_REFUSAL_LENGTH]
            self.context.error_log.record_error("bad message", f"refused an action on {request.asset}: {refusal}")
        if refusal is None and self.executor.get_settings(request.asset) == settings_before:
            if earlier_receipt:
                return [_build_event(request, earlier_receipt)]
            if request.is_retained:  # the broker delivers it again with each connection
                return []
        receipts.append(ActionReceipt(key=key, time_us=event_time_us, refusal=refusal))
        del receipts[:-MAX_RECEIPT_COUNT]
        self.unsaved_assets.add(request.asset)
        return [_build_event(request, receipts[-1])]

    def record_changes(self, asset: str, time_us: int, assigned_names: Collection[str] = ()) -> None:
        """Give a new revision to each setting of `asset` that has changed, or that is among `assigned_names`."""
        stored_settings = self._settings[asset]
        current_settings = self.executor.get_settings(asset)
        # A default that nobody chose must not outrank a replica that has yet to be read.
        names = (
            stored_settings.keys()
            if asset in self.unrestored_assets
            else stored_settings.keys() | current_settings.keys()
        )
        changed_names = [
            name
            for name in names
            if current_settings.get(name) != (stored_settings[name].value if name in stored_settings else None)
        ]
        for name in {*changed_names, *assigned_names}:
            self._record_setting(asset, name, current_settings.get(name), time_us)

    def _record_setting(self, asset: str, name: str, value: JsonValue, min_revision: int) -> None:
        previous_setting = self._settings[asset].get(name)
        revision = max(min_revision, previous_setting.revision + 1 if previous_setting else 1)
        self._settings[asset][name] = StoredSetting(value=value, revision=revision)
        self._recorded_names[asset].add(name)
        self.unsaved_assets.add(asset)

    def import_settings(self, asset: str, settings: Settings, time_us: int) -> None:
        """Merge `settings` from the service's own snapshot in Redis. Any replica outranks them."""
        stored_settings = {name: StoredSetting(value=value, revision=0) for name, value in settings.items()}
        self.merge_replica(asset, OperatorState(settings=stored_settings, receipts=[]), time_us)

    def merge_replica(self, asset: str, replica: OperatorState, time_us: int) -> None:
        """Apply the newest of each setting. Raises ValueError, and merges nothing, if a value is invalid."""
        stored_settings = self._settings[asset]
        newer_settings = {
            name: setting
            for name, setting in replica.settings.items()
            if name not in stored_settings or setting.revision > stored_settings[name].revision
        }
        # What this process has set is newer than any replica, even if the clock has been set back.
        outranked_settings = {
            name: newer_settings.pop(name) for name in newer_settings.keys() & self._recorded_names[asset]
        }
        self.executor.apply_settings(
            asset, {name: setting.value for name, setting in (stored_settings | newer_settings).items()}, time_us
        )
        stored_settings.update(newer_settings)
        for name, setting in outranked_settings.items():
            self._record_setting(asset, name, stored_settings[name].value, setting.revision + 1)
        unknown_receipts = [receipt for receipt in replica.receipts if receipt not in self._receipts[asset]]
        receipts = sorted([*unknown_receipts, *self._receipts[asset]], key=lambda receipt: receipt.time_us)
        self._receipts[asset] = receipts[-MAX_RECEIPT_COUNT:]

    def forget_deliveries(self) -> None:
        """Drop the receipts that are keyed by a packet id, since a new broker session reuses those ids."""
        for receipts in self._receipts.values():
            receipts[:] = [receipt for receipt in receipts if receipt.key.startswith(ID_KEY_PREFIX)]

    def get_state(self, asset: str) -> OperatorState:
        return OperatorState(settings=self._settings[asset], receipts=self._receipts[asset])


def _build_event(request: ActionRequest, receipt: ActionReceipt) -> Message:
    operation = request.operation
    text = str(operation or "an invalid action")
    if request.login:
        text += f", login: {request.login[: topic_filters.MAX_NAME_LENGTH]}"
    state = operation.action if operation and receipt.refusal is None else "refused"
    if receipt.refusal is not None:
        text = f"refused: {text}; {receipt.refusal}"
    sensor = operation.sensor if operation else None
    event = Event.create_for_asset(request.asset, receipt.time_us, "operator", text, state, sensor)
    login = request.login and request.login[: topic_filters.MAX_NAME_LENGTH]
    details = {"action_id": operation.id if operation else None, "login": login}
    return topics.EVENT.create_message(event.model_copy(update=details), request.asset)
