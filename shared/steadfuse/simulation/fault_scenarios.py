"""The published faults and compound scenarios, scaled to any sensor and any period."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from steadfuse.enums import Fault
from steadfuse.recording import Signal
from steadfuse.simulation.fault_injection import (
    BiasFault,
    Distortion,
    DropoutFault,
    FaultInjection,
    GainFault,
    ImpulseFault,
    NoiseFault,
    StuckFault,
)
from steadfuse.timestamps import SECOND_US

Scenario = Literal[
    "bias", "gain", "stuck", "impulse", "noise", "dropout", "sequential", "simultaneous", "noisy", "intermittent"
]
SCENARIOS: tuple[Scenario, ...] = get_args(Scenario)
SINGLE_SCENARIOS: tuple[Scenario, ...] = ("bias", "gain", "stuck", "impulse")
COMPOUND_SCENARIOS: tuple[Scenario, ...] = ("sequential", "simultaneous", "noisy", "intermittent")
NOISY_SCENARIO_SCALE = 3.0  # the factor on every sensor's noise in the `noisy` scenario


class SignalMoments(NamedTuple):
    """The statistics of a sensor's healthy samples."""

    mean: float
    sigma: float
    interval_us: float

    @classmethod
    def from_signal(cls, signal: Signal) -> "SignalMoments":
        interval_us = float(np.median(np.diff(signal.time)))
        return cls(float(np.nanmean(signal.value)), float(np.nanstd(signal.value)), interval_us)


def sample_published_fault(kind: Fault, moments: SignalMoments, period_us: int, rng: np.random.Generator) -> Distortion:
    """Sample a fault of `kind` at the published size. Its rates, published for a 100 ms period, apply per tick."""
    match kind:
        case Fault.BIAS:
            slope_per_tick = rng.choice([-1, 1]) * rng.uniform(0.001, 0.005) * moments.sigma
            return BiasFault(slope_per_s=slope_per_tick * SECOND_US / period_us)
        case Fault.GAIN:
            return GainFault(rng.uniform(0.5, 0.8), moments.mean)
        case Fault.STUCK:
            return StuckFault()
        case Fault.IMPULSE:
            return ImpulseFault(min(0.2 * moments.interval_us / period_us, 0.3), 5 * moments.sigma, rng)
        case Fault.NOISE:
            return NoiseFault(1.5 * moments.sigma, rng)
        case _:
            return DropoutFault()


def plan_injections(
    scenario: Scenario,
    sensors: Sequence[str],
    time_range_us: tuple[int, int],
    moments: Mapping[str, SignalMoments],
    period_us: int,
    rng: np.random.Generator,
) -> list[FaultInjection]:
    """Return the injections of `scenario` on the first of `sensors` and, if it needs two, on the last.

    `noisy` gives only a bias. The caller must scale the noise, since only the plant knows its noise level.
    """
    first_sensor = sensors[0]
    second_sensor = sensors[-1]
    start_us, end_us = time_range_us
    faults: list[tuple[str, Fault, int, int]] = []
    match scenario:
        case "noisy":
            faults = [(first_sensor, Fault.BIAS, start_us, end_us)]
        case "sequential":
            stuck_start_us = start_us + (end_us - start_us) // 5
            stuck_end_us = min(stuck_start_us + int(rng.integers(20, 101)) * period_us, end_us)
            faults = [
                (first_sensor, Fault.BIAS, start_us, end_us),
                (second_sensor, Fault.STUCK, stuck_start_us, stuck_end_us),
            ]
        case "simultaneous":
            faults = [(first_sensor, Fault.BIAS, start_us, end_us), (second_sensor, Fault.IMPULSE, start_us, end_us)]
        case "intermittent":
            while start_us < end_us:
                stuck_us, healthy_us = (int(ticks) * period_us for ticks in rng.integers(30, 51, 2))
                faults.append((first_sensor, Fault.STUCK, start_us, min(start_us + stuck_us, end_us)))
                start_us += stuck_us + healthy_us
        case _:
            faults = [(first_sensor, Fault(scenario), start_us, end_us)]
    return [
        FaultInjection(
            name, kind, fault_start_us, fault_end_us, sample_published_fault(kind, moments[name], period_us, rng)
        )
        for name, kind, fault_start_us, fault_end_us in faults
    ]
