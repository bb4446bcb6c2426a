"""Selects the recorded data for a retraining run, since a week of a fast plant is far too much to train on."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from steadfuse.recording import Ints, Recording, Signal
from steadfuse_edge.model import ModelDescription
from steadfuse_services.recording.parquet_store import (
    SAMPLES_KIND,
    TICKS_KIND,
    ParquetStore,
    concatenate_tables,
    get_times_us,
)

T = TypeVar("T")
TimeRange = tuple[int, int]
CHUNK_TICKS = 2000
# These limits apply to one retraining run.
MAX_CHUNKS = 48
MAX_SAMPLES = 8_000_000
MAX_ASSETS = 8


def compute_chunk_budget(description: ModelDescription) -> int:
    samples_per_chunk = CHUNK_TICKS * sum(description.period_us / sensor.interval_us for sensor in description.sensors)
    return min(max(int(MAX_SAMPLES / samples_per_chunk), 1), MAX_CHUNKS)


def sample_evenly(items: Sequence[T], max_count: int) -> list[T]:
    """Return up to `max_count` evenly spaced `items`, including the last one."""
    indices = np.linspace(len(items) - 1, 0, min(max(max_count, 0), len(items))).round().astype(int)
    return [items[index] for index in indices[::-1]]


class RecordingSampler:
    """One asset's recordings, in chunks of `CHUNK_TICKS` that are numbered from 1970."""

    def __init__(self, store: ParquetStore, asset: str, description: ModelDescription) -> None:
        self.description = description
        self.chunk_us = CHUNK_TICKS * description.period_us
        self.store = store
        self.files = {kind: store.read_time_ranges(asset, kind) for kind in (SAMPLES_KIND, TICKS_KIND)}

    def choose_chunks(self, window_us: int, normal_ranges: Sequence[TimeRange], max_count: int) -> list[int]:
        """Return up to `max_count` chunk numbers, in order.

        Up to half come from `normal_ranges`. Half of the rest are the newest chunks, and the others are spread evenly
        over the last `window_us`.
        """
        available = sorted(
            {chunk for time_range in self.files[SAMPLES_KIND].values() for chunk in self._get_chunk_range(time_range)}
        )
        normal_chunks = [self._get_chunk_range(time_range) for time_range in normal_ranges]
        chosen = sample_evenly(
            [chunk for chunk in available if any(chunk in chunk_range for chunk_range in normal_chunks)],
            -(-max_count // 2),
        )
        recent = [
            chunk
            for chunk in available
            if (available[-1] - chunk - 1) * self.chunk_us < window_us and chunk not in chosen
        ]
        remaining_count = max_count - len(chosen)
        older_count = max(len(recent) - -(-remaining_count // 2), 0)
        return sorted([*chosen, *sample_evenly(recent[:older_count], remaining_count // 2), *recent[older_count:]])

    def read_chunks(self, chunks: Sequence[int]) -> Recording:
        """Return `chunks` as fusion used them: without a replaced sensor's offset, and NaN while out of service."""
        samples, ticks = (self._read_rows(kind, chunks) for kind in (SAMPLES_KIND, TICKS_KIND))
        recording = {}
        for sensor in self.description.sensors:
            rows = samples.filter(pc.field("sensor") == sensor.name) if samples else None
            time_us, first_indices = np.unique(get_times_us(rows) if rows else np.empty(0, np.int64), return_index=True)
            value = rows["value"].to_numpy()[first_indices] if rows else np.empty(0)
            recording[sensor.name] = Signal(time_us, value - _get_offsets(ticks, sensor.name, time_us), sensor.unit)
        return recording

    def _get_chunk_range(self, time_range: TimeRange) -> range:
        return range(time_range[0] // self.chunk_us, time_range[1] // self.chunk_us + 1)

    def _read_rows(self, kind: str, chunks: Sequence[int]) -> pa.Table | None:
        tables = []
        for path, time_range in self.files[kind].items():
            file_chunks = self._get_chunk_range(time_range)
            if any(chunk in file_chunks for chunk in chunks) and (table := self.store.read_table(path)):
                tables.append(table.filter(np.isin(get_times_us(table) // self.chunk_us, chunks)))
        return concatenate_tables(tables) if tables else None


def _get_offsets(ticks: pa.Table | None, sensor: str, time_us: Ints) -> Ints:
    if not ticks or (column := f"{sensor}.offset") not in ticks.column_names:
        return np.zeros(len(time_us))
    ticks = ticks.select(["time", column]).sort_by("time")
    return ticks[column].to_numpy()[np.minimum(get_times_us(ticks).searchsorted(time_us), len(ticks) - 1)]
