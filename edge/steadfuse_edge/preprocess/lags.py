"""Estimate how long after its tick a sensor's data arrives, and decide which late sensors the ticks wait for."""

from collections.abc import Mapping
from typing import NamedTuple

from steadfuse.timestamps import SECOND_US
from steadfuse_edge.preprocess.sensor_spec import SensorSpec

WINDOW_US = SECOND_US // 2  # the late blocks within this time are one delivery
MAX_WAIT_TICKS = 600
MAX_WAIT_RANGE_US = (60 * SECOND_US, 3600 * SECOND_US)


def get_max_wait_us(period_us: int) -> int:
    """Return the maximum lag that ticks of `period_us` wait for."""
    low_us, high_us = MAX_WAIT_RANGE_US
    return min(max(MAX_WAIT_TICKS * period_us, low_us), high_us)


class BlockArrival(NamedTuple):
    lag_us: int
    expiry_us: int


class LagEstimator:
    """One sensor's lag: the second highest among its recent late deliveries, so that one stall or backlog has none."""

    def __init__(self, interval_us: int) -> None:
        self.lag_us = 0
        self._interval_us = interval_us
        self._deliveries: list[BlockArrival] = []  # the highest lag first
        self._window_start_us = 0
        self._window_lag_us = 0

    def record_late_block(self, lag_us: int, now_us: int) -> None:
        elapsed_us = now_us - self._window_start_us
        if elapsed_us < WINDOW_US:
            return
        is_catching_up = lag_us < self._window_lag_us - elapsed_us // 2
        self._window_start_us = now_us
        self._window_lag_us = lag_us
        if is_catching_up:
            return
        # A delivery expires after two more of the same size. This one supersedes all lower ones but the highest.
        delivery = BlockArrival(lag_us, now_us + 3 * (lag_us + self._interval_us) + 2 * SECOND_US)
        current = [other for other in self._deliveries if other.expiry_us > now_us]
        higher = [other for other in current if other.lag_us > lag_us]
        self._deliveries = [*higher, delivery, *current[len(higher) :][:1]]
        self._update_lag()

    def expire_deliveries(self, now_us: int) -> None:
        if self.lag_us and min(self._deliveries[0].expiry_us, self._deliveries[1].expiry_us) <= now_us:
            self._deliveries = [delivery for delivery in self._deliveries if delivery.expiry_us > now_us]
            self._update_lag()

    def handle_clock_step(self, step_us: int) -> None:
        self._window_start_us += step_us
        self._deliveries = [BlockArrival(lag_us, expiry_us + step_us) for lag_us, expiry_us in self._deliveries]

    def _update_lag(self) -> None:
        self.lag_us = self._deliveries[1].lag_us if len(self._deliveries) > 1 else 0


class LoopTiming(NamedTuple):
    """A controller's limits on the age of its data."""

    period_us: int
    delay_us: int  # from a tick until its command takes effect, as verified
    target: str | None = None  # the name of the controlled sensor or reference

    @property
    def max_age_us(self) -> int:
        """The maximum age of a tick that the loop uses as feedback. A tick may take one period to close."""
        return self.delay_us + self.period_us


class LagPolicy(NamedTuple):
    period_us: int
    lateness_us: int
    loop: LoopTiming | None

    def select_waits_us(self, lags_us: Mapping[str, int], sensor_count: int) -> dict[str, int]:
        """Return how long after its time a tick waits for each of the sensors in `lags_us` that it waits for."""
        max_lag_us = get_max_wait_us(self.period_us)
        # Waiting for one late sensor would stop a loop that can run on the others.
        if (loop := self.loop) and 2 * sum(lag_us > loop.max_age_us for lag_us in lags_us.values()) <= sensor_count:
            max_lag_us = min(max_lag_us, loop.max_age_us - self.period_us // 2)
        return {
            name: lag_us + lag_us // 10 + self.lateness_us for name, lag_us in lags_us.items() if lag_us <= max_lag_us
        }

    def is_too_old_for_loop(self, sensor: SensorSpec, lag_us: int) -> bool:
        """Return whether a sample with `lag_us` must not feed a later tick, where the loop would treat it as fresh."""
        if self.loop is None:
            return False
        # The reading of a slow sensor is up to one interval old anyway.
        return lag_us > self.loop.max_age_us + (0 if sensor.name == self.loop.target else sensor.interval_us)
