"""The offset and lag estimators, on timestamps alone. Blocks have 100 samples, 1 ms apart."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadfuse.timestamps import SECOND_US
from steadfuse_edge.preprocess.lags import LagEstimator
from steadfuse_edge.preprocess.offsets import OffsetEstimator, get_tolerance_us

MILLISECOND_US = 1000
PERIOD_US = 100 * MILLISECOND_US
START_US = 1_800_000_000 * SECOND_US
TOLERANCE_US = get_tolerance_us(PERIOD_US)


def get_errors_us(offsets_us, delays_us=0, estimator=None, spacing_us=PERIOD_US):
    """Return each block's corrected time minus its true time, or NaN where it is refused."""
    estimator = estimator or OffsetEstimator(PERIOD_US)
    offsets_us, delays_us = np.broadcast_arrays(np.asarray(offsets_us, np.int64), np.asarray(delays_us, np.int64))
    true_times_us = START_US + np.cumsum(np.broadcast_to(spacing_us, len(offsets_us)))
    arrivals_us = np.maximum.accumulate(true_times_us + delays_us)
    errors_us = []
    for last_us, offset_us, arrival_us in zip(true_times_us + offsets_us, offsets_us, arrivals_us, strict=True):
        estimate_us = estimator.update_offset(int(last_us) - 99 * MILLISECOND_US, int(last_us), int(arrival_us))
        errors_us.append(np.nan if estimate_us is None else offset_us - estimate_us)
    return np.array(errors_us, float)


def create_jitter_us(count, max_us=20 * MILLISECOND_US):
    return np.random.default_rng(0).integers(0, max_us, count)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 10 * SECOND_US), min_size=1, max_size=60), st.integers(-3600 * SECOND_US, TOLERANCE_US))
def test_correct_or_slow_clock_is_not_shifted(delays_us, offset_us):
    assert (get_errors_us(offset_us, delays_us) == offset_us).all()


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(200 * MILLISECOND_US, 86400 * SECOND_US), st.integers(1, TOLERANCE_US))
def test_fast_clock_is_corrected_with_contiguous_blocks(offset_us, jitter_us):
    errors_us = get_errors_us(offset_us, create_jitter_us(200, jitter_us))
    assert ((errors_us >= 0) & (errors_us <= jitter_us)).all()
    assert np.abs(np.diff(errors_us[1:])).max() < MILLISECOND_US / 2


@pytest.mark.parametrize("offset_us", [0, 3 * SECOND_US])
@pytest.mark.parametrize("outlier_us", [3600 * SECOND_US, SECOND_US, -SECOND_US, -3 * SECOND_US, -3600 * SECOND_US])
def test_offset_ignores_one_outlier(offset_us, outlier_us):
    offsets_us = np.full(120, offset_us)
    offsets_us[20] += outlier_us
    assert (np.delete(get_errors_us(offsets_us), 20) == 0).all()


@pytest.mark.parametrize("drift", [1e-3, -1e-3])
def test_offset_follows_drift_without_sample_loss(drift):
    errors_us = get_errors_us(3 * SECOND_US + drift * PERIOD_US * np.arange(6000), create_jitter_us(6000))
    assert np.abs(errors_us).max() < TOLERANCE_US
    assert np.abs(np.diff(errors_us[1:])).max() < MILLISECOND_US


@pytest.mark.parametrize("spacing_us", [PERIOD_US, SECOND_US])
@pytest.mark.parametrize(("before_s", "after_s"), [(300, 0), (0.5, 0), (300, 299.5), (300, 2), (0, 300), (3, 4)])
def test_offset_follows_device_clock_step_within_two_blocks(before_s, after_s, spacing_us):
    offsets_us = np.repeat([before_s * SECOND_US, after_s * SECOND_US], 20)
    errors_us = get_errors_us(offsets_us, create_jitter_us(40, 10 * MILLISECOND_US), spacing_us=spacing_us)
    assert np.isnan(errors_us).sum() <= 1
    assert np.nanmax(np.abs(errors_us)) <= 10 * MILLISECOND_US


def test_irregular_sensor_loses_no_reading_at_clock_step():
    spacings_us = np.random.default_rng(0).integers(SECOND_US, 100 * SECOND_US, 30)
    errors_us = get_errors_us(np.repeat([0, 300 * SECOND_US, 0], 10), 5 * MILLISECOND_US, spacing_us=spacings_us)
    assert (np.abs(errors_us) <= 5 * MILLISECOND_US).all()


@pytest.mark.parametrize("delay_s", [0.3, 3, 30])
def test_offset_ignores_increased_link_delay(delay_s):
    assert (get_errors_us(3 * SECOND_US, np.repeat([0, delay_s * SECOND_US], [20, 600])) == 0).all()


def test_offset_ignores_resent_backlog():
    estimator = OffsetEstimator(PERIOD_US)
    get_errors_us(np.full(600, 300 * SECOND_US), estimator=estimator)
    for index in range(100, 600):
        last_us = START_US + 300 * SECOND_US + index * PERIOD_US
        offset_us = estimator.update_offset(
            last_us - 99 * MILLISECOND_US, last_us, START_US + 60 * SECOND_US + index * MILLISECOND_US
        )
        assert offset_us in (None, 300 * SECOND_US)


def test_counts_from_arrival_subtracts_slow_clock_and_link_delay():
    estimator = OffsetEstimator(PERIOD_US, counts_from_arrival=True)
    errors_us = get_errors_us(-300 * SECOND_US, np.repeat([0, SECOND_US], [20, 200]), estimator)
    assert (errors_us[0], errors_us[-1]) == (0, SECOND_US)


def test_offset_is_zero_after_host_clock_correction():
    estimator = OffsetEstimator(PERIOD_US)
    get_errors_us(np.full(10, -10 * SECOND_US), estimator=estimator)
    estimator.handle_clock_step(-10 * SECOND_US)
    last_us = START_US - 10 * SECOND_US + 11 * PERIOD_US
    assert estimator.update_offset(last_us - 99 * MILLISECOND_US, last_us, last_us + MILLISECOND_US) == 0


@pytest.mark.parametrize("speed", [3, 1000])
def test_lag_ignores_single_backlog(speed):
    estimator = LagEstimator(MILLISECOND_US)
    for index in range(590):
        now_us = index * PERIOD_US // speed
        estimator.record_late_block(60 * SECOND_US + now_us - index * PERIOD_US, START_US + now_us)
        assert estimator.lag_us == 0


def test_recurring_lag_is_reported_until_it_expires():
    estimator = LagEstimator(SECOND_US)
    for index in range(10):
        estimator.record_late_block((50 if index == 5 else 9) * SECOND_US, START_US + index * 10 * SECOND_US)
        estimator.expire_deliveries(START_US + (index + 1) * 10 * SECOND_US)
        assert estimator.lag_us == (9 * SECOND_US if index else 0)
    estimator.expire_deliveries(START_US + 130 * SECOND_US)
    assert estimator.lag_us == 0


@pytest.mark.parametrize("outlier_leads_s", [(-10, -10, -3600, 3600), (3600, 3600), (-20, 3600, -10, 60)])
def test_future_block_of_regular_sensor_is_dropped_among_other_outliers(outlier_leads_s):
    estimator = OffsetEstimator(100_000)
    for now_us in range(100_000, 2_000_001, 100_000):
        estimator.update_offset(now_us - 98_000, now_us, now_us)
    for lead_s in outlier_leads_s:
        time_us = 2_000_000 + lead_s * 1_000_000
        assert estimator.update_offset(time_us, time_us, 2_010_000) == (None if lead_s > 0 else 0)
    assert estimator.update_offset(2_002_000, 2_100_000, 2_100_000) == 0
