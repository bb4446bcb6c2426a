"""The payloads of the data path, from sensor samples to an asset's status."""

from datetime import datetime
from functools import lru_cache
from typing import Any, Self

import numpy as np
from pydantic import ConfigDict, Field, model_validator
from pydantic_core import from_json, to_json

from steadfuse.messages.codec import MsgpackPayload
from steadfuse.recording import Ints, Signal
from steadfuse.timestamps import MAX_TIME_US, SECOND_US, to_microseconds

MAX_BLOCK_SAMPLES = 100_000


class SampleBlock(MsgpackPayload):
    """Evenly spaced samples of one sensor: `t` in µs since 1970, `dt` in µs, and `values`. Nil or NaN is invalid."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=True)

    t: int = Field(ge=0, le=MAX_TIME_US)
    dt: float = Field(default=0, ge=0, le=366 * 86400 * SECOND_US)
    values: list[float | None] = Field(min_length=1, max_length=MAX_BLOCK_SAMPLES)

    @model_validator(mode="after")
    def _check_spacing(self) -> Self:
        if len(self.values) > 1 and self.dt < 1:
            raise ValueError("a block of several values needs a dt of at least 1 µs")
        return self

    def to_signal(self) -> Signal:
        return Signal(self.t + _compute_offsets_us(len(self.values), self.dt), np.array(self.values, float))


@lru_cache(maxsize=16)
def _compute_offsets_us(sample_count: int, interval_us: float) -> Ints:
    return (np.arange(sample_count) * interval_us + 0.5).astype(np.int64)


class PlainReading:
    """A number, or JSON `{"value": 21.5, "time": "2026-03-14T09:30:00Z"}`. Without a time, the arrival time is used."""

    def __init__(self, payload: bytes) -> None:
        self.raw_bytes = payload

    def encode(self) -> bytes:
        return self.raw_bytes

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        return cls(payload)


class RebirthRequest:
    """Sparkplug B's request that an edge node publish its birth messages again. It commands nothing else."""

    def __init__(self, time_us: int) -> None:
        self.time_us = time_us

    def encode(self) -> bytes:
        from steadfuse.messages import sparkplug

        metric = {"name": sparkplug.REBIRTH_METRIC, "datatype": sparkplug.BOOLEAN_DATATYPE, "boolean_value": True}
        timestamp_field = {"timestamp": self.time_us // 1000}
        return sparkplug.ProtobufPayload(metrics=[metric | timestamp_field], **timestamp_field).SerializeToString()

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        from steadfuse.messages import sparkplug

        return cls(1000 * sparkplug.parse_payload(payload).timestamp)


class TickArrays(MsgpackPayload):
    """Consecutive ticks of several assets, between two services that run the same model."""

    model: str
    assets: list[str] = Field(min_length=1)
    first_ticks: list[int]
    data: bytes  # float64, as (tick, asset, …)


class Status:
    """One tick's result, with the columns of a replayed file.

    Those are `time`, `anomaly`, `severity` and `mode`; `estimate` and `sigma` where the model has one; and for each
    sensor `<sensor>.reading` as received, `<sensor>.value` as validated, `<sensor>.fault` and `<sensor>.weight`.
    """

    def __init__(self, columns: dict[str, Any]) -> None:
        self.columns = columns

    @property
    def time_us(self) -> int:
        return to_microseconds(datetime.fromisoformat(self.columns["time"]))

    def encode(self) -> bytes:
        return to_json(self.columns, inf_nan_mode="null")

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        columns = from_json(payload, allow_inf_nan=False)
        if not isinstance(columns, dict) or not {"time", "mode"} <= columns.keys():
            raise ValueError("a status is an object with a time and a mode")
        return cls(columns)
