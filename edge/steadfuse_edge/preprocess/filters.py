"""Causal filter steps. Each keeps a history of fixed length, so chunking never changes its output."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from steadfuse.recording import Floats, Signal
from steadfuse.stored_names import map_stored_names
from steadfuse.validation import StrictModel


def prepend_history(history: Floats, values: Floats) -> Floats:
    """Return `history` followed by `values`, and update `history` in place. A NaN history repeats the first value."""
    if len(history) and math.isnan(history[0]):
        history[:] = values[0]
    extended = np.concatenate([history, values])
    history[:] = extended[len(values) :]
    return extended


class AffineFilter(StrictModel):
    """A calibration offset, or a z-score."""

    step: Literal["affine"] = "affine"
    offset: float
    factor: float = 1.0

    @property
    def history_length(self) -> int:
        return 0

    def filter_signal(self, signal: Signal, history: Floats) -> Signal:
        return Signal(signal.time, (signal.value + self.offset) * self.factor)


class FirFilter(StrictModel):
    """A linear filter, given by its impulse response."""

    step: Literal["convolve"] = "convolve"
    taps: tuple[float, ...] = Field(min_length=1)

    @property
    def history_length(self) -> int:
        return len(self.taps) - 1

    @cached_property
    def kernel(self) -> Floats:
        return np.array(self.taps[::-1])

    def filter_signal(self, signal: Signal, history: Floats) -> Signal:
        return Signal(signal.time, np.correlate(prepend_history(history, signal.value), self.kernel))


class RollingFilter(StrictModel):
    """The median or the standard deviation of the newest samples."""

    step: Literal["median", "std"]
    sample_count: int = Field(ge=2)

    model_config = map_stored_names(sample_count="samples")

    @property
    def history_length(self) -> int:
        return self.sample_count - 1

    def filter_signal(self, signal: Signal, history: Floats) -> Signal:
        windows = sliding_window_view(prepend_history(history, signal.value), self.sample_count)
        statistic = np.median if self.step == "median" else np.std
        # Both functions copy their input, so a long signal is processed in chunks.
        chunks = [statistic(windows[start : start + 4096], axis=1) for start in range(0, len(windows), 4096)]
        return Signal(signal.time, np.concatenate(chunks))


class GapFiller(StrictModel):
    """A cubic spline across lost samples. The filled samples get the time of the sample that ends the gap."""

    step: Literal["fill"] = "fill"
    interval_us: int = Field(gt=0)
    max_gap_samples: int = Field(gt=0)

    model_config = map_stored_names(interval_us="interval", max_gap_samples="longest")

    @property
    def history_length(self) -> int:
        return 4  # two times and two values

    def filter_signal(self, signal: Signal, history: Floats) -> Signal:
        times_us = prepend_history(history[:2], signal.time.astype(float))
        values = prepend_history(history[2:], signal.value)
        intervals_us = np.diff(times_us)
        deltas = np.diff(values)
        step_counts = np.rint(intervals_us[1:] / self.interval_us).astype(int)
        step_counts = np.where((step_counts > 1) & (step_counts <= self.max_gap_samples + 1), step_counts, 1)
        gap_index = np.repeat(np.arange(len(step_counts)), step_counts)
        fraction = (np.arange(len(gap_index)) - (np.cumsum(step_counts) - step_counts)[gap_index] + 1) / step_counts[
            gap_index
        ]
        # Hermite form: the spline starts with the previous slope, and ends with the slope of the chord.
        overshoot = (deltas[:-1] * intervals_us[1:] / np.maximum(intervals_us[:-1], 1) - deltas[1:])[gap_index]
        filled = (
            values[2:][gap_index] - (1 - fraction) * deltas[1:][gap_index] + overshoot * fraction * (1 - fraction) ** 2
        )
        return Signal(signal.time[gap_index], filled)


FilterStep = Annotated[AffineFilter | FirFilter | RollingFilter | GapFiller, Field(discriminator="step")]


def apply_filters(steps: Sequence[FilterStep], signal: Signal, history: Floats) -> Signal:
    """Return `signal` filtered by `steps`, and update `history` in place for the next call."""
    if len(signal.time):
        for step in steps:
            signal = step.filter_signal(signal, history[: step.history_length])
            history = history[step.history_length :]
    return signal


class ToneTracker(StrictModel):
    """Track the strongest spectral line of a vibration, whose frequency follows the machine's speed."""

    cycles_per_sample: float = Field(gt=0, lt=0.5)

    @property
    def history_length(self) -> int:
        return len(self.kernels[0])

    @cached_property
    def kernels(self) -> tuple[Floats, Floats]:
        """The real and the imaginary part of the demodulation kernel."""
        # Three cycles under a Hann window put the mean and the second harmonic outside the main lobe.
        length = round(3 / self.cycles_per_sample)
        kernel = np.hanning(length + 2)[1:-1] * np.exp(2j * np.pi * self.cycles_per_sample * np.arange(length))
        return kernel.real[::-1].copy(), kernel.imag[::-1].copy()

    def compute_phase_steps(self, signals: Sequence[Signal], histories: Floats) -> Floats:
        """Return, for each sample of the concatenated `signals`, a complex number whose angle is its phase advance."""
        pairs = zip(signals, histories, strict=True)
        extended = [prepend_history(history, signal.value) for signal, history in pairs if len(signal.value)]
        components = [[np.correlate(values, kernel) for values in extended] for kernel in self.kernels]
        # Each signal's demodulated series begins one sample before the signal.
        ends = np.cumsum([len(demodulated) for demodulated in components[0]])
        demodulated = np.empty(ends[-1], complex)
        is_same_signal = np.ones(ends[-1] - 1, bool)
        demodulated.real, demodulated.imag = map(np.concatenate, components)
        is_same_signal[ends[:-1] - 1] = False
        return (demodulated[1:] * demodulated[:-1].conj())[is_same_signal]
