"""Measures how the wear of the fleet to adapt to (the target) differs from that of the labelled fleet (the source)."""

from typing import NamedTuple

import numpy as np

from steadfuse.recording import Bools, Floats, Ints
from steadfuse_cloud.prognosis.batch_generator import WindowDataset
from steadfuse_cloud.prognosis.operating_conditions import COVARIANCE_RIDGE

MAX_WINDOWS = 5000
RECENT_STEP_COUNT = 3
WEAR_QUANTILES = 0.005, 0.995  # they bound the range of a channel's wear in the source
MAX_OUT_OF_RANGE_FRACTION = 0.15  # of the target's windows
MAX_GAIN_RATIO = 3.0  # a channel whose gain differs by this factor measures something else in the target
WORN_QUANTILE = 0.7  # of the wear's norm in the source, from which a window counts as worn
NOVELTY_QUANTILE = 0.99  # of the Mahalanobis distance of the source's worn windows, above which a window is novel


class DomainShift(NamedTuple):
    is_shifted: Bools  # (channel): its wear in the target is outside the source's range; at most half are
    novel_fraction: float  # the fraction of the target's worn windows that resemble none in the source


def measure_domain_shift(source: WindowDataset, target: WindowDataset, gains: Floats) -> DomainShift:
    """Compare `target` with `source`. `gains` are the channels' relative gains in the target's operating conditions."""
    _, source_wear = _sample_wear(source)
    target_units, target_wear = _sample_wear(target)
    low, high = np.quantile(source_wear, WEAR_QUANTILES, axis=0)
    is_comparable = np.abs(np.log(gains)) < np.log(MAX_GAIN_RATIO)
    out_of_range_fractions = np.where(is_comparable, ((target_wear < low) | (target_wear > high)).mean(axis=0), 1)
    is_shifted = out_of_range_fractions > max(MAX_OUT_OF_RANGE_FRACTION, np.median(out_of_range_fractions))
    # A channel that is shifted by its wear still counts towards novelty. It shows a failure mode for which the other
    # channels may also predict the wrong life.
    is_included = is_comparable | ~is_shifted
    novel_fraction = _estimate_novel_fraction(source_wear[:, is_included], target_wear[:, is_included], target_units)
    return DomainShift(is_shifted, novel_fraction)


def _sample_wear(dataset: WindowDataset) -> tuple[Ints, Floats]:
    """Return the unit and the recent wear (window, channel) of up to `MAX_WINDOWS` evenly spaced windows."""
    indexes = np.arange(0, len(dataset.units), len(dataset.units) // MAX_WINDOWS + 1)
    return dataset.units[indexes], dataset.get_windows(indexes).readings[:, :, -RECENT_STEP_COUNT:, 0].mean(axis=-1)


def _estimate_novel_fraction(source_wear: Floats, target_wear: Floats, target_units: Ints) -> float:
    moments = source_wear.T @ source_wear / len(source_wear)
    precision = np.linalg.inv(moments + COVARIANCE_RIDGE * np.eye(source_wear.shape[1]))
    source_norms = np.linalg.norm(source_wear, axis=1)
    min_worn_norm = np.quantile(source_norms, WORN_QUANTILE)
    is_target_worn = np.linalg.norm(target_wear, axis=1) >= min_worn_norm
    source_distances, target_distances = (
        ((wear @ precision) * wear).sum(axis=1)
        for wear in (source_wear[source_norms >= min_worn_norm], target_wear[is_target_worn])
    )
    fraction = np.sum(target_distances > np.quantile(source_distances, NOVELTY_QUANTILE)) / max(
        len(target_distances), 1
    )
    # One novel unit is added as a prior, so that a target without any wear yet does not count as similar.
    worn_unit_count = len(np.unique(target_units[is_target_worn]))
    return float((fraction * worn_unit_count + 1) / (worn_unit_count + 1))
