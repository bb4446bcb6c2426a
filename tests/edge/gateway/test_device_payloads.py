"""Payloads in the formats of real devices, through the gateway. The samples are outside the repository."""

import json
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from steadfuse.timestamps import SECOND_US, to_microseconds
from tests.support.service_harness import START_US, ServiceHarness

PAYLOADS = Path(__file__).parents[4] / "shared" / "devices" / "payloads.jsonl"
LINES = [json.loads(line) for line in PAYLOADS.read_text().splitlines()] if PAYLOADS.exists() else []

PORT = 'data.payload."/iolinkmaster/port[3]/iolinkdevice/pdin"'
# The source config for a line is the first entry whose key occurs in the line's `device` and `want`.
SOURCES = {
    "Europe/Berlin": {"value": "AM2301.Temperature", "time": "Time", "timezone": "Europe/Berlin"},
    "AM2301": {"value": "AM2301.Temperature", "time": "Time"},
    "ENERGY": {"value": "ENERGY.Power", "time": "Time"},
    "0B22C4D19E07": {"value": "values(@)[?Id == '0B22C4D19E07'] | [0].Temperature", "time": "Time"},
    "DS18B20": {"error_codes": [-127]},
    "Zigbee2MQTT temperature": {"value": "temperature", "time": "last_seen"},
    "Zigbee2MQTT humidity": {"value": "humidity", "time": "last_seen"},
    "Zigbee2MQTT water_leak": {"value": "water_leak", "time": "last_seen"},
    "999 means": {"error_codes": [999]},
    "temperature:100": {"value": 'params."temperature:100".tC', "time": "params.ts"},
    "Shelly Gen2": {"value": "tC"},
    "Telegraf JSON": {
        "each": "(metrics || [@])[?tags.unit == 'pump1']",
        "value": "fields.pressure",
        "time": "timestamp",
    },
    "feed pump": {"format": "influx", "name": "speed", "tags": {"unit": "feed pump"}},
    "line protocol": {"format": "influx", "name": "pressure", "tags": {"unit": "pump1"}},
    "Chiller 1": {"each": '"Chiller 1"', "value": "values.supplyTemp", "time": "ts"},
    "ThingsBoard": {"value": "values.supplyTemp", "time": "ts"},
    "Things Stack": {"value": "uplink_message.decoded_payload.moisture", "time": "received_at"},
    "Kepware": {"each": "values[?id == 'Line3.Oven.Zone1Temp']", "value": "v", "time": "t", "good": "q"},
    "OPC UA": {
        "each": "Messages[?DataSetWriterId == `21`]",
        "value": "Payload.DrumPressure | not_null(Value, Body)",
        "time": "Payload.DrumPressure.SourceTimestamp || Timestamp",
        "good": "(Payload.DrumPressure.Status.Code || `0`) < `1073741824`",
    },
    **{name: {"format": "senml", "name": f"tankfarm:{name}"} for name in ("t4:level", "t4:pressure", "t4:high_level")},
    "IO-Link": {"each": PORT, "value": "data", "good": "code == `200`", "hex": "int16", "scale": 0.1},
    "every sample": {"value": "samples", "time": "start", "rate": "rate_hz"},
    "axis z": {"value": "z", "time": "t0_us", "rate": "fs", "scale": "scale"},
    "": {},
}


@pytest.mark.parametrize("line", LINES, ids=lambda line: line["device"])
def test_device_payload_gives_expected_readings(line):
    source = next(source for keywords, source in SOURCES.items() if keywords in f"{line['device']} {line['want']}")
    harness = ServiceHarness(["gateway"], sources=[{"sensor": "pressure", "topic": line["topic"]} | source])
    expected_times_us = [
        reading["time"] and to_microseconds(datetime.fromisoformat(reading["time"])) for reading in line["expect"]
    ]
    harness.now_us = max(filter(None, expected_times_us), default=START_US) + 3600 * SECOND_US + 1
    harness.publish(line["topic"], line["payload"])
    harness.advance_time()
    time, value = harness.get_samples("pressure")
    is_valid = ~np.isnan(value)
    assert value[is_valid].tolist() == pytest.approx([reading["value"] for reading in line["expect"]], abs=1e-9)
    for time_us, expected_us in zip(time[is_valid], expected_times_us, strict=True):
        assert time_us == expected_us if expected_us else harness.now_us - time_us in (0, 30 * SECOND_US)
    assert not harness.context.error_log.error_counts
