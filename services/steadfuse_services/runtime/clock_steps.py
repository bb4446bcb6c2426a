"""Detects steps of the host's wall clock by comparing it with the monotonic clock."""

import time
from collections.abc import Callable

# NTP slews both clocks alike, so their difference changes only in a step. This threshold is above the error of a read.
MIN_STEP_US = 2000
MAX_READ_DURATION_US = MIN_STEP_US // 4
MAX_READ_ATTEMPTS = 5
# Time does pass while the host is suspended, so that is no step. On Linux only CLOCK_BOOTTIME counts it.
MONOTONIC_CLOCK_ID = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def _read_monotonic_ns() -> int:
    return time.clock_gettime_ns(MONOTONIC_CLOCK_ID)


class ClockStepDetector:
    def __init__(
        self, read_wall_ns: Callable[[], int] = time.time_ns, read_monotonic_ns: Callable[[], int] = _read_monotonic_ns
    ) -> None:
        self._read_wall_ns = read_wall_ns
        self._read_monotonic_ns = read_monotonic_ns
        self._difference_us = self._measure_difference_us()

    def detect_step_us(self) -> int:
        """Return the wall clock's step since the last call: positive if forward, and 0 if there is none."""
        difference_us = self._measure_difference_us()
        if difference_us is None:
            return 0
        step_us = 0 if self._difference_us is None else difference_us - self._difference_us
        if abs(step_us) < MIN_STEP_US:
            step_us = 0
        self._difference_us = difference_us
        return step_us

    def _measure_difference_us(self) -> int | None:
        """Return wall time minus monotonic time, or None if the process was preempted during every attempt."""
        for _ in range(MAX_READ_ATTEMPTS):
            before_ns = self._read_monotonic_ns()
            wall_ns = self._read_wall_ns()
            if self._read_monotonic_ns() - before_ns <= 1000 * MAX_READ_DURATION_US:
                return (wall_ns - before_ns) // 1000
        return None
