"""`[controller]`: a loop that is closed on the estimate. Times are in seconds."""

from contextlib import suppress
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from steadfuse.validation import StrictModel

# These scale the nominal gains for a mode that has no gains of its own.
DEGRADED_GAIN_FACTOR = 0.6
SAFE_GAIN_FACTOR = 0.3


class Gains(StrictModel):
    """`u = kp·e + ki·∫e dt − kd·dy/dt`. All are negative for a plant whose value falls as the output rises."""

    kp: float
    ki: float
    kd: float = 0.0

    @model_validator(mode="after")
    def _check_signs(self) -> Self:
        if self.ki == 0:
            raise ValueError("ki cannot be 0: a loop without an integral cannot switch gains without an offset")
        if min(self.kp * self.ki, self.kd * self.ki) < 0:
            raise ValueError("kp, ki and kd need the same sign")
        return self

    def scale_by(self, factor: float) -> "Gains":
        return Gains(kp=factor * self.kp, ki=factor * self.ki, kd=factor * self.kd)


class GainSets(StrictModel):
    nominal: Gains
    degraded: Gains | None = None
    safe: Gains | None = None

    @model_validator(mode="after")
    def _check_same_sign(self) -> Self:
        if len({gains.ki > 0 for gains in self.by_mode}) > 1:
            raise ValueError("the gains need the same sign in every mode")
        return self

    @property
    def by_mode(self) -> tuple[Gains, Gains, Gains]:
        nominal = self.nominal
        return (
            nominal,
            self.degraded or nominal.scale_by(DEGRADED_GAIN_FACTOR),
            self.safe or nominal.scale_by(SAFE_GAIN_FACTOR),
        )


class PlantModel(StrictModel):
    """`gain · e^(−dead_time·s) / ((lag·s + 1)(second_lag·s + 1))`, over `s` as well if it is integrating."""

    gain: float
    lag: PositiveFloat
    second_lag: NonNegativeFloat = 0.0
    dead_time: NonNegativeFloat = 0.0
    integrating: bool = False
    # Only `verify`'s trials use these.
    rest: tuple[float, float] | None = None  # the operating point as (output, value); by default the ranges' midpoints
    stiction: NonNegativeFloat = 0.0  # how far the output must move before the actuator does
    simulator: Literal["pump"] | None = None  # The plant is the demo's pump, so its sensors need no recording.

    @model_validator(mode="after")
    def _check_nonzero_gain(self) -> Self:
        if self.gain == 0:
            raise ValueError("a plant with a gain of 0 cannot be controlled")
        return self


class ControllerConfig(StrictModel):
    setpoint: float
    setpoint_range: tuple[float, float]
    output_range: tuple[float, float]
    fallback: float  # the output at which the plant is safe without feedback
    gains: GainSets | None = None  # `verify` proposes them
    plant: PlantModel | None = None
    feedforward: bool = True  # With a plant model, the degraded mode tracks a set point as fast as the nominal one.
    start: Literal["manual", "automatic"] = "manual"
    readback: str | None = None  # the column with the actuator's position, in the output's unit
    rate_limit: PositiveFloat | None = None  # output units per second
    fallback_rate: PositiveFloat | None = None  # output units per second
    dwell: PositiveFloat | None = None  # the minimum time between mode changes
    delay: NonNegativeFloat | None = None  # from a tick until its command takes effect
    derivative_lag: PositiveFloat | None = None
    largest_sigma: PositiveFloat | None = None  # of an estimate that is still usable
    rebuilt_limit: NonNegativeFloat = 3600.0  # the maximum time that the loop may run on a reconstructed reading
    tolerance: PositiveFloat | None = None  # the maximum error at which the plant counts as tracking
    follow_time: PositiveFloat | None = None  # how long the error may exceed `tolerance` before the alarm
    settling_limit: PositiveFloat | None = None  # the settling time that `verify` requires of the nominal mode
    overshoot_limit: float = Field(default=0.1, ge=0)
    # The limits that `verify` applies to the fault trials.
    max_fault_error: PositiveFloat | None = None  # a trial's RMS tracking error; by default the tolerance
    min_tracking_fraction: float = Field(default=0.95, ge=0, le=1)  # of the trials, within `max_fault_error`
    min_isolated_fraction: float = Field(default=0.9, ge=0, le=1)  # of the trials with a fault over `max_fault_error`

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        for name, range_name in (("setpoint", "setpoint_range"), ("fallback", "output_range")):
            low, high = getattr(self, range_name)
            if low >= high:
                raise ValueError(f"{range_name} is [lowest, highest]")
            if not low <= getattr(self, name) <= high:
                raise ValueError(f"{name} lies outside {range_name}")
        return self

    def validate_setpoint(self, value: float | str) -> float:
        return _parse_within_limits(value, self.setpoint_range, "set point")

    def validate_output(self, value: float | str) -> float:
        return _parse_within_limits(value, self.output_range, "output")


def _parse_within_limits(value: float | str, limits: tuple[float, float], description: str) -> float:
    with suppress(ValueError):
        if limits[0] <= (number := float(value)) <= limits[1]:
            return number
    raise ValueError(f"the {description} is a number from {limits[0]:g} to {limits[1]:g}")
