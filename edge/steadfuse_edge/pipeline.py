"""The edge's stages in one process: samples to frames, frames to a diagnosis, and the diagnosis to result columns."""

import copy
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from steadfuse.recording import Floats, Ints, Signal
from steadfuse_edge.fusion.diagnosis import Diagnosis
from steadfuse_edge.fusion.engine import FusionEngine
from steadfuse_edge.model import Model
from steadfuse_edge.monitor.severity import SeverityEstimator
from steadfuse_edge.preprocess.frames import FrameBuilder
from steadfuse_edge.result_columns import ResultColumns, build_result_columns


class Pipeline:
    """The stages of `model`, and their state for `asset_count` assets.

    `build_frames`, `diagnose_frames` and `compute_results` each advance only their own stage. So a caller may stop
    after any stage, or change the frames between two of them.
    """

    def __init__(self, model: Model, asset_count: int = 1) -> None:
        self.description = model.description
        self.frame_builder = FrameBuilder(model.description.sensors, model.description.period_us)
        self.engine = FusionEngine(model)
        self.severity_estimator = SeverityEstimator(model.description.calibration)
        self.reset_state(asset_count)

    def reset_state(self, asset_count: int = 1) -> None:
        """Replace every stage's state with the initial state of `asset_count` assets."""
        self.frame_state = self.frame_builder.create_state(asset_count)
        self.fusion_state = self.engine.create_state(asset_count)
        self.severity_state = self.severity_estimator.create_state(asset_count)

    def copy(self) -> Self:
        """Return a pipeline with the same stages and an independent copy of their state."""
        duplicate = copy.copy(self)
        duplicate.frame_state = copy.deepcopy(self.frame_state)
        duplicate.fusion_state = copy.deepcopy(self.fusion_state)
        duplicate.severity_state = copy.deepcopy(self.severity_state)
        return duplicate

    def build_frames(self, samples: Sequence[Mapping[str, Signal]], first_tick: int | Ints, tick_count: int) -> Floats:
        """Return the frames (tick, asset, sensor, column) of `tick_count` ticks from each asset's `samples`.

        `first_tick` is one tick for all assets, or one for each. No sample may be later than its asset's last tick.
        """
        return self.frame_builder.step(self.frame_state, samples, np.full(len(samples), first_tick), tick_count)

    def diagnose_frames(self, frames: Floats) -> Diagnosis:
        """Return the diagnosis of `frames`, which follow those of the previous call."""
        diagnosis, self.fusion_state = self.engine.step(self.fusion_state, frames)
        return diagnosis

    def compute_results(self, diagnosis: Diagnosis, times_us: Ints) -> ResultColumns:
        """Return the result columns of `diagnosis` at `times_us` (tick, asset), with the severity and the mode."""
        severity, self.severity_state = self.severity_estimator.step(self.severity_state, diagnosis)
        return build_result_columns(self.description, times_us, diagnosis, severity)
