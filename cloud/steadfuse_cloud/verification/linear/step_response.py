"""Rise time, overshoot and settling time."""

import math
from typing import NamedTuple

import numpy as np

from steadfuse.config.controller import Gains
from steadfuse.recording import Floats
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_edge.control.state_space import build_closed_loop, build_feedforward_input, compute_spectral_radius

SETTLING_BAND = 0.02  # of the step
MAX_RESPONSE_TICKS = 200_000


class StepResponse(NamedTuple):
    """The figures of a step response. A time is infinite if the response never gets there."""

    rise_time_s: float  # from 10 % to 90 %
    overshoot: float  # as a fraction of the step
    settling_time_s: float
    response: Floats  # to a step of 1, from the tick of the step on

    @classmethod
    def from_response(cls, response: Floats, period_s: float) -> "StepResponse":
        def find_crossing_tick(level: float) -> float:
            indexes = np.flatnonzero(response >= level)
            if not len(indexes) or not indexes[0]:
                return 0 if len(indexes) else math.inf
            return float(np.interp(level, response[indexes[0] - 1 : indexes[0] + 1], [indexes[0] - 1, indexes[0]]))

        settling_ticks = np.flatnonzero(~(np.abs(response - 1) <= SETTLING_BAND)).max(initial=-1) + 1
        rise_ticks = find_crossing_tick(0.9) - find_crossing_tick(0.1) if response.max() >= 0.9 else math.inf
        return cls(
            rise_time_s=period_s * rise_ticks,
            overshoot=max(float(response.max()) - 1, 0),
            settling_time_s=period_s * float(settling_ticks) if settling_ticks < len(response) else math.inf,
            response=response,
        )


def compute_setpoint_response(parameters: ControllerParameters, gains: Gains, tick_count: int) -> Floats:
    """Return the plant's value after a unit step in the set point, which the derivative term ignores."""
    loop = build_closed_loop(parameters, gains)
    stride = math.isqrt(tick_count) + 1
    # The impulse response is computed as an outer product: whole strides by ticks within a stride.
    output_rows = [loop.c[0]]
    states = [build_feedforward_input(parameters)]
    stride_transition = np.linalg.matrix_power(loop.a, stride)
    for _ in range(stride - 1):
        output_rows.append(output_rows[-1] @ loop.a)
        states.append(stride_transition @ states[-1])
    impulse_response = np.append(0, np.array(states) @ np.transpose(output_rows))[:tick_count]
    return gains.kp * impulse_response + gains.ki * parameters.period_s * impulse_response.cumsum()


def compute_step_response(parameters: ControllerParameters, gains: Gains) -> StepResponse:
    """Simulate a set-point step without saturation, until the slowest pole has decayed."""
    loop = build_closed_loop(parameters, gains)
    decay_rate = -math.log(max(compute_spectral_radius(loop.a), 1e-9))  # per tick
    if decay_rate > 0:
        duration_ticks = min(7 / decay_rate, MAX_RESPONSE_TICKS)
    else:
        duration_ticks = min(parameters.to_ticks(10 * parameters.time_scale_s), 10 / (1e-9 - decay_rate))
    response = compute_setpoint_response(parameters, gains, int(duration_ticks) + 2 * len(loop.a))
    return StepResponse.from_response(response, parameters.period_s)
