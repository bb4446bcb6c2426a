"""A model's ancestry, and the results of a retraining run. Times are µs since 1970."""

from typing import Literal

from pydantic import Field

from steadfuse.formatting import format_duration, format_quantity
from steadfuse.stored_names import map_stored_names
from steadfuse.validation import StrictModel

GateDataset = Literal["recent", "earlier", "original"]  # `earlier` is the data that previous runs added.
LONG_EXCLUSION_FRACTION = 0.1  # of the recent time


class GateCheck(StrictModel):
    """One comparison at the gate. For every measure, a lower value is better."""

    measure: str
    data: GateDataset  # the held-out data set
    unit: str  # % for a fraction
    current: float
    candidate: float
    limit: float

    @property
    def has_passed(self) -> bool:
        return self.candidate <= self.limit

    @property
    def name(self) -> str:
        return f"{self.measure}, on {self.data} data"

    @property
    def formatted_values(self) -> tuple[str, ...]:
        """The current model's value, the candidate's value and the limit, as text."""
        return tuple(format_quantity(value, self.unit, 3) for value in (self.current, self.candidate, self.limit))


class ExcludedInterval(StrictModel):
    """The recent data that was excluded for one cause."""

    cause: str  # `upset`, or the fault that the sensor was mostly flagged for
    sensor: str | None  # None for an upset
    seconds: float  # the total duration
    start: int  # of the longest interval
    end: int
    lasts: bool  # whether it extends into the last tenth of the data

    @property
    def summary(self) -> str:
        description = "the plant was upset" if self.sensor is None else f"{self.sensor} was flagged for {self.cause}"
        return f"{description} for {format_duration(self.seconds)}"


class SensorDrift(StrictModel):
    """A sensor's drift from the value that the other sensors predicted when the first model was trained."""

    sensor: str
    unit: str
    offset: float  # recent, in `unit`
    accepted: bool  # If an operator accepted the drift, it was learned; otherwise it was subtracted first.

    @property
    def summary(self) -> str:
        difference = f"{format_quantity(abs(self.offset), self.unit)} {'higher' if self.offset > 0 else 'lower'}"
        outcome = "That is its new normal." if self.accepted else "That was not learned."
        return f"Against the other sensors, {self.sensor} reads {difference} than it did at first. {outcome}"


class Round(StrictModel):
    """One retraining run."""

    parent: str  # the id of the model that the run started from
    start: int  # of the recent data
    end: int
    seconds: float  # that the data covers, without its pauses
    used_seconds: float
    omissions: tuple[ExcludedInterval, ...] = ()
    drifts: tuple[SensorDrift, ...] = ()
    acquitted: tuple[str, ...] = ()  # sensors whose flags were cleared, because a new operating range caused them
    checks: tuple[GateCheck, ...] = ()  # empty if there was too little data
    tuned: bool = False  # whether the candidate's network was fine-tuned, besides its tables being refitted
    refusal: str | None = None  # the rejection reason, with the figures

    @property
    def has_passed(self) -> bool:
        return self.refusal is None

    @property
    def long_exclusions(self) -> list[ExcludedInterval]:
        return [exclusion for exclusion in self.omissions if exclusion.seconds > LONG_EXCLUSION_FRACTION * self.seconds]

    @property
    def suspect_sensors(self) -> list[str]:
        """The sensors whose readings have shifted. Only an operator can decide whether a shift is legitimate."""
        flagged = [
            exclusion.sensor
            for exclusion in self.long_exclusions
            if exclusion.sensor and exclusion.lasts and exclusion.cause in ("bias", "gain")
        ]
        return list(dict.fromkeys([*flagged, *(drift.sensor for drift in self.drifts if not drift.accepted)]))

    @property
    def sensor_notes(self) -> list[str]:
        """The run's findings about single sensors, as sentences."""
        template = "{} was flagged outside its range, but the others agree better with it than without. It was learned."
        return [*(drift.summary for drift in self.drifts), *map(template.format, self.acquitted)]


class Lineage(StrictModel):
    ancestors: tuple[str, ...] = ()  # ids, from the first model to the parent
    round: Round | None = None  # the run that produced this model; None for a first model
    first_model_metrics: dict[str, float] = Field(
        default_factory=dict
    )  # the first model's metrics on the original data

    model_config = map_stored_names(first_model_metrics="first_marks")

    @property
    def generation(self) -> int:
        return len(self.ancestors)

    def derive_child(self, round_: Round) -> "Lineage":
        """Return the lineage of the model that `round_` produced."""
        first_metrics = self.first_model_metrics or {
            check.measure: check.current for check in round_.checks if check.data == "original"
        }
        return Lineage(ancestors=(*self.ancestors, round_.parent), round=round_, first_model_metrics=first_metrics)
