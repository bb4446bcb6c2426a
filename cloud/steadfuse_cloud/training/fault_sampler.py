"""Samples random sensor faults for training, over a far wider range than the published ones."""

import numpy as np

from steadfuse.enums import Fault
from steadfuse.simulation.fault_injection import (
    BiasFault,
    Distortion,
    DropoutFault,
    FaultInjection,
    GainFault,
    ImpulseFault,
    NoiseFault,
    SaturationFault,
    StuckFault,
)
from steadfuse.simulation.fault_scenarios import SignalMoments
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.fitting.training_data import TrainingData

FAULT_KIND_WEIGHTS = {
    Fault.BIAS: 32,
    Fault.GAIN: 24,
    Fault.STUCK: 20,
    Fault.IMPULSE: 13,
    Fault.NOISE: 6,
    Fault.DROPOUT: 5,
}
MIN_FAULT_GAP_TICKS = 60  # between two unrelated faults of one sensor


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


class FaultSampler:
    def __init__(self, data: TrainingData) -> None:
        self.period_us = data.period_us
        self.sensors = data.sensors
        self.moments = [SignalMoments.from_signal(data.recording[sensor.name]) for sensor in data.sensors]
        self.is_predictable = data.tables.is_predictable[:, -1]
        self.noise_sigmas = data.noise_sigmas
        self.monitored_indexes = [index for index, sensor in enumerate(self.sensors) if not sensor.is_input]

    def sample_faults(self, first_tick: int, tick_count: int, rng: np.random.Generator) -> list[FaultInjection]:
        """Return the faults of one stream: a dense series, and sparser ones that overlap it on other sensors."""
        injections: list[FaultInjection] = []
        is_occupied = np.zeros((len(self.sensors), tick_count), bool)
        max_gaps_ticks = [150, 600, *[600] * (len(self.sensors) // 5)][: len(self.monitored_indexes)]
        for max_gap_ticks in max_gaps_ticks:
            start = int(rng.integers(max_gap_ticks)) if rng.random() > 0.1 else 0
            while start < tick_count:
                sensor_index = int(rng.choice(self.monitored_indexes))
                kind = list(FAULT_KIND_WEIGHTS)[
                    rng.choice(
                        len(FAULT_KIND_WEIGHTS),
                        p=np.array(list(FAULT_KIND_WEIGHTS.values())) / sum(FAULT_KIND_WEIGHTS.values()),
                    )
                ]
                kind, intervals, distortions = self._sample_fault(sensor_index, kind, rng)
                end = start + intervals[-1][1] if rng.random() > 0.05 else tick_count
                intervals[-1] = (intervals[-1][0], max(end - start, intervals[-1][1]))
                if not is_occupied[sensor_index, start:end].any():
                    is_occupied[sensor_index, max(start - MIN_FAULT_GAP_TICKS, 0) : end + MIN_FAULT_GAP_TICKS] = True
                    name = self.sensors[sensor_index].name
                    origin_tick = first_tick + start - 1
                    injections += [
                        FaultInjection(
                            name,
                            kind,
                            (origin_tick + first) * self.period_us,
                            (origin_tick + last) * self.period_us,
                            distortion,
                        )
                        for (first, last), distortion in zip(intervals, distortions, strict=True)
                    ]
                start = end + int(rng.integers(20, max_gap_ticks))
        return injections

    def _sample_fault(
        self, sensor_index: int, kind: Fault, rng: np.random.Generator
    ) -> tuple[Fault, list[tuple[int, int]], list[Distortion]]:
        """Return the fault's kind, its intervals in ticks from its start, and the distortion in each interval."""
        mean, sigma, interval_us = self.moments[sensor_index]
        sensor = self.sensors[sensor_index]
        if kind in (Fault.BIAS, Fault.GAIN) and not self.is_predictable[sensor_index] and not sensor.is_oscillating:
            kind = Fault.STUCK if kind == Fault.BIAS else Fault.IMPULSE
        duration_ticks = int(rng.integers(50, 230))
        sign = rng.choice([-1, 1])
        variant = rng.random()
        distortion: Distortion
        match kind:
            case Fault.BIAS if variant < 0.7:
                distortion = BiasFault(
                    slope_per_s=sign * sample_log_uniform(rng, 0.0007, 0.012) * sigma * SECOND_US / self.period_us
                )
                duration_ticks += 60
            case Fault.BIAS:
                distortion = BiasFault(step=sign * sample_log_uniform(rng, 0.2, 10) * sigma)
            case Fault.GAIN if variant < 0.7:
                distortion = GainFault(rng.uniform(0.35, 0.87) ** (1 if variant < 0.48 else -1), mean)
            case Fault.GAIN:
                distortion = GainFault((1 + sample_log_uniform(rng, 0.04 if abs(mean) > sigma else 0.12, 0.6)) ** sign)
                # Far from zero, a small gain error is indistinguishable from an offset.
                if abs(mean) > 2 * sigma and abs(distortion.factor - 1) < 0.15:
                    kind = Fault.BIAS
            case Fault.STUCK if variant < 0.2:
                edges = np.cumsum([0, *rng.integers(20, 70, 5)]).reshape(-1, 2)
                return kind, [(int(first), int(last)) for first, last in edges], [StuckFault() for _ in edges]
            case Fault.STUCK if variant < 0.8:
                distortion = StuckFault()
                duration_ticks = int(sample_log_uniform(rng, 15, 200))
            case Fault.STUCK if variant < 0.9:
                distortion = StuckFault(mean + sign * sample_log_uniform(rng, 1, 50) * sigma)
            case Fault.STUCK:
                limit = mean + sign * rng.uniform(0, 1.5) * sigma
                distortion = SaturationFault(low=limit) if sign > 0 else SaturationFault(high=limit)
            case Fault.IMPULSE:
                impulse_fraction = min(
                    sample_log_uniform(rng, 0.06, 0.5) * interval_us / self.period_us, rng.uniform(0.2, 0.4)
                )
                distortion = ImpulseFault(impulse_fraction, sample_log_uniform(rng, 3, 10) * sigma, rng)
            case Fault.NOISE:
                noise_sigma = max(sample_log_uniform(rng, 0.3, 2) * sigma, 5 * self.noise_sigmas[sensor_index])
                distortion = NoiseFault(
                    noise_sigma, rng, rise_time_s=(variant < 0.4) * duration_ticks * self.period_us / SECOND_US
                )
            case _:
                distortion = DropoutFault()
                duration_ticks = duration_ticks // 2
        return kind, [(0, duration_ticks)], [distortion]
