"""Estimate the severity from the shift of the weights against their baselines, and the mode that follows from it."""

import math
from typing import NamedTuple

import numpy as np

from steadfuse.enums import MODES, Fault
from steadfuse.recording import Bools, Floats, Ints
from steadfuse_edge.asset_state import State
from steadfuse_edge.fusion.diagnosis import Diagnosis
from steadfuse_edge.model import Calibration
from steadfuse_edge.monitor.modes import ModeState
from steadfuse_edge.running_statistics import compute_ewma, shift_one_tick

WEIGHT_TIME_CONSTANT_TICKS = -1 / math.log(1 - 0.7)  # the published smoothing, α = 0.7
BASELINE_RATE_PER_TICK = 1 / 3000
MIN_WEIGHT_SIGMA = 0.02
MAX_WEIGHT_SHIFT = 3.0  # the shift from the baseline, in sigmas, at which a weight's severity saturates
# Without a flag, severity stays under 0.30, which is nominal. A reconstructed sensor's flag gives 0.35 to 0.70.
MAX_UNFLAGGED_SEVERITY = 0.29
FLAGGED_SEVERITY = 0.40


class SeverityEstimate(NamedTuple):
    severity: Floats  # (tick, asset)
    mode: Ints  # (tick, asset): a `Mode` code


class SeverityEstimator:
    def __init__(self, calibration: Calibration) -> None:
        self.calibration = calibration
        # A flagged sensor is excluded at once. Unless the flag is conclusive, the mode has the alarm's on-delay.
        self.confirmation_ticks = max(calibration.extended_on_delay_ticks, 1)

    def create_state(self, asset_count: int) -> State:
        weights = np.tile(self.calibration.weights, (asset_count, 1))
        initial = ModeState()
        return {
            "baseline": weights,
            "variance": np.tile(np.square(self.calibration.weight_sigmas), (asset_count, 1)),
            "smoothed": weights[:, None].astype(np.float32),
            "pressed": np.zeros(weights.shape, np.int64),
            "standing": np.tile([initial.mode.code, initial.severity, initial.ticks_in_mode], (asset_count, 1)),
        }

    def step(self, state: State, diagnosis: Diagnosis) -> tuple[SeverityEstimate, State]:
        """Return the severity and mode for `diagnosis`, of at most a few thousand ticks, and the next `state`."""
        weights, smoothed = compute_ewma(np.fmax(diagnosis.weight, 0), state["smoothed"], (WEIGHT_TIME_CONSTANT_TICKS,))
        weights = weights[:, 0]
        is_flagged = diagnosis.fault > 0
        is_suspect = is_flagged | (diagnosis.confidence > 0.5) | (diagnosis.anomaly_score >= 1)
        is_healthy = ~is_suspect.any(axis=-1, keepdims=True)
        # Each tick is scored against the baseline from before its own update.
        baseline = _compute_gated_ewma(weights, is_healthy, state["baseline"])
        shift = weights - shift_one_tick(baseline, state["baseline"])
        variance = _compute_gated_ewma(shift**2, is_healthy, state["variance"])
        sigma = np.maximum(np.sqrt(shift_one_tick(variance, state["variance"])), MIN_WEIGHT_SIGMA)
        suspect_ticks = _count_suspect_ticks(diagnosis, state["pressed"], self.confirmation_ticks)
        sensor_severity = (
            MAX_UNFLAGGED_SEVERITY * np.minimum(np.abs(shift) / (MAX_WEIGHT_SHIFT * sigma), 1) * diagnosis.confidence
        )
        sensor_severity += FLAGGED_SEVERITY * ((suspect_ticks >= self.confirmation_ticks) | diagnosis.is_ambiguous)
        raw_severity = np.where(diagnosis.is_reliable, sensor_severity.max(axis=-1), 1)
        is_data_lost = ~diagnosis.is_reliable & (diagnosis.fault >= Fault.DROPOUT.code).any(axis=-1)

        rows = []
        initial_rows = state["standing"].tolist()
        for (code, severity, ticks_in_mode), *input_series in zip(
            initial_rows, raw_severity.T, is_data_lost.T, strict=True
        ):
            mode_state = ModeState(MODES[int(code)], severity, ticks_in_mode)
            for inputs in zip(*(series.tolist() for series in input_series), strict=True):
                mode_state = mode_state.step(*inputs)
                rows.append((MODES.index(mode_state.mode), mode_state.severity, mode_state.ticks_in_mode))
        trajectories = np.array(rows).reshape(-1, len(raw_severity), 3)
        next_state = {
            "baseline": baseline[-1],
            "variance": variance[-1],
            "smoothed": smoothed,
            "pressed": suspect_ticks[-1],
            "standing": trajectories[:, -1],
        }
        return SeverityEstimate(trajectories[..., 1].T, trajectories[..., 0].T.astype(int)), next_state


def _count_suspect_ticks(diagnosis: Diagnosis, start: Ints, max_ticks: int) -> Ints:
    """Return the number of suspect ticks within each sensor's current flag, up to `max_ticks`."""
    is_flagged = diagnosis.fault > 0
    total = start + (is_flagged * ((diagnosis.confidence > 0.5) + max_ticks * diagnosis.is_conclusive)).cumsum(axis=0)
    return np.minimum(total - np.maximum.accumulate(total * ~is_flagged), max_ticks)


def _compute_gated_ewma(x: Floats, is_updated: Bools, start: Floats) -> Floats:
    """Return an exponential mean of `x` that is updated only at ticks where `is_updated` is true."""
    rate = BASELINE_RATE_PER_TICK * is_updated
    decay = (1 - rate).cumprod(axis=0)
    return decay * (start + (rate * x / decay).cumsum(axis=0))
