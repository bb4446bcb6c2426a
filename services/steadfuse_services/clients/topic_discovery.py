"""Subscribes to a broker, and discovers the numeric series in its messages."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from steadfuse import topics
from steadfuse.config.sources import ASSET_PLACEHOLDER, SourceConfig
from steadfuse.messages.samples import RebirthRequest
from steadfuse.topic_filters import matches_filter
from steadfuse.topics import Message, Role
from steadfuse_edge.gateway.decoder import PayloadDecoder
from steadfuse_edge.gateway.formats.sparkplug import SparkplugNode
from steadfuse_edge.gateway.source_inference import InferredSource, infer_sources
from steadfuse_edge.gateway.values import parse_value
from steadfuse_services.runtime.service import Service, ServiceContext

MAX_SERIES = 500
MAX_TOPICS = 5000
MAX_MESSAGES_PER_TOPIC = 200
LATE_KEYS = {"time", "good"}  # A series' first message may not show these keys of its source.
IGNORED_FILTERS = (
    "steadfuse/#",
    "homeassistant/+/+/config",
    "homeassistant/+/+/+/config",
    "+/bridge/#",
    "+/discovery/#",
)


@dataclass
class DiscoveredSeries:
    source: SourceConfig
    name_parts: tuple[str, ...]
    value_count: int = 0
    is_live: bool = False  # whether a value arrived in a message that was not retained
    value_range: list[float] = field(default_factory=lambda: [math.inf, -math.inf])

    def add_values(self, values: list[float], is_retained: bool) -> None:
        if finite_values := [value for value in values if math.isfinite(value)]:
            self.value_count = self.value_count + len(finite_values)
            self.is_live = self.is_live or not is_retained
            self.value_range = [min(self.value_range[0], *finite_values), max(self.value_range[1], *finite_values)]


class TopicDiscovery(Service):
    role = Role.OPERATOR

    def __init__(self, context: ServiceContext, filters: Sequence[str], is_rebirth_enabled: bool) -> None:
        super().__init__(context)
        self.filters = filters
        self.is_rebirth_enabled = is_rebirth_enabled
        self.series: dict[str, DiscoveredSeries] = {}
        self.message_counts: dict[str, int] = {}  # by topic
        self.nodes: dict[tuple[str, str], SparkplugNode] = defaultdict(SparkplugNode)
        self.has_overflowed = False
        self._serial_numbers = count()

    def get_external_filters(self) -> Sequence[str]:
        return self.filters

    def handle_external_message(self, topic: str, payload: bytes, is_retained: bool, now_us: int) -> None:
        if ASSET_PLACEHOLDER in topic or any(matches_filter(name, topic) for name in IGNORED_FILTERS):
            return
        if topic not in self.message_counts and len(self.message_counts) >= MAX_TOPICS:
            self.has_overflowed = True
            return
        self.message_counts[topic] = self.message_counts.get(topic, 0) + 1
        if matches_filter("spBv1.0/+/+/+/#", topic):
            self._handle_sparkplug_message(topic, payload, now_us)
        elif self.message_counts[topic] <= MAX_MESSAGES_PER_TOPIC:
            candidates = (
                self._get_or_create_series(topic, inferred_source) for inferred_source in infer_sources(payload, now_us)
            )
            series_by_sensor = {series.source.sensor: series for series in candidates if series}
            # The gateway's decoder is used, so that the counted values are those that the gateway will read.
            decoder = PayloadDecoder([series.source for series in series_by_sensor.values()], ("any",))
            for decoded in decoder.decode(topic, payload, now_us):
                series_by_sensor[decoded.sensor].add_values(
                    [reading.value for reading in decoded.readings], is_retained
                )

    def _handle_sparkplug_message(self, topic: str, payload: bytes, now_us: int) -> None:
        namespace, group, kind, node, *device = topic.split("/")
        for metric in self.nodes[group, node].handle_message(kind, "/".join(device) or None, payload, now_us):
            data_topic = "/".join([namespace, group, "DDATA" if metric.device else "NDATA", node, *device])
            if metric.name != "bdSeq" and not metric.name.startswith(("Node Control/", "Device Control/")):
                with suppress(ValueError):
                    value = parse_value(metric.raw_value, {})
                    source = {"format": "sparkplug", "name": metric.name}
                    inferred_source = InferredSource(tuple(metric.name.split("/")), source)
                    if math.isfinite(value) and (series := self._get_or_create_series(data_topic, inferred_source)):
                        series.add_values([value], is_retained=False)

    def _get_or_create_series(self, topic: str, inferred_source: InferredSource) -> DiscoveredSeries | None:
        # A retained message is too old to show its time, a bad quality code is ambiguous, and the next message is
        # the same series.
        key = json.dumps([topic, inferred_source.source | dict.fromkeys(LATE_KEYS)], sort_keys=True)
        if key not in self.series and len(self.series) >= MAX_SERIES:
            self.has_overflowed = True
            return None
        with suppress(ValueError):
            series = self.series.get(key)
            known_fields = series.source.model_dump(include=LATE_KEYS, exclude_none=True) if series else {}
            if series is None or (LATE_KEYS & inferred_source.source.keys()) - known_fields.keys():
                fields = inferred_source.source | known_fields
                source = SourceConfig(
                    sensor=str(next(self._serial_numbers)), topic=topic, unit=inferred_source.unit, **fields
                )
                self.series[key] = DiscoveredSeries(source, (*topic.split("/"), *inferred_source.name_parts))
        return self.series.get(key)

    def step(self, now_us: int) -> list[Message]:
        due_nodes = [
            names for names, node in self.nodes.items() if self.is_rebirth_enabled and node.rebirth_due_us <= now_us
        ]
        for names in due_nodes:
            self.nodes[names].record_rebirth_request(now_us)
        return [topics.REBIRTH.create_message(RebirthRequest(now_us), *names) for names in due_nodes]
