"""Feedback for a simulated loop: the edge pipeline, and the Kalman filter that is its baseline."""

import numpy as np
import scipy.linalg

from steadfuse.config.controller import ControllerConfig
from steadfuse.recording import Bools, Floats, Recording, get_time_range
from steadfuse.timestamps import to_tick
from steadfuse_cloud.verification.simulation.closed_loop import Feedback, SampleGetter
from steadfuse_cloud.verification.simulation.plants import SimulationRig
from steadfuse_edge.control.controller_input import ControllerInput, ControllerInputReader
from steadfuse_edge.model import Model
from steadfuse_edge.pipeline import Pipeline
from steadfuse_edge.preprocess.frames import LEVEL, TREND, FrameBuilder
from steadfuse_edge.result_columns import ResultColumns

KALMAN_ORDER = 3  # the past ticks in the Kalman filter's state
CHUNK_TICKS = 500


class FrameSource:
    """The preprocessing stage alone. Unlike a `Pipeline`, it opens no ONNX session."""

    def __init__(self, model: Model, plant_count: int) -> None:
        self.frame_builder = FrameBuilder(model.description.sensors, model.description.period_us)
        self.state = self.frame_builder.create_state(plant_count)
        self.plant_count = plant_count

    def build_frames(self, tick: int, samples: list[Recording], tick_count: int = 1) -> Floats:
        return self.frame_builder.step(self.state, samples, np.full(self.plant_count, tick + 1), tick_count)


class FusionFeedback:
    """Feedback through the edge pipeline, as the services run it. Each tick's frames and diagnosis are recorded."""

    def __init__(self, model: Model, config: ControllerConfig, plant_count: int) -> None:
        self.model = model
        self.input_reader = ControllerInputReader(model, config)
        self.pipeline = Pipeline(model, plant_count)
        self._history: dict[str, list[Floats]] = {"frames": [], "fault": [], "weight": []}

    def __call__(self, tick: int, value: Floats, get_samples: SampleGetter) -> ControllerInput:
        frames = self.pipeline.build_frames(get_samples(), tick + 1, 1)
        return self.input_reader.read_columns(self.diagnose_frames(frames))

    def diagnose_frames(self, frames: Floats) -> ResultColumns:
        diagnosis = self.pipeline.diagnose_frames(frames)
        self._history["frames"].append(frames)
        self._history["fault"].append(diagnosis.fault)
        self._history["weight"].append(diagnosis.weight)
        return self.pipeline.compute_results(diagnosis, np.zeros(frames.shape[:2], int))

    def get_history(self, name: str) -> Floats:
        """Return the recorded "frames", "fault" or "weight", as (tick, plant, sensor, …)."""
        return np.concatenate(self._history[name])


def diagnose_without_sensors(model: Model, frames: Floats, is_absent: Bools) -> ResultColumns:
    """Return the results for `frames` as if the sensors in `is_absent` (plant, sensor) had never sent a sample."""
    pipeline = Pipeline(model, len(is_absent))
    empty_frame = FrameSource(model, 1).build_frames(0, [{}])
    results = []
    for chunk in np.split(frames, range(CHUNK_TICKS, len(frames), CHUNK_TICKS)):
        diagnosis = pipeline.diagnose_frames(np.where(is_absent[..., None], empty_frame, chunk))
        results.append(pipeline.compute_results(diagnosis, np.zeros(chunk.shape[:2], int)))
    return {name: np.concatenate([columns[name] for columns in results]) for name in results[0]}


def build_healthy_frames(model: Model, recording: Recording) -> tuple[Floats, Floats]:
    """Return the tick times of `recording` in µs, and their frames (tick, sensor, column)."""
    period_us = model.description.period_us
    first_tick, last_tick = (to_tick(time_us, period_us) for time_us in get_time_range(recording))
    frames = FrameSource(model, 1).build_frames(first_tick - 1, [recording], last_tick - first_tick + 1)
    return np.arange(first_tick, last_tick + 1) * period_us, frames[:, 0]


class KalmanBaseline:
    """A steady-state Kalman filter that trusts every sensor.

    Its state is the plant's value and each sensor's level and trend, over the last `KALMAN_ORDER` ticks. The dynamics
    and the noise are the maximum-likelihood fit to the healthy recording, with the true value known.
    """

    def __init__(self, model: Model, rig: SimulationRig) -> None:
        self.model = model
        self.sensor_indexes = np.unique(model.tables.predictors[-1])
        times_us, frames = build_healthy_frames(model, rig.healthy_recording)
        rows = np.column_stack([np.interp(times_us, *rig.true_value[:2]), self._extract_measurements(frames)])
        rows = rows[np.isfinite(rows).all(axis=1)]
        self.mean = rows.mean(axis=0)
        self.scale = np.where(rows.std(axis=0) > 0, rows.std(axis=0), 1)
        rows = (rows - self.mean) / self.scale
        column_count = rows.shape[1]
        state_count = KALMAN_ORDER * column_count
        lagged_rows = np.hstack([rows[KALMAN_ORDER - lag : -lag] for lag in range(1, KALMAN_ORDER + 1)])
        ridge = 1e-7 * len(lagged_rows) * np.eye(state_count)
        dynamics = np.linalg.solve(lagged_rows.T @ lagged_rows + ridge, lagged_rows.T @ rows[KALMAN_ORDER:])
        self.a = np.vstack([dynamics.T, np.eye(state_count - column_count, state_count)])
        self.c = np.eye(column_count - 1, state_count, 1)
        residuals = rows[KALMAN_ORDER:] - lagged_rows @ dynamics
        process_noise = np.pad(np.cov(residuals.T), (0, state_count - column_count))
        measurement_noise = 1e-8 * np.eye(column_count - 1)
        covariance = scipy.linalg.solve_discrete_are(self.a.T, self.c.T, process_noise, measurement_noise)
        self.gain = np.linalg.solve(self.c @ covariance @ self.c.T + measurement_noise, self.c @ covariance)

    def _extract_measurements(self, frames: Floats) -> Floats:
        return frames[:, self.sensor_indexes, LEVEL : TREND + 1].reshape(len(frames), -1)

    def create_feedback(self, plant_count: int) -> Feedback:
        frame_source = FrameSource(self.model, plant_count)
        state = np.zeros((plant_count, len(self.a)))

        def estimate_value(tick: int, value: Floats, get_samples: SampleGetter) -> ControllerInput:
            frames = frame_source.build_frames(tick, get_samples())[0]
            measurements = (self._extract_measurements(frames) - self.mean[1:]) / self.scale[1:]
            predicted = state @ self.a.T
            state[:] = predicted + np.nan_to_num(measurements - predicted @ self.c.T) @ self.gain
            return ControllerInput.from_estimate(self.mean[0] + self.scale[0] * state[:, 0])

        return estimate_value
