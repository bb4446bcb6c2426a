"""Decides whether and how each loop may run: operator settings, holds while those are unread, and resumption."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any, get_args

import numpy as np

from steadfuse import topics
from steadfuse.config.controller import ControllerConfig
from steadfuse.formatting import format_duration
from steadfuse.messages.alarms import Event, LoopAction, OperatorAction
from steadfuse.timestamps import SECOND_US
from steadfuse.topics import Message
from steadfuse.validation import StrictModel
from steadfuse_edge.asset_state import State
from steadfuse_services.live.loop_publisher import COMMAND_VALID_TICKS, LoopPublisher
from steadfuse_services.runtime.actions.action_processor import (
    PROTECTIVE_ACTIONS,
    ActionProcessor,
    ActionRequest,
    Settings,
)
from steadfuse_services.runtime.retained_commands import refuse_retained
from steadfuse_services.runtime.service import ServiceContext

MAX_ABSENCE_US = 30 * SECOND_US  # after a longer one, the actuator may be anywhere, and a queued action is outdated
SILENT_HOLD_US = 2 * SECOND_US  # a hold for the broker's queue is reported only if it lasts longer
STREAM_WINDOW_US = 60 * SECOND_US
MAX_LOGGED_SETPOINT_COUNT = 5  # on the setpoint topic, within `STREAM_WINDOW_US`
UNREAD_ACTIONS = "the operator actions that wait at the broker cannot be read"
UNREAD_REDIS = "Redis cannot be read, and may hold a manual or an interlock"
OPERATOR_FIELDS = ("automatic", "interlock", "setpoint")


class LoopSettings(StrictModel):
    """What operators set. None leaves a setting as it is."""

    automatic: bool | None = None
    interlock: bool | None = None
    setpoint: float | None = None
    manual_reason: str | None = None


class LoopSettingsManager:
    """The controller's `ActionExecutor`. It writes into `state`, which it shares with the controller's tick."""

    def __init__(
        self, context: ServiceContext, config: ControllerConfig, state: State, publishers: Mapping[str, LoopPublisher]
    ) -> None:
        self._config = config
        self._state = state
        self._publishers = publishers
        self._max_resumable_absence_us = max(MAX_ABSENCE_US, COMMAND_VALID_TICKS * context.model.description.period_us)
        self.actions = ActionProcessor(context, self, get_args(LoopAction), self._handle_doubt)
        self.has_unsaved_changes = False
        self.manual_reasons = dict.fromkeys(publishers, "")
        self.retained_setpoints: dict[str, float | None] = dict.fromkeys(publishers)
        self._doubted_assets: set[str] = set()
        self._reported_holds: dict[str, str] = {}
        self._setpoint_times_us = {asset: deque[int](maxlen=MAX_LOGGED_SETPOINT_COUNT + 1) for asset in publishers}
        # By asset, until its loop resumes: when the previous process last listened for actions, or 0 if unknown.
        self._absent_since_us = dict.fromkeys(publishers, 0)
        self._last_listened_us = 0  # the same, for this process
        self._hold_start_us: int | None = None
        self._events: list[Message] = []

    def get_state_values(self, asset: str, names: Sequence[str]) -> dict[str, Any]:
        row = self._publishers[asset].row
        return {name: self._state[name].item(row) for name in names}

    def take_events(self) -> list[Message]:
        events = self.actions.take_events() + self._events
        self._events = []
        return events

    # Operator settings

    def receive_setpoint(self, message: Message, now_us: int) -> None:
        """Apply the bare number in `message`, which arrived on a setpoint topic."""
        asset = message.names[0]
        # A retained set point is delivered again with each connection, and must not undo a newer one.
        if message.is_retained and message.payload.root == self.retained_setpoints[asset]:
            return
        self._apply_setpoint(asset, message, now_us)
        if message.is_retained:
            self.retained_setpoints[asset] = message.payload.root

    def _apply_setpoint(self, asset: str, message: Message, now_us: int) -> None:
        """Log the set point as an action, unless it is part of a stream, as from a supervisory system."""
        times_us = self._setpoint_times_us[asset]
        recent_count = sum(abs(now_us - time_us) < STREAM_WINDOW_US for time_us in times_us)
        times_us.append(now_us)
        if recent_count < MAX_LOGGED_SETPOINT_COUNT:
            self.actions.receive(message, now_us, OperatorAction(action="setpoint", value=message.payload.root))
            return
        self._set_state_values(asset, setpoint=self._config.validate_setpoint(message.payload.root))
        self.actions.record_changes(asset, now_us, ["setpoint"])
        if recent_count == MAX_LOGGED_SETPOINT_COUNT:
            text = f"over {MAX_LOGGED_SETPOINT_COUNT} set points a minute arrive; they are applied, but not logged"
            self._add_event(asset, "setpoint_stream", text, now_us)

    def execute_action(self, request: ActionRequest, time_us: int) -> Collection[str]:
        operation = request.get_operation()
        action = operation.action
        asset = request.asset
        if action != "interlock" and not request.is_bare_setpoint:
            refuse_retained(request.is_retained, "action")
        if operation.value is not None:
            self._set_state_values(asset, setpoint=self._config.validate_setpoint(operation.value))
            return ["setpoint"]
        if action not in PROTECTIVE_ACTIONS:
            if request.is_queued and abs(time_us - self.get_last_listened_us(asset)) > MAX_ABSENCE_US:
                raise ValueError(f"it may have waited for over {MAX_ABSENCE_US // SECOND_US} s; send it again")
            if asset in self.actions.unrestored_assets and asset not in self._doubted_assets:
                self._handle_doubt(asset, UNREAD_REDIS, time_us)
        if not request.is_queued and asset not in self.actions.unrestored_assets:
            self.resume_loop(asset, time_us)
        if action in ("interlock", "release"):
            self._set_interlock(asset, is_interlocked=action == "interlock")
            return ["interlock"]
        self._set_auto_manual_mode(asset, action == "automatic", operation.output, time_us)
        return ["automatic", "manual_reason"]

    def _set_interlock(self, asset: str, is_interlocked: bool) -> None:
        publisher = self._publishers[asset]
        # On a slow plant the next tick may be minutes away.
        publisher.is_urgent |= is_interlocked and not self._state["interlock"][publisher.row]
        self._set_state_values(asset, interlock=is_interlocked)

    def _set_auto_manual_mode(self, asset: str, is_automatic: bool, output: float | None, time_us: int) -> None:
        # A loop that is already in automatic computes its own output, and any other would cause a bump.
        stays_automatic = is_automatic and self._is_automatic(asset)
        if output is not None and not stays_automatic:
            try:
                self._set_state_values(asset, output=self._config.validate_output(output))
            except ValueError:
                if is_automatic:
                    raise
                self._add_event(asset, "manual", "the output given with manual is out of range", time_us)
        self._set_state_values(asset, automatic=is_automatic)
        if is_automatic:
            self.manual_reasons[asset] = ""
            if asset in self.actions.unrestored_assets:  # the operator ends the hold
                self._absent_since_us.pop(asset, None)
                self.actions.unrestored_assets.remove(asset)

    def get_settings(self, asset: str) -> Settings:
        return self.get_state_values(asset, OPERATOR_FIELDS) | {"manual_reason": self.manual_reasons[asset]}

    def apply_settings(self, asset: str, settings: Settings, time_us: int) -> None:
        values = LoopSettings.model_validate(settings).model_dump(exclude_none=True)
        self.manual_reasons[asset] = values.pop("manual_reason", self.manual_reasons[asset])
        if "setpoint" in values:
            values["setpoint"] = np.clip(values["setpoint"], *self._config.setpoint_range)
        self._set_state_values(asset, **values)

    def _handle_doubt(self, asset: str, reason: str, time_us: int) -> None:
        """Take the safest state that an operator may have asked for."""
        self._doubted_assets.add(asset)
        self._set_state_values(asset, interlock=True)
        text = f"{reason}, so the loop is in manual and interlocked. Check the plant, then send release and automatic"
        self._force_manual(asset, text, time_us)
        self.actions.record_changes(asset, time_us, ["interlock"])

    def _force_manual(self, asset: str, text: str, time_us: int) -> None:
        self._set_state_values(asset, automatic=False)
        self.manual_reasons[asset] = text
        self.actions.record_changes(asset, time_us, ["automatic", "manual_reason"])
        self._add_event(asset, "manual", text, time_us)

    # Holds: no command is sent while a manual or an interlock may be unread.

    def update_synchronization(self, now_us: int) -> None:
        """Record whether the controller is listening for actions at `now_us`. Call this in every step."""
        if self.actions.is_synchronized:
            self._last_listened_us = now_us
            self._hold_start_us = None
        elif self._hold_start_us is None:
            self._hold_start_us = now_us

    def get_hold_reason(self, asset: str) -> str | None:
        """Return why no command may be sent for `asset`, or None if its loop may run."""
        if not self.actions.is_synchronized:
            return UNREAD_ACTIONS
        return UNREAD_REDIS if asset in self.actions.unrestored_assets else None

    def is_hold_silent(self, now_us: int) -> bool:
        return self._hold_start_us is not None and now_us - self._hold_start_us < SILENT_HOLD_US

    def report_hold(self, asset: str, text: str, now_us: int) -> None:
        """Queue an event with `text`, unless it is the last one that was queued for the current hold of `asset`."""
        if self._reported_holds.get(asset) != text:
            self._reported_holds[asset] = text
            self._add_event(asset, "hold", text, now_us)

    def report_hold_end(self, asset: str, now_us: int) -> None:
        if self._reported_holds.pop(asset, None):
            self._add_event(asset, "resumed", "the operator state has been read, and the hold is over", now_us)

    # Resumption after a restart

    def restore_loop(self, asset: str, last_listened_us: int, values: Mapping[str, Any]) -> None:
        """Restore the state `values` of the previous process, unless Redis answered after the loop had resumed."""
        if asset in self._absent_since_us:
            self._absent_since_us[asset] = last_listened_us
            self._set_state_values(asset, **values)

    def resume_loop(self, asset: str, now_us: int) -> None:
        """End automatic after a long absence, but not after a short one. Only the first call for `asset` acts."""
        absent_since_us = self._absent_since_us.pop(asset, None)
        if absent_since_us is None or (absence_us := abs(now_us - absent_since_us)) <= self._max_resumable_absence_us:
            return
        self._set_state_values(asset, output=self._config.fallback)
        if self._is_automatic(asset) and self._config.start != "automatic":
            absence = format_duration(round(absence_us / SECOND_US)) if absent_since_us else "an unknown time"
            self._force_manual(asset, f"the controller was away for {absence}, so the loop is in manual", now_us)

    def get_last_listened_us(self, asset: str) -> int:
        return self._absent_since_us.get(asset, self._last_listened_us)

    def handle_clock_step(self, step_us: int) -> None:
        self._last_listened_us += step_us
        self._hold_start_us = None

    def _is_automatic(self, asset: str) -> bool:
        return bool(self._state["automatic"][self._publishers[asset].row])

    def _set_state_values(self, asset: str, **values: float) -> None:
        self.has_unsaved_changes = True
        for name, value in values.items():
            self._state[name][self._publishers[asset].row] = value

    def _add_event(self, asset: str, state: str, text: str, time_us: int) -> None:
        event = Event.create_for_asset(asset, time_us, "control", text, state)
        self._events.append(topics.EVENT.create_message(event, asset))
