"""The payloads for alarms, events and operator actions."""

import uuid
from typing import Annotated, Literal, Self, get_args

from pydantic import AwareDatetime, ConfigDict, Field, computed_field, model_validator

from steadfuse.enums import AlarmState, Fault, FlagReason, Mode, Ne107Status, OpcUaStatus, Quality
from steadfuse.messages.codec import JsonPayload
from steadfuse.timestamps import to_datetime

# After this many unacknowledged alarms, a sensor needs maintenance even if it is healthy again.
MAX_SHELVING_S = 30 * 86400
RECURRENT_ALARM_COUNT = 3


class Alarm(JsonPayload):
    """A sensor's alarm. `size` is its reading minus the value that the other sensors predict, in its `unit`."""

    sensor: str
    fault: Fault
    reason: FlagReason = FlagReason.NONE  # the detector's rule behind `fault`, as of when the alarm last changed
    quality: Quality
    since: AwareDatetime | None = None
    confidence: float | None = None
    size: float | None = None
    unit: str = ""
    evidence: str | None = None  # one plain sentence, as of when the alarm last changed
    state: AlarmState = AlarmState.NORMAL
    shelved_until: AwareDatetime | None = None
    raises: int = 0  # since the sensor's alarm was last acknowledged
    cleared_fault: Fault | None = None  # while `state` is `returned_unacknowledged`
    offset: float = 0.0  # of a replacement from the sensor that the model learned

    @property
    def is_in_maintenance(self) -> bool:
        """Whether fusion must exclude the sensor."""
        return self.state in (AlarmState.OUT_OF_SERVICE, AlarmState.LEARNING)

    @property
    def needs_acknowledgement(self) -> bool:
        return self.state in (AlarmState.UNACKNOWLEDGED, AlarmState.RETURNED_UNACKNOWLEDGED)

    @property
    def ne107_status(self) -> Ne107Status:
        """The NE 107 status of the sensor itself."""
        if self.is_in_maintenance:
            return Ne107Status.FUNCTION_CHECK
        if self.fault in (Fault.STUCK, Fault.DROPOUT, Fault.INVALID):
            return Ne107Status.FAILURE
        if self.fault is not Fault.OK or self.opcua_status is OpcUaStatus.UncertainSensorNotAccurate:
            return Ne107Status.OUT_OF_SPECIFICATION
        return Ne107Status.MAINTENANCE_REQUIRED if self.raises >= RECURRENT_ALARM_COUNT else Ne107Status.NORMAL

    @property
    def opcua_status(self) -> OpcUaStatus:
        """The OPC UA status of the validated value, which `quality` also describes."""
        if self.quality is Quality.GOOD:
            return OpcUaStatus.Good
        if self.quality is Quality.BAD:
            failure_status = (
                OpcUaStatus.BadNoCommunication if self.fault is Fault.DROPOUT else OpcUaStatus.BadSensorFailure
            )
            return OpcUaStatus.BadOutOfService if self.is_in_maintenance else failure_status
        if self.is_in_maintenance or self.fault is not Fault.OK:
            return OpcUaStatus.UncertainSubstituteValue
        return OpcUaStatus.UncertainInitialValue if self.confidence is None else OpcUaStatus.UncertainSensorNotAccurate

    @computed_field
    def fault_code(self) -> int:
        return self.fault.code

    @computed_field
    def reason_code(self) -> int:
        return self.reason.code

    @computed_field
    def quality_code(self) -> int:
        return self.quality.code

    @computed_field
    def state_code(self) -> int:
        return self.state.code

    @computed_field
    def ne107(self) -> Ne107Status:
        return self.ne107_status

    @computed_field
    def ne107_code(self) -> int:
        return self.ne107_status.code

    @computed_field
    def opcua(self) -> str:
        return self.opcua_status.name

    @computed_field
    def opcua_code(self) -> int:
        return self.opcua_status.value


class Health(JsonPayload):
    """A summary of the asset's state. Each list of sensors is their names, joined by a comma and a space."""

    time: AwareDatetime
    mode: Mode
    upset: bool
    upset_sensors: str
    faulty_sensors: str
    disputed_sensors: str
    unacknowledged_sensors: str = ""
    shelved_sensors: str = ""
    out_of_service_sensors: str = ""

    @computed_field
    def mode_code(self) -> int:
        return self.mode.code


EventKind = Literal[
    "raise", "clear", "mode", "upset", "settled", "model", "operator", "control", "input", "life", "storage"
]


class Event(JsonPayload):
    """Each raise, clear, change of mode and change of model, once. A repeated delivery has the same `id`."""

    id: str
    time: AwareDatetime
    kind: EventKind
    text: str
    sensor: str | None = None
    state: str | None = None  # the fault, mode or model that it is about
    evidence: str | None = None  # for a raise
    action_id: str | None = None  # the `id` of the operator action that it confirms or refuses
    login: str | None = None  # the broker login that sent that action, where it is known

    @classmethod
    def create_for_asset(
        cls, asset: str, time_us: int, kind: EventKind, text: str, state: str | None = None, sensor: str | None = None
    ) -> Self:
        event_id = uuid.uuid5(uuid.NAMESPACE_OID, repr((asset, time_us, kind, sensor, text)))
        return cls(id=event_id.hex, time=to_datetime(time_us), kind=kind, text=text, sensor=sensor, state=state)


SensorAction = Literal["acknowledge", "shelve", "unshelve", "out_of_service", "in_service", "replaced"]
LoopAction = Literal["manual", "automatic", "interlock", "release", "setpoint"]


class OperatorAction(JsonPayload):
    """An operator action. The service that executes or refuses it logs an event, with `by`, `note` and the login.

    The event repeats `id` as its `action_id`. An action with the `id` of a recent one is not executed again.
    """

    model_config = ConfigDict(extra="forbid")

    action: SensorAction | LoopAction | Literal["overhaul"]
    sensor: str | None = None
    seconds: Annotated[float, Field(gt=0, le=MAX_SHELVING_S)] | None = None  # for which an alarm is shelved
    output: float | None = None  # where the actuator stands, with `manual` or `automatic`
    value: float | None = None  # with `setpoint`
    id: str | None = Field(default=None, min_length=1, max_length=100)
    by: str | None = Field(default=None, max_length=100)
    note: str | None = Field(default=None, max_length=1000)

    @model_validator(mode="after")
    def _check_action_fields(self) -> Self:
        if self.sensor is None and self.action in get_args(SensorAction) and self.action != "acknowledge":
            raise ValueError(f"{self.action} needs a sensor")
        if self.sensor is not None and self.action == "overhaul":
            raise ValueError("an overhaul is of the whole machine; for a new sensor, the action is `replaced`")
        if (self.value is None) == (self.action == "setpoint"):
            raise ValueError("the action setpoint needs a value, and no other action takes one")
        return self

    def __str__(self) -> str:
        details = self.model_dump(exclude={"action", "sensor", "value", "id"}, exclude_none=True)
        description = f"{self.action} {self.sensor}" if self.sensor else self.action
        if self.value is not None:
            description = f"set point {self.value:g}"
        return ", ".join([description, *(f"{key}: {value}" for key, value in details.items())])
