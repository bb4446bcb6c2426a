import numpy as np

from steadfuse.recording import Signal
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.preprocess.sensor_spec import SensorSpec
from steadfuse_edge.preprocess.tick_scheduler import BlockError, TickScheduler

MILLISECOND_US = 1000
FIRST_TICK = 1_000_000  # the period is 100 ms
START_US = FIRST_TICK * 100 * MILLISECOND_US
FAST = SensorSpec(
    name="fast", interval_us=10 * MILLISECOND_US, is_regular=True, dropout_timeout_us=300 * MILLISECOND_US
)
SLOW = SensorSpec(name="slow", interval_us=SECOND_US, is_regular=True, dropout_timeout_us=3 * SECOND_US)
ON_CHANGE = SensorSpec(name="door", interval_us=SECOND_US, is_regular=False, dropout_timeout_us=3600 * SECOND_US)


def create_block(first_ms, last_ms):
    times_us = START_US + np.arange(first_ms, last_ms + 1, 10) * MILLISECOND_US
    return Signal(times_us, np.ones(len(times_us)))


def start_scheduler():
    scheduler = TickScheduler([FAST, SLOW, ON_CHANGE], 100 * MILLISECOND_US, 100 * MILLISECOND_US, is_data_clock=False)
    scheduler.add_samples("fast", create_block(0, 0), START_US)
    scheduler.add_samples("slow", create_block(0, 0), START_US)
    assert scheduler.close_ticks(START_US)[0] == range(FIRST_TICK, FIRST_TICK + 1)
    return scheduler


def test_complete_tick_closes_at_its_time_and_not_before():
    scheduler = start_scheduler()
    scheduler.add_samples("fast", create_block(10, 100), START_US + 99 * MILLISECOND_US)
    assert not scheduler.close_ticks(START_US + 99 * MILLISECOND_US)[0]
    ticks, samples = scheduler.close_ticks(START_US + 100 * MILLISECOND_US)
    assert (list(ticks), len(samples["fast"].time)) == ([FIRST_TICK + 1], 10)


def test_incomplete_tick_closes_after_lateness_and_late_block_feeds_next():
    scheduler = start_scheduler()
    assert not scheduler.close_ticks(START_US + 199 * MILLISECOND_US)[0]
    assert scheduler.get_wake_time(START_US + 199 * MILLISECOND_US) == START_US + 200 * MILLISECOND_US
    assert list(scheduler.close_ticks(START_US + 200 * MILLISECOND_US)[0]) == [FIRST_TICK + 1]
    assert scheduler.add_samples("fast", create_block(10, 200), START_US + 201 * MILLISECOND_US) is BlockError.LATE
    assert len(scheduler.close_ticks(START_US + 201 * MILLISECOND_US)[1]["fast"].time) == 20


def test_ticks_close_without_samples():
    assert start_scheduler().close_ticks(START_US + SECOND_US)[0][-1] >= FIRST_TICK + 9


def test_duplicate_and_future_blocks_are_rejected_without_moving_clock():
    scheduler = start_scheduler()
    assert scheduler.add_samples("fast", create_block(0, 0), START_US) is BlockError.OLD
    assert scheduler.add_samples("fast", create_block(60_000, 60_000), START_US) is BlockError.FUTURE
    assert scheduler.add_samples("fast", create_block(10, 100), START_US + 100 * MILLISECOND_US) is None
    assert list(scheduler.close_ticks(START_US + 100 * MILLISECOND_US)[0]) == [FIRST_TICK + 1]
