"""The gateway service, from device payloads to sample blocks."""

import json
import math
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadfuse.errors import SteadfuseError
from steadfuse.timestamps import SECOND_US
from tests.support.service_harness import START_US, ServiceHarness

NAN = math.nan
NOW_S = START_US // SECOND_US


def create_gateway(**source):
    return ServiceHarness(["gateway"], sources=[{"sensor": "pressure", "topic": "plant/a"} | source])


def read_samples(harness, sensor="pressure"):
    """Return each sample's value, keyed by its time in seconds after `START_US`."""
    harness.advance_time()
    time, value = harness.get_samples(sensor)
    return dict(zip(((time - START_US) / SECOND_US).tolist(), value.tolist(), strict=True))


@pytest.mark.parametrize(
    ("source", "payload", "expected"),
    [
        ({}, "4.25", {0: 4.25}),
        ({}, b"\xef\xbb\xbf +4.25\r\n\0", {0: 4.25}),
        ({}, '"4,25"', {0: 4.25}),
        ({}, "Off", {0: 0}),
        ({}, "unknown", {0: NAN}),
        ({}, "1e999", {0: NAN}),
        ({}, "9" * 400, {0: NAN}),
        ({}, {"value": 3, "time": "2026-03-14T10:29:58+01:00"}, {-2: 3}),
        ({}, {"value": None}, {0: NAN}),
        ({"words": {"run": 1, "idle": 0.5}}, "idle", {0: 0.5}),
        ({"scale": 0.1, "offset": -40}, "650", {0: 25}),
        ({"scale": 0.1, "error_codes": [65535]}, "65535", {0: NAN}),
        ({"error_codes": [-999.9]}, "-999.900024", {0: NAN}),
        ({"scale": 0.1, "valid_range": [0, 10]}, "101", {0: NAN}),
        ({"value": "a.b"}, {"a": {"b": 0}}, {0: 0}),
        ({"value": "a.b"}, {"a": {"b": None}}, {0: NAN}),
        ({"value": "a.b"}, {"a": {"c": None}}, {}),
        ({"value": "a"}, '{"a": NaN}', {0: NAN}),
        ({"value": "a", "good": "q == 'ok'"}, {"a": 1, "q": "stale"}, {0: NAN}),
        ({"value": "a", "good": "q"}, {"a": 1, "q": 0}, {0: NAN}),
        ({"value": "a", "good": "q"}, {"b": 1}, {}),
        ({"value": "a", "time": "t"}, {"a": 1, "t": "2026-03-14T09:29:00"}, {0: 1}),
        ({"value": "a", "time": "t", "timezone": "Asia/Tokyo"}, {"a": 1, "t": "2026-03-14 18:29:00"}, {-60: 1}),
        ({"each": "[?k == 'p']", "value": "v", "time": "t"}, [{"k": "q"}, {"k": "p", "v": 2, "t": NOW_S - 1}], {-1: 2}),
        ({"value": "x", "rate": 2}, {"x": [1, None, 3]}, {-1: 1, -0.5: NAN, 0: 3}),
        (
            {"value": "x", "rate": "hz", "time": "t", "scale": "g"},
            {"x": [1, 2], "hz": 4, "t": NOW_S - 1, "g": 3},
            {-1: 3, -0.75: 6},
        ),
        ({"hex": "int16"}, '"FFF6"', {0: -10}),
        ({"hex": "uint16le"}, "1000", {0: 16}),
        ({"hex": "uint16"}, "1e10", {0: 0x1E10}),
        ({"format": "binary", "binary": "int16le", "rate": 10}, struct.pack("<2h", -5, 32), {-0.1: -5, 0: 32}),
        (
            {"format": "senml", "name": "p:a"},
            [{"bn": "p:", "bt": NOW_S, "bv": 10, "n": "b", "v": 0}, {"n": "a", "t": -2, "v": 1}],
            {-2: 11},
        ),
        ({"format": "senml"}, [{"n": "pressure", "t": -5, "v": 1}, {"n": "pressure", "vb": False}], {-5: 1, 0: 0}),
        ({"format": "senml"}, [{"bver": 10, "n": "pressure", "v": 1, "_optional": 2}], {0: 1}),
        ({"format": "influx"}, f"# note\r\nm pressure=2u {NOW_S - 3}000\r\nm other=1\r\n", {-3: 2}),
        ({"format": "influx", "measurement": "b"}, "a pressure=1\nb pressure=T", {0: 1}),
        ({"format": "influx", "tags": {"at": "{asset}"}}, "m,at=pump pressure=4\nm,at=pump2 pressure=5", {0: 4}),
    ],
)
def test_payload_gives_expected_readings(source, payload, expected):
    harness = create_gateway(**source)
    harness.publish("plant/a", payload)
    assert read_samples(harness) == pytest.approx(expected, nan_ok=True)
    assert not harness.context.error_log.error_counts


@pytest.mark.parametrize(
    ("source", "payload", "reason"),
    [
        ({}, "running", "list it under `words`"),
        ({}, "1,234", "is not a number"),
        ({}, {"temp": 1}, "no `value` key; it has temp"),
        ({}, '{"value": 1', "not JSON"),
        ({}, "[" * 5000, "not JSON"),
        ({}, b"\x83\xa1t", "not text"),
        ({}, [1, 2], "needs a `rate`"),
        ({"value": "a"}, {"a": {"b": 1}}, "an object, not a number"),
        ({"value": "abs(a)"}, {"a": "x"}, "does not fit"),
        ({"hex": "int32"}, '"FF"', "not a whole number"),
        ({"format": "senml"}, {"v": 1}, "list of objects"),
        ({"format": "senml"}, [{"bver": 26, "n": "pressure", "v": 1}], "`bver` is 26"),
        ({"format": "senml"}, [{"bver": "26", "n": "pressure", "v": 1}], "`bver` is '26'"),
        ({"format": "senml"}, [{"n": "pressure", "v": 1}, {"n": "other", "gain_": 2}], "'gain_' ends in `_`"),
        ({"value": "a", "good": "q"}, {"a": 1, "q": "so-so"}, "`good` gives 'so-so', which is not a known quality"),
        ({"value": "a", "good": "q"}, {"a": 1, "q": 100}, "write a comparison"),
        ({"format": "influx"}, "a" * 100_000, "not line protocol"),
    ],
)
def test_unreadable_payload_is_reported_once_and_skipped(source, payload, reason):
    harness = create_gateway(**source)
    harness.publish("plant/a", payload)
    harness.publish("plant/a", payload)
    harness.publish("steadfuse/pump/in/pressure", "7")
    assert read_samples(harness) == {0: 7}
    (event,) = harness.get_events("input")
    assert reason in event["text"]
    assert harness.context.error_log.error_counts == {"bad message": 2}


def test_simultaneous_readings_get_distinct_times():
    harness = create_gateway()
    harness.publish("plant/a", "1")
    harness.publish("plant/a", "2")
    assert list(read_samples(harness).values()) == [1, 2]


def test_one_source_serves_fleet_and_overlapping_filters_merge():
    sources = [
        {"sensor": "pressure", "topic": "site/{asset}/p"},
        {"sensor": "current", "topic": "site/fan/#", "asset": "fan"},
    ]
    harness = ServiceHarness(["gateway"], assets=["pump", "fan"], sources=sources)
    assert harness.services["gateway"].get_external_filters() == ["site/pump/p", "site/fan/#"]
    harness.publish("site/fan/p", "1")
    harness.advance_time()
    assert [topic for topic, _ in harness.published[1:]] == [
        "steadfuse/fan/sensor/pressure",
        "steadfuse/fan/sensor/current",
    ]
    with pytest.raises(SteadfuseError, match="say whose pressure"):
        ServiceHarness(["gateway"], assets=["pump", "fan"], sources=[{"sensor": "pressure", "topic": "p"}])


JSON_KEYS = ["v", "t", "n", "bt", "bver", "value", "Value", "Body", "Status", "Code", "Payload"]
JSON = st.recursive(
    st.none() | st.booleans() | st.floats(allow_subnormal=False) | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(JSON_KEYS), inner),
)
FUZZED_SOURCES = [
    {},
    {"each": "[]", "value": "v", "time": "t", "rate": "n", "scale": "bt", "good": "n > `0`"},
    {"value": "v", "time": "t", "rate": 1, "timezone": "Europe/Rome"},
    {"value": "Value", "good": "Status"},
    {"hex": "float32"},
    {"format": "senml", "name": "None"},
    {"format": "influx"},
    {"format": "binary", "rate": 100},
]


@given(JSON.map(json.dumps) | st.binary())
def test_arbitrary_payload_does_not_raise(payload):
    harness = ServiceHarness(
        ["gateway"], model=None, sources=[{"sensor": "p", "topic": "a"} | source for source in FUZZED_SOURCES]
    )
    harness.publish("a", payload)
    harness.advance_time()
    assert not np.isinf(harness.get_samples("p")[1]).any()
