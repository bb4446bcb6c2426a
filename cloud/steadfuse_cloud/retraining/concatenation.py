"""Concatenates segments into one recording, and diagnoses it with a model."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from steadfuse.recording import Bools, Floats, Ints, Recording, Signal
from steadfuse.timestamps import to_tick
from steadfuse_cloud.fitting.training_data import MAX_PAUSE_TICKS, SETTLING_TICKS, sample_latest_values
from steadfuse_cloud.retraining.segments import Segment, concatenate_signals
from steadfuse_edge.fusion.regression_bank import (
    RegressionTables,
    compute_terms,
    create_steady_lags,
    standardise_frames,
)
from steadfuse_edge.model import Model
from steadfuse_edge.pipeline import Pipeline
from steadfuse_edge.preprocess.frames import FRESH, LEVEL, NO_SAMPLES, FrameBuilder, detect_data_loss

FIRST_TICK = 1
CHUNK_TICKS = 4096
ProgressCallback = Callable[[float], None]


class SegmentDiagnosis(NamedTuple):
    fault: Ints  # (tick, sensor)
    is_anomalous: Bools  # (tick)
    estimate: Floats  # (tick)


class SegmentConcatenation:
    """Segments in sequence, with a pause between those that were not adjacent.

    The arrays are (tick, sensor, …), standardised by the model's tables. A run is a sequence of adjacent segments.
    """

    def __init__(self, segments: Sequence[Segment], model: Model) -> None:
        self.segments = segments
        self.description = model.description
        self.tables = model.tables
        self.period_us = model.description.period_us
        sensors = model.description.sensors
        self.dropout_timeouts_us = np.array([sensor.dropout_timeout_us for sensor in sensors])
        pause_ticks = min(to_tick(int(self.dropout_timeouts_us.max()), self.period_us) + 2, MAX_PAUSE_TICKS)
        self.segment_rows = list[slice]()
        self._run_starts = [0]
        self.tick_count = 0
        for previous, segment in zip([segments[0], *segments], segments, strict=False):
            if self.tick_count and previous.ticks.stop != segment.ticks.start:
                self.tick_count += pause_ticks
                self._run_starts.append(self.tick_count)
            self.segment_rows.append(slice(self.tick_count, self.tick_count + len(segment.ticks)))
            self.tick_count += len(segment.ticks)
        self.runs = [
            slice(*edges) for edges in zip(self._run_starts, [*self._run_starts[1:], self.tick_count], strict=True)
        ]
        self._tick_shifts = [
            FIRST_TICK + rows.start - segment.ticks.start
            for rows, segment in zip(self.segment_rows, segments, strict=True)
        ]
        self.readings: Recording = {sensor.name: self._concatenate_signal(sensor.name) for sensor in sensors}
        self.frames = np.concatenate([self._build_frames(run) for run in self.runs])
        self.is_in_segment = self.expand_to_ticks([True] * len(segments))
        self.is_new_normal = self.expand_to_ticks([segment.is_new_normal for segment in segments])
        # This is each tick's number in its original recording.
        self.source_ticks = np.arange(self.tick_count) + self.expand_to_ticks(
            [FIRST_TICK - shift for shift in self._tick_shifts]
        )
        self.is_settled = self.is_in_segment.copy()
        for run in self.runs:
            self.is_settled[run][: min(SETTLING_TICKS, self.is_in_segment[run].sum() // 2)] = False
        self.is_present = ~detect_data_loss(self.frames, self.dropout_timeouts_us) & self.is_settled[:, None]

    def expand_to_ticks(self, values: Sequence[object]) -> Floats:
        """Return each segment's entry of `values` at each of its ticks, and 0 in the pauses."""
        expanded = np.zeros(self.tick_count, np.array(values).dtype)
        for rows, value in zip(self.segment_rows, values, strict=True):
            expanded[rows] = value
        return expanded

    @cached_property
    def terms(self) -> Floats:
        standardised = standardise_frames(self.frames, self.tables.centre, self.tables.scale)
        return np.concatenate(
            [
                compute_terms(standardised[run, None], create_steady_lags(standardised[run][:1]))[0][:, 0]
                for run in self.runs
            ]
        )

    @cached_property
    def level(self) -> Floats:
        """The standardised levels; NaN where a sensor has no new sample."""
        return np.where(self.is_present & (self.frames[..., FRESH] > 0), self.terms[..., LEVEL], np.nan)

    @cached_property
    def truth(self) -> Floats:
        """The estimate's standardised target (tick); NaN where unknown."""
        target = self.description.target
        names = self.description.sensor_names
        if target and target.name in names:
            return self.level[:, names.index(target.name)]
        if not target or not len((reference := self._concatenate_signal(target.name)).time):
            return np.full(self.tick_count, np.nan)
        reference_values = sample_latest_values(
            reference, (FIRST_TICK + np.arange(self.tick_count)) * self.period_us, self.period_us
        )
        return np.where(self.is_settled, (reference_values - target.mean) / target.scale, np.nan)

    def find_out_of_range(self, tables: RegressionTables, rows: Ints | slice = slice(None)) -> Bools:
        """Return whether each level in `rows` lies outside `tables.level_bounds`."""
        level = self.terms[rows, :, LEVEL]
        return level != level.clip(*tables.level_bounds)

    def diagnose_segments(self, model: Model, progress: ProgressCallback = lambda _: None) -> SegmentDiagnosis:
        """Diagnose each run with a new engine state, as after a restart of the edge."""
        pipeline = Pipeline(model)
        parts = []
        for run in self.runs:
            pipeline.reset_state()
            frames = self.frames[run, None]
            for start in range(0, len(frames), CHUNK_TICKS):
                diagnosis = pipeline.diagnose_frames(frames[start : start + CHUNK_TICKS])
                parts.append(
                    (
                        diagnosis.fault[:, 0].astype(np.int8),
                        diagnosis.anomaly_score[:, 0].max(axis=1) >= 1,
                        diagnosis.estimate[:, 0],
                    )
                )
                progress((run.start + start) / self.tick_count)
        return SegmentDiagnosis(*map(np.concatenate, zip(*parts, strict=True)))

    def _concatenate_signal(self, name: str) -> Signal:
        signals = [segment.signals.get(name, NO_SAMPLES) for segment in self.segments]
        return concatenate_signals(
            [
                Signal(signal.time + shift_ticks * self.period_us, signal.value)
                for signal, shift_ticks in zip(signals, self._tick_shifts, strict=True)
            ]
        )

    def _build_frames(self, run: slice) -> Floats:
        frame_builder = FrameBuilder(self.description.sensors, self.period_us)
        first_tick = FIRST_TICK + run.start
        state = frame_builder.create_state(1)
        parts = []
        for tick in range(first_tick, FIRST_TICK + run.stop, CHUNK_TICKS):
            tick_count = min(CHUNK_TICKS, FIRST_TICK + run.stop - tick)
            interval_us = (tick - 1) * self.period_us, (tick + tick_count - 1) * self.period_us
            samples = {name: signal.slice_time(*interval_us) for name, signal in self.readings.items()}
            parts.append(frame_builder.step(state, [samples], np.array([tick]), tick_count)[:, 0])
        return np.concatenate(parts)
