"""Reports wrong clocks and late data: to people as events, and to the monitor and the dashboard as `LagReport`s."""

from collections import defaultdict
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from steadfuse import formatting, topics
from steadfuse.messages.alarms import Event
from steadfuse.messages.lags import REPORT_INTERVAL_US, LagReport
from steadfuse.timestamps import SECOND_US
from steadfuse.topics import Message
from steadfuse_edge.monitor.alarm_text import describe_lag, format_duration
from steadfuse_edge.preprocess.lags import get_max_wait_us
from steadfuse_edge.preprocess.offsets import OffsetEstimator
from steadfuse_edge.preprocess.tick_scheduler import NEVER_US, TickScheduler
from steadfuse_services.runtime.error_log import log
from steadfuse_services.runtime.service import ServiceContext

GROUPING_US = 3 * SECOND_US  # a device's sensors show its clock at different times, and share one event
MIN_EVENT_INTERVAL_US = 60 * SECOND_US  # for one asset and condition
MAX_NAMED_SENSORS = 5


class Condition(Enum):
    CORRECT = auto()
    AHEAD = auto()
    BEHIND = auto()  # since a step of the host's clock
    AWAITED = auto()
    EXCLUDED = auto()  # from the control loop
    OVER_LIMIT = auto()


class Timing(NamedTuple):
    condition: Condition = Condition.CORRECT
    size_us: int = 0

    def is_similar(self, other: "Timing") -> bool:
        return self.condition is other.condition and abs(self.size_us - other.size_us) <= other.size_us // 2


class AssetReporter:
    def __init__(
        self, context: ServiceContext, asset: str, scheduler: TickScheduler, offsets: Mapping[str, OffsetEstimator]
    ) -> None:
        self._asset = asset
        self._scheduler = scheduler
        self._offsets = offsets
        self._timeout_us = context.diagnosis_timeout_us
        self._reported_timings = dict.fromkeys(offsets, Timing())
        self._first_change_us = NEVER_US
        self._next_event_us: dict[Condition, int] = defaultdict(int)
        self.report = LagReport(wait_us=0, lags_us={})
        self._previous_wait_us = 0

    @property
    def is_idle(self) -> bool:
        """Whether there is nothing to report until a block is shifted or late."""
        is_late = self.report.wait_us or self._scheduler.lags_us
        return (
            not is_late
            and self._first_change_us == NEVER_US
            and not any(timing.size_us for timing in self._reported_timings.values())
        )

    def create_report(self, now_us: int) -> list[Message]:
        """Return the lag report, if one is due. A wait is reported once after its end, for diagnoses in transit."""
        previous_report = self.report
        wait_us = max(self._scheduler.wait_us, self._previous_wait_us)
        self._previous_wait_us = self._scheduler.wait_us
        self.report = LagReport(wait_us=wait_us, lags_us=self._scheduler.refresh_lags_us(now_us))
        is_due = wait_us or self.report.lags_us or previous_report.wait_us or previous_report.lags_us
        return [topics.LAG.create_message(self.report, self._asset)] if is_due else []

    def create_events(self, now_us: int) -> list[Message]:
        changes: dict[Condition, dict[str, Timing]] = defaultdict(dict)
        for name, reported_timing in self._reported_timings.items():
            timing = self._get_timing(name, now_us)
            if timing is None or timing.is_similar(reported_timing):
                continue
            if timing.size_us and any(timing.is_similar(other) for other in self._reported_timings.values()):
                self._reported_timings[name] = timing
            else:
                changes[timing.condition][name] = timing
        self._first_change_us = min(self._first_change_us, now_us) if changes else NEVER_US
        if now_us - self._first_change_us < GROUPING_US:
            return []
        messages = []
        for condition, timings in changes.items():
            if now_us >= self._next_event_us[condition]:
                self._next_event_us[condition] = now_us + MIN_EVENT_INTERVAL_US
                self._reported_timings |= timings
                sensor = next(iter(timings)) if len(timings) == 1 else None
                messages.append(create_event(self._asset, self._describe(condition, timings), now_us, sensor))
        return messages

    def handle_clock_step(self, step_us: int) -> None:
        self._first_change_us = NEVER_US
        for condition in self._next_event_us:
            self._next_event_us[condition] += step_us

    def _get_timing(self, name: str, now_us: int) -> Timing | None:
        """Return None for a silent sensor, of whose clock nothing is known."""
        queue = self._scheduler.queues[name]
        if not queue.is_sending(now_us, self._scheduler.lateness_us):
            return None
        lag_us = queue.lag.lag_us
        if lag_us > get_max_wait_us(self._scheduler.period_us):
            return Timing(Condition.OVER_LIMIT, lag_us)
        if not queue.wait_us and self._scheduler.policy.is_too_old_for_loop(queue.sensor, lag_us):
            return Timing(Condition.EXCLUDED, lag_us)
        if queue.wait_us and lag_us > self._timeout_us:
            return Timing(Condition.AWAITED, lag_us)
        estimator = self._offsets[name]
        if estimator.counts_from_arrival or not estimator.offset_us:
            return Timing()
        return Timing(Condition.AHEAD if estimator.offset_us > 0 else Condition.BEHIND, abs(estimator.offset_us))

    def _describe(self, condition: Condition, timings: Mapping[str, Timing]) -> str:
        names = (
            formatting.format_list(list(timings)) if len(timings) <= MAX_NAMED_SENSORS else f"{len(timings)} sensors"
        )
        sizes_us = [timing.size_us for timing in timings.values()]
        if condition is Condition.CORRECT:
            return f"the samples of {names} arrive on time again, with correct timestamps"
        if condition in (Condition.AHEAD, Condition.BEHIND):
            size = "up to " * (2 * min(sizes_us) < max(sizes_us)) + format_duration(max(sizes_us))
            direction = "ahead of" if condition is Condition.AHEAD else "behind"
            return f"the clock of {names} is {size} {direction} the host's; its timestamps are corrected by that offset"
        limit = format_duration(get_max_wait_us(self._scheduler.period_us))
        effect = {
            Condition.AWAITED: "so the statuses wait for them",
            Condition.EXCLUDED: "which is too late for the control loop, so they count as a dropout",
            Condition.OVER_LIMIT: f"and a tick waits at most {limit} (for old data, use --clock data)",
        }[condition]
        advice = 'If the device\'s clock is slow, set it, or set time = "arrival" under [sensors.NAME]'
        return f"the samples of {names} {describe_lag(max(sizes_us))}, {effect}. {advice}"


class ClockReporter:
    """Only the assets with a shifted or late block cost any time."""

    def __init__(
        self,
        context: ServiceContext,
        schedulers: Mapping[str, TickScheduler],
        offsets: Mapping[str, Mapping[str, OffsetEstimator]],
    ) -> None:
        self._reporters = {
            asset: AssetReporter(context, asset, schedulers[asset], offsets[asset]) for asset in schedulers
        }
        self._schedulers = schedulers
        self._period_us = context.model.description.period_us
        self._due_us: dict[str, int] = {}
        self._unreported_step_us = 0
        self.wake_at_us = NEVER_US

    def watch_asset(self, asset: str, now_us: int) -> None:
        """Start to report on `asset`. A longer wait is reported at once, before the monitor's timeout can end."""
        scheduler = self._schedulers[asset]
        report = self._reporters[asset].report
        has_new_lag = scheduler.wait_us > report.wait_us or bool(scheduler.lags_us and not report.lags_us)
        if has_new_lag or asset not in self._due_us:
            self._due_us[asset] = now_us
            self.wake_at_us = now_us

    def create_messages(self, now_us: int) -> list[Message]:
        if now_us < self.wake_at_us:
            return []
        messages = self._create_step_events(now_us)
        for asset in [asset for asset, due_us in self._due_us.items() if due_us <= now_us]:
            reporter = self._reporters[asset]
            messages += reporter.create_report(now_us) + reporter.create_events(now_us)
            self._due_us[asset] = now_us + REPORT_INTERVAL_US
            if reporter.is_idle:
                del self._due_us[asset]
        self.wake_at_us = min(self._due_us.values(), default=NEVER_US)
        return messages

    def handle_clock_step(self, step_us: int, now_us: int) -> None:
        self._unreported_step_us += step_us
        self._due_us = dict.fromkeys(self._due_us, now_us)
        self.wake_at_us = now_us
        for reporter in self._reporters.values():
            reporter.handle_clock_step(step_us)

    def _create_step_events(self, now_us: int) -> list[Message]:
        step_us = self._unreported_step_us
        self._unreported_step_us = 0
        if abs(step_us) < min(self._period_us, SECOND_US):
            return []
        text = f"the host's clock was set {format_duration(abs(step_us))} {'forward' if step_us > 0 else 'back'}"
        return [create_event(asset, text, now_us) for asset in self._reporters]


def create_event(asset: str, text: str, now_us: int, sensor: str | None = None) -> Message:
    log.warning("%s: %s", asset, text)
    return topics.EVENT.create_message(Event.create_for_asset(asset, now_us, "input", text, "clock", sensor), asset)
