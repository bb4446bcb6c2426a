"""Times one loop's commands, and builds its command, status and event messages."""

import math
from typing import Any

from steadfuse import topics
from steadfuse.enums import FEEDBACK_SOURCES, MODES, AutoManualMode, FeedbackSource
from steadfuse.messages.alarms import Event
from steadfuse.messages.control import ActuatorCommand, LoopStatus
from steadfuse.recording import Floats
from steadfuse.timestamps import SECOND_US, to_datetime
from steadfuse.topics import Message
from steadfuse_edge.control.controller_input import ESTIMATE_INDEX
from steadfuse_edge.monitor.alarm_text import format_duration
from steadfuse_edge.preprocess.lags import LoopTiming
from steadfuse_edge.preprocess.tick_scheduler import to_tick_count

COMMAND_VALID_TICKS = 3  # so that an actuator's watchdog survives one lost command
RESUME_STATUS_COUNT = 5  # consecutive timely statuses, so that the newest tick of each batch does not close the loop
PEAK_AGE_DECAY = 0.99  # per status
FALLBACK_REASONS = {
    FeedbackSource.TOO_VAGUE: "the estimate is too uncertain",
    FeedbackSource.TIMED_OUT: "control on a rebuilt reading has reached its time limit",
    FeedbackSource.OUT_OF_RANGE: "the plant has left the trained range while a reading is rebuilt",
    FeedbackSource.NO_DATA: "there is no estimate",
}


class LoopPublisher:
    def __init__(
        self, asset: str, row: int, period_us: int, timeout_us: int, no_data_row: Floats, delay_s: float | None = None
    ) -> None:
        """`delay_s` is the controller's `delay`, which limits the age of the statuses that the loop uses."""
        self._timing = LoopTiming(period_us, period_us if delay_s is None else round(delay_s * SECOND_US))
        self._newest_time_us = 0  # of any status, used or not
        self._peak_age_us = 0  # of the recent statuses that were used
        self._late_age_us = 0  # the maximum age of the statuses that keep the loop open, or 0 if there are none
        self._timely_count = 0
        self._open_tick_count = 0  # since `_late_age_us` was 0
        self._is_lateness_reported = False
        self.asset = asset
        self.row = row
        self.period_us = period_us
        self.timeout_us = timeout_us
        self.status_row = no_data_row
        self.status_time_us = 0
        self.has_new_status = False
        self.is_triggered = False
        self.is_urgent = False
        self.next_tick: int | None = None
        self._last_loop_status: LoopStatus | None = None

    def update_status(self, status_row: Floats, time_us: int, now_us: int) -> None:
        if time_us > now_us + self.timeout_us:
            raise ValueError("the status is dated in the future")
        if time_us <= self._newest_time_us <= now_us + self.timeout_us:
            return
        self._newest_time_us = time_us
        if self._check_age(status_row, now_us - time_us, now_us):
            self.status_row = status_row
            self.status_time_us = time_us
            self.has_new_status = True
            self.is_triggered = True

    def _check_age(self, status_row: Floats, age_us: int, now_us: int) -> bool:
        """Return whether the loop may use `status_row`, which has arrived `age_us` after its tick."""
        if math.isnan(
            status_row[ESTIMATE_INDEX]
        ):  # such a status only opens the loop, and the monitor's timeout makes it late
            return True
        if age_us > self._timing.max_age_us:
            self._timely_count = 0
            # After a short stall the output has merely been held, and the next timely status is used at once.
            if self._late_age_us or self.is_status_stale(now_us) or math.isnan(self.status_row[ESTIMATE_INDEX]):
                self._late_age_us = max(self._late_age_us, age_us)
            return False
        self._timely_count += 1
        if self._late_age_us and self._timely_count < RESUME_STATUS_COUNT:
            return False
        self._late_age_us = 0
        self._is_lateness_reported = False
        self._peak_age_us = max(age_us, int(PEAK_AGE_DECAY * self._peak_age_us))
        return True

    def is_status_stale(self, now_us: int) -> bool:
        extra_age_us = max(self._peak_age_us - self.period_us, 0)
        return abs(now_us - self.status_time_us) > self.timeout_us + self.period_us + extra_age_us

    def handle_clock_step(self, step_us: int) -> None:
        tick_count = to_tick_count(step_us, self.period_us)
        if self.next_tick is not None:
            self.next_tick += tick_count
        if self._newest_time_us:
            self.status_time_us += tick_count * self.period_us
            self._newest_time_us += tick_count * self.period_us

    def get_due_time(self, now_us: int) -> int:
        """Return when the next command is due: at once after a status, and otherwise half a period after its tick."""
        tick = now_us // self.period_us
        if self.next_tick is None or self.next_tick > tick + 1:  # the start, or a clock that was set back
            self.next_tick = tick
        if self.is_urgent or (self.is_triggered and self.next_tick <= tick):
            return now_us
        self.is_triggered = False
        return self.next_tick * self.period_us + self.period_us // 2

    def build_messages(self, values: dict[str, Any], recommended_output: float, now_us: int) -> list[Message]:
        """Build the messages for the current tick from the state `values`. Missed ticks are never published."""
        time_us = now_us if self.is_urgent else now_us // self.period_us * self.period_us
        self.next_tick = now_us // self.period_us + 1
        self._open_tick_count = self._open_tick_count + 1 if self._late_age_us else 0
        self.has_new_status = False
        self.is_triggered = False
        self.is_urgent = False
        auto_manual_mode = AutoManualMode.AUTOMATIC if values.pop("automatic") else AutoManualMode.MANUAL
        values |= {"mode": MODES[values["mode"]], "basis": FEEDBACK_SOURCES[values["basis"]]}
        loop = LoopStatus(time=to_datetime(time_us), station=auto_manual_mode, advice=recommended_output, **values)
        messages = [topics.LOOP.create_message(loop, self.asset)]
        if auto_manual_mode is AutoManualMode.AUTOMATIC:
            valid_until = to_datetime(time_us + COMMAND_VALID_TICKS * self.period_us)
            command = ActuatorCommand(time=loop.time, value=loop.output, mode=loop.mode, valid_until=valid_until)
            messages.insert(0, topics.COMMAND.create_message(command, self.asset))
        previous = self._last_loop_status or loop
        self._last_loop_status = loop
        return messages + [
            topics.EVENT.create_message(event, self.asset) for event in self._build_events(previous, loop, time_us)
        ]

    def _build_events(self, previous: LoopStatus, loop: LoopStatus, time_us: int) -> list[Event]:
        texts_by_state = {}
        if loop.not_following != previous.not_following:
            text = "does not follow its commands" if loop.not_following else "follows its commands again"
            texts_by_state["not_following" if loop.not_following else "following"] = f"the plant {text}"
        if loop.station is AutoManualMode.AUTOMATIC and loop.basis is not previous.basis:
            if loop.basis in FALLBACK_REASONS and loop.basis.code > previous.basis.code:
                texts_by_state[loop.basis] = f"ramping to the fallback output: {FALLBACK_REASONS[loop.basis]}"
            elif loop.basis not in FALLBACK_REASONS and previous.basis in FALLBACK_REASONS:
                texts_by_state[loop.basis] = "the loop is closed"
        # A backlog after a stall is late too, but timely statuses follow it.
        is_late = self._late_age_us and self._open_tick_count > 2 * RESUME_STATUS_COUNT
        if loop.station is AutoManualMode.AUTOMATIC and is_late and not self._is_lateness_reported:
            self._is_lateness_reported = True
            texts_by_state["late_data"] = (
                f"the loop stays open: its data is {format_duration(self._late_age_us)} old, and it is verified for a "
                f"`delay` of {format_duration(self._timing.delay_us)}"
            )
        return [
            Event.create_for_asset(self.asset, time_us, "control", text, state)
            for state, text in texts_by_state.items()
        ]
