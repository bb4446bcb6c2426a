"""Rescales the operating conditions, without labels, so that equal wear gives equal levels in all of them.

Otherwise a network that was trained in one condition would overestimate the life in another, where wear is less
visible. A unit is equally worn just before and just after a change of condition, so the ratio of its levels at the
change is the ratio of the two conditions' gains.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from steadfuse.cycle_history import CycleHistory
from steadfuse.recording import Floats
from steadfuse_edge.prognosis.window_builders import CycleWindowBuilder

PRE_CHANGE_ROWS = 8  # the rows before a change, whose mean measures the wear independently of the noise at the change
MIN_WEAR_SCORE = 3.0  # the standard errors by which the wear must be visible in both conditions
LOG_GAIN_PRIOR_SIGMA = 0.5  # the prior standard deviation of a log gain


def equalise_condition_gains(
    window_builder: CycleWindowBuilder, source: Sequence[CycleHistory], target: Sequence[CycleHistory]
) -> tuple[CycleWindowBuilder, Floats]:
    """Return the rescaled `window_builder`, and each channel's mean gain in `target` relative to `source`.

    `source` is the labelled fleet, whose levels keep their scale. `target` is the fleet to adapt to.
    """
    tables = window_builder.tables
    condition_count = len(tables.centres)
    sums, squares = np.zeros((2, condition_count, condition_count, len(window_builder.channels)))
    row_counts = np.zeros((2, condition_count))  # in `source` and in `target`
    for index, history in enumerate([*source, *target]):
        rows, _, residuals = window_builder.compute_residuals(history)
        conditions, _ = tables.find_nearest(history.to_matrix(window_builder.settings)[rows])
        levels = np.nan_to_num(residuals)
        row_counts[int(index >= len(source))] += np.bincount(conditions, minlength=condition_count)
        rows_before = PRE_CHANGE_ROWS + np.flatnonzero(np.diff(conditions[PRE_CHANGE_ROWS:]))
        rows_after = rows_before + 1
        is_known = levels[rows_before] * levels[rows_after] != 0
        wear = sum(levels[rows_before - lag] for lag in range(1, PRE_CHANGE_ROWS + 1)) * is_known
        for measured_rows, adjacent_rows in ((rows_before, rows_after), (rows_after, rows_before)):
            condition_pairs = conditions[measured_rows], conditions[adjacent_rows]
            products = wear * levels[measured_rows]
            np.add.at(sums, condition_pairs, products)
            np.add.at(squares, condition_pairs, products**2)
    log_gains = np.column_stack([_fit_log_gains(*pair) for pair in zip(sums.T, squares.T, strict=True)])
    source_log_gains, target_log_gains = row_counts @ log_gains / row_counts.sum(axis=1, keepdims=True).clip(min=1)
    rescaled_tables = replace(tables, scales=tables.scales * np.exp(log_gains - source_log_gains))
    return replace(window_builder, tables=rescaled_tables), np.exp(target_log_gains - source_log_gains)


def _fit_log_gains(sums: Floats, squares: Floats) -> Floats:
    """Fit one channel by weighted least squares. `sums[a, b]` is the wear in condition `b`, next to a row in `a`."""
    scores = sums / np.sqrt(squares + 1e-12)
    scores = np.minimum(scores, scores.T)
    weights = np.where(scores > MIN_WEAR_SCORE, scores**2, 0)
    log_sums = np.log(np.where(weights > 0, sums, 1))
    normal_matrix = np.diag(weights.sum(axis=1) + LOG_GAIN_PRIOR_SIGMA**-2) - weights
    return np.linalg.solve(normal_matrix, (weights * (log_sums.T - log_sums)).sum(axis=1))
