"""Augments healthy segments of the recording with variations that are not sensor faults."""

from typing import NamedTuple

import numpy as np

from steadfuse.recording import Floats, Ints, Recording, Signal
from steadfuse_cloud.fitting.training_data import TrainingData
from steadfuse_cloud.training.fault_sampler import sample_log_uniform
from steadfuse_edge.preprocess.frames import LEVEL, MEAN


class AugmentedSegment(NamedTuple):
    start_row: int  # index of the first tick in the recording
    signals: Recording
    noise: dict[str, Floats]  # to be added to the signals
    has_shared_noise: bool  # All sensors are noisier during one interval.
    amplitude_scale: float  # factor on the plant's recorded variation
    is_unmodified: bool


class SegmentAugmenter:
    def __init__(self, data: TrainingData) -> None:
        self.data = data
        tables = data.tables
        self.levels = np.nan_to_num((data.frames[..., LEVEL] - tables.centre[:, LEVEL]) / tables.scale[:, LEVEL])
        self.zero_offset_sigmas = (
            0.01 * np.abs(tables.centre[:, LEVEL]) * [sensor.is_oscillating for sensor in data.sensors]
        )
        # Row i is the direction in which the other sensors move when sensor i does.
        self.directions = self.levels.T @ self.levels / len(self.levels)
        self.directions *= np.abs(self.directions) > 0.3
        self.directions = np.sign(self.directions) * np.abs(self.directions) ** 0.5

    def sample_segment(self, start_row: int, tick_count: int, rng: np.random.Generator) -> AugmentedSegment:
        data = self.data
        period_us = self.data.period_us
        times_us = (data.first_tick + start_row + np.arange(tick_count)) * period_us
        signals = {name: s.slice_time(times_us[0] - period_us, times_us[-1]) for name, s in data.recording.items()}
        amplitude_scale = sample_log_uniform(rng, 0.5, 2.2) if rng.random() < 0.3 else 1.0
        excursion = (
            self._sample_excursion(tick_count, rng) if rng.random() < 0.12 else np.zeros((tick_count, len(signals)))
        )
        is_unmodified = amplitude_scale == 1 and not excursion.any()
        if not is_unmodified:
            for index, (name, signal) in enumerate(signals.items()):
                level = self.levels[start_row : start_row + tick_count, index]
                signals[name] = self._transform_signal(
                    index, signal, times_us, level, amplitude_scale, excursion[:, index]
                )
        # A healthy accelerometer's zero offset drifts slightly.
        zero_offsets = rng.normal(0, self.zero_offset_sigmas)
        noise = {
            name: np.full(len(s.time), offset) for (name, s), offset in zip(signals.items(), zero_offsets, strict=True)
        }
        if has_shared_noise := rng.random() < 0.3:
            self._add_shared_noise(noise, signals, times_us, rng)
        # An actuator has stiction, so the plant does not follow a command exactly.
        for sensor, scale in zip(data.sensors, data.tables.scale[:, LEVEL], strict=True):
            if sensor.is_input and rng.random() < 0.5:
                slip_times_us = np.sort(rng.choice(times_us, 12))
                sizes = rng.normal(0, sample_log_uniform(rng, 0.02, 0.6) * scale, len(slip_times_us) + 1)
                noise[sensor.name] += sizes[slip_times_us.searchsorted(signals[sensor.name].time)]
        # A recording is too short to contain a healthy sensor's largest outliers.
        for added_noise, noise_sigma in zip(noise.values(), data.noise_sigmas, strict=True):
            outlier_indexes = rng.integers(max(len(added_noise), 1), size=min(rng.poisson(1), len(added_noise)))
            added_noise[outlier_indexes] += rng.normal(0, 7 * noise_sigma, len(outlier_indexes))
        return AugmentedSegment(start_row, signals, noise, has_shared_noise, amplitude_scale, is_unmodified)

    def _sample_excursion(self, tick_count: int, rng: np.random.Generator) -> Floats:
        """Return offsets (tick, sensor) that move correlated sensors far out of their range, and possibly back."""
        elapsed_ticks = (
            np.arange(tick_count)[:, None] - np.sort(rng.integers(0, 3 * tick_count // 2, 2)) + tick_count // 8
        )
        onset, recovery = (1 - np.exp(-np.maximum(elapsed_ticks, 0) / sample_log_uniform(rng, 1, 40))).T
        size = rng.choice([-1, 1]) * rng.uniform(2, 10)
        return np.outer(onset - recovery, size * self.directions[rng.integers(len(self.directions))])

    def _transform_signal(
        self, index: int, signal: Signal, times_us: Ints, level: Floats, amplitude_scale: float, excursion: Floats
    ) -> Signal:
        centre = self.data.tables.centre[index]
        scale = self.data.tables.scale[index]
        deviation = signal.value - centre[MEAN]
        if self.data.sensors[index].is_oscillating:
            old_amplitude, new_amplitude = (
                np.abs(centre[LEVEL] + scale[LEVEL] * x) + 1e-9 for x in (level, amplitude_scale * level + excursion)
            )
            new_deviation = deviation * np.interp(signal.time, times_us, (new_amplitude / old_amplitude).clip(0.1, 10))
        else:
            # Rounding keeps equal readings equal once the excursion has settled.
            new_deviation = amplitude_scale * deviation + scale[MEAN] * np.interp(
                signal.time, times_us, excursion.round(3)
            )
        return Signal(signal.time, centre[MEAN] + new_deviation)

    def _add_shared_noise(
        self, added_noise: dict[str, Floats], signals: Recording, times_us: Ints, rng: np.random.Generator
    ) -> None:
        """Write noise for all sensors into `added_noise`, during one random interval."""
        start_index = rng.integers(-len(times_us) // 4, len(times_us))
        noise_scale = rng.uniform(1, 3.6)
        interval_us = times_us[np.clip([start_index, start_index + rng.integers(200, 700)], 0, len(times_us) - 1)]
        for (name, signal), noise in zip(signals.items(), self.data.noise_sigmas, strict=True):
            first, last = signal.time.searchsorted(interval_us)
            # Real noise has heavier tails than a Gaussian, and each sensor has its own envelope.
            envelope = np.interp(
                signal.time[first:last], times_us[::64], np.exp(rng.normal(0, 0.35, len(times_us[::64])))
            )
            added_noise[name][first:last] = 0.8 * noise * noise_scale * envelope * rng.standard_t(5, last - first)
