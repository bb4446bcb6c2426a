"""The gain detector: small gain errors on a nonlinear machine, which the regressions' own error hides.

A Student t mixture describes the healthy plant. For each sensor and each candidate gain, the detector averages the
log-likelihood ratio of the readings with that gain divided out, against the readings as they are. One density serves
all sensors, so their statistics are comparable.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, NamedTuple

import numpy as np

from steadfuse.recording import Bools, Floats, Ints
from steadfuse.stored_names import StoredDataclass
from steadfuse_edge.fusion.parameters import DEFAULT_PARAMETERS, DetectorParameters
from steadfuse_edge.running_statistics import compute_ewma, count_run_lengths, forward_fill

# `Mixture.thresholds` is fitted with these constants.
CANDIDATE_GAINS = np.array([1, 0.8, 0.88, 0.93, 0.96, 1.04, 1.075, 1.14, 1.25], np.float32)
LEVEL_TIME_CONSTANT_TICKS = 8.0  # averages out noise, and the lags between sensors
# The ratio's short mean detects the end of a gain error, and its long mean the error itself.
STATISTIC_TIME_CONSTANTS_TICKS = (24.0, 400.0)
DEGREES_OF_FREEDOM = 8  # of each component's Student t
MAX_LOG_RATIO = 3.0  # in one tick, so that a few unusual ticks cannot outweigh many ordinary ones
SOFTMAX_SCALE = 10  # for interpolating between the candidate gains


@dataclass(frozen=True)
class Mixture(StoredDataclass):
    """A density over the `member_indexes` alone. Levels are in healthy standard deviations."""

    member_indexes: Ints  # (member): sensor indices
    zero_levels: Floats  # (member): the level of a reading of 0
    log_weights: Floats  # (component)
    means: Floats  # (component, member)
    covariances: Floats  # (component, member, member)
    thresholds: Floats  # (member): the mean log-likelihood ratio that indicates a gain error

    STORED_NAMES: ClassVar = {"member_indexes": "members", "zero_levels": "zero"}


class GainState(NamedTuple):
    mean_level: Floats  # (asset, 1, member)
    mean_log_ratios: Floats  # (asset, time constant, member, gain)
    over_threshold_ticks: Ints  # (asset, member)
    is_confirmed: Bools  # (asset, member, 1)


class GainTest(NamedTuple):
    """Arrays are (tick, asset, sensor)."""

    statistic: Floats  # the most likely gain's mean log-likelihood ratio, over the sensor's threshold
    is_confirmed: Bools  # the statistic has stayed over 1 for the on-delay, and has not been released since
    is_leading: Bools  # no other trusted sensor's ratio comes near
    gain: Floats


class Conditionals(NamedTuple):
    """Each component's distribution of each member, given the other trusted members."""

    to_residuals: Floats  # (component, member, member)
    variances: Floats  # (component, member)
    log_scales: Floats  # (component, member): the component's weight, and the density's normalisation
    exponents: Floats  # (member): of the Student t


class GainDetector:
    def __init__(self, mixture: Mixture, parameters: DetectorParameters = DEFAULT_PARAMETERS) -> None:
        self._mixture = mixture
        self._parameters = parameters
        self._get_conditionals = lru_cache(maxsize=32)(self._compute_conditionals)

    def create_state(self, asset_count: int) -> GainState:
        member_count = len(self._mixture.member_indexes)
        return GainState(
            mean_level=np.zeros((asset_count, 1, member_count), np.float32),
            mean_log_ratios=np.zeros(
                (asset_count, len(STATISTIC_TIME_CONSTANTS_TICKS), member_count, len(CANDIDATE_GAINS) - 1), np.float32
            ),
            over_threshold_ticks=np.zeros((asset_count, member_count), np.int64),
            is_confirmed=np.zeros((asset_count, member_count, 1), bool),
        )

    def step(
        self, state: GainState, level: Floats, is_trusted: Bools, was_trusted: Bools, is_received: Bools, is_new: Bools
    ) -> tuple[GainTest, GainState]:
        """Test `level` (tick, asset, sensor). `is_new` (asset) marks no history; other masks are (asset, sensor)."""
        parameters = self._parameters
        members = self._mixture.member_indexes
        shape = level.shape
        result = GainTest(np.zeros(shape), np.zeros(shape, bool), np.zeros(shape, bool), np.ones(shape))
        if not len(members):
            return result, state
        level = level[..., members]
        is_trusted = is_trusted[:, members]
        was_trusted = was_trusted[:, members]
        is_received = is_received[:, members]

        initial_level = np.where(is_new[:, None, None], level[0][:, None], state.mean_level)
        level, mean_level = compute_ewma(level, initial_level, (LEVEL_TIME_CONSTANT_TICKS,))
        log_ratios = self._compute_log_ratios_by_asset(level[:, 0], is_trusted) * is_received[..., None]
        # A newly flagged sensor may have caused the others' ratios, so those are reset; so is a newly trusted one's.
        has_new_flag = (was_trusted & ~is_trusted & is_received).any(axis=-1, keepdims=True)
        is_reset = (has_new_flag | ~was_trusted) & is_trusted
        means, mean_log_ratios = compute_ewma(
            log_ratios, state.mean_log_ratios * ~is_reset[:, None, :, None], STATISTIC_TIME_CONSTANTS_TICKS
        )

        long_term_ratio = means[:, 1].max(axis=-1)
        gain_weights = np.exp(SOFTMAX_SCALE * (means[:, 1] - long_term_ratio[..., None]))
        gain_weights /= gain_weights.sum(axis=-1, keepdims=True)
        recent_ratio = (gain_weights * means[:, 0]).sum(axis=-1)
        long_term_ratio *= recent_ratio > parameters.min_recent_gain_statistic
        statistic = long_term_ratio / self._mixture.thresholds

        # A shorter error is left to the network, and the more so once the network has flagged it.
        over_threshold_ticks = count_run_lengths(statistic > 1, state.over_threshold_ticks)
        is_set = over_threshold_ticks > parameters.gain_on_delay_ticks * (2 - is_trusted)
        is_set &= recent_ratio > self._mixture.thresholds
        is_released = statistic < parameters.gain_release_fraction
        is_confirmed = forward_fill(is_set[..., None], is_set | is_released, state.is_confirmed)
        second_largest_ratio = np.sort(long_term_ratio * is_trusted)[..., -2:-1]

        result.statistic[..., members] = statistic
        result.is_confirmed[..., members] = is_confirmed[..., 0]
        result.is_leading[..., members] = long_term_ratio > parameters.min_gain_lead_ratio * second_largest_ratio
        result.gain[..., members] = gain_weights @ CANDIDATE_GAINS[1:]
        return result, GainState(mean_level, mean_log_ratios, over_threshold_ticks[-1], is_confirmed[-1])

    def compute_log_ratios(self, level: Floats, trusted_bytes: bytes) -> Floats:
        """Return the log-likelihood ratio (row, member, gain) of each gain against none, for `level` (row, member).

        `trusted_bytes` is the members' boolean mask as bytes, which makes it a cache key.
        """
        conditionals = self._get_conditionals(trusted_bytes)
        is_trusted = np.frombuffer(trusted_bytes, bool)
        centred = level - self._mixture.means[:, None]
        residuals = centred @ conditionals.to_residuals
        scaled = residuals / conditionals.variances[:, None]
        # Squared Mahalanobis distances from each component: of all trusted members, less each member's own term.
        peer_distances = (scaled * centred) @ is_trusted.astype(np.float32)[:, None] - scaled * residuals * is_trusted
        corrected = residuals[:, None] + (1 / CANDIDATE_GAINS - 1)[:, None, None] * (level - self._mixture.zero_levels)
        member_distances = corrected * corrected / conditionals.variances[:, None, None]
        distances = np.maximum(peer_distances, 0)[:, None] + member_distances
        log_kernels = conditionals.exponents * np.log1p(distances / DEGREES_OF_FREEDOM)
        log_densities = conditionals.log_scales[:, None, None] - log_kernels
        max_log_density = log_densities.max(axis=0)
        log_likelihoods = max_log_density + np.log(np.exp(log_densities - max_log_density).sum(axis=0))
        log_likelihoods -= np.log(CANDIDATE_GAINS)[:, None, None]
        # Where no gain brings the plant near a component, the cause is not a gain error.
        is_in_distribution = distances.min(axis=0).min(axis=0) < 3 * len(is_trusted) + 10
        log_ratios = (log_likelihoods[1:] - log_likelihoods[0]).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        return (log_ratios * is_in_distribution).transpose(1, 2, 0)

    def _compute_log_ratios_by_asset(self, level: Floats, is_trusted: Bools) -> Floats:
        """Apply `compute_log_ratios` to `level` (tick, asset, member), once for each distinct row of `is_trusted`."""
        tick_count, _, member_count = level.shape
        log_ratios = np.empty((*level.shape, len(CANDIDATE_GAINS) - 1), np.float32)
        masks = [row.tobytes() for row in is_trusted]
        for mask in set(masks):
            assets = [asset for asset, asset_mask in enumerate(masks) if asset_mask == mask]
            rows = level[:, assets].reshape(-1, member_count)
            log_ratios[:, assets] = self.compute_log_ratios(rows, mask).reshape(tick_count, -1, *log_ratios.shape[2:])
        return log_ratios

    def _compute_conditionals(self, trusted_bytes: bytes) -> Conditionals:
        is_trusted = np.frombuffer(trusted_bytes, bool)
        covariances = self._mixture.covariances.astype(float)
        is_trusted_pair = np.outer(is_trusted, is_trusted)
        identity = np.eye(len(is_trusted))
        trusted_covariances = np.where(is_trusted_pair, covariances, identity)
        precisions = np.linalg.inv(trusted_covariances) * is_trusted_pair
        slopes = precisions @ covariances
        diagonal_precisions = np.where(is_trusted, np.diagonal(precisions, axis1=1, axis2=2), 1)
        unexplained_variances = np.diagonal(covariances - covariances @ slopes, axis1=1, axis2=2)
        variances = np.where(is_trusted, 1 / diagonal_precisions, unexplained_variances)
        log_determinants = np.linalg.slogdet(trusted_covariances)[1][:, None] + np.log(variances) * ~is_trusted
        conditionals = Conditionals(
            to_residuals=np.where(is_trusted, precisions / diagonal_precisions[:, None], identity - slopes),
            variances=variances,
            log_scales=self._mixture.log_weights[:, None] - log_determinants / 2,
            exponents=(DEGREES_OF_FREEDOM + is_trusted.sum() + ~is_trusted) / 2,
        )
        return Conditionals(*(array.astype(np.float32) for array in conditionals))
