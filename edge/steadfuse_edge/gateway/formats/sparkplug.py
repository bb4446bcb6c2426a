"""Track a Sparkplug B edge node as a host application: its births, aliases, sequence numbers and deaths."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from steadfuse.messages import sparkplug
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.preprocess.tick_scheduler import NEVER_US

REORDER_TIMEOUT_US = 2 * SECOND_US
MIN_REBIRTH_INTERVAL_US = 10 * SECOND_US
GOOD_QUALITY = 192
# A birth that is further behind its metric's last time follows a reset of the clock.
MAX_BIRTH_SHIFT_US = 5 * SECOND_US
VALUE_FIELDS = ("double_value", "float_value", "long_value", "int_value", "boolean_value", "string_value")


class SparkplugMetric(NamedTuple):
    device: str | None
    name: str
    raw_value: object
    time_us: int | None


class SparkplugNode:
    def __init__(self) -> None:
        self._session: int | None = None  # the birth's `bdSeq`
        self._next_seq: int | None = None  # None until the birth
        self._missing_seqs: dict[int, int] = {}  # each skipped `seq`, with its timeout in µs
        self._names: dict[tuple[str | None, int], str] = {}  # by device and alias
        self._datatypes: dict[tuple[str | None, str], int] = {}
        self._sync_lost_us = NEVER_US
        self._rebirth_requested_us = -NEVER_US
        self._clock_offset_us: int | None = None  # the last live payload's timestamp minus its arrival time
        self._latest_times_us: dict[tuple[str | None, str], int] = {}  # by device and name

    def handle_message(self, kind: str, device: str | None, payload: bytes, now_us: int) -> list[SparkplugMetric]:
        if kind not in ("NBIRTH", "NDATA", "NDEATH", "DBIRTH", "DDATA", "DDEATH"):
            return []
        message = sparkplug.parse_payload(payload)
        live_metrics = [metric for metric in message.metrics if not metric.is_historical]
        session = next((m.long_value or m.int_value for m in live_metrics if m.name == "bdSeq"), None)
        if kind == "NDEATH":
            # The will of an earlier connection may come after the next one's birth.
            if None not in (session, self._session) and session != self._session:
                return []
            stale_keys = list(self._datatypes)
            self._next_seq = None
            self._sync_lost_us = NEVER_US
            self._clear_session()
            # A will's timestamp dates from its connection, so the specification prescribes the time of arrival.
            return self._mark_stale(stale_keys, self._to_node_time(now_us))
        if kind == "NBIRTH":
            self._clear_session()
            self._session = session
            self._next_seq = message.seq % 256
            self._sync_lost_us = NEVER_US
        is_reordered = message.seq % 256 in self._missing_seqs
        self._track_sequence(message.seq % 256, now_us)
        if message.timestamp and len(live_metrics) == len(message.metrics):
            self._clock_offset_us = 1000 * message.timestamp - now_us
        if kind == "DDEATH":
            stale_keys = [key for key in self._datatypes if key[0] == device]
            time_us = 1000 * message.timestamp or self._to_node_time(now_us)
            if is_reordered:  # The next birth may have arrived before this death.
                return [SparkplugMetric(*key, math.nan, time_us) for key in stale_keys]
            return self._mark_stale(stale_keys, time_us)
        is_birth = kind.endswith("BIRTH")
        if is_birth:
            self._names |= {(device, m.alias): m.name for m in message.metrics if m.HasField("alias")}
        decoded_metrics = []
        for metric in message.metrics:
            name = metric.name or (self._names.get((device, metric.alias)) if metric.HasField("alias") else None)
            if not name:  # Without its birth, an alias could be any metric.
                self._sync_lost_us = now_us
                continue
            for path, member, is_historical in _flatten_metric(name, metric):
                if is_birth:
                    self._datatypes[device, path] = member.datatype
                if is_historical:
                    continue
                # A birth gives the current value, however long ago that last changed.
                timestamp_ms = (0 if is_birth else member.timestamp or metric.timestamp) or message.timestamp
                if (
                    raw_value := self._decode_value(member, self._datatypes.get((device, path), 0), now_us)
                ) is not None:
                    time_us = self._track_time((device, path), 1000 * timestamp_ms, is_birth) if timestamp_ms else None
                    decoded_metrics.append(SparkplugMetric(device, path, raw_value, time_us))
        return decoded_metrics

    def handle_clock_step(self, step_us: int) -> None:
        self._rebirth_requested_us += step_us
        self._sync_lost_us += 0 if self._sync_lost_us == NEVER_US else step_us
        self._missing_seqs = {seq: timeout_us + step_us for seq, timeout_us in self._missing_seqs.items()}
        if self._clock_offset_us is not None:
            self._clock_offset_us -= step_us

    def _to_node_time(self, now_us: int) -> int | None:
        """Return `now_us` on the node's clock, on which a death sorts between the last data and the next birth."""
        return None if self._clock_offset_us is None else now_us + self._clock_offset_us

    def _mark_stale(self, keys: list[tuple[str | None, str]], time_us: int | None) -> list[SparkplugMetric]:
        """Return an invalid reading for each key, later than its last value so that it is not dropped as old."""
        if time_us is None:
            return [SparkplugMetric(*key, math.nan, None) for key in keys]
        self._latest_times_us |= {key: max(time_us, self._latest_times_us.get(key, 0) + 1) for key in keys}
        return [SparkplugMetric(*key, math.nan, self._latest_times_us[key]) for key in keys]

    def _track_time(self, key: tuple[str | None, str], time_us: int, is_birth: bool) -> int:
        """Return a value's time. A birth's time is moved after a death or value that would otherwise supersede it."""
        latest_us = self._latest_times_us.get(key, 0)
        if is_birth and 0 <= latest_us - time_us < MAX_BIRTH_SHIFT_US:
            time_us = latest_us + 1
        if is_birth or (time_us > latest_us and key in self._datatypes):
            self._latest_times_us[key] = time_us
        return time_us

    def _clear_session(self) -> None:
        self._names = {}
        self._datatypes = {}
        self._missing_seqs = {}

    def _track_sequence(self, seq: int, now_us: int) -> None:
        if self._next_seq is None:
            self._sync_lost_us = now_us
        elif self._missing_seqs.pop(seq, None) is None and (skipped_count := (seq - self._next_seq) % 256) < 255:
            self._missing_seqs |= {
                (self._next_seq + step) % 256: now_us + REORDER_TIMEOUT_US for step in range(skipped_count)
            }
            self._next_seq = (seq + 1) % 256

    def _decode_value(self, metric: Any, datatype: int, now_us: int) -> object:
        properties = dict(zip(metric.properties.keys, metric.properties.values, strict=False))
        if metric.is_null or ("Quality" in properties and properties["Quality"].int_value != GOOD_QUALITY):
            return math.nan
        field = next((field for field in VALUE_FIELDS if metric.HasField(field)), None)
        datatype = metric.datatype or datatype
        if field not in ("int_value", "long_value"):
            return field and getattr(metric, field)
        if not datatype:  # Without a datatype, the integer could be signed or unsigned.
            self._sync_lost_us = now_us
            return None
        raw_value = getattr(metric, field)
        bit_count = sparkplug.SIGNED_BITS.get(datatype)
        return (raw_value + 2 ** (bit_count - 1)) % 2**bit_count - 2 ** (bit_count - 1) if bit_count else raw_value

    @property
    def rebirth_due_us(self) -> int:
        return max(
            min([self._sync_lost_us, *self._missing_seqs.values()]),
            self._rebirth_requested_us + MIN_REBIRTH_INTERVAL_US,
        )

    def record_rebirth_request(self, now_us: int) -> None:
        self._sync_lost_us = NEVER_US
        self._rebirth_requested_us = now_us
        self._missing_seqs = {}


def _flatten_metric(name: str, metric: Any, is_historical: bool = False) -> Iterator[tuple[str, Any, bool]]:
    """Yield `metric`, or a template's members as `name/member`. A historical template's members are historical."""
    is_historical = is_historical or metric.is_historical
    if not metric.HasField("template_value"):
        yield name, metric, is_historical
    elif not metric.template_value.is_definition:
        for member in metric.template_value.metrics:
            yield from _flatten_metric(f"{name}/{member.name}", member, is_historical)
