"""The payloads about remaining life."""

from typing import Self

from pydantic import AwareDatetime, ConfigDict, Field, model_validator

from steadfuse.formatting import format_count, format_duration
from steadfuse.messages.codec import JsonPayload, MsgpackPayload
from steadfuse.timestamps import MAX_TIME_US
from steadfuse.validation import StrictModel

SHAP_SUFFIX = ".shap"
MAX_TREND_CYCLES = 500
UNUSABLE_CYCLE_REASON = "most channels lost or stuck, or settings unlike any in training"


class LifePrediction(JsonPayload):
    """The remaining life in cycles, after each cycle. Until the first, and after an overhaul, it is `null`.

    Each channel has a field `<channel>.shap`: the cycles that it adds to `base`. Those and `base` sum to `rul`.
    """

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float]

    time: AwareDatetime
    cycle: int  # since the overhaul, or since the service first saw the asset
    overhauled: AwareDatetime | None = None
    cap: float = Field(gt=0)
    horizon: float
    cycle_seconds: float | None = None
    rul: float | None = None
    rul_low: float | None = None
    rul_high: float | None = None
    coverage: float
    due: bool = False
    fault_probability: float | None = None
    fault_class: str | None = None
    fault_class_code: int | None = None
    class_probability: float | None = None
    leading_channels: str = ""
    rebuilt_channels: str = ""
    unusable_cycles: int = 0
    base: float | None = None

    @property
    def shap(self) -> dict[str, float]:
        return {
            key.removesuffix(SHAP_SUFFIX): value
            for key, value in self.__pydantic_extra__.items()
            if key.endswith(SHAP_SUFFIX)
        }

    @property
    def warning_text(self) -> str:
        remaining_cycles = round(self.rul or 0)
        running_time = (
            f", or {format_duration(remaining_cycles * self.cycle_seconds)} of running" if self.cycle_seconds else ""
        )
        cause = f"; it looks like {self.fault_class}" if self.fault_class else ""
        return f"its life ends in about {format_count(remaining_cycles, 'cycle')}{running_time}{cause}"

    @model_validator(mode="after")
    def _check_prediction_fields(self) -> Self:
        if len({part is None for part in (self.rul, self.rul_low, self.rul_high, self.base)}) > 1:
            raise ValueError("rul, rul_low, rul_high and base must be all set or all null")
        return self


class LifeTrendPoint(StrictModel):
    time: int = Field(ge=0, le=MAX_TIME_US)
    rul: float
    rul_low: float
    rul_high: float


class LifeTrend(MsgpackPayload):
    """The prediction after each of the last cycles: `time` in µs since 1970, `rul`, `rul_low` and `rul_high`."""

    points: list[LifeTrendPoint] = Field(max_length=MAX_TREND_CYCLES)
