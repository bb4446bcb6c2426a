"""Stores one asset's cycles since it was new, and the prediction after each."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import Field

from steadfuse.cycle_history import CycleHistory
from steadfuse.messages.codec import MsgpackPayload
from steadfuse.messages.prognosis import MAX_TREND_CYCLES, LifeTrendPoint
from steadfuse.recording import Floats
from steadfuse.stored_names import map_stored_names
from steadfuse.timestamps import MAX_TIME_US
from steadfuse_edge.prognosis.cycle_aggregation import Cycle, PartialCycle
from steadfuse_edge.prognosis.window_builders import LifeWindowSpec

RETAINED_WINDOW_COUNT = 3  # in life-model windows, since channel validation needs earlier cycles to settle


class CycleStoreSnapshot(MsgpackPayload):
    """The stored form of a `CycleStore`."""

    channels: list[str]
    cycle_numbers: list[int]
    means: bytes  # float64, as (cycle, channel)
    last_cycle_us: int = Field(ge=0, le=MAX_TIME_US)
    overhaul_us: int | None = Field(ge=0, le=MAX_TIME_US)
    is_due: bool
    trend: list[LifeTrendPoint] = Field(max_length=MAX_TREND_CYCLES)

    model_config = map_stored_names(
        cycle_numbers="numbers", last_cycle_us="ended", overhaul_us="overhauled", is_due="due"
    )


class PartialCycleSnapshot(MsgpackPayload):
    """The stored form of a `PartialCycle`."""

    sums: dict[str, tuple[float, int]]  # each channel's sum and count
    tick_count: int = Field(ge=0)
    last_running_us: int = Field(ge=0, le=MAX_TIME_US)

    model_config = map_stored_names(tick_count="ticks", last_running_us="ran_at")

    @classmethod
    def from_partial_cycle(cls, partial_cycle: PartialCycle, channels: Sequence[str]) -> Self:
        totals = zip(partial_cycle.sums.tolist(), partial_cycle.counts.tolist(), strict=True)
        sums = dict(zip(channels, totals, strict=True))
        return cls(sums=sums, tick_count=partial_cycle.tick_count, last_running_us=partial_cycle.last_running_us)

    def to_partial_cycle(self, channels: Sequence[str]) -> PartialCycle:
        sums, counts = zip(*(self.sums.get(name, (0.0, 0)) for name in channels), strict=True)
        return PartialCycle(np.array(sums), np.array(counts), self.tick_count, self.last_running_us)


class CycleStore:
    """One asset's cycle history. Channels are saved by name, so that it survives a change of either model."""

    def __init__(self, channels: Sequence[str], window_spec: LifeWindowSpec, overhaul_us: int | None = None) -> None:
        self.channels = channels
        self.window_spec = window_spec
        self.overhaul_us = overhaul_us
        self.cycle_numbers = np.zeros(0, np.int64)
        self.means = np.zeros((0, len(channels)))
        self.last_cycle_us = 0
        self.is_due = False  # whether the end of life is near
        self.trend: list[LifeTrendPoint] = []

    @property
    def cycle_count(self) -> int:
        return int(self.cycle_numbers.max(initial=0))

    def add_cycle(self, cycle: Cycle) -> None:
        self._append_cycles(np.array([self.cycle_count + 1]), cycle.means[None])
        self.last_cycle_us = cycle.end_us

    def record_prediction(self, rul: float, rul_low: float, rul_high: float) -> None:
        earlier_points = [point for point in self.trend if point.time < self.last_cycle_us]
        new_point = LifeTrendPoint(time=self.last_cycle_us, rul=rul, rul_low=rul_low, rul_high=rul_high)
        self.trend = [*earlier_points, new_point][-MAX_TREND_CYCLES:]

    def to_history(self) -> CycleHistory:
        readings = dict(zip(self.channels, self.means.T, strict=True))
        return CycleHistory(self.cycle_numbers.astype(float), readings, is_from_new=self.overhaul_us is not None)

    def create_snapshot(self) -> CycleStoreSnapshot:
        return CycleStoreSnapshot(
            channels=list(self.channels),
            cycle_numbers=self.cycle_numbers.tolist(),
            means=self.means.tobytes(),
            last_cycle_us=self.last_cycle_us,
            overhaul_us=self.overhaul_us,
            is_due=self.is_due,
            trend=self.trend,
        )

    def restore_snapshot(self, snapshot: CycleStoreSnapshot) -> None:
        """Insert the cycles of `snapshot` before any that were added meanwhile. Raise ValueError if it is damaged."""
        saved_means = np.frombuffer(snapshot.means).reshape(len(snapshot.cycle_numbers), len(snapshot.channels))
        if (np.diff(snapshot.cycle_numbers) <= 0).any():
            raise ValueError("the saved cycle numbers do not increase")
        if self.overhaul_us is not None and self.overhaul_us > (snapshot.overhaul_us or -1):
            return  # the snapshot predates the last overhaul
        new_numbers = self.cycle_numbers + max(snapshot.cycle_numbers, default=0)
        new_means = self.means
        self.cycle_numbers = np.array(snapshot.cycle_numbers, np.int64)
        saved_history = CycleHistory(self.cycle_numbers, dict(zip(snapshot.channels, saved_means.T, strict=True)))
        self.means = saved_history.to_matrix(self.channels)
        self._append_cycles(new_numbers, new_means)
        self.last_cycle_us = self.last_cycle_us or snapshot.last_cycle_us
        self.overhaul_us = snapshot.overhaul_us
        self.is_due = snapshot.is_due
        self.trend = snapshot.trend

    def _append_cycles(self, cycle_numbers: Floats, means: Floats) -> None:
        """Append cycles, and discard the middle of the history: a prediction reads only its start and its end."""
        cycle_numbers = np.concatenate([self.cycle_numbers, cycle_numbers])
        means = np.concatenate([self.means, means])
        window_cycles = self.window_spec.window_cycles
        is_recent = cycle_numbers > cycle_numbers.max(initial=0) - RETAINED_WINDOW_COUNT * window_cycles
        is_retained = (cycle_numbers <= window_cycles) | is_recent
        self.cycle_numbers = cycle_numbers[is_retained]
        self.means = means[is_retained]
