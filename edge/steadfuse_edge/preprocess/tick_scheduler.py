"""Decide when a live tick closes, and which samples it gets."""

from collections.abc import Sequence
from enum import StrEnum

import numpy as np

from steadfuse.recording import Signal
from steadfuse.timestamps import SECOND_US, to_tick
from steadfuse_edge.preprocess.frames import NO_SAMPLES
from steadfuse_edge.preprocess.lags import LagEstimator, LagPolicy, LoopTiming
from steadfuse_edge.preprocess.sensor_spec import SensorSpec

NEVER_US = 1 << 62
# How far ahead of the host's clock a sample may be dated, once its offset is subtracted.
CLOCK_TOLERANCE_US = 5 * SECOND_US
MAX_RATE_FACTOR = 10  # times the rate seen in training
CLOCK_JUMP_TICKS = 10_000  # A larger jump of the data's clock resets the scheduler.
CLOCK_JUMP_BLOCK_COUNT = 3  # the number of blocks that confirm a jump
MAX_CATCH_UP_TICKS = 128  # On the wall clock, older ticks are skipped.


def to_tick_count(step_us: int, period_us: int) -> int:
    """Return the number of ticks by which every service renumbers its ticks after a clock step of `step_us`."""
    return round(step_us / period_us)


class BlockError(StrEnum):
    """Why a block was rejected, or used only in part or late."""

    LATE = "came after its tick had closed, and feeds the next"
    OLD = "repeats samples, or is older than ones already used"
    FUTURE = "is dated in the future, unlike the blocks before it"
    LEAP = "is dated far from the samples around it, or follows one that was"
    STALE = "arrives too late for the control loop, and is not used"
    FLOOD = f"comes at over {MAX_RATE_FACTOR} times the rate seen in training"


class SampleQueue:
    """One sensor's samples that no tick has taken yet."""

    def __init__(self, sensor: SensorSpec, max_wait_us: int) -> None:
        self.sensor = sensor
        self.pending = NO_SAMPLES
        self.last_used_us: int | None = None  # the time of the newest sample that a tick has taken
        self.last_pending_us: int | None = None  # the time of the newest sample in `pending`
        self.capacity = 0
        self.set_capacity(max_wait_us)
        self.lag = LagEstimator(sensor.interval_us)
        self.wait_us = 0  # how long a tick waits for this sensor, if it is late and is waited for
        self.arrival_us = 0  # of the last block that was not a duplicate
        self.fresh_arrival_us = 0  # of the last block that had samples newer than all before
        self.last_time_us = 0  # of the last sample in the last block

    def set_capacity(self, wait_us: int) -> None:
        self.capacity = max(self.capacity, MAX_RATE_FACTOR * wait_us // self.sensor.interval_us, 1000)

    def get_newest_time(self) -> int | None:
        return self.last_used_us if self.last_pending_us is None else self.last_pending_us

    def is_sending(self, now_us: int, lateness_us: int) -> bool:
        """Return whether the last block arrived recently enough, allowing for batches as long as the lag."""
        return now_us - self.arrival_us <= self.sensor.dropout_timeout_us + self.lag.lag_us + lateness_us

    def get_deadline_us(self, time_us: int) -> int:
        """Return until when the tick at `time_us` waits for this late sensor, or 0 if it does not."""
        sensor = self.sensor
        newest_us = self.get_newest_time()
        if newest_us is not None and time_us < newest_us + (sensor.interval_us if sensor.is_regular else 1):
            return 0
        return min(time_us, self.arrival_us + sensor.dropout_timeout_us) + self.wait_us

    def handle_clock_step(self, step_us: int) -> None:
        self.pending = Signal(self.pending.time + step_us, self.pending.value)
        self.last_used_us = None if self.last_used_us is None else self.last_used_us + step_us
        self.last_pending_us = None if self.last_pending_us is None else self.last_pending_us + step_us
        self.arrival_us += step_us
        self.fresh_arrival_us += step_us
        self.last_time_us += step_us
        self.lag.handle_clock_step(step_us)

    def add_samples(self, signal: Signal, first_us: int, last_us: int) -> BlockError | None:
        """Queue `signal`, whose first and last times are `first_us` and `last_us`."""
        offered_count = len(self.pending.time) + len(signal.time)
        if len(self.pending.time) >= self.capacity:
            return BlockError.FLOOD
        if self.last_used_us is not None and first_us <= self.last_used_us:
            if last_us <= self.last_used_us:
                return BlockError.OLD
            signal = signal.split_at(self.last_used_us)[1]
        self.pending = self.pending.concatenate(signal)
        if self.last_pending_us is not None and first_us <= self.last_pending_us:
            times_us, unique_indexes = np.unique(self.pending.time, return_index=True)
            self.pending = Signal(times_us, self.pending.value[unique_indexes])
            last_us = max(last_us, self.last_pending_us)
        self.last_pending_us = last_us
        return BlockError.OLD if len(self.pending.time) < offered_count else None

    def take_samples(self, until_us: int) -> Signal:
        if self.last_pending_us is None:
            return NO_SAMPLES
        if self.last_pending_us <= until_us:
            taken = self.pending
            self.pending = NO_SAMPLES
            self.last_used_us = self.last_pending_us
            self.last_pending_us = None
            return taken
        taken, self.pending = self.pending.split_at(until_us)
        if len(taken.time):
            self.last_used_us = int(taken.time[-1])
        return taken

    def is_sample_expected(self, time_us: int, start_us: int) -> bool:
        """Return whether a sample up to `time_us` is still due. None is due from an irregular or silent sensor."""
        sensor = self.sensor
        newest_us = self.last_used_us if self.last_pending_us is None else self.last_pending_us
        if not sensor.is_regular:
            return False
        if self.last_pending_us is not None and self.last_pending_us > time_us:
            pending_times_us = self.pending.time
            split_index = int(pending_times_us.searchsorted(time_us, "right"))
            if pending_times_us[split_index] <= time_us + sensor.interval_us:
                return False
            newest_us = int(pending_times_us[split_index - 1]) if split_index else self.last_used_us
        if newest_us is None:
            return time_us <= start_us + sensor.dropout_timeout_us
        return sensor.interval_us <= time_us - newest_us <= sensor.dropout_timeout_us


class TickScheduler:
    """One asset's ticks. If `is_data_clock`, the samples' times replace the caller's `now_us`."""

    def __init__(
        self,
        sensors: Sequence[SensorSpec],
        period_us: int,
        lateness_us: int,
        is_data_clock: bool,
        loop: LoopTiming | None = None,
    ) -> None:
        self.policy = LagPolicy(period_us, lateness_us, loop)
        self.lags_us: dict[str, int] = {}  # of the sensors that are late
        # How far the ticks may be behind for late sensors. It falls only as fast as the ticks catch up.
        self.wait_us = 0
        self._awaited_queues: list[SampleQueue] = []
        self.sensors = sensors
        self.period_us = period_us
        self.lateness_us = lateness_us
        self.is_data_clock = is_data_clock
        self._jumped_blocks: list[
            tuple[str, Signal]
        ] = []  # blocks after a clock jump, held until more blocks confirm it
        self._max_timeout_us = max(sensor.dropout_timeout_us for sensor in sensors)
        self._is_all_regular = all(sensor.is_regular for sensor in sensors)
        self._reset()

    def _reset(self) -> None:
        max_wait_us = self.period_us + self.lateness_us + CLOCK_TOLERANCE_US
        self.queues = {sensor.name: SampleQueue(sensor, max_wait_us) for sensor in self.sensors}
        self.next_tick: int | None = None
        self._start_us = 0
        self._latest_start_us = 0
        self._latest_end_us = 0

    def resume_from(self, last_used_times_us: Sequence[int | None], now_us: int) -> None:
        """Resume at `now_us` after a restart. `last_used_times_us` has the time of each sensor's newest sample."""
        self.next_tick = to_tick(now_us, self.period_us)
        self._start_us = 0
        for queue, time_us in zip(self.queues.values(), last_used_times_us, strict=True):
            queue.last_used_us = time_us

    def add_samples(self, sensor: str, signal: Signal, now_us: int) -> BlockError | None:
        if not self.is_data_clock:
            return self._queue_samples(sensor, signal, now_us)
        first_us = int(signal.time[0])
        if signal.time[-1] - first_us > CLOCK_JUMP_TICKS * self.period_us:
            return BlockError.LEAP
        # A block may be ahead by the longest dropout timeout. Beyond that, one block alone must not advance the clock.
        max_lead_us = self._max_timeout_us
        last_used_us = self.queues[sensor].last_used_us
        earliest_us = (
            self._latest_end_us - CLOCK_JUMP_TICKS * self.period_us
            if last_used_us is None
            else last_used_us - max_lead_us
        )
        is_backward_jump = first_us < earliest_us
        if self.next_tick is None or not (is_backward_jump or first_us > self._latest_end_us + max_lead_us):
            discarded_blocks = self._jumped_blocks
            self._jumped_blocks = []
            return self._queue_samples(sensor, signal, now_us) or (BlockError.LEAP if discarded_blocks else None)
        matching_blocks = [block for block in self._jumped_blocks if abs(block[1].time[0] - first_us) <= max_lead_us]
        discarded_blocks = self._jumped_blocks[len(matching_blocks) :]
        self._jumped_blocks = [*matching_blocks, (sensor, signal)]
        if len(self._jumped_blocks) == CLOCK_JUMP_BLOCK_COUNT:
            if is_backward_jump or first_us - self._latest_end_us > CLOCK_JUMP_TICKS * self.period_us:
                self._reset()
            while self._jumped_blocks:
                self._queue_samples(*self._jumped_blocks.pop(0), now_us)
        return BlockError.LEAP if discarded_blocks else None

    def _queue_samples(self, sensor_name: str, signal: Signal, now_us: int) -> BlockError | None:
        first_us = signal.time.item(0)
        last_us = signal.time.item(-1)
        if self.is_data_clock:
            self._latest_start_us = max(self._latest_start_us, first_us)
            self._latest_end_us = max(self._latest_end_us, last_us)
        elif last_us > now_us + CLOCK_TOLERANCE_US:
            return BlockError.FUTURE
        if self.next_tick is None:
            self._start_us = first_us if self.is_data_clock else max(first_us, now_us - self.lateness_us)
            self.next_tick = to_tick(self._start_us, self.period_us)
        queue = self.queues[sensor_name]
        is_late = first_us <= (self.next_tick - 1) * self.period_us
        if not self.is_data_clock:
            if now_us - to_tick(first_us, self.period_us) * self.period_us > self.lateness_us or queue.lag.lag_us:
                lag_us = min(self._measure_lag_us(queue, signal, now_us), queue.lag.lag_us)
                if is_late and not queue.wait_us and self.policy.is_too_old_for_loop(queue.sensor, lag_us):
                    return BlockError.STALE
            else:
                queue.arrival_us = now_us
                queue.fresh_arrival_us = now_us
                queue.last_time_us = last_us
        return queue.add_samples(signal, first_us, last_us) or (BlockError.LATE if is_late else None)

    def _measure_lag_us(self, queue: SampleQueue, signal: Signal, now_us: int) -> int:
        """Record and return how long after its first tick `signal` has arrived. A duplicate has no lag."""
        newest_us = queue.get_newest_time() or 0
        previous_us = queue.last_time_us
        queue.last_time_us = signal.time.item(-1)
        if queue.last_time_us > newest_us:
            queue.fresh_arrival_us = now_us
            previous_us = newest_us
        # Old samples count only if they advance and no others come, as after the device's clock was set back.
        elif queue.last_time_us <= previous_us or now_us - queue.fresh_arrival_us <= queue.sensor.dropout_timeout_us:
            return 0
        queue.arrival_us = now_us
        first_us = signal.time.item(int(signal.time.searchsorted(previous_us, "right")))
        lag_us = now_us - to_tick(first_us, self.period_us) * self.period_us
        if lag_us > self.lateness_us:
            queue.lag.record_late_block(lag_us, now_us)
        queue.lag.expire_deliveries(now_us)
        if queue.lag.lag_us != self.lags_us.get(queue.sensor.name, 0):
            self._update_waits()
        return lag_us

    def _update_waits(self) -> None:
        self.lags_us = {name: queue.lag.lag_us for name, queue in self.queues.items() if queue.lag.lag_us}
        waits_us = self.policy.select_waits_us(self.lags_us, len(self.queues))
        self.wait_us = max([self.wait_us, *waits_us.values()])
        self._awaited_queues = [self.queues[name] for name in waits_us]
        for name, queue in self.queues.items():
            queue.wait_us = waits_us.get(name, 0)
            queue.set_capacity(self.period_us + self.wait_us + CLOCK_TOLERANCE_US)

    def refresh_lags_us(self, now_us: int) -> dict[str, int]:
        """Expire the lags of the sensors that have fallen silent, and return those of the others."""
        silent_names = {name for name in self.lags_us if not self.queues[name].is_sending(now_us, self.lateness_us)}
        for name in silent_names:
            self.queues[name].lag.expire_deliveries(now_us)
        if silent_names:
            self._update_waits()
        return {name: lag_us for name, lag_us in self.lags_us.items() if name not in silent_names}

    def handle_clock_step(self, step_us: int) -> None:
        if self.next_tick is not None:
            self.next_tick += to_tick_count(step_us, self.period_us)
            self._start_us += step_us
            for queue in self.queues.values():
                queue.handle_clock_step(step_us)

    def close_ticks(self, now_us: int, grace_us: int = 0) -> tuple[range, dict[str, Signal]]:
        """Return the ticks that close at `now_us`, and their samples. An incomplete tick waits an extra `grace_us`."""
        if self.next_tick is None:
            return range(0), {}
        if (
            not self.is_data_clock
            and abs(now_us // self.period_us - self.next_tick)
            > MAX_CATCH_UP_TICKS + (self.lateness_us + self.wait_us) // self.period_us
        ):
            # The host slept, or the process was stopped. `last_used_us` then does not show which samples are new.
            self.next_tick = now_us // self.period_us
            for queue in self.queues.values():
                if queue.last_used_us is not None:
                    queue.last_used_us = min(queue.last_used_us, now_us)
        end_tick = self.next_tick
        while end_tick < self.next_tick + MAX_CATCH_UP_TICKS and self._can_close(
            end_tick * self.period_us, now_us, grace_us
        ):
            end_tick += 1
        ticks = range(self.next_tick, end_tick)
        self.next_tick = end_tick
        if self.wait_us:
            backlog_us = min(self.wait_us, now_us - end_tick * self.period_us)
            self.wait_us = max(0, backlog_us, *(queue.wait_us for queue in self._awaited_queues))
        return ticks, {
            name: queue.take_samples(ticks[-1] * self.period_us) for name, queue in self.queues.items() if ticks
        }

    def _can_close(self, time_us: int, now_us: int, grace_us: int = 0) -> bool:
        queues = self.queues.values()
        if self.is_data_clock:
            now_us = self._latest_start_us
            # Several sensors may have a sample exactly at `time_us`, so the first of those does not close the tick.
            has_all_sensors = all(
                queue.last_pending_us is not None and queue.last_pending_us >= time_us for queue in queues
            )
            # An irregular sensor has no due time, so only a block that starts later shows that its tick is complete.
            is_due = (
                has_all_sensors or (self._latest_end_us if self._is_all_regular else self._latest_start_us) > time_us
            )
        else:
            is_due = now_us >= time_us and not (self._awaited_queues and now_us < self._get_deadline_us(time_us))
        if not is_due or now_us >= time_us + self.lateness_us + grace_us:
            return is_due
        return not any(queue.is_sample_expected(time_us, self._start_us) for queue in queues)

    def _get_deadline_us(self, time_us: int) -> int:
        return max(queue.get_deadline_us(time_us) for queue in self._awaited_queues)

    def get_wake_time(self, now_us: int) -> int:
        """Return when `close_ticks` should next be called, if no sample arrives before then."""
        if self.next_tick is None:
            return NEVER_US
        time_us = self.next_tick * self.period_us
        if self.is_data_clock:
            return now_us if self._can_close(time_us, now_us) else NEVER_US
        if now_us < time_us:
            return time_us
        deadline_us = self._get_deadline_us(time_us) if self._awaited_queues else 0
        return deadline_us if now_us < deadline_us else time_us + self.lateness_us
