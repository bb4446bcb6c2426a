"""Builds the life network's input: a history's recent past, in steps that lengthen with their age."""

from typing import NamedTuple

import numpy as np

from steadfuse.recording import Bools, Floats, Ints

STEP_CONTEXT_COUNT = 3  # whether the history covers the step, the unit's age, and whether it was recorded from new


class Windows(NamedTuple):
    """A batch of network inputs. The field names are the ONNX graph's input names."""

    # In a window of cycles, the two features are the level's change from the unit's baseline, and that baseline.
    readings: Floats  # (window, channel, step, feature), oldest step first
    context: Floats  # (window, step, STEP_CONTEXT_COUNT)

    def select_windows(self, selection: Ints | slice) -> "Windows":
        return Windows(self.readings[selection], self.context[selection])


class CumulativeLevels:
    """Prefix sums of levels over increasing cycles, which give the mean of any interval in constant time."""

    def __init__(self, cycles: Floats, levels: Floats) -> None:
        self.cycles = cycles
        self._sums = np.concatenate([np.zeros((1, levels.shape[1])), levels.cumsum(axis=0, dtype=float)])

    def build_windows(
        self,
        current_cycles: Floats,
        first_cycles: Floats,
        is_from_new: Bools,
        edges_cycles: Floats,
        baseline_cycles: Floats,
        max_age_cycles: float = np.inf,
    ) -> Windows:
        """Return one window for each of `current_cycles`, using only the rows from its entry in `first_cycles` on.

        `edges_cycles` (window or 1, step + 1) are the steps' bounds, in cycles before the current one, decreasing to 0.
        A unit's baseline is the mean of its first `baseline_cycles`. Its age is clipped to `max_age_cycles`.
        """
        first_rows = self.cycles.searchsorted(first_cycles)
        bounds = self.cycles.searchsorted(current_cycles[:, None] - edges_cycles, "right")
        bounds = np.maximum(bounds, first_rows[:, None])
        is_covered = bounds[:, 1:] > first_rows[:, None]
        step_means = self._compute_means(np.minimum(bounds[:, :-1], bounds[:, 1:] - 1), bounds[:, 1:])
        # Wear continues during a gap, so a step inside one is interpolated linearly between the adjacent rows.
        is_gap = is_covered & (bounds[:, :-1] == bounds[:, 1:])
        next_rows = bounds[:, 1:][is_gap]
        midpoints = (current_cycles[:, None] - (edges_cycles[:, :-1] + edges_cycles[:, 1:]) / 2)[is_gap]
        fractions = (midpoints - self.cycles[next_rows - 1]) / (self.cycles[next_rows] - self.cycles[next_rows - 1])
        step_means[is_gap] += fractions[:, None] * (self._compute_means(next_rows, next_rows + 1) - step_means[is_gap])
        baseline_ends = np.minimum(self.cycles.searchsorted(first_cycles + baseline_cycles), bounds[:, -1])
        baselines = self._compute_means(first_rows, baseline_ends)[:, None]
        readings = np.stack(np.broadcast_arrays((step_means - baselines) * is_covered[..., None], baselines), axis=-1)
        log_ages = np.log1p(np.minimum(current_cycles - first_cycles, max_age_cycles) / baseline_cycles)[:, None] - 2
        context = np.stack(np.broadcast_arrays(is_covered, log_ages, is_from_new[:, None]), axis=-1)
        return Windows(readings.swapaxes(1, 2).astype(np.float32, order="C"), context.astype(np.float32))

    def _compute_means(self, start_rows: Ints, end_rows: Ints) -> Floats:
        return (self._sums[end_rows] - self._sums[start_rows]) / (end_rows - start_rows)[..., None]


def build_unworn_readings(window: Windows) -> Floats:
    """Return the readings of `window` without wear: at the unit's baseline if that is known, else at the fleet's."""
    readings = np.zeros_like(window.readings)
    readings[..., 1] = window.readings[..., 1] * window.context[:, None, :, 2]
    return readings
