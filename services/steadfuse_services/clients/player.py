"""Publishes a recording as sensor blocks, with flow control by the status messages of the services."""

import heapq
from collections import deque
from collections.abc import Iterator

import numpy as np

from steadfuse import topics
from steadfuse.errors import SteadfuseError
from steadfuse.messages.alarms import Event
from steadfuse.messages.samples import SampleBlock
from steadfuse.recording import Recording, Signal, get_time_range
from steadfuse.timestamps import SECOND_US
from steadfuse.topics import Message, Role
from steadfuse_edge.gateway.timestamps import split_into_blocks
from steadfuse_edge.preprocess.tick_scheduler import NEVER_US
from steadfuse_services.runtime.service import Service, ServiceContext

MAX_BLOCK_US = SECOND_US // 10
MAX_PENDING_BLOCKS = 400  # A broker drops the messages beyond 1,000 that it cannot deliver.
MAX_BURST_BLOCKS = 20  # per step; this fits any socket buffer
# These timeouts count the time since the last status or the last block sent.
IDLE_TIMEOUT_US = SECOND_US // 2
FINAL_STATUS_TIMEOUT_US = 2 * SECOND_US
RESPONSE_TIMEOUT_US = 30 * SECOND_US
MAX_LATENESS_US = 2 * SECOND_US


class RecordingPlayer(Service):
    role = Role.VIEWER

    def __init__(self, context: ServiceContext, recording: Recording, speed: float | None) -> None:
        super().__init__(context)
        self.asset = context.assets[0]
        self.speed = speed
        self.start_us, self.end_us = get_time_range(recording)
        self.events: list[Event] = []  # The caller removes them.
        self.tick_count = 0
        self.time_us = self.start_us
        self.is_finished = False
        self._blocks = heapq.merge(*(_iterate_blocks(name, signal) for name, signal in recording.items()))
        self._next_block = next(self._blocks, None)
        self._model_sensors: set[str] | None = None  # the model's sensors, known after the first status
        self._pending_times_us: deque[int] = deque()
        self._playback_start_us: int | None = None
        self._last_status_us = 0
        self._last_send_us = 0
        self._last_tick_us: int | None = None  # the time of the newest status
        self._period_us = NEVER_US

    def handle_message(self, message: Message, now_us: int) -> None:
        if message.topic is topics.EVENT:
            self.events.append(message.payload)
        # Services on the wall clock also publish statuses, but with current timestamps, which are ignored.
        elif message.topic is topics.STATUS and message.payload.time_us <= self.time_us + MAX_BLOCK_US:
            self._record_status(message.payload.time_us, now_us)
            self._model_sensors = self._model_sensors or {key.removesuffix(".fault") for key in message.payload.columns}

    def _record_status(self, time_us: int, now_us: int) -> None:
        if self._last_tick_us is not None and time_us > self._last_tick_us:
            self._period_us = min(time_us - self._last_tick_us, self._period_us)
        self.tick_count += 1
        self._last_tick_us = time_us
        self._last_status_us = now_us
        while self._pending_times_us and self._pending_times_us[0] <= time_us:
            self._pending_times_us.popleft()

    def _check_timeouts(self, now_us: int) -> None:
        idle_us = now_us - max(self._last_status_us, self._last_send_us)
        # The open tick may need more blocks than were sent, but the status of any earlier tick is overdue.
        is_status_overdue = (
            self._last_tick_us is not None and self.time_us > self._last_tick_us + 2 * self._period_us + MAX_LATENESS_US
        )
        if (
            not self.tick_count
            and (self._next_block is None or not self.speed)
            and now_us - self._last_status_us > RESPONSE_TIMEOUT_US
        ):
            raise SteadfuseError(
                f"no status was received for this recording. Is `steadfuse run --clock data --asset {self.asset}` "
                f"running at {self.context.config.broker.url}, with a model of these sensors?"
            )
        if self._next_block is None:
            self.is_finished = self.tick_count > 0 and idle_us > (
                RESPONSE_TIMEOUT_US if is_status_overdue else FINAL_STATUS_TIMEOUT_US
            )
        elif is_status_overdue and len(self._pending_times_us) >= MAX_PENDING_BLOCKS and idle_us > RESPONSE_TIMEOUT_US:
            raise SteadfuseError("the services have stopped responding")
        elif not is_status_overdue and idle_us > (IDLE_TIMEOUT_US if self.tick_count else 4 * IDLE_TIMEOUT_US):
            self._pending_times_us.clear()

    def step(self, now_us: int) -> list[Message]:
        if self._playback_start_us is None:
            self._playback_start_us = now_us
            self._last_status_us = now_us
            self._last_send_us = now_us
        self._check_timeouts(now_us)
        messages: list[Message] = []
        while self._next_block and len(messages) < MAX_BURST_BLOCKS and self.get_wake_time(now_us) <= now_us:
            time_us, name, block = self._next_block
            self._next_block = next(self._blocks, None)
            if self._model_sensors is None or name in self._model_sensors:
                self.time_us = time_us
                self._last_send_us = now_us
                self._pending_times_us.append(self.time_us)
                messages.append(topics.SENSOR.create_message(block, self.asset, name))
        return messages

    def get_wake_time(self, now_us: int) -> int:
        if self._next_block is None or len(self._pending_times_us) >= MAX_PENDING_BLOCKS:
            return now_us + IDLE_TIMEOUT_US
        if not self.speed:
            return now_us
        return (self._playback_start_us or now_us) + round((self._next_block[0] - self.start_us) / self.speed)


def _iterate_blocks(name: str, signal: Signal) -> Iterator[tuple[int, str, SampleBlock]]:
    end_indices = np.flatnonzero(np.diff(-(-signal.time // MAX_BLOCK_US), append=-1)) + 1
    for start_index, end_index in zip(np.append(0, end_indices), end_indices, strict=False):
        for block in split_into_blocks(
            signal.time[start_index:end_index].tolist(), signal.value[start_index:end_index].tolist()
        ):
            yield block.t, name, block
