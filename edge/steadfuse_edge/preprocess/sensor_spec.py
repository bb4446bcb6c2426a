"""A model's description of one sensor: its timing, its valid readings and its filters."""

from typing import Literal, Self

import numpy as np
from pydantic import Field

from steadfuse.config.sensors import SensorConfig
from steadfuse.recording import Bools, Floats, Signal
from steadfuse.stored_names import map_stored_names
from steadfuse.timestamps import SECOND_US
from steadfuse.validation import StrictModel
from steadfuse_edge.preprocess.filters import FilterStep, ToneTracker

MAX_READING = 1e30  # Larger values are error codes, or overflow when squared.


class SensorSpec(StrictModel):
    name: str
    unit: str = ""
    is_input: bool = False  # a set point, command or run signal, which is never flagged
    interval_us: int = Field(gt=0)  # the median sample interval
    is_regular: bool
    dropout_timeout_us: int = Field(gt=0)
    historian_compression: str | None = None  # of the training data, if any
    valid_range: tuple[float, float] = (-MAX_READING, MAX_READING)
    error_codes: tuple[float, ...] = ()
    is_oscillating: bool = False  # the level is the amplitude of a fast oscillation about a fixed mean
    filters: tuple[FilterStep, ...] = ()
    level_statistic: Literal["mean", "spread", "last"] = "mean"  # the statistic of the filters' output in each tick
    tone: ToneTracker | None = None

    model_config = map_stored_names(
        interval_us="interval",
        is_regular="regular",
        dropout_timeout_us="silence",
        historian_compression="history",
        is_oscillating="oscillates",
        level_statistic="level",
    )

    def apply_config(self, config: SensorConfig) -> Self:
        """Return a copy with the settings of `config` that need no new training."""
        settings = config.model_dump(include={"unit", "is_input", "valid_range", "error_codes"}, exclude_none=True)
        if config.silence is not None:
            settings["dropout_timeout_us"] = round(config.silence * SECOND_US)
        return self.model_copy(update=settings)

    def is_valid(self, values: Floats) -> Bools:
        """Return which of `values` lie in `valid_range` and are not in `error_codes`. NaN is invalid."""
        low, high = self.valid_range
        is_in_range = (values >= low) & (values <= high)
        return is_in_range & ~np.isin(values, self.error_codes) if self.error_codes else is_in_range

    def select_valid_samples(self, signal: Signal) -> Signal:
        """Return the valid samples of `signal`. If all are valid, `signal` is returned without a copy."""
        is_valid = self.is_valid(signal.value)
        return signal if is_valid.all() else Signal(signal.time[is_valid], signal.value[is_valid], signal.unit)
