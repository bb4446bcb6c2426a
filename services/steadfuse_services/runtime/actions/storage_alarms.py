"""Builds the alarms and events for when state cannot be saved, or cannot be read."""

from collections.abc import Sequence
from typing import Protocol

from steadfuse import topics
from steadfuse.messages.alarms import Event
from steadfuse.messages.operator_state import StorageAlarm
from steadfuse.timestamps import to_datetime
from steadfuse.topics import Message
from steadfuse_services.runtime.error_log import MAX_LINE_LENGTH, ErrorLog

ON_DELAY_S = 3  # longer than a restart of Redis


class FallibleStore(Protocol):
    error: str | None


class StorageMonitor:
    def __init__(self, assets: Sequence[str], role: str, stores: Sequence[FallibleStore]) -> None:
        self.assets = assets
        self.role = role
        self.stores = stores
        self._failing_since_s: float | None = None
        self._alarm: StorageAlarm | None = None

    def check_stores(self, monotonic_s: float, time_us: int) -> list[Message]:
        """Return the alarms and events, if saving has begun to fail or has recovered."""
        errors = [error[:MAX_LINE_LENGTH] for store in self.stores if (error := store.error)]
        if not errors:
            self._failing_since_s = None
        elif self._failing_since_s is None:
            self._failing_since_s = monotonic_s
        is_failing = self._failing_since_s is not None and monotonic_s - self._failing_since_s >= ON_DELAY_S
        if is_failing == (self._alarm is not None):
            return []
        if is_failing:
            text = f"the {self.role} cannot save its state: {'; '.join(errors)}"
            self._alarm = StorageAlarm(time=to_datetime(time_us), state="failing", text=text)
        else:
            text = f"the {self.role} saves its state again"
            self._alarm = None
        state = "failing" if is_failing else "ok"
        events = [
            topics.EVENT.create_message(Event.create_for_asset(asset, time_us, "storage", text, state), asset)
            for asset in self.assets
        ]
        return self.get_retained_messages(time_us) + events

    def get_retained_messages(self, time_us: int) -> list[Message]:
        alarm = self._alarm or StorageAlarm(time=to_datetime(time_us), state="ok")
        return [topics.STORAGE.create_message(alarm, asset, self.role) for asset in self.assets]


def report_unreadable(error_log: ErrorLog, asset: str, source: str, copy_name: object | None, time_us: int) -> Message:
    """Log that the state in `source` cannot be read and was copied to `copy_name`, and return the event."""
    outcome = f"it is kept as {copy_name}" if copy_name else "no copy of it could be written"
    text = f"the state in {source} is damaged or has an unknown version; {outcome}"
    error_log.record_error("unusable state", text)
    return topics.EVENT.create_message(Event.create_for_asset(asset, time_us, "storage", text, "unreadable"), asset)
