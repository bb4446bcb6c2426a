"""Segments of a recording, and the selection of a subset that covers every operating state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np

from steadfuse.recording import Floats, Recording, Signal
from steadfuse.stored_names import StoredDataclass

BLOCK_TICKS = 1000  # long enough for one stream of a training batch


@dataclass(frozen=True)
class Segment(StoredDataclass):
    """A range of ticks of a recording. It is stored in the metadata of `archive.parquet`."""

    signals: Recording  # valid readings of every sensor, and of the reference where it is known
    ticks: range
    generation: int = 0  # of the model that was first trained on it
    is_held_out: bool = False  # The network is not trained on this segment.
    is_new_normal: bool = False  # An operator declared this segment to be the new normal.

    STORED_NAMES: ClassVar = {"is_held_out": "held_out", "is_new_normal": "marked"}

    @property
    def sample_count(self) -> int:
        return sum(len(signal.time) for signal in self.signals.values())

    def slice_ticks(self, start: int, stop: int, period_us: int) -> "Segment":
        """Return the ticks from `start` to before `stop`, counted from this segment's first tick."""
        ticks = self.ticks[start:stop]
        signals = {
            name: signal.slice_time((ticks[0] - 1) * period_us, ticks[-1] * period_us)
            for name, signal in self.signals.items()
        }
        return replace(self, signals=signals, ticks=ticks)

    def split_blocks(self, period_us: int, block_ticks: int = BLOCK_TICKS) -> list["Segment"]:
        """Return equal parts of at least `block_ticks`, or one part if the segment is shorter."""
        edges = np.linspace(0, len(self.ticks), max(len(self.ticks) // block_ticks, 1) + 1).astype(int).tolist()
        return [self.slice_ticks(start, stop, period_us) for start, stop in pairwise(edges)]


def count_ticks(segments: Sequence[Segment]) -> int:
    return sum(len(segment.ticks) for segment in segments)


def merge_adjacent(segments: Sequence[Segment]) -> list[Segment]:
    """Merge each run of adjacent segments that agree in `is_new_normal`."""
    runs: list[list[Segment]] = []
    for segment in segments:
        if runs and (runs[-1][-1].ticks.stop, runs[-1][-1].is_new_normal) == (
            segment.ticks.start,
            segment.is_new_normal,
        ):
            runs[-1].append(segment)
        else:
            runs.append([segment])
    return [
        replace(
            run[0],
            signals={name: concatenate_signals([part.signals[name] for part in run]) for name in run[0].signals},
            ticks=range(run[0].ticks.start, run[-1].ticks.stop),
        )
        for run in runs
    ]


def concatenate_signals(signals: Sequence[Signal]) -> Signal:
    return Signal(
        np.concatenate([signal.time for signal in signals]), np.concatenate([signal.value for signal in signals])
    )


def compute_level_quantiles(levels: Floats) -> Floats:
    """Return the 2 %, 50 % and 98 % quantiles of each sensor's `levels` (tick, sensor)."""
    return np.quantile(levels, [0.02, 0.5, 0.98], axis=0).ravel()


def select_diverse(level_quantiles: Floats, costs: Sequence[float]) -> list[int]:
    """Return the ascending indexes of a subset of segments whose `costs` add up to at most 1.

    The selection alternates between an even spread over time, which keeps common states common, and the segment that is
    farthest from those selected, which keeps rare states.
    """
    segment_count = len(costs)
    if sum(costs) <= 1:
        return list(range(segment_count))
    # Multiples of the golden ratio modulo 1 are evenly spread, for any number of them.
    time_rank = (np.arange(segment_count) * (5**0.5 - 1) / 2 % 1).argsort()
    distance = np.full(segment_count, np.inf)
    selected = list[int]()
    total_cost = 0.0
    while True:
        choice = int(distance.argmax() if len(selected) % 2 else np.where(distance < 0, np.inf, time_rank).argmin())
        if selected and total_cost + costs[choice] > 1:
            return sorted(selected)
        selected.append(choice)
        total_cost += costs[choice]
        distance = np.minimum(distance, np.abs(level_quantiles - level_quantiles[choice]).max(axis=1))
        distance[choice] = -1
