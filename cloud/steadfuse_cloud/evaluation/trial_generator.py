"""Generates trials: intervals of a healthy recording with injected faults."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steadfuse.enums import Fault
from steadfuse.recording import Floats, Recording, Signal
from steadfuse.simulation import fault_scenarios
from steadfuse.simulation.fault_injection import FaultInjection, NoiseFault, inject_faults
from steadfuse.simulation.fault_scenarios import Scenario, SignalMoments
from steadfuse_cloud.fitting.noise import estimate_sample_noise
from steadfuse_cloud.fitting.training_data import find_sampled_ticks
from steadfuse_edge.fusion.diagnosis import Diagnosis, concatenate_assets
from steadfuse_edge.model import Model
from steadfuse_edge.pipeline import Pipeline
from steadfuse_edge.preprocess.frames import LEVEL

TRIAL_TICKS = 420  # a fifth before the fault, three fifths with it, and a fifth for its flag to clear
MAX_BATCH_TOKENS = 128  # trials times sensors


class FaultTrial(NamedTuple):
    scenario: str
    first_tick: int
    faults: list[FaultInjection]
    ambient_noise: Sequence[FaultInjection] = ()  # noise on every sensor, which is not a fault

    def get_fault_rows(self, fault: FaultInjection, period_us: int) -> tuple[int, int]:
        """Return the index of the first tick with `fault`, and of the first tick after it."""
        return fault.start_us // period_us + 1 - self.first_tick, fault.end_us // period_us + 1 - self.first_tick


class TrialGenerator:
    def __init__(self, model: Model, recording: Recording, tick_range: range, rng: np.random.Generator) -> None:
        """Faults are scaled by the statistics of the whole `recording`, and injected into the ticks of `tick_range`."""
        sensors = model.description.sensors
        self.period_us = model.description.period_us
        self.recording = {sensor.name: recording[sensor.name] for sensor in sensors}
        self.trial_ticks = min(TRIAL_TICKS, len(tick_range))
        self.rng = rng
        self.pipeline = Pipeline(model)
        self.monitored_sensors = [sensor.name for sensor in sensors if not sensor.is_input]
        self.moments = {name: SignalMoments.from_signal(signal) for name, signal in self.recording.items()}
        residual_sigmas = model.tables.sigma[: len(sensors), -1] * model.tables.scale[:, LEVEL]
        self.noise_sigmas = dict(
            zip(self.recording, estimate_sample_noise(recording, sensors, self.period_us, residual_sigmas), strict=True)
        )
        # Trials start where a tick has samples, so that a pause between two files gets none.
        sampled_ticks = find_sampled_ticks(
            [max(self.recording.values(), key=lambda signal: len(signal.time))], self.period_us
        )
        sampled_ticks = sampled_ticks[(sampled_ticks >= tick_range.start) & (sampled_ticks < tick_range.stop)]
        sampled_counts = sampled_ticks.searchsorted(sampled_ticks + self.trial_ticks) - np.arange(len(sampled_ticks))
        self._start_ticks = sampled_ticks[
            (sampled_counts >= 0.8 * np.median(sampled_counts)) & (sampled_ticks + self.trial_ticks <= tick_range.stop)
        ]
        if not len(self._start_ticks):
            self._start_ticks = np.array([tick_range.start])

    def sample_interval(self) -> tuple[int, tuple[int, int]]:
        """Return a trial's first tick, and the start and end of its fault in µs."""
        first_tick = int(self.rng.choice(self._start_ticks))
        fifth_ticks = self.trial_ticks // 5
        return first_tick, (
            (first_tick + fifth_ticks - 1) * self.period_us,
            (first_tick + 4 * fifth_ticks - 1) * self.period_us,
        )

    def create_trials(self, scenario: Scenario, trial_count: int) -> list[FaultTrial]:
        """Return `trial_count` trials with faults of the published size, on each monitored sensor in turn."""
        trials = []
        for trial_index in range(trial_count):
            name = self.monitored_sensors[trial_index % len(self.monitored_sensors)]
            second_name = str(self.rng.choice([other for other in self.monitored_sensors if other != name] or [name]))
            first_tick, interval_us = self.sample_interval()
            faults = fault_scenarios.plan_injections(
                scenario, [name, second_name], interval_us, self.moments, self.period_us, self.rng
            )
            noise_factor = (fault_scenarios.NOISY_SCENARIO_SCALE**2 - 1) ** 0.5
            trial_interval_us = self._to_interval_us(first_tick, self.trial_ticks)
            ambient_noise = [
                FaultInjection(
                    sensor_name, Fault.OK, *trial_interval_us, NoiseFault(noise_factor * noise_sigma, self.rng)
                )
                for sensor_name, noise_sigma in self.noise_sigmas.items()
            ]
            trials.append(FaultTrial(scenario, first_tick, faults, ambient_noise if scenario == "noisy" else ()))
        return trials

    def build_frames(self, trials: Sequence[FaultTrial], tick_count: int) -> Floats:
        """Return the frames (tick, trial, sensor, column)."""
        first_ticks = np.array([trial.first_tick for trial in trials])
        samples = [self._build_signals(trial, tick_count) for trial in trials]
        self.pipeline.reset_state(len(trials))
        return self.pipeline.build_frames(samples, first_ticks, tick_count)

    def diagnose_frames(self, frames: Floats) -> Diagnosis:
        """Diagnose each trial of `frames` from the initial state."""
        batch_size = max(MAX_BATCH_TOKENS // frames.shape[2], 1)
        diagnoses = []
        for start in range(0, frames.shape[1], batch_size):
            batch = frames[:, start : start + batch_size]
            self.pipeline.reset_state(batch.shape[1])
            diagnoses.append(self.pipeline.diagnose_frames(batch))
        return concatenate_assets(diagnoses)

    def _to_interval_us(self, first_tick: int, tick_count: int) -> tuple[int, int]:
        return (first_tick - 1) * self.period_us, (first_tick + tick_count - 1) * self.period_us

    def _build_signals(self, trial: FaultTrial, tick_count: int) -> dict[str, Signal]:
        interval_us = self._to_interval_us(trial.first_tick, tick_count)
        injections = [*trial.ambient_noise, *trial.faults]
        return {
            name: inject_faults(name, signal.slice_time(*interval_us), injections)
            for name, signal in self.recording.items()
        }
