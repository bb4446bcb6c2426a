"""Warms the processor's caches with a dry run of the service just before each tick.

Between two ticks the processor's caches lose the service's code, and fetching it again takes longer than the work
itself. A dry run fetches the code while the service is idle, which shortens the real tick.
"""

import time
from contextlib import suppress

from steadfuse.timestamps import SECOND_US, to_tick
from steadfuse_edge.preprocess.tick_scheduler import NEVER_US
from steadfuse_services.runtime.service import Service

MIN_WARMUP_PERIOD_US = SECOND_US // 50  # at a shorter period, the caches stay warm
WARMUP_MARGIN_US = 1000  # the dry run should end this long before the tick


class CacheWarmup:
    def __init__(self, service: Service) -> None:
        context = service.context
        self._service = service
        self._period_us = context.model.description.period_us if service.has_warmup and context.clock.has_timers else 0
        self._last_tick = 0
        self._duration_us = 0

    def get_due_time(self, now_us: int) -> int:
        if self._period_us < MIN_WARMUP_PERIOD_US:
            return NEVER_US
        tick = to_tick(now_us, self._period_us)
        return (tick + (tick == self._last_tick)) * self._period_us - self._duration_us - WARMUP_MARGIN_US

    def poll(self, now_us: int) -> None:
        if now_us >= self.get_due_time(now_us):
            self._last_tick = to_tick(now_us, self._period_us)
            start_ns = time.thread_time_ns()
            with suppress(Exception):  # the real tick reports any error
                self._service.warm_up()
            self._duration_us = min((time.thread_time_ns() - start_ns) // 1000, self._period_us // 4)
