"""A position in a recording, with the edge's state at that position."""

import copy
from collections.abc import Sequence

from steadfuse.recording import Floats, Recording
from steadfuse.simulation.fault_injection import FaultInjection, inject_faults
from steadfuse_edge.asset_state import State
from steadfuse_edge.model import Model
from steadfuse_edge.pipeline import Pipeline
from steadfuse_edge.preprocess.frames import NO_SAMPLES
from steadfuse_edge.stream import CHUNK_TICKS


class ReplayCursor:
    def __init__(self, model: Model, recording: Recording, tick: int) -> None:
        description = model.description
        self.signals = {name: recording.get(name, NO_SAMPLES) for name in description.sensor_names}
        self.period_us = description.period_us
        self.tick = tick
        self.pipeline = Pipeline(model)

    @property
    def state(self) -> State:
        """The fusion engine's state before `tick`."""
        return self.pipeline.fusion_state

    def copy(self) -> "ReplayCursor":
        duplicate = copy.copy(self)
        duplicate.pipeline = self.pipeline.copy()
        return duplicate

    def advance_to(self, end_tick: int) -> None:
        while self.tick < end_tick:
            frames = self._read_frames(min(end_tick - self.tick, CHUNK_TICKS), ())
            self.pipeline.diagnose_frames(frames)

    def peek_frames(self, tick_count: int, faults: Sequence[FaultInjection] = ()) -> Floats:
        """Return the next frames (tick, 1, sensor, column), with `faults` injected, without advancing."""
        return self.copy()._read_frames(tick_count, faults)

    def _read_frames(self, tick_count: int, faults: Sequence[FaultInjection]) -> Floats:
        interval_us = (self.tick - 1) * self.period_us, (self.tick + tick_count - 1) * self.period_us
        samples = {
            name: inject_faults(name, signal.slice_time(*interval_us), faults) for name, signal in self.signals.items()
        }
        frames = self.pipeline.build_frames([samples], self.tick, tick_count)
        self.tick += tick_count
        return frames
