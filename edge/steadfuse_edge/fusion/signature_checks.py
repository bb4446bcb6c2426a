"""Check the signatures that the samples must show before each kind of fault may be flagged.

On a plant unlike its training data, the network can be confident of a fault whose signature is absent.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steadfuse.enums import LEARNED_FAULTS
from steadfuse.recording import Bools, Floats, Ints
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.fusion.fault_category import BIAS_CODE, GAIN_CODE, IMPULSE_CODE, STUCK_CODE, FaultCategory
from steadfuse_edge.fusion.features import PREDICTED, Features, has_fast_sampling
from steadfuse_edge.fusion.parameters import DetectorParameters
from steadfuse_edge.fusion.process_anomaly import AnomalyScores
from steadfuse_edge.fusion.regression_bank import RegressionTables, TrustSelection
from steadfuse_edge.fusion.residuals import Residuals
from steadfuse_edge.preprocess.frames import FLAT_S, MEAN
from steadfuse_edge.preprocess.sensor_spec import SensorSpec
from steadfuse_edge.running_statistics import count_run_lengths

REST_RELATIVE_TOLERANCE = 1e-9


class SignatureState(NamedTuple):
    signature_age_ticks: Ints  # (asset, sensor, 2): since the last flat run, and since the last spike


class Signatures(NamedTuple):
    """Arrays are (tick, asset, sensor)."""

    is_permitted: Bools  # (…, learned fault): which kinds may be flagged
    is_outlier: Bools  # a single sample is enough for `impulse`; the network alone waits for a second one
    exceeds_healthy_residual: Bools  # further from its prediction than it ever was while healthy
    is_long_flat: Bools

    def is_conclusive(self, fault: Ints) -> Bools:
        """Return where the healthy sensor never behaved like this, given the codes in `fault`."""
        return ((fault == STUCK_CODE) & self.is_long_flat) | (self.exceeds_healthy_residual & (fault <= STUCK_CODE))


class SignatureChecker:
    def __init__(
        self, sensors: Sequence[SensorSpec], period_us: int, tables: RegressionTables, parameters: DetectorParameters
    ) -> None:
        self._tables = tables
        self._parameters = parameters
        intervals_s = np.array([sensor.interval_us for sensor in sensors]) / SECOND_US
        healthy_flat_s = tables.scale[:, FLAT_S]
        self._long_flat_s = parameters.long_flat_factor * np.maximum(healthy_flat_s - intervals_s, 0) + intervals_s / 2
        self._is_coarse = healthy_flat_s > parameters.coarse_flat_sample_count * intervals_s
        self._is_fast = has_fast_sampling(sensors, period_us)
        self._min_spike_score = parameters.min_spike_score * self._is_fast
        spike_hold_ticks = [
            parameters.spike_signature_hold_ticks + 3 * sensor.interval_us // period_us for sensor in sensors
        ]
        self._hold_ticks = np.array([[parameters.flat_signature_hold_ticks, ticks] for ticks in spike_hold_ticks])
        self._conclusive_score = parameters.conclusive_tolerance_factor * tables.tolerance
        self._is_monitored = np.array([not sensor.is_input for sensor in sensors])
        # (1, sensor): the sensor's bias or gain can be isolated while all sensors are trusted.
        self.is_isolable = TrustSelection(tables, np.ones((1, len(sensors)), bool)).is_isolable
        # An oscillating sensor's bias shows in its own mean, which needs no predictor.
        self._has_visible_offset = self.is_isolable & np.array([sensor.is_oscillating for sensor in sensors])

    def create_state(self, asset_count: int) -> SignatureState:
        return SignatureState(np.full((asset_count, *self._hold_ticks.shape), self._hold_ticks.max() + 1))

    def step(
        self,
        state: SignatureState,
        frames: Floats,
        residuals: Residuals,
        features: Features,
        anomaly: AnomalyScores,
        trust: TrustSelection,
        previous: FaultCategory,
    ) -> tuple[Signatures, SignatureState]:
        is_long_flat = frames[..., FLAT_S] > self._long_flat_s
        is_flat = frames[..., FLAT_S] > 0
        if is_flat.any():
            is_flat &= self._is_movement_expected(frames, residuals, anomaly, trust, is_long_flat)
        has_signature = np.stack([is_flat, self._detect_spikes(features)], axis=-1)
        age_ticks = count_run_lengths(~has_signature, state.signature_age_ticks)

        is_far_off = np.abs(residuals.disagreement[..., 0]) > self._conclusive_score
        is_far_off |= np.abs(features.mean_offset) > self._parameters.conclusive_offset
        signatures = Signatures(
            self._find_permitted_kinds(age_ticks, anomaly, trust, previous),
            self._detect_outliers(residuals, features, trust),
            is_far_off,
            is_long_flat,
        )
        return signatures, SignatureState(age_ticks[-1])

    def _find_permitted_kinds(
        self, age_ticks: Ints, anomaly: AnomalyScores, trust: TrustSelection, previous: FaultCategory
    ) -> Bools:
        was_faulty = previous.is_signal_fault
        is_normal = ~anomaly.is_anomalous
        is_comparable = self.is_isolable & (was_faulty | (trust.is_isolable & is_normal)) & ~anomaly.has_other_cause
        max_age_ticks = np.where(was_faulty[..., None], self._hold_ticks, self._parameters.max_signature_age_ticks)
        is_permitted = np.ones((*age_ticks.shape[:-1], len(LEARNED_FAULTS)), bool)
        is_permitted[..., BIAS_CODE] = is_comparable | (self._has_visible_offset & is_normal)
        is_permitted[..., GAIN_CODE] = is_comparable
        is_permitted[..., STUCK_CODE : IMPULSE_CODE + 1] = age_ticks <= max_age_ticks
        is_permitted[..., 1:] &= self._is_monitored[:, None]
        return is_permitted

    def _detect_spikes(self, features: Features) -> Bools:
        has_large_step = features.log_step > self._parameters.min_spike_log_step
        return (features.spike_score > self._min_spike_score) | (~self._is_fast & has_large_step)

    def _detect_outliers(self, residuals: Residuals, features: Features, trust: TrustSelection) -> Bools:
        is_outlier = residuals.normalised_residual > self._tables.outlier_threshold
        if is_outlier.any():
            min_error = self._parameters.min_outlier_error
            is_outlier &= np.abs(residuals.level - features.context[..., PREDICTED]) > min_error
            is_outlier &= trust.is_isolable & trust.is_trusted
            # The sensor itself must have jumped; otherwise its predictors have moved.
            is_outlier &= np.abs(residuals.level - residuals.recent_level) > min_error / 2
        return is_outlier

    def _is_movement_expected(
        self, frames: Floats, residuals: Residuals, anomaly: AnomalyScores, trust: TrustSelection, is_long_flat: Bools
    ) -> Bools:
        """Return where a flat run is a signature: the prediction contradicts it, or it is long and has no exemption."""
        parameters = self._parameters
        rest_values = self._tables.rest_values
        is_predictable = trust.is_predictable[..., 0]
        rest_distance = np.abs(frames[..., MEAN, None] - rest_values)
        is_at_rest = (rest_distance <= REST_RELATIVE_TOLERANCE * np.abs(rest_values)).any(axis=-1)
        min_residual = parameters.min_stuck_residual * (1 + is_at_rest)
        is_contradicted = (residuals.normalised_residual > min_residual) & is_predictable

        is_exempt = self._is_coarse & is_predictable
        if parameters.has_rest_exemption:
            is_exempt = is_exempt | is_at_rest
        if parameters.has_shutdown_exemption:
            # A stopped machine reads a constant value outside the normal range, and on more than one sensor.
            is_out_of_range = anomaly.range_score >= 1
            trusted_count = (is_out_of_range & trust.is_trusted).sum(axis=-1, keepdims=True)
            is_exempt = is_exempt | (is_out_of_range & (trusted_count > trust.is_trusted))
        return is_contradicted | (is_long_flat & ~is_exempt)
