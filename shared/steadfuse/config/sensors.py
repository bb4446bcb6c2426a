"""`[sensors.NAME]`: limits and filters for one sensor."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from steadfuse.validation import StrictModel


class OffsetConfig(StrictModel):
    step: Literal["offset"]
    value: float = 0.0  # added to each reading


class ZScoreConfig(StrictModel):
    step: Literal["zscore"]


class ButterworthConfig(StrictModel):
    """A second-order Butterworth filter."""

    step: Literal["highpass", "lowpass"]
    hz: PositiveFloat


class SmoothingConfig(StrictModel):
    step: Literal["smooth"]
    alpha: float = Field(ge=0.001, le=1)  # the newest sample's weight


class RollingWindowConfig(StrictModel):
    step: Literal["median", "std"]
    samples: int = Field(ge=2, le=10_000)


class SplineConfig(StrictModel):
    step: Literal["spline"]
    longest: int = Field(default=20, ge=1, le=10_000)  # the maximum gap to fill, in samples


FilterConfig = Annotated[
    OffsetConfig | ZScoreConfig | ButterworthConfig | SmoothingConfig | RollingWindowConfig | SplineConfig,
    Field(discriminator="step"),
]

PRESET_FILTER_CHAINS: dict[str, tuple[FilterConfig, ...]] = {
    "vibration": (ButterworthConfig(step="highpass", hz=10), RollingWindowConfig(step="std", samples=100)),
    "temperature": (RollingWindowConfig(step="median", samples=5), ZScoreConfig(step="zscore")),
    "pressure": (SplineConfig(step="spline"), ButterworthConfig(step="lowpass", hz=40)),
    "current": (OffsetConfig(step="offset"), SmoothingConfig(step="smooth", alpha=0.3)),
}


class SensorConfig(StrictModel):
    unit: str | None = None
    is_input: bool | None = None
    valid_range: tuple[float, float] | None = None
    error_codes: tuple[float, ...] | None = None
    silence: PositiveFloat | None = None  # seconds
    time: Literal["device", "arrival"] = "device"  # "arrival" subtracts a slow clock or link, as well as a fast clock
    filters: tuple[FilterConfig, ...] | None = None

    @field_validator("filters", mode="before")
    @classmethod
    def _expand_preset(cls, filters: object) -> object:
        if isinstance(filters, str) and filters not in PRESET_FILTER_CHAINS:
            raise ValueError(f"give a list of steps, or one of {', '.join(PRESET_FILTER_CHAINS)}")
        return PRESET_FILTER_CHAINS[filters] if isinstance(filters, str) else filters

    @model_validator(mode="after")
    def _check_valid_range(self) -> Self:
        if self.valid_range and self.valid_range[0] >= self.valid_range[1]:
            raise ValueError("valid_range is [lowest, highest]")
        return self
