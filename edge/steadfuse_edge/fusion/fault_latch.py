"""Hold a raised flag until its sensor has been healthy for long enough, and keep its kind steady meanwhile."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steadfuse.enums import LEARNED_FAULTS
from steadfuse.recording import Bools, Floats, Ints
from steadfuse_edge.fusion.fault_category import BIAS_OR_GAIN, CATEGORY_BY_CODE, MISSING, FaultCategory
from steadfuse_edge.fusion.fault_score import FaultScore
from steadfuse_edge.fusion.parameters import DetectorParameters
from steadfuse_edge.running_statistics import compute_ewma, count_run_lengths, forward_fill

CURRENT_VOTE_WEIGHT = 0.25  # of the current tick's vote, on top of the running mean of the votes


class LatchState(NamedTuple):
    """Arrays are (asset, sensor)."""

    fault: Ints  # the last tick's code
    latched_fault: Ints  # a bias or gain, kept through a dropout; otherwise 0
    healthy_ticks: Ints  # consecutive, towards clearing the flag
    flag_age_ticks: Ints  # of a signal fault
    kind_votes: Floats  # (asset, 1, sensor, code − 1)

    def project_flag_ages(self, tick_count: int) -> Ints:
        """Return each flag's age (tick, asset, sensor) at the next `tick_count` ticks, assuming that it stays up."""
        return self.flag_age_ticks + np.arange(tick_count)[:, None, None]


class FaultLatch:
    def __init__(self, sample_interval_ticks: Sequence[int], parameters: DetectorParameters) -> None:
        """`sample_interval_ticks` has, for each sensor, the whole ticks between two of its samples."""
        self._parameters = parameters
        self._return_delay_ticks = parameters.return_delay_ticks + np.array(sample_interval_ticks)

    def create_state(self, asset_count: int) -> LatchState:
        sensor_count = len(self._return_delay_ticks)
        shape = (asset_count, sensor_count)
        return LatchState(
            fault=np.zeros(shape, np.int64),
            latched_fault=np.zeros(shape, np.int64),
            healthy_ticks=np.zeros(shape, np.int64),
            flag_age_ticks=np.zeros(shape, np.int64),
            kind_votes=np.zeros((asset_count, 1, sensor_count, len(LEARNED_FAULTS) - 1), np.float32),
        )

    def step(
        self, state: LatchState, previous: FaultCategory, score: FaultScore, is_triggered: Bools, missing_code: Ints
    ) -> tuple[Ints, LatchState]:
        """Return each tick's fault codes, which are valid up to and including the first change of category.

        `previous` is the category of `state.fault`. `is_triggered` marks where a rule calls for a flag. `missing_code`
        is `dropout` or `invalid` for a sensor that has no usable reading, and otherwise 0.
        """
        is_missing = missing_code > 0
        was_faulty = previous.is_signal_fault
        # A sensor that returns from a dropout is held to the same threshold as a healthy one.
        is_healthy = np.where(was_faulty, score.log_odds < self._parameters.max_healthy_score, ~is_triggered)
        healthy_ticks = count_run_lengths(is_healthy & ~is_missing, state.healthy_ticks)
        is_held = healthy_ticks < self._compute_clear_delay(state, previous, healthy_ticks)
        is_flagged = is_missing | np.where(previous.is_flagged, is_held, is_triggered)

        voted_kind, kind_votes = self._vote_on_kind(state.kind_votes, score, is_missing)
        kind = np.where(is_missing, missing_code, np.where(was_faulty, voted_kind, score.kind))
        # A flag keeps its last kind while it is clearing.
        kind = forward_fill(kind[..., None], healthy_ticks == 0, state.fault[..., None])[..., 0]
        fault = (kind * is_flagged).astype(np.int64)
        flag_age_ticks = (state.flag_age_ticks + len(fault)) * was_faulty

        # A dropout pauses the counters of a latched bias or gain, which resumes when the samples do.
        is_paused = (state.latched_fault > 0) & (is_missing[-1] | ~was_faulty)
        if self._parameters.has_dropout_latch and is_paused.any():
            fault = np.where(is_paused & ~is_missing, state.latched_fault, fault)
            healthy_ticks = np.where(is_paused, state.healthy_ticks, healthy_ticks)
            flag_age_ticks = np.where(is_paused, state.flag_age_ticks, flag_age_ticks)
        category = CATEGORY_BY_CODE[fault[-1]]
        latched_fault = np.where(category == BIAS_OR_GAIN, fault[-1], state.latched_fault * (category == MISSING))
        return fault, LatchState(fault[-1], latched_fault, healthy_ticks[-1], flag_age_ticks, kind_votes)

    def _compute_clear_delay(self, state: LatchState, previous: FaultCategory, healthy_ticks: Ints) -> Floats:
        """Return the count of `healthy_ticks` at which each flag clears."""
        parameters = self._parameters
        delay_ticks = np.where(previous.is_signal_fault, parameters.clear_delay_ticks, self._return_delay_ticks)
        if not previous.is_bias_or_gain.any():
            return delay_ticks
        faulty_ticks = state.project_flag_ages(len(healthy_ticks)) - healthy_ticks
        slow_delay_ticks = parameters.slow_clear_fraction * (faulty_ticks - parameters.min_slow_clear_age_ticks)
        slow_delay_ticks = np.minimum(slow_delay_ticks * previous.is_bias_or_gain, parameters.max_clear_delay_ticks)
        return np.maximum(delay_ticks, slow_delay_ticks)

    def _vote_on_kind(self, kind_votes: Floats, score: FaultScore, is_missing: Bools) -> tuple[Ints, Floats]:
        """Return the permitted kind with the most recent votes, and the updated `kind_votes`."""
        votes = score.kind_probabilities * (score.confidence * ~is_missing)[..., None].astype(np.float32)
        mean_votes, kind_votes = compute_ewma(votes, kind_votes, (self._parameters.vote_time_constant_ticks,))
        totals = (mean_votes[:, 0] + CURRENT_VOTE_WEIGHT * votes) * (score.kind_probabilities > 0)
        return totals.argmax(axis=-1) + 1, kind_votes
