"""Run the detector's stages on frames. A flagged sensor is left out of the next tick's predictions."""

import numpy as np

from steadfuse.recording import Bools, Floats, Ints
from steadfuse_edge.asset_state import State
from steadfuse_edge.fusion.decision import DecisionInput, FlagDecider
from steadfuse_edge.fusion.detector_state import PERSISTENT_NAMES, DetectorState
from steadfuse_edge.fusion.diagnosis import Diagnosis, concatenate_ticks
from steadfuse_edge.fusion.fault_category import CATEGORY_BY_CODE, DROPOUT_CODE, INVALID_CODE, FaultCategory
from steadfuse_edge.fusion.fault_latch import FaultLatch
from steadfuse_edge.fusion.features import RECENT_MEAN_RESIDUAL, FeatureExtractor
from steadfuse_edge.fusion.gain_detector import GainDetector
from steadfuse_edge.fusion.network import NetworkRunner, NetworkState
from steadfuse_edge.fusion.parameters import DEFAULT_PARAMETERS, DetectorParameters
from steadfuse_edge.fusion.process_anomaly import AnomalyDetector, AnomalyScores
from steadfuse_edge.fusion.reconstruction import Reconstructor
from steadfuse_edge.fusion.regression_bank import LAG_TICKS, RESIDUAL_TIME_CONSTANTS_TICKS, TrustSelection
from steadfuse_edge.fusion.residuals import ResidualGenerator
from steadfuse_edge.fusion.signature_checks import SignatureChecker
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import INVALID, LEVEL, detect_data_loss
from steadfuse_edge.running_statistics import MAX_CHUNK_TICKS

MIN_BATCH_TICKS = 8


class FusionEngine:
    """The detector for any number of assets. Its `State` is a `DetectorState` as arrays by stored name."""

    def __init__(self, model: Model, parameters: DetectorParameters = DEFAULT_PARAMETERS) -> None:
        sensors = model.description.sensors
        period_us = model.description.period_us
        thresholds = np.array([np.inf, *model.description.calibration.thresholds])
        self.tables = model.tables
        self.sensor_count = len(sensors)
        self.residual_generator = ResidualGenerator(sensors, model.tables)
        self.feature_extractor = FeatureExtractor(sensors, period_us, model.tables)
        self.network = NetworkRunner(model.graph)
        self.gain_detector = GainDetector(model.mixture, parameters)
        self.anomaly_detector = AnomalyDetector(model.tables, thresholds, parameters)
        self.signature_checker = SignatureChecker(sensors, period_us, model.tables, parameters)
        self.latch = FaultLatch([sensor.interval_us // period_us for sensor in sensors], parameters)
        self.decider = FlagDecider(thresholds, self.latch, parameters)
        self.reconstructor = Reconstructor(model, parameters)
        self._trust_selection = TrustSelection(self.tables, np.ones((1, self.sensor_count), bool))

    def create_state(self, asset_count: int) -> State:
        """Return the initial state of `asset_count` assets."""
        return DetectorState(
            residuals=self.residual_generator.create_state(asset_count),
            features=self.feature_extractor.create_state(asset_count),
            network=NetworkState(self.network.create_state(asset_count)),
            gain=self.gain_detector.create_state(asset_count),
            anomaly=self.anomaly_detector.create_state(asset_count),
            signatures=self.signature_checker.create_state(asset_count),
            decision=self.decider.create_state(asset_count, self.sensor_count),
            latch=self.latch.create_state(asset_count),
        ).to_arrays()

    def skip_ticks(self, arrays: State, gap_ticks: Ints) -> None:
        """Update `arrays` in place for assets whose next frame is `gap_ticks` later than expected, or earlier."""
        state = DetectorState.from_arrays(arrays)
        is_stale = (gap_ticks < 0) | (gap_ticks > max(RESIDUAL_TIME_CONSTANTS_TICKS))
        # The running statistics are out of date, but a faulty sensor stays flagged until it has been healthy again.
        is_stale_dropout = is_stale[:, None] & (state.latch.fault >= DROPOUT_CODE)
        fault = np.where(is_stale_dropout, state.latch.latched_fault, state.latch.fault)
        for name, initial in self.create_state(int(is_stale.sum())).items():
            if name not in PERSISTENT_NAMES:
                arrays[name][is_stale] = initial
        state.latch.fault[:] = fault
        state.residuals.age_ticks[gap_ticks > LAG_TICKS[1]] = 0

    def step(self, arrays: State, frames: Floats) -> tuple[Diagnosis, State]:
        """Return the diagnosis of `frames` (tick, asset, sensor, column), and the state that follows `arrays`."""
        state = DetectorState.from_arrays(arrays)
        is_missing = detect_data_loss(frames, self.residual_generator.dropout_timeouts_us)
        if len(frames) == 1:
            diagnosis, state = self._diagnose(state, frames, is_missing[0])
        else:
            diagnosis, state = self._diagnose_in_batches(state, frames, is_missing)
        return diagnosis, state.to_arrays()

    def _diagnose_in_batches(
        self, state: DetectorState, frames: Floats, is_missing: Bools
    ) -> tuple[Diagnosis, DetectorState]:
        """Give the same result as diagnosing `frames` one at a time.

        Flags seldom change, so each batch is diagnosed as if none did. If one does, the batch is repeated up to that
        tick.
        """
        diagnoses = []
        batch_ticks = MAX_CHUNK_TICKS
        while len(frames):
            tick_count = _count_unchanged_ticks(is_missing[:batch_ticks], is_missing[0])
            diagnosis, next_state = self._diagnose(state, frames[:tick_count], is_missing[0])
            batch_ticks = min(2 * batch_ticks, MAX_CHUNK_TICKS)
            categories = CATEGORY_BY_CODE[diagnosis.fault]
            valid_count = _count_unchanged_ticks(categories, CATEGORY_BY_CODE[state.latch.fault]) + 1
            if valid_count < tick_count:
                tick_count = valid_count
                batch_ticks = max(valid_count, MIN_BATCH_TICKS)
                diagnosis, next_state = self._diagnose(state, frames[:tick_count], is_missing[0])
            diagnoses.append(diagnosis)
            state = next_state
            frames = frames[tick_count:]
            is_missing = is_missing[tick_count:]
        return concatenate_ticks(diagnoses), state

    def _diagnose(self, state: DetectorState, frames: Floats, is_missing: Bools) -> tuple[Diagnosis, DetectorState]:
        """Run each stage once on `frames`, throughout which `is_missing` (asset, sensor) and the flags are constant."""
        previous = FaultCategory.from_codes(state.latch.fault)
        trust = self._get_trust(~(previous.is_flagged | is_missing))

        residuals, residual_state = self.residual_generator.step(state.residuals, frames, trust)
        features, feature_state = self.feature_extractor.step(state.features, frames, residuals, trust)
        output = self.network.step(features.values, features.context, state.network.recurrent_state)
        gain_test, gain_state = self.gain_detector.step(
            state.gain, residuals.level, trust.is_trusted, state.residuals.was_trusted, ~is_missing, residuals.is_new
        )
        anomaly, anomaly_state = self.anomaly_detector.step(
            state.anomaly, residuals, output.logits, trust, previous, state.latch
        )
        signatures, signature_state = self.signature_checker.step(
            state.signatures, frames, residuals, features, anomaly, trust, previous
        )
        missing_code = np.where(frames[..., INVALID] > 0, INVALID_CODE, DROPOUT_CODE) * is_missing
        decision_input = DecisionInput(output.logits, signatures, gain_test, missing_code, trust.is_trusted, previous)
        decision, decision_state, latch_state = self.decider.step(state.decision, state.latch, decision_input)

        is_healthy = decision.fault == 0
        is_ambiguous = anomaly.is_ambiguous & is_healthy
        reading = np.where(is_missing, np.nan, frames[..., LEVEL])
        values = self.reconstructor.reconstruct_values(
            reading, decision, output, gain_test, residuals.normalised_residual, trust
        )
        estimate = self.reconstructor.compute_estimate(output, trust, values, is_ambiguous)
        deviation = features.context[..., RECENT_MEAN_RESIDUAL] * self.tables.scale[:, LEVEL]
        diagnosis = Diagnosis(
            fault=decision.fault,
            reason=decision.reason,
            confidence=np.where(is_missing, 1, decision.confidence),
            reading=reading,
            value=values,
            deviation=np.where(trust.is_predictable[..., 0], deviation, np.nan),
            is_conclusive=is_missing | signatures.is_conclusive(decision.fault),
            weight=output.weights,
            is_ambiguous=is_ambiguous,
            anomaly_score=self._combine_anomaly_scores(anomaly, is_healthy, is_ambiguous, is_missing, trust),
            estimate=estimate.value,
            sigma=estimate.sigma,
            is_reliable=estimate.is_reliable,
        )
        next_state = DetectorState(
            residuals=residual_state,
            features=feature_state,
            network=NetworkState(output.next_memory),
            gain=gain_state,
            anomaly=anomaly_state,
            signatures=signature_state,
            decision=decision_state,
            latch=latch_state,
        )
        return diagnosis, next_state

    def _get_trust(self, is_trusted: Bools) -> TrustSelection:
        if not np.array_equal(is_trusted, self._trust_selection.is_trusted):
            self._trust_selection = TrustSelection(self.tables, is_trusted)
        return self._trust_selection

    def _combine_anomaly_scores(
        self, anomaly: AnomalyScores, is_healthy: Bools, is_ambiguous: Bools, is_missing: Bools, trust: TrustSelection
    ) -> Floats:
        """Return each sensor's contribution to the asset's `anomaly`."""
        # An out-of-range reading that no predictor can contradict may be real, whether or not it is flagged.
        is_unpredictable = ~(self.tables.is_predictable[: self.sensor_count, -1] | is_missing)
        is_credible = (trust.is_trusted & is_healthy) | is_unpredictable
        disagreement_score = np.maximum(anomaly.unexplained_score * is_healthy, is_ambiguous)
        return np.maximum(disagreement_score, anomaly.range_score * is_credible)


def _count_unchanged_ticks(values: Ints, initial: Ints) -> int:
    """Return the number of leading ticks at which `values` (tick, …) equals `initial`."""
    has_changed = (values != initial).reshape(len(values), -1).any(axis=1)
    return int(has_changed.argmax()) if has_changed.any() else len(values)
