"""The `verify` command and its report."""

import re
import tomllib
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from steadfuse_cloud.verification.simulation.feedback import FusionFeedback
from steadfuse_services.cli import main
from steadfuse_services.demo.tour import DEMO_CONFIG_FILE, DEMO_MODEL_DIRECTORY

pytestmark = pytest.mark.slow

HEATER_CONFIG = """
[controller]
setpoint = 70
setpoint_range = [55, 85]
output_range = [0, 100]
fallback = 0
"""
HEATER_PLANT = "[controller.plant]\ngain = 0.6\nlag = 60\ndead_time = 10\nstiction = 2\n"
DEMO_CONFIG = DEMO_CONFIG_FILE.read_text().replace('"model"', repr(str(DEMO_MODEL_DIRECTORY)))
CONFIG_WITHOUT_GAINS = DEMO_CONFIG.partition("[controller.gains]")[0]


@pytest.fixture
def run_verify(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke_command(config, *arguments):
        (tmp_path / "plant.toml").write_text(config)
        return CliRunner().invoke(main, ["verify", "plant.toml", *map(str, arguments)], catch_exceptions=False)

    return invoke_command


def get_failed_checks(result):
    assert result.exit_code == 1
    return dict(re.findall(r"^FAIL  (.+?)  +(.*)", result.stdout, re.MULTILINE))


def get_proposed_settings(result):
    return result.stdout.partition("For the config:")[2].partition("\npass")[0]


def test_verify_passes_demo_and_writes_full_report(tmp_path):
    result = CliRunner().invoke(
        main, ["verify", str(DEMO_CONFIG_FILE), "--trials", "22", "--report", str(tmp_path / "r.html")]
    )
    assert result.exit_code == 0 and result.stdout.count("22 of 22 bounded") == 2, result.output
    fused_error, kalman_error = map(
        float, re.search(r"within ([\d.]+) \(RMS\).* against ([\d.]+) on", result.stdout).groups()
    )
    assert 0 < fused_error < kalman_error
    report_html = (tmp_path / "r.html").read_text()
    for expected in (
        "Open loop: phase",
        "checked by eigenvalues",
        "assumes that",
        "gain change",
        "intermittent",
        "from onset",
        "passes all 12 checks",
        "significant faults isolated",
    ):
        assert expected in report_html


def test_verify_fails_model_that_isolates_no_fault(run_verify, pump_model, tmp_path):
    description = pump_model.description
    calibration = description.calibration.model_copy(update={"thresholds": (10_000.0,) * 5})
    replace(pump_model, description=description.model_copy(update={"calibration": calibration})).save("insensitive")
    failures = get_failed_checks(
        run_verify(DEMO_CONFIG, "--model", "insensitive", "--trials", 11, "--report", "r.html")
    )
    assert "min_isolated_fraction = 0.9 requires" in failures["Fault isolation"]
    assert f"The loop fails {len(failures)} of 12 checks" in (tmp_path / "r.html").read_text()


def test_verify_fails_feedback_offset_during_faults(run_verify, monkeypatch):
    read_feedback = FusionFeedback.__call__

    def add_offset_while_flagged(fusion_feedback, *arguments):
        feedback = read_feedback(fusion_feedback, *arguments)
        return feedback._replace(estimate=feedback.estimate + 100 * feedback.is_reconstructed)

    monkeypatch.setattr(FusionFeedback, "__call__", add_offset_while_flagged)
    failures = get_failed_checks(run_verify(DEMO_CONFIG, "--trials", 5))
    assert "within max_fault_error = 0.15" in failures["Tracking during faults"]


def test_verify_proposes_valid_gains_for_slow_plant_with_stiction(run_verify):
    result = run_verify(HEATER_CONFIG + HEATER_PLANT, "--period", 1, "--trials", 40)
    assert result.exit_code == 0 and "40 of 40 bounded" in result.stdout and "--healthy" in result.stdout
    second_result = run_verify(
        HEATER_CONFIG + HEATER_PLANT + get_proposed_settings(result), "--period", 1, "--trials", 0
    )
    assert second_result.exit_code == 0 and second_result.stdout.strip() in result.stdout


def test_verify_fits_plant_to_recorded_step(run_verify, tmp_path):
    time_s = np.arange(500)
    outlet = 64 + 9 * (1 - np.exp(-np.maximum(time_s - 40, 0) / 60)) + np.random.default_rng(0).normal(0, 0.05, 500)
    rows = [
        f"2026-05-04 10:{second // 60:02}:{second % 60:02},{value:.2f},{40 + 15 * (second >= 30)}"
        for second, value in enumerate(outlet)
    ]
    (tmp_path / "step.csv").write_text("\n".join(["time,<i>outlet,valve", *rows]))
    result = run_verify(HEATER_CONFIG, "--step", "step.csv", "--period", 1, "--trials", 0, "--report", "r.html")
    plant = tomllib.loads(get_proposed_settings(result))["controller"]["plant"]
    assert result.exit_code == 0 and "<i>outlet" not in (tmp_path / "r.html").read_text()
    assert (plant["gain"], plant["lag"], plant["dead_time"]) == pytest.approx((0.6, 60, 10), rel=0.03)


def test_verify_fails_gains_unstable_under_switching(run_verify, tmp_path):
    gains = "[controller.gains]\nnominal = {kp=2.5, ki=18}\ndegraded = {kp=0.2, ki=2}\nsafe = {kp=0.2, ki=2}\n"
    failures = get_failed_checks(run_verify(CONFIG_WITHOUT_GAINS + gains, "--trials", 0, "--report", "r.html"))
    assert (
        "Every mode is stable" not in failures
        and "Response to a small disturbance" in (tmp_path / "r.html").read_text()
    )
    dwell = re.search(r"^unstable: .*; (dwell = [\d.]+) has a certificate", failures["Stable when switched"])[1]
    long_dwell_config = CONFIG_WITHOUT_GAINS.replace("[controller]", f"[controller]\n{dwell}")
    assert "Stable when switched" not in get_failed_checks(run_verify(long_dwell_config + gains, "--trials", 0))


@pytest.mark.parametrize(
    ("gains", "expected_failure"),
    [
        ("kp=9, ki=2", "Every mode is stable"),
        ("kp=-1, ki=-2", "Every mode is stable"),
        ("kp=3, ki=2", "Gain margin over 6 dB"),
        ("kp=0.8, ki=4", "Phase margin over 55°"),
        ("kp=0.3, ki=0.6", "Nominal settles in under 2 s"),
    ],
)
def test_verify_fails_poor_gains_and_proposes_passing_ones(run_verify, gains, expected_failure):
    config = f"{CONFIG_WITHOUT_GAINS}[controller.gains]\nnominal = {{ {gains} }}"
    assert expected_failure in get_failed_checks(run_verify(config, "--trials", 0, "--report", "r.html"))
    assert run_verify(config, "--trials", 0, "--propose").exit_code == 0


def test_switching_trials_fail_high_stiction_but_pass_wide_range_and_integrator(run_verify):
    arguments = ("--period", 5, "--trials", 20)
    assert list(get_failed_checks(run_verify(HEATER_CONFIG + HEATER_PLANT.replace("= 2", "= 40"), *arguments))) == [
        "Switching trials"
    ]
    assert run_verify(HEATER_CONFIG.replace("[55, 85]", "[0, 400]") + HEATER_PLANT, *arguments).exit_code == 0
    assert (
        run_verify(HEATER_CONFIG + "[controller.plant]\ngain = 0.01\nlag = 8\nintegrating = true", *arguments).exit_code
        == 0
    )


@pytest.mark.parametrize(
    ("config", "arguments", "expected_error"),
    [
        (HEATER_CONFIG + "min_isolated_fraction = 90", [], "min_isolated_fraction"),
        ("", [], r"has no \[controller\]"),
        (HEATER_CONFIG + HEATER_PLANT, [], "give --model or --period"),
        (HEATER_CONFIG, ["--period", 1], r"no \[controller.plant\].*--step"),
        (HEATER_CONFIG + HEATER_PLANT, ["--period", 0.01], "longer --period"),
        (HEATER_CONFIG + HEATER_PLANT, ["--period", "nan"], "--period"),
        (HEATER_CONFIG + HEATER_PLANT, ["--period", 1, "--report", "plant.toml"], "ends in .html"),
        (HEATER_CONFIG + HEATER_PLANT + "rest = [50, 200]", ["--period", 1], "the output reaches 173 to 227"),
        (CONFIG_WITHOUT_GAINS, ["--period", 1], "ticks every 0.1 s"),
    ],
    ids=range(9),
)
def test_verify_reports_invalid_config_or_arguments(run_verify, config, arguments, expected_error):
    result = run_verify(config, *arguments)
    assert result.exit_code and re.search(expected_error, result.stderr)
