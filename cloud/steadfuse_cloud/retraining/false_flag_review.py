"""Finds long flags that a new season caused, and not a fault.

A sensor that the others predict only roughly, such as the outside temperature, is flagged once it leaves its range. If
it were faulty, the others would agree better without it. If they agree worse, its readings are correct.
"""

import numpy as np

from steadfuse.recording import Bools, Ints
from steadfuse_cloud.retraining.concatenation import SegmentConcatenation
from steadfuse_edge.fusion.fault_category import BIAS_OR_GAIN_CODES
from steadfuse_edge.fusion.regression_bank import RegressionTables, TrustSelection, predict_targets
from steadfuse_edge.monitor.fault_episodes import MAX_EPISODE_GAP_TICKS, find_intervals
from steadfuse_edge.preprocess.frames import LEVEL

WINDOW_TICKS = 400  # A shorter flag excludes too little data to be worth the risk of clearing it.
MIN_OUT_OF_RANGE_FRACTION = 0.25  # of a window's ticks at which the sensor is outside its range
MAX_MEAN_RESIDUAL = 2.0  # sigmas
# Without the sensor, the others' squared scores have to grow by this factor, plus this offset.
MIN_DISAGREEMENT_FACTOR = 1.5
MIN_DISAGREEMENT_OFFSET = 9.0


def find_false_flags(concatenation: SegmentConcatenation, fault: Ints, reference_tables: RegressionTables) -> Bools:
    """Return a mask (tick, sensor) of the bias and gain flags in `fault` that are false."""
    is_cleared = np.zeros(fault.shape, bool)
    is_bias_or_gain = np.isin(fault, BIAS_OR_GAIN_CODES)
    for sensor, is_flagged in enumerate(is_bias_or_gain.T):
        for first, last in find_intervals(is_flagged, MAX_EPISODE_GAP_TICKS):
            if window_count := (last + 1 - first) // WINDOW_TICKS:
                for rows in np.array_split(np.arange(first, last + 1), window_count):
                    is_cleared[rows, sensor] = _is_flag_false(concatenation, rows, sensor, reference_tables)
    return is_cleared & is_bias_or_gain


def _is_flag_false(
    concatenation: SegmentConcatenation, rows: Ints, sensor: int, reference_tables: RegressionTables
) -> bool:
    rows = rows[concatenation.is_present[rows].all(axis=1)]
    if (
        concatenation.find_out_of_range(reference_tables, rows)[:, sensor].sum()
        < MIN_OUT_OF_RANGE_FRACTION * WINDOW_TICKS
    ):
        return False
    level = concatenation.terms[rows, :, LEVEL]
    sensors = np.arange(len(reference_tables.centre))
    mean_residuals = (
        level[..., None] - predict_targets(reference_tables, concatenation.terms[rows, None])[:, 0, sensors]
    ).mean(axis=0)
    masks = TrustSelection(reference_tables, np.array([sensors >= 0, sensors != sensor])).predictor_mask[:, sensors]
    scores = (mean_residuals / reference_tables.mean_residual_sigma[-1, sensors])[sensors, masks]
    is_dependent = (reference_tables.predictors[sensors] == sensor).any(axis=1) & (sensors != sensor)
    error_with, error_without = (scores[:, is_dependent] ** 2).sum(axis=1)
    return bool(
        abs(mean_residuals[sensor, -1]) < MAX_MEAN_RESIDUAL * reference_tables.sigma[sensor, -1]
        and error_without > MIN_DISAGREEMENT_FACTOR * error_with + MIN_DISAGREEMENT_OFFSET
    )
