"""The payloads that the simulator receives and publishes."""

from typing import Annotated

from pydantic import AwareDatetime, ConfigDict, Field

from steadfuse.formatting import format_duration
from steadfuse.messages.codec import JsonPayload
from steadfuse.simulation.fault_scenarios import Scenario
from steadfuse.simulation.pump import WEAR_DURATION_S, WearKind


class InjectionRequest(JsonPayload):
    """Asks the simulator for a fault or a compound scenario. `other` is the second sensor, if the scenario has two."""

    model_config = ConfigDict(extra="forbid")

    sensor: str
    kind: Scenario
    seconds: Annotated[float, Field(gt=0, le=7 * 86400)] = 25
    other: str | None = None


class GroundTruth(JsonPayload):
    """The simulated plant's true load."""

    time: AwareDatetime
    value: float


class WearRequest(JsonPayload):
    """Makes the simulated pump wear out within `seconds`. It stays worn until an operator reports an `overhaul`."""

    model_config = ConfigDict(extra="forbid")

    kind: WearKind = "friction"
    seconds: Annotated[float, Field(ge=1, le=7 * 86400)] = WEAR_DURATION_S

    def __str__(self) -> str:
        return f"the pump starts to wear out by {self.kind}, and fails in {format_duration(self.seconds)}"
