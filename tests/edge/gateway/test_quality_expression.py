"""Files and payloads agree on qualities and on missing values."""

import json
import math

import numpy as np
import pytest

from steadfuse.errors import SteadfuseError
from steadfuse.files import read_recording
from steadfuse_services.clients.topic_discovery import TopicDiscovery
from tests.support.service_harness import ServiceHarness

GOOD_QUALITIES = ["Good", "GOOD_LocalOverride", "ok", "OK (0x0)", "true", True, 192, "192", 216, "0xC0", 0x00960000]
GOOD_QUALITIES += ["\uff2f\uff2b"]  # OK in full-width letters
BAD_QUALITIES = ["Bad", "uncertain", "Bad_CommFailure", "STALE", "n/a", "false", False, 24, "24", 64, 500]
BAD_QUALITIES += [0x808C0000, 0x808C0000 - 2**32, "0x40900000", "StatusBadSensorFailure (0x808C0000)"]


def read_payloads(payloads, **source):
    harness = ServiceHarness(["gateway"], sources=[{"sensor": "pressure", "topic": "plant"} | source])
    for payload in payloads:
        harness.publish("plant", payload)
    harness.advance_time()
    assert not harness.context.error_log.error_counts
    return harness.get_samples("pressure")[1]


def read_rows(directory, header, rows):
    path = directory / "history.csv"
    lines = [f"2024-01-15T10:00:0{second}Z,{row}" for second, row in enumerate(rows)]
    path.write_text("\n".join([f"time,{header}", *lines]), encoding="utf-8")
    return read_recording(path)["pressure"].value


@pytest.mark.parametrize("quality", GOOD_QUALITIES + BAD_QUALITIES, ids=repr)
def test_quality_is_consistent_in_json_line_protocol_and_files(tmp_path, quality):
    expected = [1, 2 if quality in GOOD_QUALITIES else math.nan]
    rows = [(1, "Good"), (2, quality)]
    np.testing.assert_equal(
        read_payloads([{"v": value, "q": code} for value, code in rows], value="v", good="q"), expected
    )
    lines = [f'm pressure={value},q="{code}"' for value, code in rows]
    np.testing.assert_equal(read_payloads(lines, format="influx", good="q"), expected)
    np.testing.assert_equal(
        read_rows(tmp_path, "tag,value,quality", [f"pressure,{value},{code}" for value, code in rows]), expected
    )


@pytest.mark.parametrize("text", ["unavailable", "#N/A", "---", "Bad Input", "I/O Timeout", "offline", "NA", "Err"])
def test_missing_value_is_consistent_in_payloads_and_files(tmp_path, text):
    cells = ["1", text, "3"]
    np.testing.assert_equal(read_payloads(cells), [1, math.nan, 3])
    np.testing.assert_equal(read_rows(tmp_path, "pressure", cells), [1, math.nan, 3])


@pytest.mark.parametrize(
    ("good", "good_quality", "bad_quality"),
    [
        ("q", 1, 0),
        ("q", "1", "0"),
        ("q", True, None),
        ("q", {"Symbol": "Good"}, {"Code": 0x808C0000}),
        ("q == `0`", 0, 1),
        ("q == 'running'", "running", "Good"),
        ("q[?ok]", [{"ok": True}], [{"ok": False}]),
    ],
)
def test_good_accepts_flags_and_conditions(good, good_quality, bad_quality):
    payloads = [{"v": 1, "q": good_quality}, {"v": 2, "q": bad_quality}]
    np.testing.assert_equal(read_payloads(payloads, value="v", good=good), [1, math.nan])


def test_words_take_precedence_over_missing_values():
    assert read_payloads(["offline"], words={"offline": 0}).tolist() == [0]


def test_file_with_only_bad_quality_code_is_refused(tmp_path):
    with pytest.raises(SteadfuseError, match="holds '24'"):
        read_rows(tmp_path, "tag,value,quality", ["pressure,1,24", "pressure,2,24"])


@pytest.mark.parametrize(
    ("payloads", "expected"),
    [
        ([{"v": 1, "q": "Good"}, {"v": 2, "q": "Bad"}], [("v", "q")]),
        ([{"value": 1, "Quality": code} for code in (24, 192, 24)], [("value", "Quality")]),
        ([{"value": 1, "q": 0}], [("value", None)]),
        ([{"pm25": 1, "quality": "good", "Q": 192}], [("pm25", None), ("Q", None)]),
    ],
)
def test_init_proposes_good_for_unambiguous_quality(payloads, expected):
    harness = ServiceHarness([])
    discovery = TopicDiscovery(harness.context, ["#"], is_rebirth_enabled=False)
    for payload in payloads:
        discovery.handle_external_message("plant", json.dumps(payload).encode(), False, harness.now_us)
    assert [(series.source.value, series.source.good) for series in discovery.series.values()] == expected
