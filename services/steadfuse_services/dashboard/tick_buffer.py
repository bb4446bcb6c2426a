"""A ring buffer of the newest ticks of one asset."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from steadfuse.messages.control import LoopStatus
from steadfuse.recording import Floats
from steadfuse.timestamps import to_microseconds
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import LEVEL
from steadfuse_edge.result_columns import ResultColumns

BUFFER_TICKS = 2400  # 4 min at the published period
MIN_CHART_TICKS = 300  # 30 s at the published period
NUMERIC_TYPES = {float, int, type(None)}
LOOP_COLUMNS = ("setpoint", "output")


class TickLayout:
    """The columns that a `TickBuffer` stores."""

    def __init__(self, model: Model, has_controller: bool) -> None:
        description = model.description
        target = model.description.target
        # Each column is stored relative to its typical value, so that 32 bits suffice even for a latitude.
        offsets = {"estimate": target.mean, "sigma": 0.0} if target else {}
        for name, centre in zip(description.sensor_names, model.tables.centre[:, LEVEL].tolist(), strict=True):
            offsets |= {
                f"{name}.reading": centre,
                f"{name}.value": centre,
                f"{name}.fault_code": 0,
                f"{name}.weight": 0,
            }
        offsets |= dict.fromkeys(("anomaly", "severity", "mode_code"), 0)
        self.status_getter = itemgetter(*offsets)
        self.status_column_count = len(offsets)
        offsets |= dict(zip(LOOP_COLUMNS, (offsets.get("estimate", 0), 0), strict=True)) if has_controller else {}
        self.period_us = description.period_us
        self.column_names = list(offsets)
        self.column_offsets = np.array(list(offsets.values()))

    def to_columns(self, first_tick: int, rows: Floats) -> ResultColumns:
        times = (first_tick + np.arange(len(rows))) * self.period_us
        return {"time": times.astype("datetime64[us]")} | dict(zip(self.column_names, rows.T, strict=True))


class TickBuffer:
    def __init__(self, layout: TickLayout) -> None:
        self.layout = layout
        self.newest_tick = 0  # the tick of the last status
        self._first_tick = 0
        self._ticks = np.zeros(BUFFER_TICKS, np.int64)
        self._rows = np.full((BUFFER_TICKS, len(layout.column_names)), np.nan, np.float32)

    def add_status(self, time_us: int, columns: Mapping[str, Any]) -> None:
        layout = self.layout
        try:
            numbers = layout.status_getter(columns)
            if not NUMERIC_TYPES.issuperset(map(type, numbers)):
                raise TypeError("a column is not numeric")
            values = np.array(numbers, float) - layout.column_offsets[: layout.status_column_count]
        except (KeyError, TypeError, OverflowError) as error:
            raise ValueError(f"the status does not match this model: {error}") from error
        self.newest_tick = time_us // layout.period_us
        self._first_tick = min(self._first_tick or self.newest_tick, self.newest_tick)
        self._get_or_reset_row(self.newest_tick)[: layout.status_column_count] = values

    def add_loop(self, loop: LoopStatus) -> None:
        row = self._get_or_reset_row(to_microseconds(loop.time) // self.layout.period_us)
        first_column = self.layout.status_column_count
        row[first_column:] = loop.setpoint - self.layout.column_offsets[first_column], loop.output

    def get_rows(self, first_tick: int, last_tick: int, columns: slice = slice(None)) -> Floats:
        """Return (tick, column) from `first_tick` to `last_tick`, with NaN for missing or overwritten ticks."""
        ticks = np.arange(first_tick, last_tick + 1)
        is_stored = (self._ticks[ticks % BUFFER_TICKS] == ticks) & (ticks > 0)
        return np.where(
            is_stored[:, None], self._rows[ticks % BUFFER_TICKS, columns] + self.layout.column_offsets[columns], np.nan
        )

    def get_sensor_values(self, sensor: str, tick_count: int) -> Floats:
        """Return the newest `tick_count` readings and validated values of `sensor`, as (2, tick)."""
        column_index = self.layout.column_names.index(f"{sensor}.reading")
        return self.get_rows(
            self.newest_tick + 1 - tick_count, self.newest_tick, slice(column_index, column_index + 2)
        ).T

    def get_recent_columns(self, tick_count: int) -> ResultColumns:
        """Return the newest `tick_count` ticks, or fewer after a start, so that the first minute fills a chart."""
        first_tick = (
            self.newest_tick + 1 - min(tick_count, max(self.newest_tick + 1 - self._first_tick, MIN_CHART_TICKS))
        )
        return self.layout.to_columns(first_tick, self.get_rows(first_tick, self.newest_tick))

    def _get_or_reset_row(self, tick: int) -> Floats:
        row = self._rows[tick % BUFFER_TICKS]
        if self._ticks[tick % BUFFER_TICKS] != tick:
            self._ticks[tick % BUFFER_TICKS] = tick
            row[:] = np.nan
        return row
