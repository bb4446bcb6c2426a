"""One sensor's alarm state machine. A flag applies to one tick; an alarm is raised once, when the flag persists."""

import math
import statistics
from typing import Literal, NamedTuple, Self

from pydantic import Field

from steadfuse.enums import FAULTS, FLAG_REASONS, AlarmState, Fault, FlagReason, Quality
from steadfuse.messages.alarms import MAX_SHELVING_S, Alarm, OperatorAction
from steadfuse.timestamps import MAX_TIME_US, SECOND_US, to_datetime, to_microseconds
from steadfuse.validation import StrictModel
from steadfuse_edge.fusion.diagnosis import Diagnosis
from steadfuse_edge.monitor.alarm_delays import AlarmDelays, Debouncer
from steadfuse_edge.preprocess.sensor_spec import SensorSpec

DEFAULT_SHELVING_S = 8 * 3600  # one work shift; used if `OperatorAction.seconds` is None
AFTER_ACKNOWLEDGEMENT = {
    AlarmState.UNACKNOWLEDGED: AlarmState.ACKNOWLEDGED,
    AlarmState.RETURNED_UNACKNOWLEDGED: AlarmState.NORMAL,
}


class SensorDiagnosis(NamedTuple):
    """One sensor at one tick: the fields of `Diagnosis` with the same names."""

    fault: int
    confidence: float
    reading: float
    value: float
    deviation: float
    is_conclusive: bool
    is_ambiguous: bool
    anomaly_score: float
    reason: int = 0


def get_sensor_diagnoses(diagnosis: Diagnosis, tick_index: int, asset_index: int) -> list[SensorDiagnosis]:
    """Return one `SensorDiagnosis` for each sensor, at `tick_index` and `asset_index` of `diagnosis`."""
    return list(
        map(
            SensorDiagnosis,
            *[getattr(diagnosis, field)[tick_index, asset_index].tolist() for field in SensorDiagnosis._fields],
        )
    )


class MaintenanceState(StrictModel):
    """The part of an alarm that operators set, and that the data cannot restore. `state` is None while in service."""

    state: Literal["shelved", "out_of_service", "learning"] | None = None
    shelved_until_us: int | None = Field(default=None, ge=0, le=MAX_TIME_US)
    offset: float = 0.0

    @classmethod
    def from_alarm(cls, alarm: Alarm) -> Self:
        return cls.model_validate(
            {
                "state": alarm.state.value if alarm.is_in_maintenance or alarm.state is AlarmState.SHELVED else None,
                "shelved_until_us": alarm.shelved_until and to_microseconds(alarm.shelved_until),
                "offset": alarm.offset,
            }
        )


class SensorAlarm:
    def __init__(self, sensor: SensorSpec, delays: AlarmDelays, saved_alarm: Alarm | None) -> None:
        self.delays = delays
        self._initial_alarm = Alarm(sensor=sensor.name, unit=sensor.unit, fault=Fault.OK, quality=Quality.UNCERTAIN)
        self._reset(saved_alarm or self._initial_alarm)

    def _reset(self, alarm: Alarm) -> None:
        self.alarm = alarm
        self._flag_debouncer = Debouncer(alarm.fault is not Fault.OK)
        self._detail_debouncer = Debouncer((alarm.fault, alarm.quality))
        self._deviations: list[float] = []
        self._conclusive_ticks = 0
        self._last_detection = FlagReason.HYSTERESIS  # the last rule that found a signal fault during this flag

    def _update_alarm(self, **fields: object) -> None:
        self.alarm = self.alarm.model_copy(update=fields)

    def _reset_to_state(self, state: AlarmState, offset: float, time_us: int) -> None:
        self._reset(
            self._initial_alarm.model_copy(update={"state": state, "offset": offset, "since": to_datetime(time_us)})
        )

    def apply_action(self, operator_action: OperatorAction, time_us: int) -> None:
        """Apply `operator_action` at `time_us`. Raise ValueError if it does not fit the alarm's state."""
        action = operator_action.action
        state = self.alarm.state
        if action == "acknowledge":
            self._update_alarm(raises=0, state=AFTER_ACKNOWLEDGEMENT.get(state, state), cleared_fault=None)
        elif action == "shelve":
            if self.alarm.is_in_maintenance:
                raise ValueError("a sensor that is not in service has no alarm to shelve")
            expiry_us = time_us + round((operator_action.seconds or DEFAULT_SHELVING_S) * SECOND_US)
            self._update_alarm(state=AlarmState.SHELVED, shelved_until=to_datetime(expiry_us), cleared_fault=None)
        elif action == "unshelve" and state is AlarmState.SHELVED:
            self._sync_state_with_flag()
        elif action == "out_of_service" and state is not AlarmState.OUT_OF_SERVICE:
            self._reset_to_state(AlarmState.OUT_OF_SERVICE, self.alarm.offset, time_us)
        elif action == "in_service" and self.alarm.is_in_maintenance:
            self._reset_to_state(AlarmState.NORMAL, self.alarm.offset, time_us)
        elif action == "replaced":
            self._reset_to_state(AlarmState.LEARNING, 0.0, time_us)

    def restore_maintenance_state(self, maintenance: MaintenanceState, time_us: int) -> None:
        if maintenance.model_dump().items() >= MaintenanceState.from_alarm(self.alarm).model_dump().items():
            return
        if maintenance.state in (AlarmState.OUT_OF_SERVICE, AlarmState.LEARNING):
            self._reset_to_state(AlarmState(maintenance.state), maintenance.offset, time_us)
            return
        if self.alarm.is_in_maintenance:
            self._reset_to_state(AlarmState.NORMAL, maintenance.offset, time_us)
        self._update_alarm(offset=maintenance.offset)
        if maintenance.shelved_until_us is not None:
            self._update_alarm(
                state=AlarmState.SHELVED, shelved_until=to_datetime(maintenance.shelved_until_us), cleared_fault=None
            )
        elif self.alarm.state is AlarmState.SHELVED:
            self._sync_state_with_flag()

    def handle_clock_step(self, step_us: int, now_us: int) -> None:
        """Move `shelved_until` by `step_us`, so that the remaining time is unchanged. `now_us` is after the step."""
        if self.alarm.shelved_until is None:
            return
        shelved_until_us = to_microseconds(self.alarm.shelved_until) + step_us
        # An expiry beyond the maximum shelving time was restored under an unset clock, so it must not be shifted.
        if shelved_until_us <= now_us + MAX_SHELVING_S * SECOND_US:
            self._update_alarm(shelved_until=to_datetime(min(max(shelved_until_us, 0), MAX_TIME_US)))

    def _sync_state_with_flag(self) -> None:
        """Set the state to unacknowledged if the debounced flag is raised, and otherwise to normal."""
        state = AlarmState.UNACKNOWLEDGED if self._flag_debouncer.value else AlarmState.NORMAL
        self._update_alarm(state=state, shelved_until=None, cleared_fault=None)

    def step(self, diagnosis: SensorDiagnosis, is_process_anomaly: bool, time_us: int, period_us: int) -> None:
        """Process one tick. If there is a change to publish, `alarm` is replaced by a new object."""
        if self.alarm.is_in_maintenance:
            self._step_withdrawn(diagnosis, is_process_anomaly, time_us)
            return
        if self.alarm.shelved_until and time_us >= to_microseconds(self.alarm.shelved_until):
            self._sync_state_with_flag()
        was_raised = self._flag_debouncer.value
        previous_fault = self.alarm.fault
        self._debounce_flag(diagnosis, time_us, period_us)
        if self._flag_debouncer.value != was_raised:
            self._update_alarm(raises=self.alarm.raises + self._flag_debouncer.value)
            if was_raised and self.alarm.state is AlarmState.UNACKNOWLEDGED:
                self._update_alarm(state=AlarmState.RETURNED_UNACKNOWLEDGED, cleared_fault=previous_fault)
            elif self.alarm.state is not AlarmState.SHELVED:
                self._sync_state_with_flag()

    def _step_withdrawn(self, diagnosis: SensorDiagnosis, is_process_anomaly: bool, time_us: int) -> None:
        """Update the quality of a sensor that is not in service, and learn the offset of a replacement."""
        quality = Quality.BAD if math.isnan(diagnosis.value) else Quality.UNCERTAIN
        if self._detail_debouncer.update_value((Fault.OK, quality), self.delays.on_ticks):
            self._update_alarm(quality=quality)
        # During a process anomaly, the predictors are no reference for the new sensor.
        if self.alarm.state is AlarmState.LEARNING and math.isfinite(diagnosis.reading) and not is_process_anomaly:
            self._deviations.append(diagnosis.deviation)
            if len(self._deviations) >= self.delays.learning_ticks:
                finite_deviations = [deviation for deviation in self._deviations if math.isfinite(deviation)]
                self._reset_to_state(AlarmState.NORMAL, statistics.median(finite_deviations or [0.0]), time_us)

    def _debounce_flag(self, diagnosis: SensorDiagnosis, time_us: int, period_us: int) -> None:
        """Debounce the flag, and update the alarm's fault, quality, size, confidence and reason."""
        is_flagged = diagnosis.fault > 0
        alarm = self.alarm
        reason = self._update_reason(FLAG_REASONS[diagnosis.reason])
        # A flag stays set during its clear delay. Those ticks count neither towards a raise nor against one.
        if is_flagged and not self._flag_debouncer.value and diagnosis.confidence <= 0.5:
            return
        self._conclusive_ticks = (self._conclusive_ticks + diagnosis.is_conclusive) * is_flagged
        on_ticks = (
            self.delays.on_ticks if self._conclusive_ticks >= self.delays.on_ticks else self.delays.extended_on_ticks
        )
        has_toggled = self._flag_debouncer.update_value(is_flagged, on_ticks if is_flagged else self.delays.off_ticks)
        if is_flagged != self._flag_debouncer.value:
            return
        if is_flagged:
            quality = Quality.BAD if math.isnan(diagnosis.value) else Quality.UNCERTAIN
        else:
            quality = Quality.UNCERTAIN if diagnosis.is_ambiguous else Quality.GOOD
        fault = FAULTS[diagnosis.fault]
        size = (
            diagnosis.deviation
            if fault in (Fault.BIAS, Fault.GAIN, Fault.STUCK) and math.isfinite(diagnosis.deviation)
            else None
        )
        has_grown = fault is alarm.fault and abs(size or 0) > 2 * abs(alarm.size or math.inf)
        if not (
            self._detail_debouncer.update_value((fault, quality), 1 if has_toggled else self.delays.on_ticks)
            or has_grown
        ):
            return
        onset_time = to_datetime(time_us - (self._flag_debouncer.repeat_count - 1) * period_us)
        confidence = diagnosis.confidence if is_flagged else 1 - diagnosis.confidence
        update = {"fault": fault, "quality": quality, "size": size, "confidence": round(confidence, 4)}
        self._update_alarm(**update, reason=reason, since=onset_time if has_toggled else alarm.since)

    def _update_reason(self, tick_reason: FlagReason) -> FlagReason:
        """Return `tick_reason` or, while only hysteresis holds the flag, the last rule that detected the fault."""
        if tick_reason is FlagReason.HYSTERESIS:
            return self._last_detection
        if tick_reason is FlagReason.NONE:
            self._last_detection = FlagReason.HYSTERESIS
        elif tick_reason not in (FlagReason.TIMEOUT, FlagReason.INVALID_SAMPLE):
            self._last_detection = tick_reason
        return tick_reason
