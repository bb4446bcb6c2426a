"""The latest state of one asset, and the alerts that it shows to an operator."""

import math
import statistics
from collections.abc import Iterable
from typing import Any, NamedTuple

from steadfuse.enums import AlarmState, AutoManualMode, Fault, Mode, Ne107Status
from steadfuse.formatting import format_duration, format_list
from steadfuse.messages.alarms import Alarm, Event, Health
from steadfuse.messages.control import LoopStatus
from steadfuse.messages.operator_state import StorageAlarm
from steadfuse.messages.prognosis import LifePrediction, LifeTrend
from steadfuse.recording import Floats
from steadfuse.timestamps import SECOND_US, to_microseconds
from steadfuse_edge.monitor.alarm_text import AlarmTextFormatter
from steadfuse_edge.monitor.fault_episodes import DATA_LOSS_FAULTS, DEVIATION_WINDOW_TICKS
from steadfuse_services.dashboard.tick_buffer import BUFFER_TICKS, TickBuffer, TickLayout
from steadfuse_services.live.loop_publisher import FALLBACK_REASONS
from steadfuse_services.pages.parts import Urgency

RECENT_EVENT_COUNT = 8
ACTIVE_STATES = (AlarmState.UNACKNOWLEDGED, AlarmState.ACKNOWLEDGED)
CLEARED_STATES = (AlarmState.NORMAL, AlarmState.RETURNED_UNACKNOWLEDGED)
SUPPRESSED_LABELS = {
    AlarmState.SHELVED: "shelved",
    AlarmState.OUT_OF_SERVICE: "out of service",
    AlarmState.LEARNING: "learning",
}
# A higher priority needs attention more urgently.
SUPPRESSED_PRIORITY = 1
RETURNED_PRIORITY = 2
ACKNOWLEDGED_PRIORITY = 3
SUSPECT_PRIORITY = 4
UNACKNOWLEDGED_PRIORITY = 5
UNSAFE_PRIORITY = 6
STALE_PRIORITY = 7


class Alert(NamedTuple):
    priority: int
    urgency: Urgency
    label: str
    text: str
    alarm: Alarm | None = None


class AssetSummary:
    def __init__(self, name: str, layout: TickLayout, text_formatter: AlarmTextFormatter) -> None:
        self.name = name
        self.tick_buffer = TickBuffer(layout)
        self.text_formatter = text_formatter
        self.sensor_names = [sensor.name for sensor in text_formatter.sensors]
        self.status: dict[str, Any] = {}
        self.health: Health | None = None
        self.loop: LoopStatus | None = None
        self.life: LifePrediction | None = None
        self.life_trend = LifeTrend(points=[])
        self.alarms: dict[str, Alarm] = {}
        self.storage: dict[str, StorageAlarm] = {}  # by role
        self.events: list[Event] = []  # newest first
        # The times at which `status` and `loop` were valid, on this host's clock.
        self.status_time_us = 0
        self.loop_time_us = 0

    def add_events(self, events: Iterable[Event]) -> None:
        events_by_id = {event.id: event for event in [*events, *self.events]}
        self.events = sorted(events_by_id.values(), key=lambda event: event.time, reverse=True)[:RECENT_EVENT_COUNT]

    def get_alerts(self, stale_cutoff_us: int, now_us: int) -> list[Alert]:
        """Return the alerts in order of descending priority. Data from before `stale_cutoff_us` is stale."""
        if not self.status:
            alerts = [Alert(STALE_PRIORITY, "stale", "no data", "no status was received since the dashboard started")]
            # The retained health is shown meanwhile, because the next tick of a slow plant may be far off.
            alerts += self._get_plant_alerts(self.health.mode) if self.health else []
        elif self.status_time_us < stale_cutoff_us:
            age = format_duration(round((now_us - self.status_time_us) / SECOND_US))
            text = f"the last status is {age} old; the values shown may be out of date"
            alerts = [Alert(STALE_PRIORITY, "stale", "stale", text)]
        else:
            alerts = self._get_plant_alerts(self.status["mode"]) + self._get_loop_alerts(stale_cutoff_us)
        alerts += [alert for alarm in self.alarms.values() if (alert := self._get_alarm_alert(alarm))]
        if all(alert.priority <= RETURNED_PRIORITY for alert in alerts) and (suspects := self._list_suspect_sensors()):
            verb = "are" if suspects[1:] else "is"
            text = f"{format_list(suspects)} {verb} suspect; an alarm is raised if this persists"
            alerts.append(Alert(SUSPECT_PRIORITY, "warn", "suspect", text))
        elif all(alert.priority == RETURNED_PRIORITY for alert in alerts) and self.status["mode"] == Mode.DEGRADED:
            text = "no sensor is flagged now; the mode is about to return to nominal"
            alerts.append(Alert(SUSPECT_PRIORITY, "warn", "degraded", text))
        if failures := [alarm.text for alarm in self.storage.values() if alarm.state == "failing"]:
            alerts.append(Alert(UNACKNOWLEDGED_PRIORITY, "bad", "not saved", failures[0]))
        if self.life and self.life.due:
            alerts.append(Alert(ACKNOWLEDGED_PRIORITY, "warn", "wearing out", self.life.warning_text))
        return sorted(alerts, key=lambda alert: -alert.priority)

    def _list_suspect_sensors(self) -> list[str]:
        """Return the names of the sensors that are flagged but have no alarm yet."""
        without_alarm = (
            name for name in self.sensor_names if name not in self.alarms or self.alarms[name].state in CLEARED_STATES
        )
        return [name for name in without_alarm if self.status[f"{name}.fault_code"]]

    def _get_plant_alerts(self, mode: str) -> list[Alert]:
        alerts = []
        health = self.health
        if mode == Mode.SAFE:
            has_estimate = "estimate" in self.tick_buffer.layout.column_names
            cause = "the estimate cannot be trusted" if has_estimate else "a reading cannot be reconstructed"
            is_total_dropout = all(
                self.status.get(f"{name}.fault_code") == Fault.DROPOUT.code for name in self.sensor_names
            )
            alerts.append(
                Alert(UNSAFE_PRIORITY, "bad", "safe mode", "no sensor is sending data" if is_total_dropout else cause)
            )
        if health and health.upset:
            text = f"the process is outside its training range, as measured by {health.upset_sensors}"
            alerts.append(Alert(UNACKNOWLEDGED_PRIORITY, "warn", "upset", text))
        if health and health.disputed_sensors:
            text = f"{health.disputed_sensors} disagree, and the faulty one cannot be isolated"
            alerts.append(Alert(SUSPECT_PRIORITY, "warn", "ambiguous", text))
        return alerts

    def _get_loop_alerts(self, stale_cutoff_us: int) -> list[Alert]:
        if (loop := self.loop) is None:
            return []
        if self.loop_time_us < stale_cutoff_us:
            return [Alert(UNSAFE_PRIORITY, "bad", "no control", "the controller has stopped reporting")]
        alerts = []
        if loop.manual_reason:
            alerts.append(Alert(UNSAFE_PRIORITY, "bad", "forced manual", loop.manual_reason))
        if loop.interlock:
            alerts.append(
                Alert(UNSAFE_PRIORITY, "bad", "interlock", "the loop is interlocked until an operator releases it")
            )
        elif loop.station is AutoManualMode.AUTOMATIC and loop.basis in FALLBACK_REASONS:
            alerts.append(
                Alert(
                    UNSAFE_PRIORITY,
                    "bad",
                    "fallback",
                    f"the output goes to its fallback: {FALLBACK_REASONS[loop.basis]}",
                )
            )
        if loop.not_following:
            alerts.append(Alert(UNSAFE_PRIORITY, "bad", "not following", "the plant does not follow its commands"))
        return alerts

    def _get_alarm_alert(self, alarm: Alarm) -> Alert | None:
        if alarm.state in ACTIVE_STATES:
            priority = UNACKNOWLEDGED_PRIORITY if alarm.state is AlarmState.UNACKNOWLEDGED else ACKNOWLEDGED_PRIORITY
            return Alert(priority, "warn", alarm.fault, self.explain_alarm(alarm), alarm)
        if alarm.state in CLEARED_STATES and alarm.ne107_status is Ne107Status.MAINTENANCE_REQUIRED:
            text = f"{alarm.sensor} is healthy now, but has had {alarm.raises} unacknowledged alarms"
            return Alert(RETURNED_PRIORITY, "calm", "recurring", text, alarm)
        if alarm.state is AlarmState.RETURNED_UNACKNOWLEDGED:
            text = f"{alarm.sensor} has returned to normal, but its alarm ({alarm.cleared_fault}) is unacknowledged"
            return Alert(RETURNED_PRIORITY, "calm", "cleared", text, alarm)
        if alarm.state is AlarmState.LEARNING:
            text = f"{alarm.sensor} was replaced, and its offset from the old one is being learned"
        elif alarm.state is AlarmState.OUT_OF_SERVICE:
            text = f"{alarm.sensor} is not used until it is put back in service"
        elif alarm.state is AlarmState.SHELVED:
            condition = "is healthy" if alarm.fault is Fault.OK else f"still has a fault ({alarm.fault})"
            text = f"{alarm.sensor} cannot raise an alarm, and {condition}"
        else:
            return None
        return Alert(SUPPRESSED_PRIORITY, "calm", SUPPRESSED_LABELS[alarm.state], text, alarm)

    def explain_alarm(self, alarm: Alarm) -> str:
        """Return the explanation of `alarm`, recomputed from the newest ticks."""
        name = alarm.sensor
        tick_buffer = self.tick_buffer
        if not self.status or alarm.since is None or alarm.fault is Fault.OK:
            return alarm.evidence or name
        is_data_loss = alarm.fault in DATA_LOSS_FAULTS
        if not self.status[f"{name}.fault_code"] or (is_data_loss and self.status[f"{name}.reading"] is not None):
            return f"{name} reads normally again; the alarm clears if this persists"
        period_us = tick_buffer.layout.period_us
        duration_ticks = max(tick_buffer.newest_tick + 1 - to_microseconds(alarm.since) // period_us, 1)
        window_ticks = 1 if is_data_loss else BUFFER_TICKS if alarm.fault is Fault.STUCK else DEVIATION_WINDOW_TICKS
        readings, values = tick_buffer.get_sensor_values(name, min(duration_ticks, window_ticks))
        return self.text_formatter.format_explanation(
            self.sensor_names.index(name),
            alarm.fault,
            [bool(self.status[f"{other}.fault_code"]) for other in self.sensor_names],
            duration_s=duration_ticks * period_us / SECOND_US,
            reading=_compute_finite_median(readings),
            reconstructed=values[-1],
            deviation=_compute_finite_median((readings - values)[-DEVIATION_WINDOW_TICKS:]),
        )


def _compute_finite_median(values: Floats) -> float:
    return statistics.median([value for value in values.tolist() if math.isfinite(value)] or [math.nan])
