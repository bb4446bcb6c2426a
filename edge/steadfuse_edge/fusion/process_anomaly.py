"""Score process anomalies: distance from the training data, and disagreements that no single fault explains."""

from typing import NamedTuple

import numpy as np

from steadfuse.recording import Bools, Floats, Ints
from steadfuse_edge.fusion.fault_category import BIAS_OR_GAIN_CODES, FaultCategory
from steadfuse_edge.fusion.fault_latch import LatchState
from steadfuse_edge.fusion.parameters import DetectorParameters
from steadfuse_edge.fusion.regression_bank import RegressionTables, TrustSelection
from steadfuse_edge.fusion.residuals import Residuals
from steadfuse_edge.running_statistics import count_run_lengths, forward_fill


class AnomalyState(NamedTuple):
    has_common_cause: Bools  # (asset, 1)
    unsuspected_ticks: Ints  # (asset, sensor): since the sensor last showed the common cause


class AnomalyScores(NamedTuple):
    """Arrays are (tick, asset, sensor). Each score is 1 at its limit."""

    range_score: Floats  # the recent level against its normal range
    unexplained_score: Floats  # the disagreement that remains without the one sensor that explains the most of it
    is_anomalous: Bools  # (tick, asset, 1): some sensor's `unexplained_score` is over the limit
    is_ambiguous: Bools  # the sensor disagrees with another, and the fault cannot be isolated
    has_other_cause: Bools  # another sensor, or the process, may well cause its disagreement


class AnomalyDetector:
    def __init__(self, tables: RegressionTables, thresholds: Floats, parameters: DetectorParameters) -> None:
        """`thresholds` has the log odds that raise a flag, indexed by fault code."""
        self._tables = tables
        self._parameters = parameters
        self._sensor_count = len(tables.tolerance)
        self._suspect_log_odds = thresholds[list(BIAS_OR_GAIN_CODES)] / 2
        self._off_diagonal = 1 - np.eye(self._sensor_count, dtype=np.float32)

    def create_state(self, asset_count: int) -> AnomalyState:
        return AnomalyState(
            has_common_cause=np.zeros((asset_count, 1), bool),
            unsuspected_ticks=np.full((asset_count, self._sensor_count), self._parameters.common_cause_hold_ticks),
        )

    def step(
        self,
        state: AnomalyState,
        residuals: Residuals,
        logits: Floats,
        trust: TrustSelection,
        previous: FaultCategory,
        latch_state: LatchState,
    ) -> tuple[AnomalyScores, AnomalyState]:
        tables = self._tables
        magnitude = np.abs(residuals.disagreement)
        disagreement_score = magnitude * (trust.is_trusted / tables.tolerance)[..., None]
        is_disagreeing = disagreement_score[..., 0] >= 1
        unexplained_score = self._compute_unexplained_score(disagreement_score, trust)
        range_score = np.abs(residuals.recent_level - tables.normal_range[0]) / tables.normal_range[1]
        is_ambiguous = is_disagreeing & trust.is_predictable[..., 0] & ~trust.is_isolable
        has_other_cause = np.zeros(is_disagreeing.shape, bool)
        if previous.is_bias_or_gain.any() or state.has_common_cause.any():
            # The wrong sensor may be flagged if the others still disagree, and it would agree without one of them.
            agrees_without_one = magnitude.min(axis=-1) < self._parameters.max_agreement_score
            is_misisolated = previous.is_bias_or_gain & is_disagreeing.any(axis=-1, keepdims=True) & agrees_without_one
            is_in_range = range_score < 1
            has_common_cause, is_involved, state = self._detect_common_cause(
                state, logits, previous.is_bias_or_gain & is_in_range, latch_state.project_flag_ages(len(logits))
            )
            is_ambiguous |= is_involved
            has_other_cause = is_misisolated | (has_common_cause & is_in_range)
        is_anomalous = unexplained_score.max(axis=-1, keepdims=True) >= self._parameters.anomaly_veto_score
        return AnomalyScores(range_score, unexplained_score, is_anomalous, is_ambiguous, has_other_cause), state

    def _compute_unexplained_score(self, disagreement_score: Floats, trust: TrustSelection) -> Floats:
        """Return `disagreement_score` without the sensor whose removal minimises the largest remaining score."""
        one_hot_predictors = trust.one_hot_predictors[: self._sensor_count]
        # `change` and `remaining` are indexed by tick, asset, sensor and the sensor that is left out.
        change = ((disagreement_score[..., None, 1:] - disagreement_score[..., None, :1]) @ one_hot_predictors)[
            ..., 0, :
        ]
        remaining = (disagreement_score[..., :1] + change) * self._off_diagonal
        left_out = remaining.max(axis=2).argmin(axis=-1).ravel()
        rows = remaining.reshape(len(left_out), self._sensor_count, -1)
        return rows[np.arange(len(left_out)), :, left_out].reshape(remaining.shape[:3])

    def _detect_common_cause(
        self, state: AnomalyState, logits: Floats, is_flagged: Bools, flag_age_ticks: Ints
    ) -> tuple[Bools, Bools, AnomalyState]:
        """Return whether a common cause is active (tick, asset, 1), the sensors that show it, and the next state.

        It begins with two sensors in `is_flagged` whose `flag_age_ticks` are alike, and ends when only one shows it.
        """
        parameters = self._parameters
        hold_ticks = parameters.common_cause_hold_ticks
        is_recent_flag = is_flagged & (flag_age_ticks >= parameters.min_common_cause_age_ticks)
        is_recent_flag &= flag_age_ticks <= parameters.max_common_cause_age_ticks
        is_onset = is_recent_flag.sum(axis=-1) > 1
        is_suspect = (logits[..., list(BIAS_OR_GAIN_CODES)] - logits[..., :1] > self._suspect_log_odds).any(axis=-1)
        has_begun = np.logical_or.accumulate(is_onset) | state.has_common_cause[:, 0]
        unsuspected_ticks = count_run_lengths(
            ~((is_suspect | is_flagged) & has_begun[..., None]), state.unsuspected_ticks
        )
        is_involved = unsuspected_ticks < hold_ticks
        has_ended = is_involved.sum(axis=-1) < 2
        is_active = forward_fill(is_onset[..., None], is_onset | has_ended, state.has_common_cause)
        next_state = AnomalyState(is_active[-1], np.where(is_active[-1], unsuspected_ticks[-1], hold_ticks))
        return is_active, is_involved & is_active, next_state
