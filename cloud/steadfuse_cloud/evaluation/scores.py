"""Scores a detector's output against the injected faults."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.metrics import auc, confusion_matrix, f1_score, roc_curve

from steadfuse.enums import FAULTS, Fault
from steadfuse.recording import Bools, Floats, Ints
from steadfuse_cloud.evaluation.trial_generator import FaultTrial
from steadfuse_edge.monitor.fault_episodes import find_dominant_fault
from steadfuse_edge.running_statistics import count_run_lengths

SCORED_FAULTS = (Fault.BIAS, Fault.GAIN, Fault.STUCK, Fault.IMPULSE)
CLEARING_GRACE_TICKS = 80  # A flag this soon after a fault is not a false flag.


class FaultOutcome(NamedTuple):
    """The detector's result for one injected fault."""

    scenario: str
    sensor_index: int
    kind: Fault
    diagnosed_kind: Fault  # the flag's dominant kind; `ok` if the fault was missed
    delay_ticks: int | None  # None if the fault was missed


class DetectionSummary(NamedTuple):
    fault_count: int
    detected_fraction: float
    classified_fraction: float  # of the faults; the diagnosed kind was the true one
    delay_ticks: float | None  # median over the detected faults

    @classmethod
    def from_outcomes(cls, outcomes: Sequence[FaultOutcome]) -> "DetectionSummary":
        delays = [outcome.delay_ticks for outcome in outcomes if outcome.delay_ticks is not None]
        classified_count = sum(outcome.diagnosed_kind is outcome.kind for outcome in outcomes)
        fault_count = max(len(outcomes), 1)
        return cls(
            len(outcomes),
            len(delays) / fault_count,
            classified_count / fault_count,
            float(np.median(delays)) if delays else None,
        )


class RocCurve(NamedTuple):
    false_positive_rates: Floats
    true_positive_rates: Floats
    area: float


class DetectionScores:
    def __init__(self, trials: Sequence[FaultTrial], names: Sequence[str], period_us: int, codes: Ints) -> None:
        """Compare the diagnosed fault `codes` (tick, trial, sensor) with the faults of the `trials`."""
        # Data loss that the recording already had is neither a detection nor an error.
        self.has_data = codes < Fault.DROPOUT.code
        codes = codes * self.has_data
        self.true_codes = np.zeros_like(codes)
        self.outcomes = list[FaultOutcome]()
        for trial_index, trial in enumerate(trials):
            for fault in trial.faults:
                start, end = trial.get_fault_rows(fault, period_us)
                sensor = names.index(fault.sensor)
                self.true_codes[start:end, trial_index, sensor] = fault.kind.code
                fault_codes = codes[start:end, trial_index, sensor]
                detection = (
                    (find_dominant_fault(fault_codes), int((fault_codes > 0).argmax()))
                    if fault_codes.any()
                    else (Fault.OK, None)
                )
                self.outcomes.append(FaultOutcome(trial.scenario, sensor, fault.kind, *detection))
        self.is_healthy: Bools = (
            count_run_lengths(self.true_codes == 0, np.full(codes.shape[1:], CLEARING_GRACE_TICKS))
            > CLEARING_GRACE_TICKS
        )
        self.false_flags = [FAULTS[code] for code in codes[find_rising_edges(codes > 0) & self.is_healthy]]

    def compute_confusion_matrix(self) -> Ints:
        """Return counts (true code, diagnosed code), with false flags in the row of `ok` and misses in its column."""
        if not self.outcomes and not self.false_flags:  # scikit-learn rejects empty input.
            return np.zeros((Fault.DROPOUT.code,) * 2, int)
        return confusion_matrix(*self._list_code_pairs(), labels=np.arange(Fault.DROPOUT.code))

    def compute_macro_f1(self) -> float:
        """Return the mean F1 score of the `SCORED_FAULTS`. A kind that never occurs scores 0."""
        if not self.outcomes:
            return 0.0
        labels = [kind.code for kind in SCORED_FAULTS]
        return float(f1_score(*self._list_code_pairs(), labels=labels, average="macro", zero_division=0))

    def _list_code_pairs(self) -> tuple[list[int], list[int]]:
        """Return the true codes and the diagnosed codes of all injected faults and false flags."""
        true_kinds = [outcome.kind for outcome in self.outcomes] + [Fault.OK] * len(self.false_flags)
        diagnosed_kinds = [outcome.diagnosed_kind for outcome in self.outcomes] + self.false_flags
        return [kind.code for kind in true_kinds], [kind.code for kind in diagnosed_kinds]

    def compute_roc(self, kind: Fault, confidence: Floats) -> RocCurve:
        """Return the ROC curve of the ticks with `kind` against healthy ones. A ramp counts from its first tick."""
        is_positive = self.true_codes == kind.code
        is_scored = is_positive | (self.is_healthy & self.has_data)
        false_rates, true_rates, _ = roc_curve(is_positive[is_scored], confidence[is_scored])
        return RocCurve(false_rates, true_rates, float(auc(false_rates, true_rates)))


def find_rising_edges(is_flagged: Bools) -> Bools:
    """Return whether a flag rises at each tick."""
    return np.diff(is_flagged.astype(np.int8), axis=0, prepend=0) > 0


def compute_rms(errors: Floats) -> float | None:
    known_errors = errors[~np.isnan(errors)]
    return float(np.sqrt(np.mean(known_errors**2))) if len(known_errors) else None
