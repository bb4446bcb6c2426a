"""Finds the injected faults that are significant to the loop, and those that were isolated."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from steadfuse.recording import Bools, Floats
from steadfuse.simulation.fault_injection import Distortion, FaultInjection
from steadfuse_cloud.verification.simulation.plants import SimulationRig
from steadfuse_edge.control.controller_input import MIN_RECONSTRUCTED_WEIGHT
from steadfuse_edge.model import Model


@dataclass
class MeasuredDistortion:
    """Apply `distortion`, and accumulate the error that it adds to the samples that still arrive."""

    distortion: Distortion
    squared_error_sum: float = 0.0
    sample_count: int = 0

    def __call__(self, elapsed_s: Floats, values: Floats) -> Floats:
        distorted = self.distortion(elapsed_s, values)
        errors = (distorted - values)[np.isfinite(distorted)]
        self.squared_error_sum += float(errors @ errors)
        self.sample_count += len(errors)
        return distorted


def instrument_faults(faults: Sequence[FaultInjection]) -> list[FaultInjection]:
    """Return copies of `faults` that measure their own size while they are injected."""
    return [replace(fault, distortion=MeasuredDistortion(fault.distortion)) for fault in faults]


def compute_error_scales(model: Model, rig: SimulationRig) -> dict[str, float]:
    """Return, for each sensor that the loop relies on, the controlled value's change per unit of its reading.

    Those sensors are the controlled one, and each with at least `MIN_RECONSTRUCTED_WEIGHT` of the estimate's usual
    weight. The scale is the ratio of the two standard deviations in the healthy recording of `rig`.
    """
    description = model.description
    assert description.target
    scales = {}
    for name, weight in zip(description.sensor_names, description.calibration.weights, strict=True):
        sensor_std = float(np.nanstd(rig.healthy_recording[name].value))
        if name == description.target.name:
            scales[name] = 1.0
        elif weight >= MIN_RECONSTRUCTED_WEIGHT and sensor_std > 0:
            scales[name] = float(np.nanstd(rig.true_value.value)) / sensor_std
    return scales


def find_significant_sensors(
    faults: Sequence[FaultInjection], scales: Mapping[str, float], max_error: float
) -> set[str]:
    """Return the sensors whose RMS error during `faults`, multiplied by their entry in `scales`, exceeded `max_error`.

    `faults` are one trial's, from `instrument_faults`, after they have been injected.
    """
    squared_error_sums: defaultdict[str, float] = defaultdict(float)
    sample_counts: defaultdict[str, int] = defaultdict(int)
    for fault in faults:
        assert isinstance(fault.distortion, MeasuredDistortion)
        squared_error_sums[fault.sensor] += fault.distortion.squared_error_sum
        sample_counts[fault.sensor] += fault.distortion.sample_count
    return {
        name
        for name, scale in scales.items()
        if sample_counts[name] and scale * np.sqrt(squared_error_sums[name] / sample_counts[name]) > max_error
    }


def find_isolated_sensors(faults: Sequence[FaultInjection], is_flagged: Bools, model: Model) -> set[str]:
    """Return the sensors for which `is_flagged` (tick, sensor) is true at some tick of one of their `faults`."""
    names = model.description.sensor_names
    period_us = model.description.period_us
    return {
        fault.sensor
        for fault in faults
        if is_flagged[fault.start_us // period_us : fault.end_us // period_us, names.index(fault.sensor)].any()
    }
