"""Build frames, which summarise each sensor's samples in one tick.

The level passes through the sensor's filters. Every other column comes from the raw samples and their times, since
smoothing removes spikes and hides a stuck value.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from steadfuse.recording import Bools, Floats, Ints, Signal
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.asset_state import State
from steadfuse_edge.preprocess.filters import apply_filters
from steadfuse_edge.preprocess.sensor_spec import SensorSpec
from steadfuse_edge.running_statistics import forward_fill

(
    LEVEL,  # the reading; NaN until the first
    TREND,  # the value at the tick's end minus its mean; for an oscillating sensor, its tone in Hz
    MEAN,
    SPREAD,
    MAX_STEP,  # the largest change from one sample to the next
    ROUGHNESS,  # the mean of those changes
    FLAT_S,  # seconds for which the value had not changed
    AGE_S,  # seconds since the newest valid sample
    FRESH,  # 1 if the columns up to FLAT_S are this tick's, 0 if they are held from an earlier one
    INVALID,  # 1 if the sensor's last sample was invalid
) = range(FRAME_COLUMN_COUNT := 10)

NO_SAMPLES = Signal(np.empty(0, np.int64), np.empty(0))
# The stored names of the times of each sensor's last valid sample, last change of value and last invalid sample.
EVENT_TIME_NAMES = ("heard", "changed", "refused")


def detect_data_loss(frames: Floats, timeouts_us: Ints) -> Bools:
    """Return which sensors in `frames` have no usable reading, given each sensor's dropout `timeouts_us`."""
    return ~(frames[..., AGE_S] <= timeouts_us / SECOND_US) | (frames[..., INVALID] > 0) | np.isnan(frames[..., LEVEL])


class TickBins:
    """Several assets' samples of one sensor, concatenated, and divided into one bin for each asset and tick."""

    def __init__(self, signals: Sequence[Signal], tick_times_us: Ints) -> None:
        sample_times_us = [signal.time for signal in signals]
        self.lengths = np.array([len(times_us) for times_us in sample_times_us])
        counts = self.lengths[:, None]
        if tick_times_us.shape[1] > 1:
            ends = [
                times_us.searchsorted(row, "right")
                for times_us, row in zip(sample_times_us, tick_times_us, strict=True)
            ]
            counts = np.diff(ends, prepend=0)
        self.has_samples = counts > 0
        self.sample_counts = counts[self.has_samples]
        self.last_indexes = self.sample_counts.cumsum() - 1
        self.first_indexes = self.last_indexes + 1 - self.sample_counts
        self.time_us = np.concatenate(sample_times_us)
        self.value = np.concatenate([signal.value for signal in signals])

    def compute_means(self, x: Floats) -> Floats:
        return np.add.reduceat(x, self.first_indexes) / self.sample_counts

    def compute_moments(self) -> tuple[Floats, Floats, Floats]:
        """Return each bin's mean, its standard deviation, and its samples minus the mean."""
        mean = self.compute_means(self.value)
        centred = self.value - mean.repeat(self.sample_counts)
        return mean, np.sqrt(self.compute_means(centred * centred)), centred


class FrameBuilder:
    def __init__(self, sensors: Sequence[SensorSpec], period_us: int) -> None:
        self.sensors = sensors
        self.period_us = period_us

    def create_state(self, asset_count: int) -> State:
        shape = (asset_count, len(self.sensors))
        state = {name: np.full(shape, np.nan) for name in ("value", *EVENT_TIME_NAMES)}
        state["held"] = np.full((*shape, FLAT_S + 1), np.nan)
        for index, sensor in enumerate(self.sensors):
            state[f"filters{index}"] = np.full(
                (asset_count, sum(step.history_length for step in sensor.filters)), np.nan
            )
            state[f"tone{index}"] = np.full((asset_count, sensor.tone.history_length if sensor.tone else 0), np.nan)
        return state

    @staticmethod
    def shift_times(state: State, step_us: int) -> None:
        """Move the timestamps in `state` by a step of the clock, so that ages and flat runs keep their lengths."""
        for name in EVENT_TIME_NAMES:
            state[name] += step_us

    def step(self, state: State, samples: Sequence[Mapping[str, Signal]], first_ticks: Ints, tick_count: int) -> Floats:
        """Return the frames (tick, asset, sensor, column) of `tick_count` ticks from `first_ticks`, and update `state`.

        None of `samples` may be later than the last tick. A sample before the first tick counts towards the first tick.
        """
        tick_times_us = (first_ticks[:, None] + np.arange(tick_count)) * self.period_us
        frames = np.zeros((tick_count, len(samples), len(self.sensors), FRAME_COLUMN_COUNT))
        event_times_us = np.full((len(EVENT_TIME_NAMES), *frames.shape[:3]), np.nan)
        for index, sensor in enumerate(self.sensors):
            signals = [asset.get(sensor.name, NO_SAMPLES) for asset in samples]
            if any(len(signal.time) for signal in signals):
                self._summarise_sensor(
                    index, state, signals, tick_times_us, frames[:, :, index], event_times_us[..., index]
                )
        for event_us, name in zip(event_times_us, EVENT_TIME_NAMES, strict=True):
            np.fmax(np.fmax.accumulate(event_us), state[name], out=event_us)
            state[name] = event_us[-1]
        received_us, changed_us, invalid_us = event_times_us
        frames[..., FLAT_S] = (received_us - changed_us) / SECOND_US
        frames[..., : FLAT_S + 1] = forward_fill(frames[..., : FLAT_S + 1], frames[..., FRESH] > 0, state["held"])
        state["held"] = frames[-1, ..., : FLAT_S + 1].copy()
        now_us = tick_times_us.T[..., None]
        frames[..., AGE_S] = (now_us - received_us) / SECOND_US
        # An invalid sample among valid ones in the same tick is only dropped.
        frames[..., INVALID] = ~np.isnan(invalid_us) & ~(received_us > invalid_us) & (frames[..., FRESH] == 0)
        return frames

    def _summarise_sensor(
        self,
        index: int,
        state: State,
        signals: list[Signal],
        tick_times_us: Ints,
        frames: Floats,
        event_times_us: Floats,
    ) -> None:
        """Fill `frames` and `event_times_us` for the sensor at `index`, from each asset's `signals`."""
        sensor = self.sensors[index]
        received_us, changed_us, invalid_us = event_times_us.swapaxes(1, 2)
        bins = TickBins(signals, tick_times_us)
        is_valid = sensor.is_valid(bins.value)
        if not is_valid.all():
            invalid_us[bins.has_samples] = np.fmax.reduceat(
                np.where(is_valid, np.nan, bins.time_us), bins.first_indexes
            )
            signals = [sensor.select_valid_samples(signal) for signal in signals]
            if not is_valid.any():
                return
            bins = TickBins(signals, tick_times_us)

        has_delivered = bins.lengths > 0
        ends = bins.lengths.cumsum()[has_delivered]
        previous = np.concatenate([bins.value[:1], bins.value[:-1]])
        previous[ends - bins.lengths[has_delivered]] = state["value"][has_delivered, index]
        state["value"][has_delivered, index] = bins.value[ends - 1]
        received_us[bins.has_samples] = bins.time_us[bins.last_indexes]
        changed_us[bins.has_samples] = np.fmax.reduceat(
            np.where(bins.value != previous, bins.time_us, np.nan), bins.first_indexes
        )

        rows = np.zeros((len(bins.sample_counts), FRAME_COLUMN_COUNT))
        steps = np.fmax(np.abs(bins.value - previous), 0)  # The first sample has no predecessor.
        rows[:, MAX_STEP] = np.maximum.reduceat(steps, bins.first_indexes)
        rows[:, ROUGHNESS] = bins.compute_means(steps)
        rows[:, MEAN], rows[:, SPREAD], centred = bins.compute_moments()
        rows[:, LEVEL] = self._compute_level(sensor, state[f"filters{index}"], signals, tick_times_us, bins, rows)
        if sensor.tone:
            phase_steps = sensor.tone.compute_phase_steps(signals, state[f"tone{index}"])
            rows[:, TREND] = np.angle(bins.compute_means(phase_steps)) * SECOND_US / (2 * np.pi * sensor.interval_us)
        elif not sensor.is_oscillating:
            # The least-squares line through n evenly spaced samples ends 6 Σ(i · centred) / (n (n + 1)) above them.
            position = np.arange(len(centred)) - bins.first_indexes.repeat(bins.sample_counts)
            rows[:, TREND] = 6 * bins.compute_means(position * centred) / (bins.sample_counts + 1)
        # Less than half a tick of samples does not show the amplitude of an oscillation.
        rows[:, FRESH] = 2 * bins.sample_counts * sensor.interval_us >= self.period_us if sensor.is_oscillating else 1
        frames.swapaxes(0, 1)[bins.has_samples] = rows

    @staticmethod
    def _compute_level(
        sensor: SensorSpec,
        history: Floats,
        signals: list[Signal],
        tick_times_us: Ints,
        raw_bins: TickBins,
        rows: Floats,
    ) -> Floats:
        if not sensor.filters and sensor.level_statistic != "last":
            return rows[:, MEAN if sensor.level_statistic == "mean" else SPREAD]
        bins = raw_bins
        if sensor.filters:
            bins = TickBins(
                [apply_filters(sensor.filters, *pair) for pair in zip(signals, history, strict=True)], tick_times_us
            )
        if sensor.level_statistic == "last":
            return bins.value[bins.last_indexes]
        return bins.compute_moments()[0 if sensor.level_statistic == "mean" else 1]
