"""Sensor faults that can be injected into a signal, whole or block by block."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from steadfuse.enums import Fault
from steadfuse.recording import Floats, Signal
from steadfuse.timestamps import SECOND_US


class Distortion(Protocol):
    def __call__(self, elapsed_s: Floats, values: Floats) -> Floats:
        """Return the faulty readings for `values`, `elapsed_s` after the fault's onset. NaN is a dropped sample."""


@dataclass
class BiasFault:
    step: float = 0.0
    slope_per_s: float = 0.0

    def __call__(self, elapsed_s: Floats, values: Floats) -> Floats:
        return values + self.step + self.slope_per_s * elapsed_s


@dataclass
class GainFault:
    factor: float
    pivot: float = 0.0

    def __call__(self, elapsed_s: Floats, values: Floats) -> Floats:
        return self.pivot + self.factor * (values - self.pivot)


@dataclass
class StuckFault:
    value: float | None = None  # None: the reading at the fault's onset

    def __call__(self, elapsed_s: Floats, values: Floats) -> Floats:
        if self.value is None:
            self.value = float(values[0])
        return np.full_like(values, self.value)


@dataclass
class SaturationFault:
    low: float = -np.inf
    high: float = np.inf

    def __call__(self, elapsed_s: Floats, values: Floats) -> Floats:
        return np.clip(values, self.low, self.high)


@dataclass
class ImpulseFault:
    sample_fraction: float  # of the samples
    sigma: float
    rng: np.random.Generator = field(repr=False)

    def __call__(self, elapsed_s: Floats, values: Floats) -> Floats:
        is_spike = self.rng.random(len(values)) < self.sample_fraction
        spiked = values.copy()
        spiked[is_spike] += self.rng.normal(0, self.sigma, np.count_nonzero(is_spike))
        return spiked


@dataclass
class NoiseFault:
    sigma: float
    rng: np.random.Generator = field(repr=False)
    rise_time_s: float = 0.0

    def __call__(self, elapsed_s: Floats, values: Floats) -> Floats:
        ramp_fraction = np.minimum(elapsed_s / self.rise_time_s, 1) if self.rise_time_s else 1.0
        return values + self.sigma * ramp_fraction * self.rng.standard_normal(len(values))


class DropoutFault:
    def __call__(self, elapsed_s: Floats, values: Floats) -> Floats:
        return np.full_like(values, np.nan)


@dataclass
class FaultInjection:
    """A distortion of one sensor's samples later than `start_us`, up to and including `end_us`."""

    sensor: str
    kind: Fault
    start_us: int
    end_us: int
    distortion: Distortion


def inject_faults(sensor: str, signal: Signal, injections: Iterable[FaultInjection]) -> Signal:
    """Return `signal` with those of `injections` applied that target `sensor`."""
    time_us = signal.time
    value = signal.value
    for injection in injections:
        if injection.sensor != sensor:
            continue
        start_index, end_index = np.searchsorted(time_us, [injection.start_us, injection.end_us], side="right")
        if start_index == end_index:
            continue
        distorted = injection.distortion(
            (time_us[start_index:end_index] - injection.start_us) / SECOND_US, value[start_index:end_index]
        )
        is_delivered = ~np.isnan(distorted)
        value = np.concatenate([value[:start_index], distorted[is_delivered], value[end_index:]])
        if not is_delivered.all():
            time_us = np.concatenate(
                [time_us[:start_index], time_us[start_index:end_index][is_delivered], time_us[end_index:]]
            )
    return Signal(time_us, value, signal.unit)
