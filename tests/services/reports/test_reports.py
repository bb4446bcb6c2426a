"""The reports of `replay` and `explain` in Chromium, and the chart elements that they use."""

import json
import re

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from steadfuse.enums import Fault
from steadfuse.files import write_recording
from steadfuse.simulation import pump
from steadfuse.simulation.fault_injection import BiasFault, DropoutFault, FaultInjection, StuckFault, inject_faults
from steadfuse.timestamps import SECOND_US
from steadfuse_services.cli import main
from steadfuse_services.pages import Band, Dots, Line, chart, charts, heat_map

START_US = 1_773_480_600 * SECOND_US  # 2026-03-14 09:30 UTC
FAULTS = [
    FaultInjection("pressure", Fault.BIAS, START_US + 50 * SECOND_US, START_US + 62 * SECOND_US, BiasFault(0.8)),
    FaultInjection("current", Fault.STUCK, START_US + 80 * SECOND_US, START_US + 86 * SECOND_US, StuckFault()),
    FaultInjection("pressure", Fault.DROPOUT, START_US + 100 * SECOND_US, START_US + 105 * SECOND_US, DropoutFault()),
]


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory, pump_model, hostile_model):
    """A model and a faulty recording, in which the sensors' names look like markup."""
    work_directory = tmp_path_factory.mktemp("reports")
    recording = pump.simulate_recording(115, START_US, np.random.default_rng(2))
    names = zip(pump_model.description.sensor_names, hostile_model.description.sensor_names, strict=True)
    write_recording(
        {
            markup_name: inject_faults(original_name, recording[original_name], FAULTS)
            for original_name, markup_name in names
        },
        work_directory / "<b>.parquet",
    )
    hostile_model.save(work_directory / "model")
    return work_directory


def run_cli(work_directory, command, *arguments):
    return CliRunner().invoke(
        main, [command, *map(str, [work_directory / "<b>.parquet", "--model", work_directory / "model", *arguments])]
    )


def check_report_and_get_text(page, path):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(path.as_uri())
    expect(page.locator("h1")).to_contain_text("<b>.parquet")
    expect(page.locator(".chart canvas")).to_have_count(page.locator("figure").count())
    expect(page.locator("main :is(script, img, i)")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return page.locator("main").inner_text()


def test_replay_report_describes_faults_in_sensor_units(work_directory, page):
    assert (
        run_cli(
            work_directory, "replay", "--out", work_directory / "out.csv", "--report", work_directory / "replay.html"
        ).exit_code
        == 0
    )
    text = check_report_and_get_text(page, work_directory / "replay.html")
    assert float(re.search(r"09:30:5\d UTC[^=]*=1\+1 has .*?([\d.]+) <i> above what", text)[1]) == pytest.approx(
        0.8, abs=0.15
    )
    assert re.search(r"</script><b> has stayed at [\d.]+ <i> for [4-6][\d.]* s", text)
    assert re.search(r"=1\+1 has sent nothing for [45][\d.]* s", text)
    assert page.locator("figure").count() == 8


def test_explain_confirms_injected_fault_and_passes_its_checks(work_directory, page):
    result = run_cli(work_directory, "explain", "--trials", 10, "--report", work_directory / "explain.html")
    assert result.exit_code == 0, result.output
    assert "The fault score depends mostly on =1+1, and falls most without it" in result.stdout
    assert "pass  The explanation points at the injected sensor" in result.stdout
    assert "of 10 detected faults" in result.stdout and "pass  Removing that sensor" in result.stdout
    text = check_report_and_get_text(page, work_directory / "explain.html")
    assert all(title in text for title in ("Saliency", "Attention received", "Clusters of activations"))


def test_explain_at_selects_fault_by_time(work_directory):
    lines = run_cli(work_directory, "explain", "--trials", 0, "--at", "2026-03-14T10:31:23+01:00").stdout.splitlines()
    assert len(lines) == 3 and "</script><b> has stayed at" in lines[1] and "not tested" in lines[2]
    assert (
        "no sensor is flagged at that time" in run_cli(work_directory, "explain", "--at", "2026-03-14 09:30:30").output
    )
    assert "is not a time like" in run_cli(work_directory, "explain", "--at", "noon").output


def test_report_path_cannot_overwrite_recording(work_directory):
    result = run_cli(
        work_directory, "replay", "--out", work_directory / "other.csv", "--report", work_directory / "<b>.parquet"
    )
    assert result.exit_code == 2 and "ends in .html" in result.output


@given(st.integers(0, 30_000), st.integers(0, 2**32), st.sampled_from([1e-9, 1, 1e12]))
def test_downsampled_line_keeps_extremes_and_endpoints(point_count, seed, scale):
    y = scale * np.random.default_rng(seed).standard_cauchy(point_count)
    (line,) = chart("", Line("", np.arange(point_count), y)).spec["series"]
    assert len(line["x"]) == len(line["y"]) <= charts.MAX_POINTS and (np.diff(line["x"]) > 0).all()
    if point_count:
        assert (line["x"][0], line["x"][-1]) == (0, point_count - 1)
        assert [min(line["y"]), max(line["y"])] == pytest.approx([y.min(), y.max()], abs=1e-4 * np.abs(y).max())


@pytest.mark.parametrize("y", [[], [np.nan, np.nan], [0, 0], [np.inf, 1], [47.397741, 47.397742], [1e300, -1e300]])
def test_chart_data_is_strict_json_for_any_values(y):
    x = np.arange(len(y))
    elements = [chart("", Line("", x, y), Dots("", 0 * x, y), Band("", x, y, y)), heat_map("", ["a"], x, [y])]
    for element in elements:
        text = re.search('data-chart="(.*?)"', str(element))[1].replace("&#34;", '"')
        (first_series, *_) = json.loads(text, parse_constant=pytest.fail)["series"]
        assert first_series["y"] == [pytest.approx(value, rel=1e-12) if np.isfinite(value) else None for value in y]
