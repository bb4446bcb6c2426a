"""Tests the regressions between sensors, on plants with a known solution."""

import numpy as np
import pytest

from benchmarks.support.process_line import MIDNIGHT_US, apply_lag
from steadfuse.recording import Signal
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.fitting.training_data import prepare_training_data
from steadfuse_edge.fusion.regression_bank import compute_terms, create_steady_lags, predict_targets

TICK_COUNT = 6000


def fit_tables_to(**readings):
    time = MIDNIGHT_US + np.arange(TICK_COUNT) * SECOND_US
    return prepare_training_data(
        {name: Signal(time, value) for name, value in readings.items()}, None, None, None, {}
    ).tables


def test_regression_corrects_attenuation_of_noisy_predictor():
    rng = np.random.default_rng(0)
    load = 10 * apply_lag(rng.normal(size=TICK_COUNT), 50)
    fast_noise = np.diff(rng.normal(size=TICK_COUNT + 1))
    tables = fit_tables_to(exact=load + fast_noise, noisy=load + 3 * np.diff(rng.normal(size=TICK_COUNT + 1)))
    frame = np.zeros((1, 1, *tables.centre.shape), np.float32)
    frame[..., 1, 0] = 1 / tables.scale[1, 0]
    predicted = (
        predict_targets(tables, compute_terms(frame, create_steady_lags(frame[0]))[0])[0, 0, 0, -1] * tables.scale[0, 0]
    )
    assert predicted == pytest.approx(1, abs=0.07)  # Least squares gives 0.86.


def test_outlier_threshold_exceeds_healthy_spikes():
    rng = np.random.default_rng(0)
    load = 10 * apply_lag(rng.normal(size=TICK_COUNT), 50)
    readings = {name: load + 0.1 * rng.normal(size=TICK_COUNT) for name in ("a", "b", "c", "throttle")}
    readings["throttle"][500::1000] += 8
    tables = fit_tables_to(**readings)
    outlier_thresholds = tables.outlier_threshold * tables.sigma[:, -1] * tables.scale[:, 0]
    assert (outlier_thresholds[:3] < 1.5).all() and 8 < outlier_thresholds[3] < 12
