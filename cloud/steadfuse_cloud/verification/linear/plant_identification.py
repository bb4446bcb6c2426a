"""Fits a plant model to a recorded step, or to any other moves of the output from rest."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.signal import lfilter

from steadfuse.config.controller import PlantModel
from steadfuse.errors import SteadfuseError
from steadfuse.formatting import round_significant
from steadfuse.recording import Floats, Recording, Signal
from steadfuse.timestamps import SECOND_US

MIN_STEP_READINGS = 20
MAX_FIT_POINTS = 4000
MIN_EXPLAINED_VARIANCE = 0.8  # of the value's variance
MAX_ERROR_RATIO = 0.8  # a later model structure must reduce the squared error to this fraction


class StepFit(NamedTuple):
    plant: PlantModel
    explained_variance: float
    column_names: tuple[str, str]  # of the output and the value
    time_s: Floats
    output: Floats
    value: Floats
    fitted: Floats


class _Candidate(NamedTuple):
    mean_squared_error: float
    time_parameters_s: Floats  # the dead time, and then each lag
    is_integrating: bool


def fit_step(recording: Recording, output_name: str | None, value_name: str | None) -> StepFit:
    """Fit the response of the column `value_name` to the column `output_name`.

    If the names are None and `recording` has two columns, the one that changes in steps is the output.
    """
    output_name, value_name = _select_columns(recording, output_name, value_name)
    output = _select_finite_samples(recording[output_name])
    value = _select_finite_samples(recording[value_name])
    if len(value.time) < MIN_STEP_READINGS:
        raise SteadfuseError(f"{value_name} has {len(value.time)} valid readings; a fit needs {MIN_STEP_READINGS}")
    for name, signal in ((output_name, output), (value_name, value)):
        if len(np.unique(signal.value)) < 2:
            raise SteadfuseError(f"{name} never changes: record from before the step until the plant has settled")
    fitter = _StepFitter(output, value)
    best = fitter.fit_time_parameters(lag_count=1, is_integrating=False)
    for lag_count, is_integrating in ((1, True), (2, False)):
        candidate = fitter.fit_time_parameters(lag_count, is_integrating)
        if candidate.mean_squared_error < MAX_ERROR_RATIO * best.mean_squared_error:
            best = candidate
    if (explained_variance := 1 - best.mean_squared_error / fitter.value.var()) < MIN_EXPLAINED_VARIANCE:
        raise SteadfuseError(
            f"the changes of {output_name} explain only {max(explained_variance, 0):.0%} of those of {value_name}: "
            "record a larger step, from rest and in manual"
        )
    fitted, (level, gain, *drift) = fitter.fit_coefficients(best.time_parameters_s, best.is_integrating)
    dead_time_s, *lags_s = (round_significant(time_s) for time_s in best.time_parameters_s)
    if not best.is_integrating and sum(best.time_parameters_s) * 1.5 > fitter.post_step_s:
        raise SteadfuseError(f"{value_name} is still far from settled at the end: record for longer after the step")
    lag_s, second_lag_s = sorted([*lags_s, 0], reverse=True)[:2]
    plant = PlantModel(
        gain=round_significant(gain),
        lag=lag_s,
        second_lag=second_lag_s,
        dead_time=dead_time_s,
        integrating=best.is_integrating,
        rest=(round_significant(output.value[0] - sum(drift) / gain, 5), round_significant(level, 5)),
    )
    held_output = output.value[0] + fitter.compute_output_change(fitter.time_s)
    return StepFit(
        plant, explained_variance, (output_name, value_name), fitter.time_s, held_output, fitter.value, fitted
    )


class _StepFitter:
    """Fits plant models to one recording. A model's response is computed on a uniform time grid."""

    def __init__(self, output: Signal, value: Signal) -> None:
        sample_count = len(value.time)
        group_starts = np.arange(0, sample_count, math.ceil(sample_count / MAX_FIT_POINTS))
        group_sizes = np.diff(group_starts, append=sample_count)
        elapsed_s = (value.time - value.time[0]) / SECOND_US
        self.time_s = np.add.reduceat(elapsed_s, group_starts) / group_sizes
        self.value = np.add.reduceat(value.value, group_starts) / group_sizes
        self._grid_s, self._grid_step_s = np.linspace(0, elapsed_s[-1], MAX_FIT_POINTS, retstep=True)
        output_changes = output.value - output.value[0]
        output_times_s = (output.time - value.time[0]) / SECOND_US
        self._knots_s = np.append(output_times_s, max(output_times_s[-1], elapsed_s[-1]) + 1)
        self._output_integral = np.append(0, (output_changes * np.diff(self._knots_s)).cumsum())
        step_index = (np.abs(output_changes) > 0.3 * np.abs(output_changes).max()).argmax()
        self.post_step_s = elapsed_s[-1] - output_times_s[step_index]
        if self.post_step_s <= 0:
            raise SteadfuseError("the value's readings end before the output changes")

    def compute_output_change(self, times_s: Floats) -> Floats:
        """Return the output's mean change from its initial value, over the grid step before each of `times_s`."""
        start_integrals = np.interp(times_s - self._grid_step_s, self._knots_s, self._output_integral)
        end_integrals = np.interp(times_s, self._knots_s, self._output_integral)
        return (end_integrals - start_integrals) / self._grid_step_s

    def fit_coefficients(self, time_parameters_s: Floats, is_integrating: bool) -> tuple[Floats, Floats]:
        """Return the fitted values, and their level, gain and drift, given a dead time and lags."""
        response = self.compute_output_change(self._grid_s - time_parameters_s[0])
        for lag_s in time_parameters_s[1:]:
            decay = np.exp(-self._grid_step_s / lag_s)
            response = lfilter([1 - decay], [1, -decay], response)
        if is_integrating:
            response = response.cumsum() * self._grid_step_s
        response = np.interp(self.time_s, self._grid_s, response)
        regressors = np.column_stack([np.ones_like(response), response, *[self.time_s] * is_integrating])
        coefficients = np.linalg.lstsq(regressors, self.value)[0]
        return regressors @ coefficients, coefficients

    def fit_time_parameters(self, lag_count: int, is_integrating: bool) -> _Candidate:
        """Search for the dead time and `lag_count` lags, as fractions of `post_step_s`."""

        def compute_residuals(fractions: Floats) -> Floats:
            fitted, _ = self.fit_coefficients(fractions * self.post_step_s, is_integrating)
            return (fitted - self.value) / self.value.std()

        min_lag = self._grid_step_s / self.post_step_s / 2
        grid = itertools.product((0.001, 0.01, 0.03, 0.1, 0.2, 0.4, 0.6), min_lag + np.geomspace(0.002, 1, 8))
        guesses = [np.array([dead_time, lag, min_lag + lag / 4][: 1 + lag_count]) for dead_time, lag in grid]
        best_guess = min(guesses, key=lambda fractions: np.square(compute_residuals(fractions)).sum())
        bounds = [0] + [min_lag] * lag_count, np.inf
        solution = least_squares(compute_residuals, best_guess, bounds=bounds, x_scale="jac", diff_step=1e-4)
        mean_squared_error = float(np.mean(solution.fun**2) * self.value.var())
        return _Candidate(mean_squared_error, solution.x * self.post_step_s, is_integrating)


def _select_columns(recording: Recording, output: str | None, value: str | None) -> tuple[str, str]:
    for name in (output, value):
        if name is not None and name not in recording:
            raise SteadfuseError(f"the step has no column {name!r}; it has {', '.join(recording)}")
    unnamed = sorted(recording.keys() - {output, value}, key=lambda name: (_compute_smoothness(recording[name]), name))
    if len(unnamed) == [output, value].count(None):
        output = output or unnamed[0]
        value = value or unnamed[-1]
    if output is None or value is None or output == value:
        raise SteadfuseError(f"name two of the step's columns with --output and --value; it has {', '.join(recording)}")
    return output, value


def _compute_smoothness(signal: Signal) -> float:
    """Return a measure from 0 to 1, which is 0 if one step of `signal` spans its whole range."""
    values = _select_finite_samples(signal).value
    return 1 - np.abs(np.diff(values)).max() / np.ptp(values) if len(np.unique(values)) > 1 else 0


def _select_finite_samples(signal: Signal) -> Signal:
    is_finite = np.isfinite(signal.value)
    return Signal(signal.time[is_finite], signal.value[is_finite])
