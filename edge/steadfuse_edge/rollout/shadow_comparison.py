"""Compare a candidate model with the active model on the same ticks."""

from collections.abc import Sequence

import numpy as np

from steadfuse.recording import Bools
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.fusion.diagnosis import Diagnosis
from steadfuse_edge.model import ModelDescription

WARMUP_TICKS = 300  # longer than the longest time constant of the features
COLD_START_TICKS = 64  # a model that has just started is not evaluated for this long
MISMATCH_AVERAGING_TICKS = 100  # the time constant of the mismatch fractions
MAX_ESTIMATE_GAP = 1.0  # between two estimates, in standard deviations of the target
# The maximum fraction of ticks with each mismatch. One asset exceeds it after 36 consecutive ticks; 3 for the estimate.
MISMATCH_LIMITS = {
    "the new model gave no estimate, or an implausible one,": 0.025,
    "the new model flagged a sensor": 0.3,
    "the new model reported a process anomaly": 0.3,
    "the new model marked its result as unreliable": 0.3,
}


def compute_observation_ticks(period_us: int) -> int:
    """Return the observation period: one day, limited to 200 to 3000 ticks. No newer model is adopted during it."""
    return min(max(86400 * SECOND_US // period_us, 2 * MISMATCH_AVERAGING_TICKS), 3000)


class ShadowComparison:
    """Count mismatches only at ticks that the older model finds healthy: in a new regime, that model is unreliable."""

    def __init__(self, description: ModelDescription, asset_count: int) -> None:
        self.max_estimate_gap = MAX_ESTIMATE_GAP * description.target.scale if description.target else np.inf
        self.tick_counts = np.zeros(asset_count, np.int64)
        self.estimate_gaps = np.zeros(asset_count)
        self._mismatch_fractions = np.zeros((asset_count, len(MISMATCH_LIMITS)))

    @property
    def median_tick_count(self) -> int:
        """The median number of compared ticks, over the assets that send data."""
        return int(np.median(self.tick_counts[self.tick_counts > 0])) if self.tick_counts.any() else 0

    def resume_from(self, earlier: "ShadowComparison") -> None:
        """Continue from the `earlier` comparison, for two models that are both warmed up already."""
        self.tick_counts = np.minimum(earlier.tick_counts, COLD_START_TICKS)
        self.estimate_gaps = earlier.estimate_gaps.copy()

    def compare_diagnoses(self, rows: Sequence[int], older: Diagnosis, newer: Diagnosis) -> None:
        gaps = older.estimate - newer.estimate
        mismatches = np.stack(
            [
                ~(np.abs(gaps) <= self.max_estimate_gap) & np.isfinite(older.estimate)
                | ~np.isfinite(newer.weight).all(axis=-1),
                _has_flag(newer),
                _has_process_anomaly(newer),
                ~newer.is_reliable,
            ],
            axis=-1,
        )
        is_warm = np.arange(len(gaps))[:, None] + self.tick_counts[rows] >= COLD_START_TICKS
        is_counted = is_warm & older.is_reliable & ~_has_flag(older) & ~_has_process_anomaly(older)
        fractions = self._mismatch_fractions[rows]
        for is_mismatch in mismatches & is_counted[..., None]:
            fractions += (is_mismatch - fractions) / MISMATCH_AVERAGING_TICKS
        self._mismatch_fractions[rows] = fractions
        self.estimate_gaps[rows] = np.nan_to_num(gaps[-1], posinf=0, neginf=0)
        self.tick_counts[rows] += len(gaps)

    def find_rejection_reason(self) -> str | None:
        """Return why the newer model is rejected, or None.

        The fractions are averaged over all assets, so that one real fault that only the newer model detects does not
        reject it.
        """
        fractions = self._mismatch_fractions[self.tick_counts > 0].sum(axis=0) / max(
            np.count_nonzero(self.tick_counts), 1
        )
        reasons = [
            text for (text, limit), fraction in zip(MISMATCH_LIMITS.items(), fractions, strict=True) if fraction > limit
        ]
        return f"{reasons[0]} where the older model found no fault" if reasons else None


def _has_flag(diagnosis: Diagnosis) -> Bools:
    return (diagnosis.fault > 0).any(axis=-1)


def _has_process_anomaly(diagnosis: Diagnosis) -> Bools:
    return (diagnosis.anomaly_score >= 1).any(axis=-1)
