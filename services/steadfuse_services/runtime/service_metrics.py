"""Builds a service's metrics and heartbeat messages."""

import os
import resource
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from steadfuse import topics
from steadfuse.messages.control import LoopStatus
from steadfuse.messages.samples import Status, TickArrays
from steadfuse.messages.service import Heartbeat, ServiceMetrics
from steadfuse.messages.simulation import GroundTruth
from steadfuse.timestamps import SECOND_US, to_microseconds
from steadfuse.topics import Message
from steadfuse_services.runtime.service import ServiceContext

REPORT_INTERVAL_US = 2 * SECOND_US


class MetricsReporter:
    def __init__(self, context: ServiceContext, name: str | None) -> None:
        """Only a service with a `name` reports."""
        self.context = context
        self.name = name
        self.sent_count = 0
        self.delays_us: list[int] = []  # since the last report
        self._last_report_us = 0

    def record_published(self, messages: Sequence[Message], now_us: int) -> None:
        """Count the `messages` that a step has just published, and record their latency."""
        self.sent_count += len(messages)
        # A step's messages are sent together, so the first tick's latency represents all of them.
        for message in messages if self.context.clock.uses_host_time else ():
            if (tick_time_us := self._get_tick_time_us(message.payload)) is not None:
                self.delays_us.append(now_us - tick_time_us)
                break

    def build_report(self, now_us: int) -> list[Message]:
        """Return the metrics and the heartbeat, or nothing if no report is due at `now_us`."""
        if abs(now_us - self._last_report_us) < REPORT_INTERVAL_US:
            return []
        delays_us = self.delays_us
        self.delays_us = []
        self._last_report_us = now_us
        metrics = ServiceMetrics(
            delay=statistics.median(delays_us) / SECOND_US if delays_us else None,
            worst_delay=max(delays_us) / SECOND_US if delays_us else None,
            sent=self.sent_count,
            cpu_seconds=time.process_time(),
            memory=_read_resident_bytes(),
            troubles=dict(self.context.error_log.error_counts),
        )
        if not self.name:
            return []
        heartbeat = Heartbeat(assets=list(self.context.assets), vitals=metrics)
        return [
            topics.SERVICE_METRICS.create_message(metrics, self.name),
            topics.HEARTBEAT.create_message(heartbeat, self.name, self.context.group_id),
        ]

    def _get_tick_time_us(self, payload: object) -> int | None:
        if isinstance(payload, TickArrays):
            return min(payload.first_ticks) * self.context.model.description.period_us
        if isinstance(payload, Status):
            return payload.time_us
        return to_microseconds(payload.time) if isinstance(payload, LoopStatus | GroundTruth) else None


def _read_resident_bytes() -> int:
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # the peak, which macOS gives in bytes
