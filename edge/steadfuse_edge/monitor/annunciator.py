"""Turn an asset's diagnoses into notifications: its sensors' alarms, its health, and an event for each change."""

from collections.abc import Mapping, Sequence

from steadfuse.enums import AlarmState, Fault, Mode
from steadfuse.messages.alarms import Alarm, Event, EventKind, Health, OperatorAction
from steadfuse.stored_names import map_stored_names
from steadfuse.timestamps import SECOND_US, to_datetime, to_microseconds
from steadfuse.validation import StrictModel
from steadfuse_edge.monitor.alarm_delays import AlarmDelays, Debouncer
from steadfuse_edge.monitor.alarm_text import AlarmTextFormatter, describe_late_sensor
from steadfuse_edge.monitor.sensor_alarm import MaintenanceState, SensorAlarm, SensorDiagnosis
from steadfuse_edge.preprocess.sensor_spec import SensorSpec

Notification = Alarm | Health | Event
NO_NAMES: tuple[str, ...] = ()
ACTIVE_STATES = (AlarmState.UNACKNOWLEDGED, AlarmState.ACKNOWLEDGED)


class AlarmSnapshot(StrictModel):
    """The published alarms and health of an asset, which are saved across a restart."""

    model_id: str
    alarms: tuple[Alarm, ...]
    health: Health | None

    model_config = map_stored_names(model_id="model")


class Annunciator:
    """One asset's alarms, health and events.

    `model_id` is that of the configured model, and `snapshot` is the state to resume from. Until `set_model` is called,
    alarms have no explanation and no extended on-delay.
    """

    def __init__(
        self, asset: str, sensors: Sequence[SensorSpec], period_us: int, model_id: str, snapshot: AlarmSnapshot | None
    ) -> None:
        self.text_formatter: AlarmTextFormatter | None = None
        self._running_model_id = model_id
        self._lags_us: Mapping[str, int] = {}
        self.asset = asset
        self.period_us = period_us
        self.model_id = model_id
        self.delays = AlarmDelays.from_period(period_us, alarm_ticks=0)
        saved_alarms = {alarm.sensor: alarm for alarm in snapshot.alarms} if snapshot else {}
        # Another model may have learned the replacement's offset in training.
        if snapshot and snapshot.model_id != model_id:
            saved_alarms = {name: alarm.model_copy(update={"offset": 0.0}) for name, alarm in saved_alarms.items()}
        self.sensor_alarms = {
            sensor.name: SensorAlarm(sensor, self.delays, saved_alarms.get(sensor.name)) for sensor in sensors
        }
        self.health = snapshot.health if snapshot else None
        self._announced_model_id = snapshot.model_id if snapshot else None
        self._anomaly_debouncer = Debouncer(bool(self.health and self.health.upset))
        self._contributor_debouncer = Debouncer(NO_NAMES)
        self._ambiguity_debouncer = Debouncer(NO_NAMES)

    def set_model(self, running_model_id: str, text_formatter: AlarmTextFormatter | None, alarm_ticks: int) -> None:
        """Switch to the running model, which is the configured one or a retrained version of it.

        `alarm_ticks` is its calibrated extended on-delay. Without a `text_formatter`, alarms have no explanation.
        """
        self._running_model_id = running_model_id
        self.text_formatter = text_formatter
        self.delays = AlarmDelays.from_period(self.period_us, alarm_ticks)
        for sensor_alarm in self.sensor_alarms.values():
            sensor_alarm.delays = self.delays

    def create_snapshot(self) -> AlarmSnapshot:
        alarms = tuple(sensor_alarm.alarm for sensor_alarm in self.sensor_alarms.values())
        return AlarmSnapshot(model_id=self.model_id, alarms=alarms, health=self.health)

    def get_retained_payloads(self) -> list[Notification]:
        """Return the payloads that the retained topics should hold."""
        return [*self.create_snapshot().alarms, self.health] if self.health else []

    def step(self, time_us: int, diagnoses: Sequence[SensorDiagnosis], mode: Mode) -> list[Notification]:
        """Process the tick at `time_us`, with one of `diagnoses` for each sensor, and return what has changed."""
        notifications: list[Notification] = [] if self.health else [*self.create_snapshot().alarms]
        if self._announced_model_id != self.model_id:
            self._announced_model_id = self.model_id
            notifications.append(
                self._create_event(time_us, "model", f"running model {self._running_model_id}", self._running_model_id)
            )
        named_diagnoses = list(zip(self.sensor_alarms, diagnoses, strict=True))
        contributors = tuple(name for name, diagnosis in named_diagnoses if diagnosis.anomaly_score >= 1)
        for sensor_index, (sensor_alarm, diagnosis) in enumerate(
            zip(self.sensor_alarms.values(), diagnoses, strict=True)
        ):
            previous = sensor_alarm.alarm
            sensor_alarm.step(diagnosis, bool(contributors), time_us, self.period_us)
            if sensor_alarm.alarm is not previous:
                sensor_alarm.alarm = self._add_explanation(sensor_alarm.alarm, sensor_index, diagnoses, time_us)
                notifications += self._report_transition(previous, sensor_alarm.alarm, time_us)
        has_changed = self.health is None or mode is not self.health.mode
        if mode is not (self.health.mode if self.health else Mode.NOMINAL):
            notifications.append(self._create_event(time_us, "mode", f"the mode is {mode}", mode))

        has_toggled = self._anomaly_debouncer.update_value(
            bool(contributors), self.delays.on_ticks if contributors else self.delays.off_ticks
        )
        if has_toggled:
            text = f"the plant is upset: {', '.join(contributors)}" if contributors else "the plant has settled"
            notifications.append(self._create_event(time_us, "upset" if contributors else "settled", text))
        if bool(contributors) == self._anomaly_debouncer.value:
            has_changed |= self._contributor_debouncer.update_value(
                contributors, 1 if has_toggled else self.delays.on_ticks
            )
        has_changed |= self._ambiguity_debouncer.update_value(
            tuple(name for name, diagnosis in named_diagnoses if diagnosis.is_ambiguous), self.delays.on_ticks
        )
        if has_changed or notifications:
            notifications += self._update_health(time_us, mode, has_changed)
        return notifications

    def apply_action(self, action: OperatorAction, time_us: int) -> list[Notification]:
        """Execute a sensor `action`, and return what it changed. Raise ValueError, with the reason, to refuse it."""
        name = action.sensor
        if name is not None and name not in self.sensor_alarms:
            raise ValueError(f"the sensors are {', '.join(self.sensor_alarms)}")
        previous = self.create_snapshot().alarms
        for sensor_alarm in self.sensor_alarms.values() if name is None else [self.sensor_alarms[name]]:
            sensor_alarm.apply_action(action, time_us)
        return self._report_changes(previous, time_us)

    def restore_maintenance_states(self, states: Mapping[str, MaintenanceState], time_us: int) -> list[Notification]:
        """Apply `states`, by sensor name, and return what they changed. Unknown names are ignored."""
        previous = self.create_snapshot().alarms
        for name in states.keys() & self.sensor_alarms.keys():
            self.sensor_alarms[name].restore_maintenance_state(states[name], time_us)
        # Before the first tick nothing has been published, and that tick publishes every alarm.
        return self._report_changes(previous, time_us) if self.health else []

    def handle_clock_step(self, step_us: int, now_us: int) -> list[Notification]:
        """Move each shelving's expiry by the clock's `step_us`, and return the changes. `now_us` is after the step."""
        previous = self.create_snapshot().alarms
        for sensor_alarm in self.sensor_alarms.values():
            sensor_alarm.handle_clock_step(step_us, now_us)
        return self._report_changes(previous, now_us) if self.health else []

    def _report_changes(self, previous: Sequence[Alarm], time_us: int) -> list[Notification]:
        notifications: list[Notification] = []
        for before, after in zip(previous, self.create_snapshot().alarms, strict=True):
            if after != before:
                notifications += self._report_transition(before, after, time_us, is_operator_action=True)
        if self.health:
            notifications += self._update_health(time_us, self.health.mode, has_changed=False)
        return notifications

    def set_lags(self, lags_us: Mapping[str, int]) -> list[Notification]:
        """Store the `lags_us` of the late sensors, and return the dropout alarms whose explanation changes."""
        notifications: list[Notification] = []
        for name in sorted(lags_us.keys() - self._lags_us.keys()):
            if (sensor_alarm := self.sensor_alarms.get(name)) and sensor_alarm.alarm.fault is Fault.DROPOUT:
                sensor_alarm.alarm = sensor_alarm.alarm.model_copy(
                    update={"evidence": describe_late_sensor(name, lags_us[name])}
                )
                notifications.append(sensor_alarm.alarm)
        self._lags_us = lags_us
        return notifications

    def _add_explanation(
        self, alarm: Alarm, sensor_index: int, diagnoses: Sequence[SensorDiagnosis], time_us: int
    ) -> Alarm:
        explanation = None
        diagnosis = diagnoses[sensor_index]
        if alarm.fault is Fault.DROPOUT and alarm.sensor in self._lags_us:
            explanation = describe_late_sensor(alarm.sensor, self._lags_us[alarm.sensor])
        elif self.text_formatter and alarm.since and alarm.fault is not Fault.OK:
            explanation = self.text_formatter.format_explanation(
                sensor_index,
                alarm.fault,
                [other.fault > 0 for other in diagnoses],
                duration_s=(time_us + self.period_us - to_microseconds(alarm.since)) / SECOND_US,
                reading=diagnosis.reading,
                reconstructed=diagnosis.value,
                deviation=diagnosis.deviation,
            )
        return alarm.model_copy(update={"evidence": explanation})

    def _report_transition(
        self, previous: Alarm, alarm: Alarm, time_us: int, is_operator_action: bool = False
    ) -> list[Notification]:
        """Return `alarm`, and the event for its transition from `previous`. An operator action causes only a raise."""
        name = alarm.sensor
        if alarm.state in ACTIVE_STATES and previous.state not in ACTIVE_STATES:
            event = self._create_event(time_us, "raise", f"{name}: {alarm.fault}", alarm.fault, name)
            return [alarm, event.model_copy(update={"evidence": alarm.evidence})]
        if is_operator_action:
            return [alarm]
        if previous.state in ACTIVE_STATES and alarm.state in (AlarmState.NORMAL, AlarmState.RETURNED_UNACKNOWLEDGED):
            return [
                alarm,
                self._create_event(time_us, "clear", f"{name} agrees with the others again", previous.fault, name),
            ]
        if previous.state is AlarmState.LEARNING and alarm.state is AlarmState.NORMAL:
            amount = f"{alarm.offset:+.3g} {alarm.unit}".strip()
            text = f"the new {name} is in service, with an offset of {amount} from the old"
            return [alarm, self._create_event(time_us, "operator", text, "learned", name)]
        return [alarm]

    def _update_health(self, time_us: int, mode: Mode, has_changed: bool) -> list[Notification]:
        alarms = [sensor_alarm.alarm for sensor_alarm in self.sensor_alarms.values()]
        health = Health(
            time=to_datetime(time_us),
            mode=mode,
            upset=self._anomaly_debouncer.value,
            upset_sensors=", ".join(self._contributor_debouncer.value),
            faulty_sensors=", ".join(alarm.sensor for alarm in alarms if alarm.fault is not Fault.OK),
            disputed_sensors=", ".join(self._ambiguity_debouncer.value),
            unacknowledged_sensors=", ".join(alarm.sensor for alarm in alarms if alarm.needs_acknowledgement),
            shelved_sensors=", ".join(alarm.sensor for alarm in alarms if alarm.state is AlarmState.SHELVED),
            out_of_service_sensors=", ".join(alarm.sensor for alarm in alarms if alarm.is_in_maintenance),
        )
        if self.health and not has_changed and health == self.health.model_copy(update={"time": health.time}):
            return []
        self.health = health
        return [health]

    def _create_event(
        self, time_us: int, kind: EventKind, text: str, state: str | None = None, sensor: str | None = None
    ) -> Event:
        return Event.create_for_asset(self.asset, time_us, kind, text, state, sensor)
