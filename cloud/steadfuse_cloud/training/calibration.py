"""Calibrates the thresholds, `sigma` and the weight baselines on held-out data."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy import ndimage

from steadfuse.enums import LEARNED_FAULTS, Fault
from steadfuse.recording import Floats
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.training.batch_generator import TrainingBatch
from steadfuse_cloud.training.network import FusionNetwork, FusionOutputs
from steadfuse_cloud.training.trainer import iterate_forward_passes
from steadfuse_edge.fusion.fault_score import FaultScore
from steadfuse_edge.fusion.parameters import DEFAULT_PARAMETERS
from steadfuse_edge.model import Calibration
from steadfuse_edge.running_statistics import count_run_lengths

# The operating point on the ROC curve: false flags per asset and tick, for each fault kind.
FALSE_FLAG_RATES = np.array([4e-5, 2e-5, 1e-5, 2e-5, 0.5e-5])
# In log odds. A few hours of held-out data cannot justify values outside these, and real noise comes in bursts.
THRESHOLD_LIMITS = (4.0, 4.0, 2.5, 3.8, 5.3), 7.0
# So few false flags cannot be counted reliably. The threshold is found for this multiple of the rate, and then raised
# by its logarithm.
RATE_EXTRAPOLATION_FACTOR = 10
EPISODE_TICKS = 64  # High fault scores within one block of this length count as one false flag.
FALSE_ALARMS_PER_US = 0.25 / (7 * 86_400 * SECOND_US)  # one in four weeks
MIN_FALSE_FLAG_TICKS = 15  # lower limit on the assumed mean duration of a false flag
RECOVERY_TICKS = 80  # A high fault score this soon after a fault is not a false flag.


@torch.no_grad()
def calibrate_network(
    network: FusionNetwork, validation_batches: Iterable[TrainingBatch], unroll_ticks: int, period_us: int
) -> Calibration:
    peaks = []
    gain_scores = []
    suspect_runs = []
    errors = []
    weights = []
    tick_count = 0
    kinds = np.arange(1, len(LEARNED_FAULTS))
    for batch in validation_batches:
        outputs = FusionOutputs(
            *map(
                torch.cat, zip(*(pair[0] for pair in iterate_forward_passes(network, batch, unroll_ticks)), strict=True)
            )
        )
        is_healthy = (
            count_run_lengths(~batch.is_faulty, np.full(batch.is_faulty.shape[1:], RECOVERY_TICKS)) > RECOVERY_TICKS
        )
        log_odds, kind, _ = FaultScore.from_logits(outputs.logits.numpy())
        # Simulated flags are slower than real ones, so ticks at which they miss a fault are not counted.
        is_counted = (
            is_healthy & batch.is_trusted & ~(batch.is_trusted & (batch.labels > 0)).any(axis=-1, keepdims=True)
        )
        log_odds_by_kind = np.where((kind[..., None] == kinds) & is_counted[..., None], log_odds[..., None], -np.inf)
        peaks.append(
            np.maximum.reduceat(log_odds_by_kind, np.arange(0, len(log_odds), EPISODE_TICKS)).reshape(-1, len(kinds))
        )
        gain_scores.append(log_odds[(batch.labels == Fault.GAIN.code) & (kind == Fault.GAIN.code) & (log_odds > 0)])
        suspect_runs.append(_find_suspect_runs(np.where(is_counted, log_odds, -np.inf)))
        tick_count += log_odds[..., 0].size
        is_nominal = (is_healthy & batch.is_trusted).all(axis=-1)
        is_nominal = is_nominal if is_nominal.any() else np.ones_like(is_nominal)
        weights.append(outputs.weights.numpy()[is_nominal])
        errors.append(((outputs.estimate.numpy() - batch.truth) / outputs.sigma.numpy())[is_nominal])
    error = np.concatenate(errors)
    weight = np.concatenate(weights)
    error = np.abs(error[~np.isnan(error)])
    return Calibration(
        thresholds=tuple(_compute_thresholds(np.concatenate(peaks), np.concatenate(gain_scores), tick_count).tolist()),
        extended_on_delay_ticks=_compute_alarm_ticks(np.concatenate(suspect_runs), tick_count, period_us),
        sigma_factor=float(np.quantile(error, 0.95) / 1.96) if error.any() else 1.0,
        weights=tuple(weight.mean(axis=0).tolist()),
        weight_sigmas=tuple(weight.std(axis=0).tolist()),
    )


def _compute_thresholds(peaks: Floats, gain_scores: Floats, tick_count: int) -> Floats:
    """Return thresholds from the healthy `peaks` (episode, kind) and the `gain_scores` of real faults, in log odds."""
    ranks = (RATE_EXTRAPOLATION_FACTOR * FALSE_FLAG_RATES * tick_count).astype(int)
    ranked = np.sort(peaks, axis=0)[::-1]
    thresholds = (ranked[ranks, np.arange(len(ranks))] + np.log(RATE_EXTRAPOLATION_FACTOR)).clip(*THRESHOLD_LIMITS)
    # A gain is visible only while the plant is active. If most gain faults score low, their threshold is lowered by up
    # to 1.
    gain_index = Fault.GAIN.code - 1
    if len(gain_scores):
        thresholds[gain_index] = np.clip(
            np.quantile(gain_scores, 0.25), thresholds[gain_index] - 1, thresholds[gain_index]
        )
    return thresholds


def _find_suspect_runs(log_odds: Floats) -> Floats:
    """Return the peak and length (run, 2) of each run of high scores in `log_odds` (tick, stream, sensor)."""
    connectivity = np.zeros((3, 3, 3), bool)
    connectivity[:, 1, 1] = True
    labels, run_count = ndimage.label(log_odds > DEFAULT_PARAMETERS.max_healthy_score, connectivity)
    if not run_count:
        return np.empty((0, 2))
    return np.column_stack(
        [ndimage.maximum(log_odds, labels, np.arange(1, run_count + 1)), np.bincount(labels.ravel())[1:]]
    )


def _compute_alarm_ticks(suspect_runs: Floats, tick_count: int, period_us: int) -> int:
    """Return the on-delay that meets `FALSE_ALARMS_PER_US`, assuming exponentially distributed false flag lengths."""
    strongest_runs = suspect_runs[np.argsort(-suspect_runs[:, 0])][
        : int(RATE_EXTRAPOLATION_FACTOR * FALSE_FLAG_RATES.max() * tick_count) + 1
    ]
    mean_run_ticks = max(strongest_runs[:, 1].mean() if len(strongest_runs) else 0, MIN_FALSE_FLAG_TICKS)
    return int(mean_run_ticks * np.log(max(FALSE_FLAG_RATES.sum() / (FALSE_ALARMS_PER_US * period_us), 1)))
