"""The decision step: which sensors are flagged at each tick, as what, and by which rule."""

from typing import NamedTuple

import numpy as np

from steadfuse.enums import FlagReason
from steadfuse.recording import Bools, Floats, Ints
from steadfuse_edge.fusion.fault_category import DROPOUT_CODE, GAIN_CODE, IMPULSE_CODE, FaultCategory
from steadfuse_edge.fusion.fault_latch import FaultLatch, LatchState
from steadfuse_edge.fusion.fault_score import FaultScore
from steadfuse_edge.fusion.gain_detector import GainTest
from steadfuse_edge.fusion.parameters import DetectorParameters
from steadfuse_edge.fusion.signature_checks import Signatures
from steadfuse_edge.running_statistics import compute_cusum

VETOED_LOGIT = np.float32(-1e3)
OVERRIDE_MARGIN = 0.1  # log odds by which an override exceeds the highest threshold
REASON_CODES = {reason: reason.code for reason in FlagReason}


class DecisionState(NamedTuple):
    cusum: Floats  # (asset, sensor): the accumulated bias or gain score


class DecisionInput(NamedTuple):
    """The results of the earlier stages. Arrays are (tick, asset, sensor), unless a comment says otherwise."""

    logits: Floats  # (…, learned fault): the network's
    signatures: Signatures
    gain_test: GainTest
    missing_code: Ints  # `dropout` or `invalid` for a sensor without a usable reading, and otherwise 0
    is_trusted: Bools  # (asset, sensor)
    previous: FaultCategory  # of the tick before the first


class Decision(NamedTuple):
    """Arrays are (tick, asset, sensor)."""

    fault: Ints  # a `Fault` code
    reason: Ints  # a `FlagReason` code, which is 0 exactly where `fault` is
    confidence: Floats  # the probability of any fault
    is_gain_override: Bools  # the gain detector is certain of a gain, and the network is not


class FlagDecider:
    def __init__(self, thresholds: Floats, latch: FaultLatch, parameters: DetectorParameters) -> None:
        """`thresholds` has the log odds that raise a flag, indexed by fault code."""
        self._thresholds = thresholds
        self._max_threshold = thresholds[1:].max()
        self._latch = latch
        self._parameters = parameters

    def create_state(self, asset_count: int, sensor_count: int) -> DecisionState:
        return DecisionState(np.zeros((asset_count, sensor_count)))

    def step(
        self, state: DecisionState, latch_state: LatchState, inputs: DecisionInput
    ) -> tuple[Decision, DecisionState, LatchState]:
        """Apply the rules in order: signature vetoes, overrides, threshold and CUSUM, isolation, and the latch."""
        is_permitted = inputs.signatures.is_permitted
        logits = np.where(is_permitted, inputs.logits, VETOED_LOGIT)
        is_gain_override = self._override_logits(logits, GAIN_CODE, is_permitted, self._select_gain_faults(inputs))
        is_outlier_override = self._override_logits(logits, IMPULSE_CODE, is_permitted, inputs.signatures.is_outlier)
        score = FaultScore.from_logits(logits)

        is_candidate = score.is_bias_or_gain & inputs.is_trusted
        margin = self._compute_margin(score, is_candidate, inputs.previous)
        cusum = self._update_cusum(state.cusum, margin, is_candidate)
        is_over_threshold = margin > 0
        is_triggered = is_over_threshold | (cusum > self._parameters.cusum_threshold)
        if self._parameters.has_single_isolation and is_triggered.any():
            is_triggered &= _is_most_likely(score, is_candidate) | ~is_candidate
        fault, latch_state = self._latch.step(latch_state, inputs.previous, score, is_triggered, inputs.missing_code)

        reason = np.zeros(fault.shape, np.int64)
        if fault.any():
            # A later line takes precedence over an earlier one.
            reason[is_triggered] = REASON_CODES[FlagReason.CUSUM]
            reason[is_over_threshold] = REASON_CODES[FlagReason.NETWORK]
            reason[is_outlier_override] = REASON_CODES[FlagReason.OUTLIER]
            reason[is_gain_override] = REASON_CODES[FlagReason.GAIN_TEST]
            reason[~is_triggered] = REASON_CODES[FlagReason.HYSTERESIS]
            reason[fault == DROPOUT_CODE] = REASON_CODES[FlagReason.TIMEOUT]
            reason[fault > DROPOUT_CODE] = REASON_CODES[FlagReason.INVALID_SAMPLE]
            reason *= fault > 0
        return Decision(fault, reason, score.confidence, is_gain_override), DecisionState(cusum[-1]), latch_state

    def _select_gain_faults(self, inputs: DecisionInput) -> Bools:
        """Return the confirmed gains that are already flagged, or that stand out enough for a new flag."""
        gain_test = inputs.gain_test
        if not gain_test.is_confirmed.any():
            return gain_test.is_confirmed
        was_faulty = inputs.previous.is_signal_fault
        min_statistic = np.where(was_faulty.any(axis=-1, keepdims=True), self._parameters.second_gain_factor, 1)
        return gain_test.is_confirmed & (was_faulty | ((gain_test.statistic > min_statistic) & gain_test.is_leading))

    def _override_logits(self, logits: Floats, fault_code: int, is_permitted: Bools, is_detected: Bools) -> Bools:
        """Raise the `logits` of `fault_code` over every threshold, in place, and return where that was done.

        A logit is raised where `is_detected` and `is_permitted` are true, unless some fault's is already that high.
        """
        if not is_detected.any():
            return is_detected
        override_logit = logits[..., 0] + self._max_threshold + OVERRIDE_MARGIN
        is_override = is_detected & is_permitted[..., fault_code] & (logits[..., 1:].max(axis=-1) < override_logit)
        logits[..., fault_code][is_override] = override_logit[is_override]
        return is_override

    def _compute_margin(self, score: FaultScore, is_candidate: Bools, previous: FaultCategory) -> Floats:
        """Return `score` less its threshold, which is higher for a candidate on an asset with a bias or gain flag."""
        margin = score.log_odds - self._thresholds[score.kind]
        if previous.is_bias_or_gain.any():
            is_second_fault = is_candidate & previous.is_bias_or_gain.any(axis=-1, keepdims=True)
            margin -= self._parameters.second_fault_margin * is_second_fault
        return margin

    def _update_cusum(self, cusum: Floats, margin: Floats, is_candidate: Bools) -> Floats:
        """Return each tick's CUSUM, continued from `cusum`. A tick at which a sensor is no candidate resets it."""
        parameters = self._parameters
        return compute_cusum(
            np.where(is_candidate, margin + parameters.cusum_allowance, -parameters.cusum_threshold), cusum
        )


def _is_most_likely(score: FaultScore, is_candidate: Bools) -> Bools:
    """Mark each asset's candidate with the highest `score`. One sensor's bias also shifts the others' residuals."""
    candidate_log_odds = np.where(is_candidate, score.log_odds, -np.inf)
    return candidate_log_odds == candidate_log_odds.max(axis=-1, keepdims=True)
