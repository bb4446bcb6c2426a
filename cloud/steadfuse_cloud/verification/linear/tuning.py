"""Proposes PID gains: the most integral action that exceeds the required margins with a reserve."""

import itertools
import math

import numpy as np

from steadfuse.config.controller import DEGRADED_GAIN_FACTOR, SAFE_GAIN_FACTOR, Gains, GainSets
from steadfuse.errors import SteadfuseError
from steadfuse.formatting import round_significant
from steadfuse_cloud.verification.linear.margins import MAX_PEAK_DB, FrequencyResponse, to_decibels
from steadfuse_cloud.verification.linear.step_response import compute_step_response
from steadfuse_edge.control.parameters import ControllerParameters

MAX_SENSITIVITY = 1.45  # which gives a gain margin of 10 dB or more
MAX_TUNED_PEAK_DB = 0.7 * MAX_PEAK_DB  # which gives a phase margin of 57° or more
# A loop with little delay could be tuned very fast, at the cost of actuator noise. Its speed is limited to the first of
# these multiples of the plant's own speed that meets the settling limit.
SPEED_FACTORS = (2, 4, 8, 16, math.inf)
MAX_CANDIDATES = 40


def propose_gains(parameters: ControllerParameters) -> ControllerParameters:
    """Return `parameters` with gains for all three modes. If no gains meet the settling limit, use the closest."""
    response = FrequencyResponse(parameters)
    config = parameters.config
    accepted: list[tuple[float, Gains]] = []  # each with its settling time
    for speed_factor in SPEED_FACTORS:
        for gains in _find_robust_gains(parameters, response, speed_factor)[:MAX_CANDIDATES]:
            step = compute_step_response(parameters.with_gains(GainSets(nominal=gains)), gains)
            if step.overshoot <= 0.7 * config.overshoot_limit + 1e-6:
                accepted.append((step.settling_time_s, gains))
        if accepted and min(time_s for time_s, _ in accepted) < 0.85 * (config.settling_limit or math.inf):
            break
    if not accepted:
        raise SteadfuseError("no PID gains keep this plant within the margins and overshoot_limit")
    # Choose the fastest settling among the gains whose disturbance rejection is close to the best.
    max_integral_gain = max(abs(gains.ki) for _, gains in accepted)
    _, nominal = min(
        (pair for pair in accepted if abs(pair[1].ki) >= 0.7 * max_integral_gain), key=lambda pair: pair[0]
    )
    derivative_decay = parameters.with_gains(GainSets(nominal=nominal)).derivative_decay
    degraded = _reduce_integral_gain(response, nominal.scale_by(DEGRADED_GAIN_FACTOR), derivative_decay)
    safe = _reduce_integral_gain(response, nominal.scale_by(SAFE_GAIN_FACTOR), derivative_decay)
    return parameters.with_gains(GainSets(nominal=nominal, degraded=degraded, safe=safe))


def _find_robust_gains(
    parameters: ControllerParameters, response: FrequencyResponse, speed_factor: float
) -> list[Gains]:
    """Return the robust gains from a grid search, in decreasing order of integral action."""
    plant = parameters.plant
    delay_s = plant.dead_time + parameters.delay_s + parameters.period_s / 2
    long_lag_s, short_lag_s = sorted((plant.lag, plant.second_lag), reverse=True)
    total_lag_s = long_lag_s + short_lag_s + delay_s
    # The grid has crossover frequencies up to the limit that the delay sets, and integral times around `total_lag_s`.
    crossovers = min(speed_factor / total_lag_s, 0.7 / delay_s) * np.geomspace(0.05, 1, 30)
    integral_times_s = total_lag_s * (np.geomspace(3, 1000, 24) if plant.integrating else np.geomspace(0.05, 1.5, 36))
    derivative_times_s = {0, (long_lag_s if plant.integrating else short_lag_s) / 2 * (short_lag_s > 0)}
    robust_gains = []
    for integral_time_s, derivative_time_s in itertools.product(integral_times_s, sorted(derivative_times_s)):
        unit_gains = Gains(kp=1, ki=1 / integral_time_s, kd=derivative_time_s).scale_by(math.copysign(1, plant.gain))
        derivative_decay = parameters.with_gains(GainSets(nominal=unit_gains)).derivative_decay
        open_loop = response.compute_open_loop(unit_gains, derivative_decay)
        magnitudes = np.interp(crossovers, response.omega, np.abs(open_loop))
        candidates = (_round_gains(unit_gains.scale_by(1 / magnitude)) for magnitude in magnitudes)
        robust_gains += [gains for gains in candidates if _is_robust(response, gains, derivative_decay)][-4:]
    return sorted(robust_gains, key=lambda gains: -abs(gains.ki))


def _is_robust(response: FrequencyResponse, gains: Gains, derivative_decay: float) -> bool:
    loop = response.compute_open_loop(gains, derivative_decay)
    if np.abs(1 + loop).min() < 1 / MAX_SENSITIVITY or to_decibels(loop / (1 + loop)).max() > MAX_TUNED_PEAK_DB:
        return False
    # The Nyquist criterion: the integrators start the phase at about −180° to −90°, and a stable loop ends at 0°.
    return bool(abs(np.unwrap(np.angle(1j * (1 + loop)))[-1] - math.pi / 2) < 1)


def _reduce_integral_gain(response: FrequencyResponse, gains: Gains, derivative_decay: float) -> Gains:
    """Reduce `ki` until `gains` are robust. Around a slow or integrating plant, a lower `kp` alone oscillates."""
    candidates = [_round_gains(gains.model_copy(update={"ki": gains.ki * 0.9**step})) for step in range(40)]
    return next((option for option in candidates if _is_robust(response, option, derivative_decay)), candidates[0])


def _round_gains(gains: Gains) -> Gains:
    return Gains(**{name: round_significant(value) + 0.0 for name, value in gains})
