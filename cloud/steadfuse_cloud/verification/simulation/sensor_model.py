"""Simulates a user's own sensors on the configured plant model.

Each sensor's level in a healthy recording is split into the part that the plant's value explains, and a residual. The
simulation replays the residual sample by sample, and adds the part that the simulated value explains. Each sensor
therefore keeps its own sample rate, noise and lag.
"""

import math

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter

from steadfuse.errors import SteadfuseError
from steadfuse.recording import Floats, Recording, Signal
from steadfuse_cloud.fitting.filter_design import estimate_noise_floor
from steadfuse_cloud.verification.simulation.feedback import build_healthy_frames
from steadfuse_cloud.verification.simulation.plants import LinearPlantBatch, PlantBatch
from steadfuse_edge import replay
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import FRESH, LEVEL, TREND
from steadfuse_edge.preprocess.sensor_spec import SensorSpec

LAG_DECAYS = np.exp(-1 / np.array([1e-3, 1, 3, 10, 30, 100]))  # per tick, of each moving average of the value
MIN_RECORDING_TICKS = 600
MIN_SENSOR_READINGS = 20
MAX_FIT_SAMPLES = 200_000


class RecordedSensorRig:
    name = "the plant model, with the recording's sensors"

    def __init__(self, parameters: ControllerParameters, model: Model, recording: Recording) -> None:
        description = model.description
        assert description.target
        self.parameters = parameters
        self.target = description.target
        self.period_us = description.period_us
        self.healthy_recording: Recording = {
            sensor.name: _select_healthy_signal(sensor, recording) for sensor in description.sensors
        }
        self.times_us, frames = build_healthy_frames(model, self.healthy_recording)
        if len(frames) < MIN_RECORDING_TICKS:
            raise SteadfuseError(f"the healthy recording has {len(frames)} ticks; trials need {MIN_RECORDING_TICKS}")
        self.true_value = Signal(self.times_us, self._estimate_true_value(model, recording))
        value = self.standardise_value(self.true_value.value)
        self.value_range = value.min(), value.max()
        moving_averages = [value[0] + lfilter([1 - decay], [1, -decay], value - value[0]) for decay in LAG_DECAYS]
        regressors = self.build_regressors(np.stack(moving_averages, axis=-1))
        self.sensor_models = {
            sensor.name: SensorModel(
                sensor, self.healthy_recording[sensor.name], self.times_us, frames[:, index], regressors
            )
            for index, sensor in enumerate(description.sensors)
        }

    def _estimate_true_value(self, model: Model, recording: Recording) -> Floats:
        """Return the reference if `recording` has it for at least half of the ticks, and else the smoothed estimate."""
        reference_times_us, reference, _ = recording.get(self.target.name, Signal(np.empty(0), np.empty(0)))
        has_reference = np.isfinite(reference)
        if self.target.name not in self.healthy_recording and has_reference.sum() >= len(self.times_us) / 2:
            return np.interp(self.times_us, reference_times_us[has_reference], reference[has_reference])
        estimate = replay(model, self.healthy_recording)["estimate"]
        has_estimate = np.isfinite(estimate)
        estimate = np.interp(self.times_us, self.times_us[has_estimate], estimate[has_estimate])
        smoothing_ticks = max(self.parameters.time_scale_s / self.parameters.period_s / 15, 0.7)
        return gaussian_filter1d(estimate, smoothing_ticks)

    def standardise_value(self, value: Floats) -> Floats:
        return (value - self.target.mean) / self.target.scale

    def build_regressors(self, moving_averages: Floats) -> Floats:
        squares = moving_averages[..., ::2].clip(*self.value_range) ** 2
        return np.concatenate([moving_averages, squares, np.ones_like(moving_averages[..., :1])], axis=-1)

    def create_plants(self, plant_count: int, rng: np.random.Generator) -> PlantBatch:
        return RecordedSensorPlants(self, plant_count, rng)


def _select_healthy_signal(sensor: SensorSpec, recording: Recording) -> Signal:
    if sensor.name in recording:
        signal = sensor.select_valid_samples(recording[sensor.name])
        if len(signal.time) >= MIN_SENSOR_READINGS:
            return Signal(signal.time, signal.value)
    raise SteadfuseError(f"the healthy recording has too few readings of the model's sensor {sensor.name!r}")


class SensorModel:
    """One sensor's regression on the plant's value, and the residual of each of its samples."""

    def __init__(
        self, sensor: SensorSpec, signal: Signal, times_us: Floats, frames: Floats, regressors: Floats
    ) -> None:
        self.sensor = sensor
        self.time_us = signal.time
        self.noise_sigma = estimate_noise_floor(signal.value)
        self.period_us = int(times_us[1] - times_us[0])
        self.mean = signal.value.mean()
        # An oscillation has one amplitude and one tone in each tick. Any other reading is fitted at its own time.
        if sensor.is_oscillating:
            is_fresh = frames[:, FRESH] > 0
            target_times_us = times_us[is_fresh] - self.period_us / 2
            targets = frames[is_fresh, LEVEL : TREND + 1]
        else:
            stride = math.ceil(len(signal.time) / MAX_FIT_SAMPLES)
            target_times_us = signal.time[::stride]
            targets = np.outer(signal.value[::stride], [1, 0])
        x = np.column_stack([np.interp(target_times_us, times_us, regressor) for regressor in regressors.T])
        ridge = 1e-5 * len(x) * np.diag(np.arange(x.shape[1]) < x.shape[1] - 1)
        self.coefficients = np.linalg.solve(x.T @ x + ridge, x.T @ targets)
        self.min_prediction = 0.05 * np.abs(targets.mean(axis=0))

        level, tone = (np.interp(signal.time, times_us, column) for column in self.predict_level_and_tone(regressors).T)
        self.residual = (signal.value - self.mean) / level if sensor.is_oscillating else signal.value - level
        self.phase = tone.cumsum()

    def predict_level_and_tone(self, regressors: Floats) -> Floats:
        """Return the level and the tone for `regressors`, as (…, 2)."""
        predicted = regressors @ self.coefficients
        return np.maximum(predicted, self.min_prediction) if self.sensor.is_oscillating else predicted


class RecordedSensorPlants(LinearPlantBatch):
    def __init__(self, rig: RecordedSensorRig, plant_count: int, rng: np.random.Generator) -> None:
        super().__init__(rig.parameters, plant_count, rng)
        self.rig = rig
        self.time_us = 0
        self.noise_rng = rng.spawn(1)[0]
        self.recording_ticks = rng.integers(1, len(rig.times_us), plant_count)  # each plant's tick in the recording
        self.moving_averages = np.outer(rig.standardise_value(self.value), np.ones(len(LAG_DECAYS)))
        self.regressors = rig.build_regressors(self.moving_averages)
        self.phases = {name: model.phase[-1] * rng.random(plant_count) for name, model in rig.sensor_models.items()}

    def step(self, commands: Floats, noise_scale: Floats) -> None:
        super().step(commands, noise_scale)
        self.time_us += self.rig.period_us
        self.noise_scale = noise_scale
        self.recording_ticks = self.recording_ticks % (len(self.rig.times_us) - 1) + 1
        value = self.rig.standardise_value(self.value)[:, None]
        self.moving_averages = LAG_DECAYS * self.moving_averages + (1 - LAG_DECAYS) * value
        self.previous_regressors = self.regressors
        self.regressors = self.rig.build_regressors(self.moving_averages)

    def get_samples(self) -> list[Recording]:
        by_sensor = {name: self._generate_signals(name, model) for name, model in self.rig.sensor_models.items()}
        return [dict(zip(by_sensor, signals, strict=True)) for signals in zip(*by_sensor.values(), strict=True)]

    def _generate_signals(self, name: str, model: SensorModel) -> list[Signal]:
        """Return each plant's samples of the sensor `name` in this tick. They are computed in one flat array."""
        tick_ends_us = self.rig.times_us[self.recording_ticks]
        recorded_starts, recorded_ends = model.time_us.searchsorted(
            [tick_ends_us - model.period_us, tick_ends_us], "right"
        )
        sample_counts = recorded_ends - recorded_starts
        ends = sample_counts.cumsum()
        starts = ends - sample_counts
        plants = np.arange(len(tick_ends_us)).repeat(sample_counts)
        recorded_indexes = np.arange(ends[-1]) + (recorded_ends - ends)[plants]
        offsets_us = model.time_us[recorded_indexes] - tick_ends_us[plants]
        previous = model.predict_level_and_tone(self.previous_regressors)[plants]
        current = model.predict_level_and_tone(self.regressors)[plants]
        level, tone = (current + (current - previous) * (offsets_us / model.period_us)[:, None]).T
        residual = model.residual[recorded_indexes]
        if model.sensor.tone:
            # The residual is replayed faster or slower, to give the tone that the simulated value predicts.
            cumulative_phase = np.append(0, tone.cumsum())
            phase = (self.phases[name] - cumulative_phase[starts])[plants] + cumulative_phase[1:]
            self.phases[name] += cumulative_phase[ends] - cumulative_phase[starts]
            residual = np.interp(phase % model.phase[-1], model.phase, model.residual)
        values = model.mean + level * residual if model.sensor.is_oscillating else level + residual
        added_noise_sigmas = model.noise_sigma * np.sqrt(self.noise_scale**2 - 1)[plants]
        values += added_noise_sigmas * self.noise_rng.standard_normal(len(values))
        times_us = self.time_us + offsets_us
        bounds = zip(starts.tolist(), ends.tolist(), strict=True)
        return [Signal(times_us[start:end], values[start:end]) for start, end in bounds]
