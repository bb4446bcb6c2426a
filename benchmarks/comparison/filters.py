"""The classical estimators. Each gets the maximum-likelihood model of the healthy pump, fitted to the true load."""

from collections.abc import Callable
from functools import partial

import numpy as np
from filterpy.kalman import ExtendedKalmanFilter
from filterpy.monte_carlo import systematic_resample
from scipy.signal import lfilter

from benchmarks.comparison.trials import SETTLING_TICKS, Method, MethodOutput, TrialSet, score_method
from steadfuse.recording import Floats
from steadfuse.simulation import pump
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.preprocess.frames import FRESH, LEVEL

CASING_DECAY = np.exp(-pump.PUMP_PERIOD_US / SECOND_US / pump.CASING_LAG_S)
PARTICLE_COUNT = 300


class PumpStateSpace:
    """A state of the load, the previous load and the casing's heat.

    If `is_nonlinear` is true, the readings are quadratic in the load.
    """

    def __init__(self, healthy: TrialSet, is_nonlinear: bool) -> None:
        load = healthy.truth
        self.is_nonlinear = is_nonlinear
        heat = lfilter([1 - CASING_DECAY], [1, -CASING_DECAY], load, axis=0)
        states = np.stack([load[1:], load[:-1], heat[1:]], axis=-1)[3 * SETTLING_TICKS :]
        previous_states = states[:-1].reshape(-1, 3)
        next_states = states[1:].reshape(-1, 3)
        self.transition = np.linalg.lstsq(previous_states, next_states)[0].T
        self.disturbance = np.cov((next_states - previous_states @ self.transition.T).T) + 1e-9 * np.eye(3)
        terms = self.build_regressors(states)
        fits = []
        for frames in healthy.scaled[3 * SETTLING_TICKS + 1 :].transpose(2, 0, 1, 3):
            is_fresh = frames[..., FRESH] > 0
            weights = np.linalg.lstsq(terms[is_fresh], frames[is_fresh][:, LEVEL])[0]
            fits.append((weights, np.var(frames[is_fresh][:, LEVEL] - terms[is_fresh] @ weights)))
        self.measurement_matrix, self.noise = map(np.array, zip(*fits, strict=True))

    def build_regressors(self, states: Floats) -> Floats:
        load = states[..., :1]
        return np.concatenate([states, self.is_nonlinear * load**2, np.ones_like(load)], axis=-1)

    def predict_readings(self, states: Floats) -> Floats:
        return self.build_regressors(states) @ self.measurement_matrix.T

    def compute_jacobian(self, state: Floats) -> Floats:
        return self.measurement_matrix[:, :3] + np.outer(self.measurement_matrix[:, 3], [2 * state[0], 0, 0])


def run_kalman_filter(state_space: PumpStateSpace, gate: float, trial_set: TrialSet) -> MethodOutput:
    """Run an EKF, which on a linear model is a Kalman filter. An innovation above `gate` sigmas is ignored."""
    estimates = np.empty(trial_set.truth.shape)
    for trial, ticks in enumerate(trial_set.scaled.swapaxes(0, 1)):
        estimator = ExtendedKalmanFilter(3, len(state_space.noise))
        estimator.x = np.zeros(3)
        estimator.F = state_space.transition
        estimator.Q = state_space.disturbance
        for tick, frames in enumerate(ticks):
            estimator.predict()
            jacobian = state_space.compute_jacobian(estimator.x)
            innovation = frames[:, LEVEL] - state_space.predict_readings(estimator.x)
            innovation_variance = ((jacobian @ estimator.P) * jacobian).sum(axis=1) + state_space.noise
            is_used = (frames[:, FRESH] > 0) & (innovation**2 < gate**2 * innovation_variance)
            estimator.update(
                frames[:, LEVEL],
                state_space.compute_jacobian,
                state_space.predict_readings,
                np.diag(np.where(is_used, state_space.noise, 1e9)),
            )
            estimates[tick, trial] = estimator.x[0]
    return MethodOutput(estimates)


def run_particle_filter(state_space: PumpStateSpace, degrees_of_freedom: float, trial_set: TrialSet) -> MethodOutput:
    """Run a particle filter with Student-t measurement noise, which is robust to one faulty sensor."""
    rng = np.random.default_rng(0)
    estimates = np.empty(trial_set.truth.shape)
    np.random.seed(0)  # for filterpy
    particles = rng.normal(size=(len(trial_set.trials), PARTICLE_COUNT, 3))
    cholesky_factor = np.linalg.cholesky(state_space.disturbance)
    for tick, frames in enumerate(trial_set.scaled[:, :, None]):
        particles = (
            particles @ state_space.transition.T + rng.standard_t(4, (*particles.shape[:2], 1)) * cholesky_factor[:, 0]
        )
        misfit = (
            np.log1p(
                (frames[..., LEVEL] - state_space.predict_readings(particles)) ** 2
                / state_space.noise
                / degrees_of_freedom
            )
            * frames[..., FRESH]
        )
        log_weights = -(degrees_of_freedom + 1) / 2 * misfit.sum(axis=-1)
        weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        estimates[tick] = (weights * particles[..., 0]).sum(axis=1)
        particles = np.array(
            [
                trial_particles[systematic_resample(weight)]
                for trial_particles, weight in zip(particles, weights, strict=True)
            ]
        )
    return MethodOutput(estimates)


def fit_fixed_average(healthy: TrialSet) -> Method:
    """Return a weighted average with least-squares weights."""
    levels = healthy.scaled[SETTLING_TICKS:, ..., LEVEL].reshape(-1, healthy.scaled.shape[2])
    *weights, offset = np.linalg.lstsq(
        np.column_stack([levels, levels[:, 0] * 0 + 1]), healthy.truth[SETTLING_TICKS:].ravel()
    )[0]
    return lambda trial_set: MethodOutput(trial_set.scaled[..., LEVEL] @ weights + offset)


def tune_method(
    method: Callable[..., MethodOutput], state_space: PumpStateSpace, choices: list[float], validation: TrialSet
) -> Method:
    return min(
        (partial(method, state_space, choice) for choice in choices),
        key=lambda candidate: score_method(candidate, validation)["RMSE"],
    )
