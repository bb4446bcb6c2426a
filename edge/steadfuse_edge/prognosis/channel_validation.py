"""Distinguishes a failing sensor from a wearing machine, cycle by cycle.

A channel that deviates from the other channels' prediction is reconstructed from them. The reconstruction goes back to
the fault's onset, because the life network also reads past cycles.

A channel's test statistic is its smoothed residual, in the standard deviations that it had on healthy sensors.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from steadfuse.recording import Bools, Floats
from steadfuse_edge.prognosis.degradation_filter import (
    RECENT_CYCLES,
    WHITE_NOISE_SIGMAS,
    DegradationModel,
    compute_masked_precision,
    count_flat_runs,
    create_kalman_state,
    step_kalman_filter,
)
from steadfuse_edge.running_statistics import count_run_lengths

FLAG_THRESHOLD = 4.5  # the test statistic above which a channel is flagged
CLEAR_THRESHOLD = 1.5  # the test statistic below which a flag is cleared
MIN_CANDIDATE_FRACTION = 0.75  # of the largest test statistic; a channel that reaches it may be the faulty one
ISOLATION_MARGIN = 6.0  # the squared statistic by which the isolated channel must lead the other candidates
FLEET_WEIGHT = 3.0  # the weight of a candidate's recent distance from the fleet in its isolation score
MIN_PAIR_CORRELATION = 0.5  # the partial correlation over the fleet above which two channels form a pair
SWAP_MARGIN = 2.0  # the excess fleet distance at which a flag moves to the other channel of a pair
RECOVERY_LOG_ODDS = 6.0  # the log odds at which an offset is considered to have ended
MAX_FLAGGED_CHANNELS = 2  # if more channels disagree, the machine has changed in a way that training did not show
LOOKBACK_CYCLES = 128
CUSUM_ALLOWANCE = 0.1  # standard deviations; an offset is traced back for as long as it exceeded this


def find_usable_rows(degradation_model: DegradationModel, readings: Floats, levels: Floats) -> Bools:
    """Return the rows in which at least half of the channels work. Fewer would give an overconfident prediction."""
    missing_counts = count_run_lengths(np.isnan(levels), np.full(levels.shape[1], RECENT_CYCLES))
    is_working = (missing_counts < RECENT_CYCLES) & (count_flat_runs(readings) <= degradation_model.max_flat_cycles)
    return is_working.mean(axis=1) >= 0.5


class ValidationStage(NamedTuple):
    """The validated history that applied from `first_row` to its last row. No past row was revised in that interval."""

    first_row: int
    levels: Floats  # (row, channel)
    is_reconstructed: Bools  # (row from `first_row` on, channel)


def validate_channels(
    degradation_model: DegradationModel, readings: Floats, levels: Floats
) -> Iterator[ValidationStage]:
    """Yield the stages of one unit's history. No row's diagnosis depends on a later row.

    `readings` are in the channels' own units, and `levels` are the same rows normalised for the operating condition.
    """
    validator = ChannelValidator(degradation_model, readings, levels)
    first_row = 0
    for row in range(len(levels)):
        if revisions := validator.diagnose_row(row):
            if row > first_row:
                validated_levels = validator.validated_levels[:row].copy()
                yield ValidationStage(first_row, validated_levels, ~validator.is_trusted[first_row:row])
            validator.apply_revisions(row, revisions)
            first_row = row
    yield ValidationStage(first_row, validator.validated_levels, ~validator.is_trusted[first_row:])


class ChannelRevision(NamedTuple):
    """A new diagnosis of `channel`, which applies retroactively from `first_row`."""

    channel: int
    first_row: int
    is_healthy: bool


class ChannelValidator:
    """Diagnoses the channels of one history, row by row."""

    def __init__(self, degradation_model: DegradationModel, readings: Floats, levels: Floats) -> None:
        channel_count = levels.shape[1]
        self.degradation_model = degradation_model
        self.levels = levels
        self.validated_levels = levels.copy()
        self._flat_counts = count_flat_runs(readings)
        self._is_working = np.isfinite(levels) & (self._flat_counts <= degradation_model.max_flat_cycles)
        self.is_trusted = self._is_working.copy()
        self._is_cleared = np.zeros(levels.shape, bool)
        self._is_flagged = np.zeros(channel_count, bool)
        self._recovery_cusum = np.zeros(channel_count)
        self._onset_rows = np.zeros(channel_count, np.int64)  # the first untrusted row of each flagged channel
        self._filter_states = deque([create_kalman_state(degradation_model)], maxlen=LOOKBACK_CYCLES + 1)

    def diagnose_row(self, row: int) -> list[ChannelRevision]:
        """Filter `row`, update the flags, and return the revisions that follow for it and for earlier rows."""
        self.is_trusted[row] &= ~self._is_flagged
        self._filter_row(row)
        if self._is_flagged.any():
            self._clear_flags(row)
        newly_stuck = np.flatnonzero(self._flat_counts[row] == self.degradation_model.max_flat_cycles + 1).tolist()
        revisions = [
            ChannelRevision(channel, row + 1 - self._flat_counts[row, channel], is_healthy=False)
            for channel in newly_stuck
        ]
        if swap_revisions := self._swap_paired_flag(row):
            return revisions + swap_revisions
        if (faulty_channels := self._isolate_faults(row)) is None:
            # The machine has changed, and the first channels to show the change were flagged wrongly.
            revisions += [
                ChannelRevision(channel, self._onset_rows[channel], is_healthy=True)
                for channel in np.flatnonzero(self._is_flagged).tolist()
            ]
            self._is_flagged[:] = False
        for channel in faulty_channels or ():
            self._is_flagged[channel] = True
            self._recovery_cusum[channel] = 0
            self._onset_rows[channel] = row + 1 - self._estimate_fault_cycles(channel)
            revisions.append(ChannelRevision(channel, self._onset_rows[channel], is_healthy=False))
        return revisions

    def apply_revisions(self, row: int, revisions: Sequence[ChannelRevision]) -> None:
        """Filter again the rows up to `row` that `revisions` affect, going back at most `LOOKBACK_CYCLES`."""
        oldest_row = row + 2 - len(self._filter_states)
        for channel, first_row, is_healthy in revisions:
            rows = slice(max(first_row, oldest_row), row + 1)
            self.is_trusted[rows, channel] = self._is_working[rows, channel] & is_healthy
        revised_rows = range(max(min(revision.first_row for revision in revisions), oldest_row), row + 1)
        for _ in revised_rows:
            self._filter_states.pop()
        for revised_row in revised_rows:
            self._filter_row(revised_row)

    def _filter_row(self, row: int) -> None:
        is_trusted = self.is_trusted[row]
        state = step_kalman_filter(self.degradation_model, self._filter_states[-1], self.levels[row], is_trusted)
        state.mean_residuals[:, self._is_cleared[row]] = 0
        self._filter_states.append(state)
        self.validated_levels[row] = np.where(is_trusted, self.levels[row], state.predicted)

    def _clear_flags(self, row: int) -> None:
        """Clear the flag of each channel whose offset has decayed, or has ended with `RECOVERY_LOG_ODDS`."""
        is_received = np.isfinite(self.levels[row])
        state = self._filter_states[-1]
        offset = self._filter_states[-2].mean_residuals[1]
        log_likelihood_ratio = is_received * offset * (offset / 2 - state.residual)
        self._recovery_cusum = np.maximum(self._recovery_cusum + log_likelihood_ratio, 0)
        is_consistent = np.abs(state.mean_residuals / self.degradation_model.statistic_sigmas) < CLEAR_THRESHOLD
        has_recovered = is_consistent.all(axis=0) | (is_consistent[0] & (self._recovery_cusum > RECOVERY_LOG_ODDS))
        self._is_cleared[row] = self._is_flagged & is_received & has_recovered
        self._is_flagged &= ~self._is_cleared[row]
        state.mean_residuals[:, self._is_cleared[row]] = 0

    def _swap_paired_flag(self, row: int) -> list[ChannelRevision]:
        """Move a flag to the other channel of a correlated pair, if a growing drift shows that one to be faulty."""
        for flagged in np.flatnonzero(self._is_flagged & self._is_working[row]).tolist():
            is_included = self.is_trusted[row] | (np.arange(len(self._is_flagged)) == flagged)
            precision = compute_masked_precision(self.degradation_model.fleet_moments, is_included)
            is_paired = (
                precision[flagged] ** 2 > MIN_PAIR_CORRELATION**2 * precision[flagged, flagged] * precision.diagonal()
            )
            distances = self._compute_fleet_distances(row, is_included) * is_paired
            paired = int(distances.argmax())
            if distances[paired] > distances[flagged] + SWAP_MARGIN:
                onset_row = self._onset_rows[flagged]
                self._is_flagged[flagged] = False
                self._is_flagged[paired] = True
                self._recovery_cusum[paired] = 0
                self._onset_rows[paired] = onset_row
                return [
                    ChannelRevision(flagged, onset_row, is_healthy=True),
                    ChannelRevision(paired, onset_row, is_healthy=False),
                ]
        return []

    def _isolate_faults(self, row: int) -> list[int] | None:
        """Return the channels without which the others are consistent.

        The list is empty while the choice is ambiguous. Return None if too many channels would have to be flagged.
        """
        is_trusted = self.is_trusted[row]
        state = self._filter_states[-1]
        mean_residuals = state.mean_residuals * is_trusted
        precision = state.precision
        faulty_channels: list[int] = []
        while (statistics := np.abs(mean_residuals / self.degradation_model.statistic_sigmas)).max() > FLAG_THRESHOLD:
            flag_count = self._is_flagged.sum() + len(faulty_channels) + 1
            if flag_count > MAX_FLAGGED_CHANNELS or flag_count >= is_trusted.sum() - 1:
                return None
            time_constant_index = statistics.max(axis=1).argmax()
            # Paired channels, such as a shaft's speed and its corrected speed, explain each other's offsets equally
            # well. The fleet distance prefers the one without which the unit is closer to the fleet.
            scores = (mean_residuals[time_constant_index] / WHITE_NOISE_SIGMAS[time_constant_index]) ** 2
            scores += FLEET_WEIGHT * self._compute_fleet_distances(row, is_trusted)
            scores[statistics[time_constant_index] < MIN_CANDIDATE_FRACTION * statistics.max()] = -np.inf
            second, best = np.argsort(scores)[-2:].tolist()
            if scores[best] < scores[second] + ISOLATION_MARGIN:
                return []
            faulty_channels.append(best)
            # Remove the contribution of `best` from the residuals and the precision matrix.
            norms = np.sqrt(np.where(is_trusted, precision.diagonal(), 1))
            is_trusted = is_trusted & (np.arange(len(is_trusted)) != best)
            correlations = precision[best] / (norms * norms[best]) * is_trusted
            mean_residuals = mean_residuals - np.outer(mean_residuals[:, best], correlations)
            mean_residuals = mean_residuals / np.sqrt(1 - correlations**2) * is_trusted
            precision = precision - np.outer(precision[best], precision[best]) / precision[best, best]
        return faulty_channels

    def _compute_fleet_distances(self, row: int, is_included: Bools) -> Floats:
        """Return each channel's part of the squared Mahalanobis distance between the recent rows and the fleet."""
        precision = compute_masked_precision(self.degradation_model.fleet_moments, is_included)
        rows = slice(max(row + 1 - RECENT_CYCLES, 0), row + 1)
        is_raw = is_included & self._is_flagged & self._is_working[rows]
        weighted_mean = precision @ np.where(is_raw, self.levels[rows], self.validated_levels[rows]).mean(axis=0)
        return weighted_mean**2 / np.where(is_included, precision.diagonal(), 1)

    def _estimate_fault_cycles(self, channel: int) -> int:
        """Return for how many cycles `channel` has had its offset, from the maximum of a backward CUSUM."""
        statistics = (
            self._filter_states[-1].mean_residuals[:, channel] / self.degradation_model.statistic_sigmas[:, channel]
        )
        direction = np.sign(statistics[np.abs(statistics).argmax()])
        residuals = np.array([state.residual[channel] for state in reversed(self._filter_states)])
        return 1 + int(np.cumsum(direction * residuals - CUSUM_ALLOWANCE).argmax())
