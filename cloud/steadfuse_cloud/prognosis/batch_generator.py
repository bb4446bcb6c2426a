"""The datasets of training windows. Histories are few, so each window is augmented in ways that preserve its label."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from steadfuse.cycle_history import CycleHistory
from steadfuse.recording import Floats, Ints
from steadfuse_cloud.prognosis.losses import HeadTargets
from steadfuse_edge.prognosis.cycle_windows import CumulativeLevels, Windows
from steadfuse_edge.prognosis.window_builders import CycleWindowBuilder


class AugmentationSettings(NamedTuple):
    log_speed_sigma: float = 0.15  # the standard deviation of the log of the speed at which a life is replayed
    late_start_fraction: float = 0.08  # the fraction of windows whose history is truncated to begin in mid-life
    baseline_noise: float = 0.4  # the standard deviation of the noise added to a unit's baseline level
    noise_scale: float = 1.0  # the noise added to each step, as a multiple of the channel's own noise


class WindowDataset(Protocol):
    """Windows that are addressed by index."""

    units: Ints  # each window's unit
    targets: HeadTargets
    sampling_weights: Floats  # each window's relative probability of being sampled

    def get_windows(self, indexes: Ints) -> Windows: ...

    def sample_augmented(self, indexes: Ints, rng: np.random.Generator) -> tuple[Windows, HeadTargets]: ...


def compute_remaining_cycles(history: CycleHistory, cap_cycles: float) -> Floats:
    """Return the remaining life after each row of `history`.

    For a unit that has not failed, the result is infinite where at least `cap_cycles` follow, and NaN elsewhere.
    """
    if history.remaining_cycles is not None:
        return history.remaining_cycles
    remaining_cycles = history.cycles[-1] - history.cycles
    return remaining_cycles if history.has_failed else np.where(remaining_cycles >= cap_cycles, np.inf, np.nan)


def encode_class_labels(history: CycleHistory, rows: Ints, classes: Sequence[str]) -> Floats:
    """Return the index in `classes` of each of `rows`, or NaN for a row without such a label."""
    if history.labels is None:
        return np.full(len(rows), np.nan)
    class_indexes = {name: index for index, name in enumerate(classes)}
    return np.array([class_indexes.get(history.labels[row], np.nan) for row in rows], float)


class CycleDataset:
    """One window for each usable cycle. The units occupy disjoint intervals of one shared cycle axis."""

    def __init__(
        self,
        window_builder: CycleWindowBuilder,
        histories: Sequence[CycleHistory],
        classes: Sequence[str],
        augmentation: AugmentationSettings,
    ) -> None:
        spec = window_builder.spec
        self._spec = spec
        self._augmentation = augmentation
        unit_rows, unit_levels = zip(*map(window_builder.compute_levels, histories), strict=True)
        history_rows = list(zip(histories, unit_rows, strict=True))
        self.units = np.repeat(np.arange(len(history_rows)), list(map(len, unit_rows)))
        self.ages = np.concatenate([history.cycles[rows] - history.cycles[rows[:1]] for history, rows in history_rows])
        self.levels = np.concatenate(unit_levels)
        self._first_cycles = self.units * (np.ceil(self.ages.max()) + 1)
        self._cumulative_levels = CumulativeLevels(self._first_cycles + self.ages, self.levels)
        self._is_from_new = np.array([spec.is_from_new(history) for history in histories])[self.units]
        self.remaining_cycles = np.concatenate(
            [compute_remaining_cycles(history, spec.cap_cycles)[rows] for history, rows in history_rows]
        )
        self._labels = np.concatenate([encode_class_labels(history, rows, classes) for history, rows in history_rows])
        self.targets = self._build_targets(self.remaining_cycles, self._labels)
        self.sampling_weights = np.ones(len(self.units))
        self._edges_cycles = np.array([spec.step_edges_cycles])
        is_same_unit = np.diff(self.units) == 0
        rows_per_step = (-np.diff(self._edges_cycles[0]) / np.median(np.diff(self.ages)[is_same_unit])).clip(min=1)
        difference_sigmas = np.diff(self.levels, axis=0)[is_same_unit].std(axis=0)
        self._noise_sigmas = difference_sigmas[:, None] / np.sqrt(2 * rows_per_step)

    def get_windows(self, indexes: Ints) -> Windows:
        return self._cumulative_levels.build_windows(
            self._cumulative_levels.cycles[indexes],
            self._first_cycles[indexes],
            self._is_from_new[indexes],
            self._edges_cycles,
            np.array(self._spec.baseline_cycles),
        )

    def sample_augmented(self, indexes: Ints, rng: np.random.Generator) -> tuple[Windows, HeadTargets]:
        """Return the windows at `indexes` with a random speed, start and noise, and the matching targets."""
        window_count = len(indexes)
        augmentation = self._augmentation
        cycles = self._cumulative_levels.cycles
        speeds = np.exp(augmentation.log_speed_sigma * rng.standard_normal(window_count))
        has_late_start = rng.random(window_count) < augmentation.late_start_fraction
        skipped_cycles = has_late_start * rng.random(window_count) * self.ages[indexes]
        windows = self._cumulative_levels.build_windows(
            cycles[indexes],
            cycles[cycles.searchsorted(self._first_cycles[indexes] + skipped_cycles)],
            self._is_from_new[indexes] & ~has_late_start,
            self._edges_cycles * speeds[:, None],
            self._spec.baseline_cycles * speeds,
        )
        wear = windows.readings[..., 0]
        baselines = windows.readings[..., 1]
        noise = augmentation.noise_scale * self._noise_sigmas * rng.standard_normal(wear.shape, np.float32)
        wear += noise * windows.context[:, None, :, 0]
        baselines += augmentation.baseline_noise * rng.standard_normal((*baselines.shape[:2], 1))
        return windows, self._build_targets(self.remaining_cycles[indexes] / speeds, self._labels[indexes])

    def _build_targets(self, remaining_cycles: Floats, labels: Floats) -> HeadTargets:
        fault = np.where(np.isnan(remaining_cycles), np.nan, remaining_cycles < self._spec.horizon_cycles)
        return HeadTargets(np.minimum(remaining_cycles / self._spec.cap_cycles, 1), fault, labels)


class VibrationDataset:
    """Vibration windows, weighted so that every class is sampled equally often."""

    def __init__(self, windows: Windows, units: Ints, labels: Floats, healthy_label: int | None) -> None:
        self._windows = windows
        self.units = units
        unknown = np.full(len(units), np.nan)
        fault = unknown if healthy_label is None else np.where(np.isnan(labels), np.nan, labels != healthy_label)
        self.targets = HeadTargets(unknown, fault, labels)
        _, label_indexes, label_counts = np.unique(labels, return_inverse=True, return_counts=True)
        self.sampling_weights = 1 / label_counts[label_indexes]

    def get_windows(self, indexes: Ints) -> Windows:
        return self._windows.select_windows(indexes)

    def sample_augmented(self, indexes: Ints, rng: np.random.Generator) -> tuple[Windows, HeadTargets]:
        """Return the windows at `indexes` with a random gain for each channel and band, as under another load."""
        readings, context = self.get_windows(indexes)
        window_count, channel_count, _, band_count = readings.shape
        channel_shifts = 0.2 * rng.standard_normal((window_count, channel_count, 1, 1))
        band_shifts = 0.2 * rng.standard_normal((window_count, channel_count, 1, band_count))
        windows = Windows(readings + (channel_shifts + band_shifts).astype(np.float32), context)
        return windows, HeadTargets(*(target[indexes] for target in self.targets))
