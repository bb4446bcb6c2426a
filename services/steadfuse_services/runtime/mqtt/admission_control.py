"""Limits how many assets a service subscribes to, when it cannot read all that they send.

Samples are read in order, so a service that is only a little too slow is soon too late for every asset. Thinning each
asset's samples would make healthy sensors look faulty. Whole assets are left out instead, and the rest stay exact.
"""

import math

MIN_OVERLOAD_TIMEOUT_S = 1.0  # a shorter backlog does not indicate overload
MAX_ITERATION_S = 0.1  # a longer iteration is a stall, which says nothing about capacity
# These three are multiples of the overload timeout.
DECREASE_INTERVAL_FACTOR = 0.25
COOLDOWN_FACTOR = 10
INCREASE_INTERVAL_FACTOR = 3
DECREASE_FACTOR = 2 / 3
INITIAL_INCREASE_FRACTION = 1 / 32


class AdmissionControl:
    """Times are seconds on a monotonic clock. A tick's samples may arrive at once, and take `period_s` to read."""

    def __init__(self, total_count: int, period_s: float) -> None:
        self._total_count = total_count
        self._sustainable_count = total_count
        self.admitted_count = total_count  # below `_sustainable_count` while a backlog drains
        self._overload_timeout_s = max(period_s, MIN_OVERLOAD_TIMEOUT_S)
        self._increase_count = 0
        self._backlog_duration_s = 0.0
        self._last_poll_s = 0.0
        self._is_draining = False
        self._next_increase_s = -math.inf

    def poll(self, now_s: float, is_caught_up: bool) -> None:
        elapsed_s = min(now_s - self._last_poll_s, MAX_ITERATION_S)
        self._last_poll_s = now_s
        self._backlog_duration_s = 0 if is_caught_up else self._backlog_duration_s + elapsed_s
        if self._backlog_duration_s > self._overload_timeout_s:
            self._backlog_duration_s -= DECREASE_INTERVAL_FACTOR * self._overload_timeout_s
            self._decrease_admitted_count(now_s)
        elif is_caught_up:
            if self._sustainable_count < self._total_count and now_s >= self._next_increase_s:
                self._sustainable_count = min(self._sustainable_count + self._increase_count, self._total_count)
                self._increase_count = 2 * self._increase_count
                self._next_increase_s = now_s + INCREASE_INTERVAL_FACTOR * self._overload_timeout_s
            self.admitted_count = self._sustainable_count
            self._is_draining = False

    def _decrease_admitted_count(self, now_s: float) -> None:
        self.admitted_count = max(int(DECREASE_FACTOR * self.admitted_count), 1)
        # One backlog may be due to a stall. A second soon afterwards shows that too many assets are admitted.
        if not self._is_draining and (now_s < self._next_increase_s or self._sustainable_count < self._total_count):
            self._sustainable_count = self.admitted_count
            self._increase_count = math.ceil(INITIAL_INCREASE_FRACTION * self._total_count)
        self._is_draining = True
        self._next_increase_s = now_s + COOLDOWN_FACTOR * self._overload_timeout_s
