import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadfuse.errors import SteadfuseError
from steadfuse.files import left_out, read_recording
from steadfuse.recording import Signal


def build_csv(header, *rows):
    """Return CSV text. The first cell of each of `rows` is the second of its timestamp."""
    lines = (f"2024-01-15 10:00:{int(second):02},{rest}\n" for second, rest in (row.split(",", 1) for row in rows))
    return f"time,{header}\n" + "".join(lines)


def build_single_column_csv(*cells):
    return build_csv("x", *(f"{second},{cell}" for second, cell in enumerate(cells)))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (build_csv("sensor,value", "0,b,1", "0,a,2", "1,b,", "1,a,unavailable"), {"b": [1, None], "a": [2, None]}),
        (build_csv("a,b", "0,1,", "1,,2", "2,NaN,#DIV/0!"), {"a": [1, None], "b": [2, None]}),
        (build_csv("sensor_id,value", "0,7,1", "1,8,2"), {"7": [1], "8": [2]}),
        (build_csv("sensor,reference", "0,7.5,1", "1,8.5,2"), {"sensor": [7.5, 8.5], "reference": [1, 2]}),
        (build_csv("probe,value", "0,a,1", "1,b,2", "2,a,3", "3,b,4"), {"a": [1, 3], "b": [2, 4]}),
        (build_csv("line,x", "0,a,1", "0,b,2", "1,a,3", "1,b,4"), {"a.x": [1, 3], "b.x": [2, 4]}),
        (build_csv("device,x,y", "0,a,1,2", "1,b,3,4"), {"a.x": [1], "b.x": [3], "a.y": [2], "b.y": [4]}),
        (build_csv("device,x", "0,a,1", "1,a,3"), {"x": [1, 3]}),
        (build_csv("room,sensor,value", "0,in,t,1", "0,out,t,2"), {"in.t": [1], "out.t": [2]}),
        (build_csv("entity_id,state", "0,pump,on", "1,pump,off", "1,mode,heat"), {"pump": [1, 0]}),
        (build_csv("x,status", "0,1,normal", "1,2,normal", "2,3,fault"), {"x": [1, 2, 3]}),
        (build_csv("x,quality", "0,1,5", "1,2,6"), {"x": [1, 2], "quality": [5, 6]}),
        (build_csv("table,_measurement,bay,x", "0,0,m,a,1", "1,1,m,b,2"), {"a.x": [1], "b.x": [2]}),
        (build_csv("TagName,Value,Quality,OPCQuality", "0,a,1,0,192", "1,a,2,1,24"), {"a": [1, None]}),
        (build_csv("TS,uptime", "0,5,1", "1,4,2", "2,6,3"), {"TS": [5, 4, 6]}),
        (build_csv("x", "0,1", "1,2", "1,3", "1,NaN", "0,1"), {"x": [1, 3]}),
        (
            "a Time;a ValueY;b Time;b ValueY\n15.01.2024 10:00;1;15.01.2024 10:05;2\n15.01.2024 10:01;3;;\n",
            {"a": [1, 3], "b": [2]},
        ),
    ],
    ids=lambda item: item.partition("\n")[0] if isinstance(item, str) else "",
)
def test_layout_is_detected(read_values, content, expected):
    assert list(read_values(content).items()) == list(expected.items())


def test_sensor_column_and_ignore_options_select_columns(read_values):
    content = build_csv("n,x,label", "0,1,5,0", "1,1,6,1")
    assert read_values(content, sensor_column=("n",), ignore=("label",)) == {"1": [5, 6]}
    with pytest.raises(SteadfuseError, match="'m' is not among the columns"):
        read_values(content, sensor_column=("m",))


def test_long_file_has_unit_for_each_sensor(read_content):
    recording = read_content(build_csv("tag,value,unit", "0,p,1,bar", "0,t,2,°C", "1,p,3,"))
    assert [signal.unit for signal in recording.values()] == ["bar", "°C"]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("Validity", "1", "0"),
        ("quality", "192", "24"),
        ("Quality", "Good", "Uncertain"),
        ("status", "OK", "Error"),
        ("StatusCode", "0", "0x80310000"),
    ],
)
def test_bad_quality_invalidates_reading(read_values, name, good, bad):
    assert read_values(build_csv(f"tag,value,{name}", f"0,a,1,{good}", f"1,a,2,{bad}")) == {"a": [1, None]}
    assert read_values(build_csv(f"a,a_{name},b", f"0,1,{good},3", f"1,2,{bad},4")) == {"a": [1, None], "b": [3, 4]}


def test_binary_quality_requires_good_quality_option(read_values):
    content = build_csv("tag,value,quality", "0,a,1,0", "1,a,2,1")
    with pytest.raises(SteadfuseError, match="--good-quality"):
        read_values(content)
    assert read_values(content, good_quality=("0",)) == {"a": [1, None]}


@pytest.mark.parametrize(
    "cells",
    [
        (20.1, 20.2, 85.0, 85.0, 20.3, 0, 0),
        (20.1, 20.2, 20.3, 122.15, 122.15),
        (20.1, 20.2, 20.3, 999, 20.1),
        (999.9, 999.9, 999.9),
        (998.1, 998.2, 999.0, 999.9, 999.9),
        (-200, -200, 0, 100, 200),
        (-200, -200, -180, -20, -19, -18),
        (32767, 32767, 31000, 12, 13, 14),
    ],
)
def test_plausible_readings_are_not_masked(read_values, cells):
    assert read_values(build_single_column_csv(*cells)) == {"x": list(cells)}


@pytest.mark.parametrize("code", [-9999, -999.9, -200, -127, 888.8, 65535, "9.9e37", "INF", "I/O Timeout"])
def test_error_codes_are_masked(read_values, code):
    assert read_values(build_single_column_csv(code, 20.1, 20.2, code, 20.3)) == {"x": [None, 20.1, 20.2, None, 20.3]}


def test_missing_and_keep_codes_override_detection(read_values):
    assert read_values(build_single_column_csv(-9999, 85, 20), missing=(85,), keep_codes=True) == {
        "x": [-9999, None, 20]
    }


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.integers(0, 2**32), st.sampled_from([-999, -200, -88.8, 0, 888.8, 999.9, 9999]), st.floats(0.01, 3))
def test_noise_around_error_code_is_not_masked(seed, centre, sigma):
    readings = np.random.default_rng(seed).normal(centre, sigma, 200).round(1)
    signal = read_recording(pa.table({"time": np.arange(200), "x": readings}))["x"]
    assert len(set(readings)) == 1 or np.array_equal(signal.value, readings)


def test_left_out_finds_invalid_constant_counter_and_label_series():
    ramp = np.arange(100.0)
    noise = np.random.default_rng(0).normal(size=100)
    series = {
        "dead": ramp * np.nan,
        "flat": np.where(ramp > 5, 3, np.nan),
        "strokes": ramp % 60,
        "energy": 26e6 + ramp // 40,
        "anomaly": 1.0 * (ramp > 50),
        "set point": 40 + 5 * (ramp // 40),
        "warming": 20 + 0.013 * ramp,
        "drifting": ramp + 3 * noise,
    }
    assert left_out({name: Signal(np.arange(100), value) for name, value in series.items()}) == {
        "dead": "no valid reading",
        "flat": "constant",
        "strokes": "counter",
        "energy": "counter",
        "anomaly": "label",
    }
