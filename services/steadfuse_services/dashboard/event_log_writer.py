"""Writes events and the ticks around alarms to the event log on a worker thread, so that no page blocks on I/O."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from steadfuse.messages.alarms import Event
from steadfuse.timestamps import to_microseconds
from steadfuse_edge.result_columns import ResultColumns
from steadfuse_services.dashboard.asset_summary import RECENT_EVENT_COUNT, AssetSummary
from steadfuse_services.dashboard.event_log import EventLog, TickChunk
from steadfuse_services.dashboard.state import DashboardState
from steadfuse_services.dashboard.tick_buffer import BUFFER_TICKS

Result = TypeVar("Result")
PRE_ALARM_TICKS = 1200
POST_ALARM_TICKS = 600
CHUNK_TICKS = 300
FLUSH_INTERVAL_S = 0.1
MAX_UNFLUSHED_US = 60e6  # on a slow plant, a chunk that is not yet full is written at this interval
MAX_ASSETS_PER_FLUSH = 10  # spreads the writes when a whole fleet raises alarms at once


def is_alarm(event: Event) -> bool:
    """Return whether the ticks around `event` are stored."""
    return event.kind in ("raise", "upset") or event.state in ("safe", "not_following")


class EventLogWriter:
    def __init__(self, dashboard: DashboardState, event_log: EventLog) -> None:
        self.dashboard = dashboard
        self.event_log = event_log
        self._executor = ThreadPoolExecutor(1)
        self._pending_chunks: dict[str, set[int]] = {}  # by asset: the indices of the chunks that are not fully stored
        self._flushed_ticks: dict[str, int] = {}  # by asset: its newest tick at the last write
        for asset in dashboard.assets.values():
            asset.add_events(logged.event for logged in event_log.read_events(RECENT_EVENT_COUNT, asset.name))
            for event in asset.events:  # the ticks after the last alarms may not have arrived yet
                self._schedule_chunks(asset.name, event)

    async def run_query(self, query: Callable[[EventLog], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._executor, query, self.event_log)

    async def read_alarm_ticks(self, asset: str, event: Event) -> ResultColumns:
        """Return the ticks of `asset` received so far around the alarm `event`, or {} if none are stored."""
        if asset in self._pending_chunks:
            self._flushed_ticks.pop(asset, None)
        await self.flush(is_forced=True)
        time_us = to_microseconds(event.time)
        period_us = self.dashboard.description.period_us
        first_us = time_us - PRE_ALARM_TICKS * period_us
        last_us = time_us + POST_ALARM_TICKS * period_us
        columns = await self.run_query(
            lambda event_log: event_log.read_ticks(asset, first_us - CHUNK_TICKS * period_us, last_us)
        )
        if not columns:
            return {}
        times_us = columns["time"].astype(np.int64)
        received_indices = np.flatnonzero(
            (times_us >= first_us) & (times_us <= last_us) & np.isfinite(columns["severity"])
        )
        return (
            {name: column[received_indices[0] : received_indices[-1] + 1] for name, column in columns.items()}
            if len(received_indices)
            else {}
        )

    async def flush_periodically(self) -> None:
        while True:
            await self.flush()
            await asyncio.sleep(FLUSH_INTERVAL_S)

    async def close(self) -> None:
        self._flushed_ticks.clear()
        await self.flush(is_forced=True)
        await self.run_query(EventLog.close)

    async def flush(self, is_forced: bool = False) -> None:
        dashboard = self.dashboard
        while self.event_log.errors:
            dashboard.context.error_log.record_error("damaged file", self.event_log.errors.popleft())
        events = [dashboard.unsaved_events.popleft() for _ in range(len(dashboard.unsaved_events))]
        for name, event in events:
            self._schedule_chunks(name, event)
        due_assets = [
            dashboard.assets[name] for name in self._pending_chunks if self._is_flush_due(dashboard.assets[name])
        ]
        chunks = [
            chunk
            for asset in due_assets[: None if is_forced else MAX_ASSETS_PER_FLUSH]
            for chunk in self._take_chunks(asset)
        ]
        try:
            if events or chunks:
                await asyncio.shield(self.run_query(lambda event_log: event_log.write_records(events, chunks)))
        except sqlite3.Error as error:
            dashboard.context.error_log.record_error(
                "logbook failure", f"cannot write {self.event_log.path}; events are queued: {error}"
            )
            dashboard.unsaved_events.extendleft(reversed(events))

    def _schedule_chunks(self, asset: str, event: Event) -> None:
        if is_alarm(event):
            tick = to_microseconds(event.time) // self.dashboard.description.period_us
            self._pending_chunks.setdefault(asset, set()).update(
                range((tick - PRE_ALARM_TICKS) // CHUNK_TICKS, (tick + POST_ALARM_TICKS) // CHUNK_TICKS + 1)
            )
            self._flushed_ticks.pop(asset, None)

    def _is_flush_due(self, asset: AssetSummary) -> bool:
        """Return whether to write `asset`: at once after an alarm, then per full chunk or `MAX_UNFLUSHED_US`."""
        if (flushed_tick := self._flushed_ticks.get(asset.name)) is None:
            return bool(asset.status)
        newest_tick = asset.tick_buffer.newest_tick
        return (
            newest_tick // CHUNK_TICKS != flushed_tick // CHUNK_TICKS
            or (newest_tick - flushed_tick) * self.dashboard.description.period_us >= MAX_UNFLUSHED_US
        )

    def _take_chunks(self, asset: AssetSummary) -> list[TickChunk]:
        """Return the pending chunks of `asset` that hold data. Those that are not yet full stay pending."""
        tick_buffer = asset.tick_buffer
        layout = asset.tick_buffer.layout
        pending = self._pending_chunks.pop(asset.name)
        self._flushed_ticks[asset.name] = tick_buffer.newest_tick
        current_index = tick_buffer.newest_tick // CHUNK_TICKS
        if remaining := {
            index
            for index in pending
            if index >= current_index and (index - current_index) * CHUNK_TICKS < BUFFER_TICKS
        }:
            self._pending_chunks[asset.name] = remaining
        rows_by_index = {
            index: tick_buffer.get_rows(index * CHUNK_TICKS, (index + 1) * CHUNK_TICKS - 1) for index in sorted(pending)
        }
        return [
            TickChunk(asset.name, index * CHUNK_TICKS * layout.period_us, layout.period_us, layout.column_names, rows)
            for index, rows in rows_by_index.items()
            if np.isfinite(rows).any()
        ]
