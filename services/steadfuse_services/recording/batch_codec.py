"""Encodes and decodes an upload batch: each asset's raw samples, and its statuses as columns."""

import zlib
from collections import defaultdict
from typing import Any

import msgpack
import numpy as np
from pydantic import model_validator

from steadfuse.messages.codec import MsgpackPayload
from steadfuse.recording import Signal
from steadfuse.stored_formats import FIRST_FORMAT, FORMAT_KEY, check_format
from steadfuse.stored_names import map_stored_names
from steadfuse.timestamps import MAX_TIME_US

# This counts samples and cells. At 8 incompressible bytes each, a batch is half of a service's message limit.
MAX_BATCH_VALUES = 50_000
MAX_DECOMPRESSED_BYTES = 32 << 20
BATCH_FORMAT = 1


class PackedSamples(MsgpackPayload):
    time_deltas_us: bytes  # int64 µs: the first time and then the differences, which compress well
    values: bytes  # float64

    model_config = map_stored_names(time_deltas_us="steps")

    @model_validator(mode="after")
    def _check_times(self) -> "PackedSamples":
        time_us, value, _ = self.to_signal()
        if len(time_us) != len(value) or not len(time_us) or time_us.min() < 0 or time_us.max() > MAX_TIME_US:
            raise ValueError("each sample of the upload batch needs one time, between 1970 and 2200")
        return self

    def to_signal(self) -> Signal:
        """Return the samples in order of arrival."""
        return Signal(np.frombuffer(self.time_deltas_us, "<i8").cumsum(), np.frombuffer(self.values, "<f8"))


class PackedTicks(MsgpackPayload):
    times_us: list[int]
    numeric_columns: dict[str, list[float | None]]
    text_columns: dict[str, list[str | None]]

    model_config = map_stored_names(times_us="times", numeric_columns="numbers", text_columns="words")

    @model_validator(mode="after")
    def _check_columns(self) -> "PackedTicks":
        if {*map(len, self.numeric_columns.values()), *map(len, self.text_columns.values())} - {len(self.times_us)}:
            raise ValueError("the columns of the upload batch differ in length")
        if (
            "time" in self.numeric_columns
            or any(map(_is_text_column, self.numeric_columns))
            or not all(map(_is_text_column, self.text_columns))
        ):
            raise ValueError("a column of the upload batch has the wrong type")
        if not self.times_us or min(self.times_us) < 0 or max(self.times_us) > MAX_TIME_US:
            raise ValueError("the upload batch needs ticks, with times between 1970 and 2200")
        return self


class BatchContents(MsgpackPayload):
    samples: dict[str, dict[str, PackedSamples]]  # by asset and sensor
    ticks: dict[str, PackedTicks]

    def compress(self) -> bytes:
        return zlib.compress(msgpack.packb({FORMAT_KEY: BATCH_FORMAT} | self.model_dump()), 1)

    @classmethod
    def decompress(cls, data: bytes) -> "BatchContents":
        """Decode `data`. Raise NewerFormatError for a later release's batch, and ValueError for a damaged one."""
        decompressor = zlib.decompressobj()
        try:
            payload = decompressor.decompress(data, MAX_DECOMPRESSED_BYTES)
        except zlib.error as error:
            raise ValueError("the upload batch is damaged") from error
        if not decompressor.eof:
            raise ValueError("the upload batch is truncated, or too large")
        try:
            fields = dict(msgpack.unpackb(payload))
        except (ValueError, TypeError) as error:
            raise ValueError("the upload batch is not a msgpack map") from error
        check_format("the upload batch", fields.pop(FORMAT_KEY, FIRST_FORMAT), BATCH_FORMAT)
        return cls.model_validate(fields)


class UploadBatchBuilder:
    """Accumulates the next upload batch."""

    def __init__(self) -> None:
        self.value_count = 0
        self._signals: dict[str, dict[str, list[Signal]]] = defaultdict(lambda: defaultdict(list))
        self._rows: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)

    def add_samples(self, asset: str, sensor: str, signal: Signal) -> None:
        self._signals[asset][sensor].append(signal)
        self.value_count += len(signal.time)

    def add_tick(self, asset: str, time_us: int, row: dict[str, Any]) -> None:
        self._rows[asset][time_us] = row
        self.value_count += len(row)

    def build_contents(self) -> BatchContents:
        samples = {
            asset: {sensor: _pack_samples(signals) for sensor, signals in sensors.items()}
            for asset, sensors in self._signals.items()
        }
        return BatchContents(samples=samples, ticks={asset: _pack_ticks(rows) for asset, rows in self._rows.items()})


def _pack_samples(signals: list[Signal]) -> PackedSamples:
    time_us = np.concatenate([signal.time for signal in signals])
    value = np.concatenate([signal.value for signal in signals])
    return PackedSamples(
        time_deltas_us=np.diff(time_us, prepend=0).astype("<i8").tobytes(), values=value.astype("<f8").tobytes()
    )


def _pack_ticks(rows: dict[int, dict[str, Any]]) -> PackedTicks:
    names = dict.fromkeys(name for row in rows.values() for name in row)
    columns = {name: [row.get(name) for row in rows.values()] for name in names}
    text_columns = {name: _replace_other_types(str, cells) for name, cells in columns.items() if _is_text_column(name)}
    numeric_columns = {
        name: _replace_other_types(float | int, cells) for name, cells in columns.items() if name not in text_columns
    }
    return PackedTicks(times_us=list(rows), numeric_columns=numeric_columns, text_columns=text_columns)


def _is_text_column(column: str) -> bool:
    """The name decides the type, because batches with different column types could not share a Parquet file."""
    return column == "mode" or column.endswith(".fault")


def _replace_other_types(cell_type: Any, cells: list[Any]) -> list[Any]:
    return [cell if isinstance(cell, cell_type) else None for cell in cells]
