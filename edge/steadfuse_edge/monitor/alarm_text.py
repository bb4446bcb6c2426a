"""Format the explanation of an alarm as one sentence, in the sensor's own unit."""

import math
from collections.abc import Sequence

import numpy as np

from steadfuse import formatting
from steadfuse.enums import Fault
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.fusion.regression_bank import encode_predictor_mask
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import LEVEL

MAX_LISTED_PREDICTORS = 3  # in one sentence
MIN_PREDICTOR_WEIGHT = 0.1  # for a predictor to be listed
FAULT_PHRASES = {
    Fault.BIAS: "been offset",
    Fault.GAIN: "had a gain error",
    Fault.STUCK: "stayed at {reading}",
    Fault.IMPULSE: "had spikes",
    Fault.NOISE: "been noisier than when healthy",
    Fault.DROPOUT: "sent nothing",
    Fault.INVALID: "sent no valid reading",
}


def format_duration(duration_us: int) -> str:
    """Round `duration_us` to two digits below 10 s, since a measured lag or offset has jitter."""
    duration_s = duration_us / SECOND_US
    return formatting.format_duration(float(f"{duration_s:.2g}") if duration_s < 10 else round(duration_s))


def describe_lag(lag_us: int) -> str:
    return f"are dated {format_duration(lag_us)} before they arrive"


def describe_late_sensor(name: str, lag_us: int) -> str:
    """Return the explanation of a dropout alarm for the sensor `name`, whose samples arrive `lag_us` late."""
    return f"{name} is late: its samples {describe_lag(lag_us)}"


class AlarmTextFormatter:
    def __init__(self, model: Model) -> None:
        self.sensors = model.description.sensors
        self.tables = model.tables

    def get_main_predictors(self, sensor_index: int, is_flagged: Sequence[bool]) -> list[str]:
        """Return the names of the trusted predictors with the largest weights in the prediction of `sensor_index`."""
        predictor_indexes = self.tables.predictors[sensor_index].tolist()
        mask = encode_predictor_mask(~np.array(is_flagged)[predictor_indexes])
        if not self.tables.is_predictable[sensor_index, mask]:
            return []
        ranked = sorted(
            zip(self.tables.predictor_weights[sensor_index, mask].tolist(), predictor_indexes, strict=True),
            reverse=True,
        )
        return [
            self.sensors[index].name
            for weight, index in ranked[:MAX_LISTED_PREDICTORS]
            if weight >= MIN_PREDICTOR_WEIGHT
        ]

    def format_sensor_reading(self, sensor_index: int, value: float | None) -> str:
        return formatting.format_reading(value, self.sensors[sensor_index].unit, self.tables.scale[sensor_index, LEVEL])

    def format_explanation(
        self,
        sensor_index: int,
        fault: Fault,
        is_flagged: Sequence[bool],
        *,
        duration_s: float,
        reading: float,
        reconstructed: float,
        deviation: float,
    ) -> str:
        """Return the sentence for `fault` on `sensor_index`, which has lasted `duration_s`.

        `is_flagged` has an entry for every sensor. `deviation` is the recent mean of `reading` minus its prediction.
        `reading`, `reconstructed` and `deviation` are NaN where unknown.
        """
        sensor = self.sensors[sensor_index]
        predictors = self.get_main_predictors(sensor_index, is_flagged)
        duration_s = max(duration_s, 0)  # the clock may have been set back since the fault began
        duration_text = (
            f"for {formatting.format_duration(round(duration_s, 1 if duration_s < 10 else 0) or duration_s)}"
        )
        predictor_text = f"{formatting.format_list(predictors)} {'implies' if len(predictors) == 1 else 'imply'}"
        phrase = FAULT_PHRASES[fault].format(reading=self.format_sensor_reading(sensor_index, reading))
        opening = f"{sensor.name} has {phrase} {duration_text}"
        if not predictors or math.isnan(reconstructed):
            return f"{opening}, and the other sensors cannot stand in for it"
        if fault in (Fault.BIAS, Fault.GAIN) and math.isfinite(deviation):
            direction = "above" if deviation > 0 else "below"
            gap_text = f"{formatting.format_quantity(abs(deviation), sensor.unit)} {direction} what {predictor_text}"
            if fault is Fault.BIAS:
                return f"{sensor.name} has read {gap_text} {duration_text}"
            return f"{opening}, and reads {gap_text}"
        return f"{opening}, while {predictor_text} {self.format_sensor_reading(sensor_index, reconstructed)}"
