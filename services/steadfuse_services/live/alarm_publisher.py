"""Builds the monitor's alarms, health and events, and executes the operator actions on sensors."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, get_args

from pydantic import ValidationError

from steadfuse import topics
from steadfuse.enums import MODES
from steadfuse.messages.alarms import Alarm, Health, LoopAction, SensorAction
from steadfuse.topics import Message
from steadfuse_edge.fusion.diagnosis import Diagnosis
from steadfuse_edge.model import Model
from steadfuse_edge.monitor.alarm_text import AlarmTextFormatter
from steadfuse_edge.monitor.annunciator import AlarmSnapshot, Annunciator, Notification
from steadfuse_edge.monitor.sensor_alarm import MaintenanceState, get_sensor_diagnoses
from steadfuse_services.live.home_assistant import build_discovery_message
from steadfuse_services.runtime.actions.action_processor import ActionProcessor, ActionRequest, Settings
from steadfuse_services.runtime.asset_state_store import build_redis_key
from steadfuse_services.runtime.retained_commands import refuse_retained
from steadfuse_services.runtime.service import ServiceContext


class PendingTick(NamedTuple):
    """One asset at one tick."""

    asset: str
    time_us: int
    mode_code: int
    diagnosis: Diagnosis
    tick_and_row: tuple[int, int]  # the indices into `diagnosis`


class StoredMaintenance(MaintenanceState):
    model: str  # the id of the model against which `offset` was learned


class AlarmPublisher:
    def __init__(self, context: ServiceContext, on_change: Callable[[str], None]) -> None:
        """`on_change` is called with an asset's name whenever a tick changes its alarms or health."""
        self.context = context
        self.pending_ticks: deque[PendingTick] = deque()  # their statuses are published, but not yet their alarms
        self.keys = {asset: build_redis_key(asset, "alarms") for asset in context.assets}
        self._on_change = on_change
        self._active_model_id = context.model.id
        self._description = context.model.description
        self._text_formatter = AlarmTextFormatter(context.model)
        self.annunciators = {asset: self._create_annunciator(asset, None) for asset in context.assets}
        self._outbox: list[Message] = []
        self._unsaved_assets: set[str] = set()
        # The monitor also answers the actions that no configured service executes, and invalid payloads.
        actions: set[str | None] = {*get_args(SensorAction), None}
        actions.update(() if context.config.controller else get_args(LoopAction))
        actions.update(() if context.config.has_life_model else ("overhaul",))
        self.actions = ActionProcessor(context, self, actions)

    def _create_annunciator(self, asset: str, snapshot: AlarmSnapshot | None) -> Annunciator:
        description = self._description
        annunciator = Annunciator(asset, description.sensors, description.period_us, self.context.model.id, snapshot)
        annunciator.set_model(
            self._active_model_id, self._text_formatter, description.calibration.extended_on_delay_ticks
        )
        return annunciator

    def switch_model(self, model: Model, model_id: str) -> None:
        self.process_ticks(len(self.pending_ticks))
        self._active_model_id = model_id
        self._description = model.description
        self._text_formatter = AlarmTextFormatter(model)
        for annunciator in self.annunciators.values():
            annunciator.set_model(model_id, self._text_formatter, model.description.calibration.extended_on_delay_ticks)

    def receive_action(self, message: Message, time_us: int) -> None:
        self.actions.receive(message, time_us)

    def execute_action(self, request: ActionRequest, time_us: int) -> Collection[str]:
        operation = request.get_operation()
        refuse_retained(request.is_retained, "action")
        if operation.action in get_args(LoopAction):
            raise ValueError("no controller is configured")
        if operation.action == "overhaul":  # without a life model, it is only an entry in the log
            return ()
        self.process_ticks(len(self.pending_ticks))
        self._queue_notifications(request.asset, self.annunciators[request.asset].apply_action(operation, time_us))
        return () if operation.sensor is None or operation.action == "acknowledge" else (operation.sensor,)

    def get_settings(self, asset: str) -> Settings:
        return _get_settings(self.annunciators[asset].create_snapshot())

    def apply_settings(self, asset: str, settings: Settings, time_us: int) -> None:
        states = {}
        for name, value in settings.items():
            stored_state = StoredMaintenance.model_validate(value or {"model": ""})
            # Another model may have learned the replacement itself.
            is_other_model = stored_state.model != self.context.model.id
            states[name] = stored_state.model_copy(update={"offset": 0.0}) if is_other_model else stored_state
        self._queue_notifications(asset, self.annunciators[asset].restore_maintenance_states(states, time_us))

    def _queue_notifications(self, asset: str, notifications: list[Notification]) -> None:
        self._outbox += [_to_message(notification, asset) for notification in notifications]
        self._unsaved_assets.add(asset)

    def set_lags(self, asset: str, lags_us: Mapping[str, int]) -> None:
        if notifications := self.annunciators[asset].set_lags(lags_us):
            self._queue_notifications(asset, notifications)

    def process_ticks(self, max_count: int) -> None:
        """Advance the alarms over at most `max_count` of the `pending_ticks`."""
        for _ in range(min(max_count, len(self.pending_ticks))):
            asset, time_us, mode_code, diagnosis, tick_and_row = self.pending_ticks.popleft()
            try:
                notifications = self.annunciators[asset].step(
                    time_us, get_sensor_diagnoses(diagnosis, *tick_and_row), MODES[mode_code]
                )
            except (ValueError, OverflowError) as error:
                self.context.error_log.record_error("bad message", f"refused a diagnosis on {asset}: {error}")
                continue
            if notifications:
                self._queue_notifications(asset, notifications)
                self.actions.record_changes(asset, time_us)  # shelving expires, and a replacement's offset is learned
                self._on_change(asset)

    def handle_clock_step(self, step_us: int, now_us: int) -> None:
        """Finish the ticks from before the step, then move each shelving's expiry by `step_us`."""
        self.process_ticks(len(self.pending_ticks))
        for asset, annunciator in self.annunciators.items():
            if notifications := annunciator.handle_clock_step(step_us, now_us):
                self._queue_notifications(asset, notifications)
                self.actions.record_changes(asset, now_us)  # otherwise a replica restores the old expiry

    def take_messages(self) -> list[Message]:
        messages = self.actions.take_events() + self._outbox
        self._outbox = []
        return messages

    def get_retained_messages(self) -> list[Message]:
        messages = [
            _to_message(notification, asset)
            for asset, annunciator in self.annunciators.items()
            for notification in annunciator.get_retained_payloads()
        ]
        discovered_assets = self.annunciators if self.context.config.home_assistant else ()
        return messages + [build_discovery_message(self.context, asset) for asset in discovered_assets]

    def restore_state(self, saved_state: Mapping[str, bytes], time_us: int) -> None:
        for asset, key in self.keys.items():
            if key not in saved_state:
                continue
            try:
                snapshot = AlarmSnapshot.model_validate_json(saved_state[key])
            except ValidationError:
                self.context.report_unreadable_state(asset, key)
                continue
            # Where Redis came late, the alarms published since are newer. Operators' settings are merged either way.
            if self.annunciators[asset].health is None:
                self.annunciators[asset] = self._create_annunciator(asset, snapshot)
            self.actions.import_settings(asset, _get_settings(snapshot), time_us)

    def collect_unsaved_state(self) -> dict[str, bytes]:
        snapshots = {self.keys[asset]: self.annunciators[asset].create_snapshot() for asset in self._unsaved_assets}
        self._unsaved_assets.clear()
        return {key: snapshot.model_dump_json().encode() for key, snapshot in snapshots.items()}


def _get_settings(snapshot: AlarmSnapshot) -> Settings:
    """Return the maintenance state of each sensor in `snapshot` for which it is not the default."""
    return {
        alarm.sensor: MaintenanceState.from_alarm(alarm).model_dump() | {"model": snapshot.model_id}
        for alarm in snapshot.alarms
        if alarm.is_in_maintenance or alarm.shelved_until or alarm.offset
    }


def _to_message(notification: Notification, asset: str) -> Message:
    if isinstance(notification, Alarm):
        return topics.FAULT.create_message(notification, asset, notification.sensor)
    return (topics.HEALTH if isinstance(notification, Health) else topics.EVENT).create_message(notification, asset)
