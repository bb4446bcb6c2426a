"""Extract a controller's inputs from a tick's status."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from steadfuse.config.controller import ControllerConfig
from steadfuse.enums import Fault, Mode
from steadfuse.errors import SteadfuseError
from steadfuse.recording import Bools, Floats, Ints
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import LEVEL

# The estimate of a reference counts as reconstructed once the flagged sensors have this much of the usual weight.
MIN_RECONSTRUCTED_WEIGHT = 0.05
RANGE_MARGIN = 0.1  # of the trained range's width
ESTIMATE_INDEX = 1  # the estimate's index in a row from `extract_row`
# Both multiply the target's standard deviation in training.
MAX_SIGMA_FACTOR = 0.5
MAX_ESTIMATE_FACTOR = 1e4


class ControllerInput(NamedTuple):
    """Each array is (asset)."""

    estimate: Floats  # NaN where there is none
    mode: Ints  # the monitor's `Mode` code
    is_data_lost: Bools  # the mode is safe because data is missing
    is_uncertain: Bools  # the estimate's sigma is too large for feedback
    is_reconstructed: Bools
    is_out_of_range: Bools  # a healthy sensor reads outside its range in training
    actuator_position: Floats  # from the readback; NaN where unknown

    @classmethod
    def from_estimate(cls, estimate: Floats) -> "ControllerInput":
        """Return `estimate` as feedback without a diagnosis: the mode is nominal, and data is lost where it is NaN."""
        is_lost = np.isnan(estimate)
        all_false = np.zeros(len(estimate), bool)
        return cls(
            estimate, is_lost * Mode.SAFE.code, is_lost, all_false, all_false, all_false, np.full(len(estimate), np.nan)
        )


class ControllerInputReader:
    def __init__(self, model: Model, config: ControllerConfig) -> None:
        description = model.description
        tables = model.tables
        if (target := description.target) is None:
            raise SteadfuseError("the model has no estimate to control: train it with --estimate or --reference")
        self.sensor_names = description.sensor_names
        self.readback = config.readback
        if self.readback not in (None, *self.sensor_names):
            raise SteadfuseError(
                f"the readback {self.readback!r} is not among the model's sensors: {', '.join(self.sensor_names)}"
            )
        sensor_columns = [f"{name}.{suffix}" for name in self.sensor_names for suffix in ("fault_code", "value")]
        self.target = target
        self.columns = ["mode_code", "estimate", "sigma", *sensor_columns]
        # The row of a tick for which no status arrives.
        self.no_data_row = np.array([Mode.SAFE.code] + [np.nan] * (len(self.columns) - 1))
        self.max_sigma = config.largest_sigma or MAX_SIGMA_FACTOR * target.scale
        target_mask = np.array([name == target.name for name in self.sensor_names], float)
        self.sensor_weights = target_mask if target_mask.any() else np.array(description.calibration.weights)
        low, high = tables.centre[:, LEVEL] + tables.scale[:, LEVEL] * tables.level_bounds
        self.low = low - RANGE_MARGIN * (high - low)
        self.high = high + RANGE_MARGIN * (high - low)

    def extract_row(self, status: Mapping[str, Any]) -> Floats:
        """Return the values of `columns` in one asset's `status`. Raise ValueError if they are out of range."""
        row = np.array([status[name] for name in self.columns], float)
        if (
            row[0] not in range(len(Mode))
            or abs(row[ESTIMATE_INDEX] - self.target.mean) > MAX_ESTIMATE_FACTOR * self.target.scale
        ):
            raise ValueError("the status has a mode or an estimate outside this model's range")
        return row

    def read_columns(self, columns: Mapping[str, Floats]) -> ControllerInput:
        """Return the inputs from a result's `columns`, flattened over ticks and assets."""
        return self.read_rows(np.stack([columns[name].ravel() for name in self.columns], axis=-1, dtype=float))

    def read_rows(self, rows: Floats) -> ControllerInput:
        """Return the inputs from `rows` (asset, column), each as from `extract_row`."""
        mode, estimate, sigma = rows[:, :3].T
        fault = rows[:, 3::2]
        value = rows[:, 4::2]
        is_healthy = fault == 0
        position = np.full(len(rows), np.nan)
        if self.readback:
            position = np.where(is_healthy, value, np.nan)[:, self.sensor_names.index(self.readback)]
        return ControllerInput(
            estimate=estimate,
            mode=mode.astype(int),
            is_data_lost=~np.isfinite(estimate)
            | ((mode == Mode.SAFE.code) & (fault >= Fault.DROPOUT.code).any(axis=-1)),
            is_uncertain=~(sigma <= self.max_sigma),
            is_reconstructed=~is_healthy @ self.sensor_weights >= MIN_RECONSTRUCTED_WEIGHT,
            is_out_of_range=(is_healthy & ((value < self.low) | (value > self.high))).any(axis=-1),
            actuator_position=position,
        )
