"""Match a message to its configured sources, and decode their readings from its payload."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from steadfuse.config.sources import SourceConfig
from steadfuse.topic_filters import matches_filter
from steadfuse_edge.gateway.formats.influx import parse_line_protocol
from steadfuse_edge.gateway.formats.json_documents import (
    JsonDocument,
    extract_json_readings,
    extract_record_readings,
    has_good_quality,
)
from steadfuse_edge.gateway.formats.json_selector import RecordSelector
from steadfuse_edge.gateway.formats.senml import parse_senml
from steadfuse_edge.gateway.timestamps import parse_device_time
from steadfuse_edge.gateway.values import Reading, build_spaced_readings, parse_value, scale_value, unpack_values

if TYPE_CHECKING:
    from steadfuse_edge.gateway.formats.sparkplug import SparkplugNode

AssetSource = tuple[str, SourceConfig]  # an asset's name, and one of its sources
SparkplugNodes = dict[tuple[str, str], "SparkplugNode"]  # by Sparkplug group and name
# A source's index, and a function that reads its part of a message. So one source's bad value affects no other.
SourceReaders = Iterator[tuple[int, Callable[[], list[Reading]]]]


class DecodedReadings(NamedTuple):
    asset: str
    sensor: str
    readings: list[Reading]
    error: str | None = None  # why a reading could not be decoded


class PayloadDecoder:
    def __init__(
        self, sources: Sequence[SourceConfig], assets: tuple[str, ...], selected_assets: Sequence[str] = ()
    ) -> None:
        """Raise ValueError if one of `sources` does not fit `assets`. If given, only `selected_assets` are read."""
        asset_ranks = {asset: rank for rank, asset in enumerate(selected_assets or assets)}
        selected_sources = [
            bound for source in sources for bound in source.bind_assets(assets) if bound[0] in asset_ranks
        ]
        groups: dict[tuple[str, str], list[AssetSource]] = defaultdict(list)
        self.nodes: SparkplugNodes = {}
        for asset, source in sorted(selected_sources, key=lambda bound: asset_ranks[bound[0]]):
            groups[source.topic_filter, source.format].append((asset, source))
            if source.sparkplug_node:
                from steadfuse_edge.gateway.formats.sparkplug import SparkplugNode  # imports Protobuf

                self.nodes[source.sparkplug_node] = SparkplugNode()
        self._readers: dict[str, list[_SourceGroupReader]] = defaultdict(list)
        for (name, _), asset_sources in groups.items():
            self._readers[name].append(_SourceGroupReader(asset_sources, self.nodes))
        self._wildcard_filters = [name for name in self._readers if {"+", "#"} & set(name)]
        self._get_readers = lru_cache(maxsize=65536)(self._find_readers)

    @property
    def topic_filters(self) -> list[str]:
        """The filters in asset order. None covers another, since a broker sends a message once for each match."""
        return [
            name
            for name in self._readers
            if not any(matches_filter(other, name) for other in self._wildcard_filters if other != name)
        ]

    def _find_readers(self, topic: str) -> list["_SourceGroupReader"]:
        filters = [topic, *(name for name in self._wildcard_filters if matches_filter(name, topic))]
        return [reader for name in filters for reader in self._readers.get(name, ())]

    def decode(self, topic: str, payload: bytes, now_us: int) -> Iterator[DecodedReadings]:
        for reader in self._get_readers(topic) if payload else ():
            yield from reader.read_payload(topic, payload, now_us)


class _SourceGroupReader:
    """The sources of one topic filter and format. The cost of a message does not grow with the source count."""

    def __init__(self, asset_sources: list[AssetSource], nodes: SparkplugNodes) -> None:
        self.asset_sources = asset_sources
        self.nodes = nodes
        self.sources = [source for _, source in asset_sources]
        self._split_payload: Callable[[str, bytes, int], SourceReaders] = getattr(
            self, f"_split_{self.sources[0].format}"
        )
        self._selector = RecordSelector([source.each for source in self.sources])
        # By name and by Sparkplug device or one Influx tag.
        self._indexes_by_name: dict[tuple[str, Hashable], list[int]] = defaultdict(list)
        for index, source in enumerate(self.sources):
            device = "/".join(source.topic.split("/")[4:]) if source.sparkplug_node else None
            qualifier = device or min(source.tags.items(), default=None)
            self._indexes_by_name[source.name or source.sensor, qualifier].append(index)

    def read_payload(self, topic: str, payload: bytes, now_us: int) -> list[DecodedReadings]:
        readings: dict[int, list[Reading]] = defaultdict(list)
        errors: dict[int, str] = {}
        try:
            for index, read_source in self._split_payload(topic, payload, now_us):
                try:
                    readings[index] += read_source()
                except ValueError as error:
                    errors[index] = str(error)
        except (ValueError, TypeError) as error:  # JMESPath raises TypeError unwrapped.
            return [self._create_result(0, [], str(error))]
        return [
            self._create_result(index, source_readings, errors.get(index))
            for index, source_readings in readings.items()
            if source_readings or index in errors
        ]

    def _create_result(self, index: int, readings: list[Reading], error: str | None) -> DecodedReadings:
        return DecodedReadings(self.asset_sources[index][0], self.sources[index].sensor, readings, error)

    def _read_scalar(
        self, index: int, raw_value: Any, time_us: int | None, age_us: int = 0, labels: Any = None
    ) -> list[Reading]:
        source = self.sources[index]
        is_good = has_good_quality(labels, source)
        value = scale_value(parse_value(raw_value, source.words), source) if is_good else math.nan
        return [Reading(value, time_us, age_us)]

    def _split_json(self, _topic: str, payload: bytes, now_us: int) -> SourceReaders:
        document = JsonDocument(payload)
        for index in self._selector.unindexed:
            yield index, partial(extract_json_readings, document, self.sources[index], now_us)
        if len(self._selector.unindexed) < len(self.sources):
            for index, records in self._selector.select_records(document.tree):
                yield index, partial(extract_record_readings, document, records, self.sources[index], now_us)

    def _split_binary(self, _topic: str, payload: bytes, _now_us: int) -> SourceReaders:
        for index, source in enumerate(self.sources):
            values = [scale_value(value, source) for value in unpack_values(payload, source.binary)]
            yield index, partial(build_spaced_readings, values, None, float(source.rate or 0))

    def _split_senml(self, _topic: str, payload: bytes, _now_us: int) -> SourceReaders:
        for name, reading, _ in parse_senml(JsonDocument(payload).tree):
            for index in self._indexes_by_name.get((name, None), ()):
                yield index, partial(self._read_scalar, index, *reading)

    def _split_influx(self, _topic: str, payload: bytes, now_us: int) -> SourceReaders:
        for measurement, tags, fields, raw_time in parse_line_protocol(payload):
            time_us = parse_device_time(raw_time, None, now_us)
            labels = tags | fields
            keys = ((name, tag) for name in fields for tag in (None, *tags.items()))
            for index in (index for key in keys for index in self._indexes_by_name.get(key, ())):
                source = self.sources[index]
                if source.measurement in (None, measurement) and source.tags.items() <= tags.items():
                    raw_value = fields[source.name or source.sensor]
                    yield index, partial(self._read_scalar, index, raw_value, time_us, labels=labels)

    def _split_sparkplug(self, topic: str, payload: bytes, now_us: int) -> SourceReaders:
        _, group, kind, node, *device = topic.split("/")
        for metric in self.nodes[group, node].handle_message(kind, "/".join(device) or None, payload, now_us):
            for index in self._indexes_by_name.get((metric.name, metric.device), ()):
                yield index, partial(self._read_scalar, index, metric.raw_value, metric.time_us)
