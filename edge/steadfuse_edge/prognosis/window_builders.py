"""Converts a history of cycles, or of vibration samples, to the network's windows."""

from collections import deque
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from steadfuse.cycle_history import CycleHistory
from steadfuse.recording import Bools, Floats, Ints
from steadfuse.stored_names import StoredDataclass, map_stored_names
from steadfuse.validation import StrictModel
from steadfuse_edge.prognosis.channel_validation import ValidationStage, find_usable_rows, validate_channels
from steadfuse_edge.prognosis.cycle_windows import STEP_CONTEXT_COUNT, CumulativeLevels, Windows, build_unworn_readings
from steadfuse_edge.prognosis.degradation_filter import DegradationModel
from steadfuse_edge.prognosis.operating_conditions import MAX_LEVEL, OperatingConditions
from steadfuse_edge.prognosis.spectrograms import SPECTROGRAM_STEP_COUNT, compute_spectrograms


class LifeWindowSpec(StrictModel):
    """The windows of a life model. Every field is in cycles."""

    cap_cycles: float  # a longer remaining life is clipped to this
    horizon_cycles: float  # a unit with a shorter remaining life counts as faulty
    step_edges_cycles: tuple[float, ...]  # the bounds of the window's steps, before the current cycle
    baseline_cycles: float  # the length of a unit's healthy baseline
    max_new_cycle: float  # a history that begins at or before this cycle is of a new machine
    max_age_cycles: (
        float  # the longest training history; at a greater age, the network would reduce the life by age alone
    )

    model_config = map_stored_names(
        cap_cycles="cap",
        horizon_cycles="horizon",
        step_edges_cycles="edges",
        baseline_cycles="start",
        max_new_cycle="new_until",
        max_age_cycles="longest",
    )

    @property
    def window_cycles(self) -> float:
        """The window's length. Only the first `baseline_cycles` and last `window_cycles` of a history are read."""
        return self.step_edges_cycles[0]

    def is_from_new(self, history: CycleHistory) -> bool:
        return bool(history.cycles[0] <= self.max_new_cycle) if history.is_from_new is None else history.is_from_new


class VibrationWindowSpec(StrictModel):
    window_samples: int
    sample_rate_hz: float | None  # faster recordings are resampled to this rate

    model_config = map_stored_names(window_samples="window", sample_rate_hz="rate")


class HistoryWindows(NamedTuple):
    rows: Ints  # the rows of the history at which a window ends
    windows: Windows
    is_reconstructed: Bools  # (row, channel): missing or untrusted in that row, and predicted from the other channels


@dataclass(frozen=True)
class CycleWindowBuilder:
    spec: LifeWindowSpec
    settings: tuple[str, ...]
    channels: tuple[str, ...]
    tables: OperatingConditions
    degradation_model: DegradationModel | None = None  # if None, every reading is trusted

    def compute_levels(self, history: CycleHistory) -> tuple[Ints, Floats]:
        """Return the usable rows of `history`, and their levels."""
        levels = self.tables.compute_levels(history.to_matrix(self.settings), history.to_matrix(self.channels))
        rows = np.flatnonzero(~np.isnan(levels[:, 0]))
        return rows, levels[rows]

    def compute_residuals(self, history: CycleHistory) -> tuple[Ints, Floats, Floats]:
        """Return the usable rows of `history`, their readings, and their levels without imputation."""
        readings = history.to_matrix(self.channels)
        residuals = self.tables.compute_residuals(history.to_matrix(self.settings), readings)
        rows = np.flatnonzero(~np.isnan(residuals).all(axis=1))
        return rows, readings[rows], residuals[rows]

    def build_windows(self, history: CycleHistory, is_last_only: bool = False) -> HistoryWindows:
        """Return a window for each usable row of `history`, or only for the last one if `is_last_only`."""
        if self.degradation_model:
            rows, readings, levels = self.compute_residuals(history)
            is_usable = find_usable_rows(self.degradation_model, readings, levels)
            rows = rows[is_usable]
            stages = validate_channels(self.degradation_model, readings[is_usable], levels[is_usable])
        else:
            rows, levels = self.compute_levels(history)
            stages = iter([ValidationStage(0, levels, np.isnan(history.to_matrix(self.channels)[rows]))])
        cycles = np.asarray(history.cycles, float)[rows]
        spec = self.spec
        has_new_start = len(rows) > 0 and spec.is_from_new(history)
        stage_arrays = []
        for stage in deque(stages, maxlen=1) if is_last_only else stages:
            stage_cycles = cycles[: len(stage.levels)]
            current_cycles = stage_cycles[-1:] if is_last_only else stage_cycles[stage.first_row :]
            first_cycles = cycles[:1].repeat(len(current_cycles))
            # A unit whose first cycles are unusable does not count as recorded from new.
            is_from_new = (first_cycles - history.cycles[:1] < spec.baseline_cycles) & has_new_start
            windows = CumulativeLevels(stage_cycles, stage.levels).build_windows(
                current_cycles,
                first_cycles,
                is_from_new,
                np.array([spec.step_edges_cycles]),
                np.array(spec.baseline_cycles),
                spec.max_age_cycles,
            )
            stage_arrays.append((*windows, stage.is_reconstructed[len(stage.is_reconstructed) - len(current_cycles) :]))
        readings, context, is_reconstructed = map(np.concatenate, zip(*stage_arrays, strict=True))
        return HistoryWindows(rows[len(rows) - len(is_reconstructed) :], Windows(readings, context), is_reconstructed)

    def build_reference(self, window: Windows) -> Floats:
        return build_unworn_readings(window)


@dataclass(frozen=True)
class BandStatistics(StoredDataclass):
    """Statistics of the log power in training, each (channel, 1, band)."""

    centres: Floats
    scales: Floats
    healthy_spectrum: Floats  # the healthy class's mean, standardised by `centres` and `scales`

    STORED_NAMES: ClassVar = {"healthy_spectrum": "healthy"}


@dataclass(frozen=True)
class VibrationWindowBuilder:
    spec: VibrationWindowSpec
    channels: tuple[str, ...]
    tables: BandStatistics

    def build_windows(self, history: CycleHistory, is_last_only: bool = False) -> HistoryWindows:
        rows, power = compute_spectrograms(
            history.to_matrix(self.channels), self.spec.window_samples, self.spec.sample_rate_hz, history.sample_rate_hz
        )
        readings = ((power - self.tables.centres) / self.tables.scales).clip(-MAX_LEVEL, MAX_LEVEL)
        context = np.zeros((len(rows), SPECTROGRAM_STEP_COUNT, STEP_CONTEXT_COUNT), np.float32)
        windows = Windows(readings.astype(np.float32), context)
        is_reconstructed = np.zeros(readings.shape[:2], bool)
        selection = slice(-1 if is_last_only else 0, None)
        return HistoryWindows(rows[selection], windows.select_windows(selection), is_reconstructed[selection])

    def build_reference(self, window: Windows) -> Floats:
        return np.broadcast_to(self.tables.healthy_spectrum, window.readings.shape).astype(np.float32)


WindowBuilder = CycleWindowBuilder | VibrationWindowBuilder
