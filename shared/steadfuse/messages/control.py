"""The payloads of the control loop."""

from typing import Annotated, Self

from pydantic import AwareDatetime, Field, RootModel, computed_field

from steadfuse.enums import AutoManualMode, FeedbackSource, Mode
from steadfuse.messages.codec import JsonPayload


class Setpoint(RootModel[Annotated[float, Field(strict=True, allow_inf_nan=False)]]):
    """A bare JSON number, within the configured `setpoint_range`."""

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        return cls.model_validate_json(payload)


class ActuatorCommand(JsonPayload):
    """The output, each tick while in automatic. An actuator must not obey one after its `valid_until`."""

    time: AwareDatetime
    value: float
    mode: Mode
    valid_until: AwareDatetime

    @computed_field
    def mode_code(self) -> int:
        return self.mode.code


class LoopStatus(JsonPayload):
    """The controller at each tick.

    In manual, `output` is the actuator's assumed position, and `advice` is the recommended output.
    `manual_reason` is empty unless the controller itself chose manual, as it does when its state is uncertain.
    """

    time: AwareDatetime
    station: AutoManualMode
    interlock: bool
    mode: Mode
    basis: FeedbackSource
    setpoint: float
    output: float
    advice: float
    not_following: bool
    manual_reason: str = ""

    @computed_field
    def station_code(self) -> int:
        return self.station.code

    @computed_field
    def mode_code(self) -> int:
        return self.mode.code

    @computed_field
    def basis_code(self) -> int:
        return self.basis.code
