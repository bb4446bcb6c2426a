"""Sparkplug B through the gateway. The payloads are encoded byte by byte, from the schema's field numbers."""

import math
import struct

import pytest

from steadfuse.timestamps import SECOND_US
from steadfuse_services.clients.topic_discovery import TopicDiscovery
from tests.support.service_harness import START_US, ServiceHarness

NODE_TOPIC = "spBv1.0/works/{}/edge"
COMMAND_TOPIC = "spBv1.0/works/NCMD/edge"
INT16 = 2
INT64 = 4
DOUBLE = 10
BOOLEAN = 11
FIELD_NUMBERS = {
    "name": 1,
    "alias": 2,
    "timestamp": 3,
    "datatype": 4,
    "is_historical": 5,
    "is_null": 7,
    "properties": 9,
}
FIELD_NUMBERS |= {"int": 10, "long": 11, "double": 13, "boolean": 14, "template": 18}


def encode_varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + encode_varint(number >> 7)


def encode_field(number, value):
    if isinstance(value, float):
        return encode_varint(number << 3 | 1) + struct.pack("<d", value)
    if isinstance(value, int):
        return encode_varint(number << 3) + encode_varint(value)
    data = value.encode() if isinstance(value, str) else value
    return encode_varint(number << 3 | 2) + encode_varint(len(data)) + data


def encode_metric(**parts):
    return encode_field(2, b"".join(encode_field(FIELD_NUMBERS[name], value) for name, value in parts.items()))


class SparkplugHarness(ServiceHarness):
    clock_offset_s = 0

    def __init__(self):
        sources = [
            {"sensor": "pressure", "name": "Line/Pressure", "topic": NODE_TOPIC.format("NDATA")},
            {"sensor": "current", "topic": NODE_TOPIC.format("DDATA") + "/drive", "scale": 0.1},
        ]
        super().__init__(["gateway"], sources=[source | {"format": "sparkplug"} for source in sources])

    def send_message(self, kind, seq, *metrics, delay_s=0.1, timestamp_ms=None):
        self.advance_time(delay_s)
        timestamp_ms = timestamp_ms or self.now_us // 1000 + 1000 * self.clock_offset_s
        payload = encode_field(1, timestamp_ms) + b"".join(metrics) + (b"" if seq is None else encode_field(3, seq))
        self.publish(NODE_TOPIC.format(kind) + "/drive" * kind.startswith("D"), payload)
        self.advance_time()

    def send_births(self, seq=0):
        pressure = encode_metric(name="Line/Pressure", alias=7, datatype=DOUBLE, double=1.0, timestamp=5000)
        self.send_message("NBIRTH", seq, encode_metric(name="bdSeq", datatype=INT64, long=3), pressure)
        self.send_message("DBIRTH", (seq + 1) % 256, encode_metric(name="current", alias=8, datatype=INT16, int=50))

    def get_approx_values(self, sensor):
        return pytest.approx(self.get_samples(sensor)[1].tolist(), nan_ok=True)

    def is_in_time_order(self, sensor):
        """Preprocessing drops a sample that is not later than the one before it."""
        times = self.get_samples(sensor)[0]
        return bool((times[1:] > times[:-1]).all())

    def get_rebirth_requests(self):
        return [payload for topic, payload in self.published if topic == COMMAND_TOPIC]


@pytest.fixture
def harness():
    return SparkplugHarness()


def test_data_before_birth_is_dropped_and_rebirth_is_rate_limited(harness):
    for seq in range(120):
        harness.send_message("NDATA", seq, encode_metric(alias=7, double=20.4))
    assert harness.get_approx_values("pressure") == []
    time = (START_US + 100_000) // 1000
    request = encode_metric(name="Node Control/Rebirth", timestamp=time, datatype=BOOLEAN, boolean=1)
    assert harness.get_rebirth_requests()[0] == encode_field(1, time) + request
    assert len(harness.get_rebirth_requests()) == 2
    harness.send_births()
    harness.send_message("NDATA", 2, encode_metric(alias=7, double=20.5))
    harness.advance_time(60)
    assert harness.get_approx_values("pressure") == [1, 20.5]
    assert len(harness.get_rebirth_requests()) == 2


def test_signs_nulls_qualities_and_times_are_decoded(harness):
    harness.send_births(seq=254)
    harness.send_message("DDATA", 0, encode_metric(alias=8, int=2**32 - 25, timestamp=START_US // 1000 + 250))
    harness.send_message("DDATA", 1, encode_metric(alias=8, int=2**16 - 30))
    harness.send_message("DDATA", 2, encode_metric(alias=8, is_null=1))
    for seq, quality in ((3, 500), (4, 192)):
        harness.send_message(
            "DDATA",
            seq,
            encode_metric(
                alias=8, int=9, properties=encode_field(1, "Quality") + encode_field(2, encode_field(3, quality))
            ),
        )
    harness.advance_time(60)
    assert harness.get_approx_values("current") == [5, -2.5, -3, math.nan, math.nan, 0.9]
    assert (harness.get_samples("current")[0][1], harness.get_samples("pressure")[0][0]) == (
        START_US + 250_000,
        START_US + 100_000,
    )
    assert harness.get_rebirth_requests() == []


def test_only_lasting_sequence_gap_requests_rebirth(harness):
    harness.send_births()
    for seq in (3, 2, 4, 4):
        harness.send_message("NDATA", seq, encode_metric(alias=7, double=2.0))
    harness.advance_time(5)
    assert harness.get_rebirth_requests() == []
    harness.send_message("NDATA", 6, encode_metric(alias=7, double=2.0))
    harness.advance_time(2)
    assert len(harness.get_rebirth_requests()) == 1


def test_death_invalidates_readings_unless_bdseq_is_old(harness):
    harness.send_births()
    harness.send_message("NDEATH", None, encode_metric(name="bdSeq", datatype=INT64, long=2))
    harness.send_message("DDEATH", 2)
    assert (harness.get_approx_values("pressure"), harness.get_approx_values("current")) == ([1], [5, math.nan])
    harness.send_message("NDEATH", None, encode_metric(name="bdSeq", datatype=INT64, long=3))
    harness.send_message("NDATA", 3, encode_metric(alias=7, double=2.0))
    assert harness.get_approx_values("pressure") == [1, math.nan]


def test_historical_value_is_ignored(harness):
    historical = {"name": "Line/Pressure", "datatype": DOUBLE, "double": 7.0, "is_historical": 1}
    current = encode_metric(name="Line/Pressure", alias=7, datatype=DOUBLE, double=42.0)
    harness.send_message("NBIRTH", 0, current, encode_metric(**historical, timestamp=START_US // 1000 - 3_600_000))
    harness.send_message("NDATA", 1, encode_metric(**historical, timestamp=START_US // 1000 + 150))
    harness.send_message(
        "NDATA", 2, encode_metric(name="Line", is_historical=1, template=encode_metric(name="Pressure", double=7.0))
    )
    harness.send_message(
        "NDATA", 3, encode_metric(name="Line", template=encode_metric(name="Pressure", double=7.0, is_historical=1))
    )
    harness.send_message("NDATA", 4, encode_metric(alias=7, double=43.0))
    harness.advance_time(60)
    assert harness.get_approx_values("pressure") == [42, 43]
    assert harness.get_rebirth_requests() == []


@pytest.mark.parametrize("clock_offset_s", [-3, 0, 3])
@pytest.mark.parametrize("delay_s", [0, 2])
@pytest.mark.parametrize("death", ["DDEATH", "NDEATH"])
def test_death_sorts_between_last_value_and_next_birth(harness, death, delay_s, clock_offset_s):
    harness.clock_offset_s = clock_offset_s
    harness.send_births()
    if death == "DDEATH":
        harness.send_message("DDEATH", 2, delay_s=delay_s)
    else:
        will_ms = START_US // 1000 - 3_600_000
        harness.send_message(
            "NDEATH", None, encode_metric(name="bdSeq", datatype=INT64, long=3), delay_s=delay_s, timestamp_ms=will_ms
        )
        harness.send_message("NBIRTH", 2, encode_metric(name="bdSeq", datatype=INT64, long=4), delay_s=0)
    harness.send_message("DBIRTH", 3, encode_metric(name="current", alias=8, datatype=INT16, int=60), delay_s=delay_s)
    assert harness.get_approx_values("current") == [5, math.nan, 6]
    assert harness.is_in_time_order("current")
    times = harness.get_samples("current")[0]
    assert (times[1] - times[0]) / SECOND_US == pytest.approx(delay_s, abs=1e-3)


def test_device_death_uses_payload_time(harness):
    harness.send_births()
    harness.send_message("DDEATH", 2, delay_s=2, timestamp_ms=START_US // 1000 + 1000)
    assert harness.get_samples("current")[0][-1] == START_US + SECOND_US


def test_reordered_device_death_stays_before_next_birth(harness):
    harness.send_births()
    harness.send_message("DBIRTH", 3, encode_metric(name="current", alias=8, datatype=INT16, int=60), delay_s=1)
    harness.send_message("DDEATH", 2, timestamp_ms=START_US // 1000 + 500)
    times, values = harness.get_samples("current")
    assert values[times.argmax()] == 6


def test_node_death_without_bdseq_invalidates_readings(harness):
    harness.send_births()
    harness.send_message("NDEATH", None)
    assert harness.get_approx_values("pressure") == [1, math.nan]


def test_invalid_payload_is_skipped(harness):
    harness.send_births()
    harness.publish(NODE_TOPIC.format("NDATA"), b"\xff\xff")
    harness.send_message("NDATA", 2, encode_metric(alias=7, double=2.0))
    assert harness.get_approx_values("pressure") == [1, 2]


def test_template_member_is_named_by_its_path(harness):
    member = encode_metric(name="Pressure", datatype=INT16, int=1)
    definition = encode_metric(name="Line", datatype=19, template=member + encode_field(5, 1))
    harness.send_message("NBIRTH", 0, definition, encode_metric(name="Line", alias=4, datatype=19, template=member))
    harness.send_message("NDATA", 1, encode_metric(alias=4, template=encode_metric(name="Pressure", int=2**32 - 2)))
    assert harness.get_approx_values("pressure") == [1, -2]


@pytest.mark.parametrize("is_rebirth_enabled", [False, True])
def test_init_finds_metrics_and_requests_rebirth_only_if_enabled(harness, is_rebirth_enabled):
    discovery = TopicDiscovery(harness.context, ["#"], is_rebirth_enabled)
    harness.services["gateway"] = discovery
    harness.send_message("NDATA", 9, encode_metric(alias=7, double=2.0))
    assert len(harness.get_rebirth_requests()) == is_rebirth_enabled
    harness.send_births()
    metrics = [(series.source.topic, series.source.name) for series in discovery.series.values()]
    assert metrics == [
        (NODE_TOPIC.format("NDATA"), "Line/Pressure"),
        (NODE_TOPIC.format("DDATA") + "/drive", "current"),
    ]
