"""The frequency response and stability margins of the sampled loop, including its hold and its delays."""

import math
from typing import NamedTuple

import control
import numpy as np

from steadfuse.config.controller import Gains
from steadfuse.recording import Floats
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_edge.control.state_space import build_closed_loop, compute_spectral_radius, discretise_plant

MIN_GAIN_MARGIN_DB = 6.0
MIN_PHASE_MARGIN_DEG = 55.0
MAX_PEAK_DB = 0.5  # a loop around an integrating plant cannot stay below 0 dB
FREQUENCY_COUNT = 1500


class StabilityMargins(NamedTuple):
    spectral_radius: float  # the largest |z|
    gain_margin_db: float  # the smaller of the upward and the downward margin
    phase_margin_deg: float
    delay_margin_s: float  # the delay that may be added
    peak_db: float  # the maximum of the closed loop's magnitude
    open_loop: Floats
    closed_loop: Floats


class FrequencyResponse:
    def __init__(self, parameters: ControllerParameters) -> None:
        model = parameters.plant
        plant = discretise_plant(parameters)
        self.period_s = parameters.period_s
        total_lag_s = model.lag + model.second_lag + model.dead_time + parameters.delay_s + self.period_s
        self.omega = np.geomspace(1e-4 / total_lag_s, math.pi / self.period_s, FREQUENCY_COUNT)  # rad/s
        self._unit_delay = np.exp(-1j * self.omega * self.period_s)  # 1 / z
        self.plant = control.ss(plant.a, plant.b[:, None], plant.c, 0, self.period_s)(1 / self._unit_delay)

    def compute_open_loop(self, gains: Gains, derivative_decay: float) -> Floats:
        difference = (1 - self._unit_delay) / self.period_s
        filtered_derivative = difference * (1 - derivative_decay) / (1 - derivative_decay * self._unit_delay)
        return self.plant * (gains.kp + gains.ki / difference + gains.kd * filtered_derivative)


def compute_margins(parameters: ControllerParameters, response: FrequencyResponse, gains: Gains) -> StabilityMargins:
    open_loop = response.compute_open_loop(gains, parameters.derivative_decay)
    spectral_radius = compute_spectral_radius(build_closed_loop(parameters, gains).a)
    gain_margins, phase_margins_deg, _, _, crossovers, _ = control.stability_margins(
        control.frd(open_loop, response.omega), returnall=True, method="frd"
    )
    # The response ends on the real axis, so a crossing there shows no change of sign.
    gain_margins = np.append(gain_margins, [-1 / open_loop[-1].real] if open_loop[-1].real < 0 else [])
    closed_loop = open_loop / (1 + open_loop)
    sign = 1 if spectral_radius < 1 else -1
    delay_margins_s = np.radians(phase_margins_deg % 360) / crossovers
    return StabilityMargins(
        spectral_radius=spectral_radius,
        gain_margin_db=sign * float(np.abs(to_decibels(gain_margins)).min(initial=math.inf)),
        phase_margin_deg=sign * float(np.abs(phase_margins_deg).min(initial=180)),
        delay_margin_s=float(delay_margins_s.min(initial=math.inf)) if spectral_radius < 1 else 0,
        peak_db=float(to_decibels(closed_loop).max()),
        open_loop=open_loop,
        closed_loop=closed_loop,
    )


def to_decibels(response: Floats) -> Floats:
    return 20 * np.log10(np.abs(response))
