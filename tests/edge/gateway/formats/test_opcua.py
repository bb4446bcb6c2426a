"""OPC UA PubSub messages in the JSON encodings of versions 1.04 and 1.05."""

import json
import math
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

from steadfuse.timestamps import SECOND_US, to_datetime
from steadfuse_services.clients.config_generator import generate_config
from steadfuse_services.clients.topic_discovery import TopicDiscovery
from tests.support.service_harness import START_US, ServiceHarness

TOPIC = "opcua/json/data/boiler/fast"
BAD = 0x808C0000
UNCERTAIN = 0x40900000
GOOD_LOCAL_OVERRIDE = 0x00960000
BAD_OBJECT = {"Code": BAD, "Symbol": "BadSensorFailure"}
VARIANT = {"Type": 11, "Body": 3.4}

# Each encoding's path to the number, a good field, and the bad fields that may replace it.
ENCODINGS = {
    "1.04 reversible DataValue": (
        ".Value.Body",
        {"Value": VARIANT},
        [{"Value": VARIANT, "Status": BAD}, {"Value": VARIANT, "StatusCode": UNCERTAIN}, {"Status": BAD}],
    ),
    "1.04 reversible Variant": (
        ".Body",
        VARIANT,
        [{"Type": 19, "Body": BAD}, {"Type": 23, "Body": {"Value": VARIANT, "Status": UNCERTAIN}}],
    ),
    "1.04 non-reversible DataValue": (
        ".Value",
        {"Value": 3.4, "Status": {"Code": GOOD_LOCAL_OVERRIDE}},
        [{"Value": 3.4, "Status": BAD_OBJECT}, {"Value": 3.4, "StatusCode": {"Symbol": "Uncertain"}}],
    ),
    "1.04 non-reversible Variant": ("", 3.4, [BAD_OBJECT, {"Value": 3.4, "Status": {"Code": UNCERTAIN}}]),
    "1.05": (
        ".Value",
        {"UaType": 11, "Value": 3.4},
        [
            {"UaType": 11, "Value": 3.4, "Status": {"Code": BAD}},
            {"UaType": 8, "Value": "3", "Status": {"Code": UNCERTAIN}},
            {"UaType": 19, "Value": BAD_OBJECT},
            {"Status": BAD_OBJECT},
        ],
    ),
}
each_encoding = pytest.mark.parametrize("encoding", ENCODINGS)


def build_message(fields, **header):
    message = {"DataSetWriterId": 21, "SequenceNumber": 5, "MetaDataVersion": {"MajorVersion": 7}} | header
    return {"MessageType": "ua-data", "Messages": [message | ({"Payload": fields} if fields else {})]}


def build_scenario(encoding):
    """Return messages of which only the first and the last hold a valid reading, and the expected values."""
    _, good_field, bad_fields = ENCODINGS[encoding]
    good_fields = {"Drum": good_field}
    bad_messages = [build_message({"Drum": field}) for field in bad_fields]
    bad_messages += [build_message(good_fields, Status=status) for status in (BAD, UNCERTAIN, BAD_OBJECT)]
    bad_messages += [build_message(None, Status=BAD)]
    keep_alive = build_message(None, MessageType="ua-keepalive", Status=0)
    messages = [build_message(good_fields), *bad_messages, keep_alive, build_message(good_fields, Status=0)]
    return messages, [3.4, *[math.nan] * len(bad_messages), 3.4]


def read_samples(source, messages):
    harness = ServiceHarness(["gateway"], model=None, sources=[source | {"sensor": "drum", "topic": TOPIC}])
    for message in messages:
        harness.publish(TOPIC, message)
    harness.advance_time()
    assert not harness.context.error_log.error_counts
    return harness.get_samples("drum")


def propose_sources(messages):
    """Return every source in the config that `init` writes, which must have none as a comment."""
    harness = ServiceHarness([])
    discovery = TopicDiscovery(harness.context, ["#"], is_rebirth_enabled=False)
    for message in messages:
        discovery.handle_external_message(TOPIC, json.dumps(message).encode(), False, START_US)
    text = generate_config(
        harness.context.config, [series for series in discovery.series.values() if series.value_count]
    )
    assert "Left out" not in text
    return tomllib.loads(text)["sources"]


def load_documented_source():
    text = (Path(__file__).parents[4] / "docs" / "devices.md").read_text()
    return tomllib.loads(re.search(r"# OPC UA PubSub\n(sensor.*?)\n\n", text, re.S)[1])


@each_encoding
def test_documented_source_reads_every_encoding(encoding):
    messages, expected = build_scenario(encoding)
    np.testing.assert_equal(read_samples(load_documented_source(), messages)[1], expected)


@each_encoding
@pytest.mark.parametrize("condition", [{}, {"good": "(Payload.Drum.Status.Code || `0`) < `1073741824`"}])
def test_path_to_number_does_not_bypass_status(encoding, condition):
    messages, expected = build_scenario(encoding)
    source = {"each": "Messages", "value": f"Payload.Drum{ENCODINGS[encoding][0]}"} | condition
    np.testing.assert_equal(read_samples(source, messages)[1], expected)


@each_encoding
def test_init_proposes_one_source_per_field(encoding):
    messages, expected = build_scenario(encoding)
    metadata = {"MessageType": "ua-metadata", "MetaData": {"Fields": [{"Name": "Drum", "BuiltInType": 11}]}}
    (source,) = propose_sources([metadata, *messages])
    assert source["sensor"] == "Drum"
    np.testing.assert_equal(read_samples(source, messages)[1], expected)


def test_data_value_without_headers_is_read():
    messages = [{"Value": VARIANT}, {"Value": VARIANT, "Status": BAD}, {"Value": {"Type": 19, "Body": BAD}}]
    (source,) = propose_sources(messages[:1])
    np.testing.assert_equal(read_samples(source, messages)[1], [3.4, math.nan, math.nan])


@pytest.mark.parametrize(
    ("source", "fields"),
    [
        ({"value": "Payload.Drum | not_null(Value, Body)"}, {"Drum": {"Value": VARIANT}}),
        ({"value": "Payload.Drum.Value.Level"}, {"Drum": {"Value": {"Level": 3.4}}}),
        ({"value": "Payload.Drum.Value[1]"}, {"Drum": {"Value": [1, 3.4]}}),
        ({"value": "Payload.Drum", "hex": "uint8", "scale": 0.1}, {"Drum": {"Value": "22"}}),
        ({"value": "Payload.Type"}, {"Type": 3.4}),
    ],
)
def test_bad_header_invalidates_structures_arrays_and_text(source, fields):
    messages = [{"Payload": fields}, {"Status": BAD, "Payload": fields}]
    np.testing.assert_allclose(read_samples(source, messages)[1], [3.4, math.nan])


def test_invalid_reading_keeps_source_timestamp():
    field = {"Value": VARIANT, "SourceTimestamp": to_datetime(START_US - SECOND_US).isoformat()}
    times, values = read_samples(load_documented_source(), [build_message({"Drum": field}, Status=BAD)])
    np.testing.assert_equal((times, values), ([START_US - SECOND_US], [math.nan]))


@pytest.mark.parametrize("other_keys", [{"Type": 19}, {"Status": 1}, {"Status": "running"}, {"Status": {"Fan": -1}}])
def test_plain_json_with_similar_keys_stays_valid(other_keys):
    assert read_samples({"value": "Value"}, [{"Value": 3.4} | other_keys])[1].tolist() == [3.4]
