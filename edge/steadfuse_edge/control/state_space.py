"""Discrete-time state-space models of the plant and of the unsaturated closed loop."""

import math
from typing import NamedTuple

import numpy as np

from steadfuse.config.controller import Gains
from steadfuse.enums import MODES
from steadfuse.errors import SteadfuseError
from steadfuse.recording import Floats
from steadfuse_edge.control.parameters import ControllerParameters

MAX_DELAY_TICKS = 300  # Each tick of delay adds a state.


class StateSpace(NamedTuple):
    """`x' = a x + b v`, with outputs `c x + d v`."""

    a: Floats
    b: Floats
    c: Floats
    d: Floats

    def simulate_response(self, inputs: Floats) -> Floats:
        """Return the response (tick, output) to `inputs`, from a zero state."""
        x = np.zeros(len(self.a))
        outputs = []
        for value in inputs:
            outputs.append(self.c @ x + self.d * value)
            x = self.a @ x + self.b * value
        return np.array(outputs)


def discretise_plant(parameters: ControllerParameters) -> StateSpace:
    """Return the model from a command to the plant's value, exact for any delay. The last states are past commands."""
    plant = parameters.plant
    period_s = parameters.period_s
    delay_ticks, delay_fraction = divmod(round((plant.dead_time + parameters.delay_s) / period_s, 9), 1)
    if delay_ticks > MAX_DELAY_TICKS:
        raise SteadfuseError(
            f"the delay is {delay_ticks:.0f} ticks, over {MAX_DELAY_TICKS}: train with a longer --period"
        )
    # The stages are in series. The first row is the command, under a zero-order hold.
    lags_s = [lag_s for lag_s in (plant.lag, plant.second_lag) if lag_s]
    input_rates = [1 / lag_s for lag_s in lags_s] + [1.0] * plant.integrating
    decay_rates = [-1 / lag_s for lag_s in lags_s]
    input_rates[0] *= plant.gain
    continuous = np.diag(input_rates, -1) + np.diag([0, *decay_rates] + [0.0] * plant.integrating)
    early = _compute_matrix_exponential(continuous * delay_fraction * period_s)
    late = _compute_matrix_exponential(continuous * (1 - delay_fraction) * period_s)

    stage_count = len(input_rates)
    command_count = max(int(delay_ticks) + (delay_fraction > 0), 1)
    state_count = stage_count + command_count
    # Columns: the stages, then the commands from this tick's to the oldest.
    transition = np.zeros((state_count, state_count + 2))
    transition[:stage_count, :stage_count] = late[1:, 1:] @ early[1:, 1:]
    transition[:stage_count, stage_count + int(delay_ticks)] = late[1:, 0]
    transition[:stage_count, stage_count + int(delay_ticks) + 1] = late[1:, 1:] @ early[1:, 0]
    transition[stage_count:, stage_count:state_count] = np.eye(command_count)
    return StateSpace(
        np.delete(transition, [stage_count, state_count + 1], 1),
        transition[:, stage_count],
        np.eye(1, state_count, stage_count - 1),
        np.zeros(1),
    )


def build_closed_loop(parameters: ControllerParameters, gains: Gains) -> StateSpace:
    """Return the model from an error in the estimate to the plant's value and the output, under `gains`.

    The states are the plant's, the last estimate and its filtered slope. They mean the same in every mode, so these
    matrices can describe a switched loop.
    """
    plant = discretise_plant(parameters)
    period_s = parameters.period_s
    derivative_decay = parameters.derivative_decay
    state_count = len(plant.a)
    *plant_states, last_estimate, last_slope, error = np.eye(state_count + 3)
    value = plant.c[0] @ plant_states
    last_output = plant_states[int(plant.c.argmax()) + 1]
    estimate = value + error
    slope = derivative_decay * last_slope + (1 - derivative_decay) * (estimate - last_estimate) / period_s
    output = (
        last_output
        - gains.kp * (estimate - last_estimate)
        - gains.ki * period_s * estimate
        - gains.kd * (slope - last_slope)
    )
    transition = np.vstack([plant.a @ plant_states + np.outer(plant.b, output), estimate, slope])
    outputs = np.array([value, output])
    used_count = state_count + 1 + any(mode_gains.kd for mode_gains in parameters.gains)
    return StateSpace(
        transition[:used_count, :used_count], transition[:used_count, -1], outputs[:, :used_count], outputs[:, -1]
    )


def build_feedforward_input(parameters: ControllerParameters) -> Floats:
    """Return the input vector through which a move that is added to the output enters the closed loop's state."""
    plant = discretise_plant(parameters)
    return np.pad(plant.b, (0, len(build_closed_loop(parameters, parameters.gains[0]).a) - len(plant.b)))


def compute_spectral_radius(matrix: Floats) -> float:
    return float(np.abs(np.linalg.eigvals(matrix)).max())


def check_stability(parameters: ControllerParameters) -> None:
    """Raise SteadfuseError if the gains of any mode make the closed loop unstable."""
    for mode, gains in zip(MODES, parameters.gains, strict=True):
        if (spectral_radius := compute_spectral_radius(build_closed_loop(parameters, gains).a)) >= 1:
            raise SteadfuseError(
                f"the {mode} gains make the configured plant unstable, with a pole at |z| = {spectral_radius:.4g}; "
                "`steadfuse verify CONFIG --propose` finds others"
            )


def _compute_matrix_exponential(matrix: Floats) -> Floats:
    """Return the exponential of `matrix` by scaling and squaring, since the edge has no scipy."""
    squaring_count = max(math.ceil(math.log2(np.abs(matrix).sum() + 1e-300)), 0) + 2
    series = sum(np.linalg.matrix_power(matrix / 2**squaring_count, n) / math.factorial(n) for n in range(12))
    return np.linalg.matrix_power(series, 2**squaring_count)
