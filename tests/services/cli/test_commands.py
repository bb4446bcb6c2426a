"""`replay` and `evaluate`, and the error messages of the commands."""

import sys

import pandas as pd
import pytest
from click.testing import CliRunner

from steadfuse_services.cli import main
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY


def run_cli(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.fixture(scope="module")
def recording_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "pump.parquet"
    assert run_cli("simulate", "--minutes", 1.5, "--seed", 1, "--out", path).exit_code == 0
    return path


@pytest.mark.parametrize(
    ("file_name", "read_table"), [("result.parquet", pd.read_parquet), ("result.csv", pd.read_csv)]
)
def test_replay_writes_one_row_per_tick(recording_file, tmp_path, file_name, read_table):
    result = run_cli("replay", recording_file, "--model", DEMO_MODEL_DIRECTORY, "--out", tmp_path / file_name)
    assert result.exit_code == 0 and "flagged" not in result.output  # The first temperature sample arrives after 1 s.
    table = read_table(tmp_path / file_name)
    assert len(table) == 900
    assert {"time", "estimate", "sigma", "current.value", "current.weight", "anomaly", "severity"} <= set(table)
    assert set(table["mode"][50:]) == {"nominal"}


def test_evaluate_prints_scores_and_writes_report(recording_file, tmp_path):
    result = run_cli(
        "evaluate", recording_file, "--model", DEMO_MODEL_DIRECTORY, "--trials", 2, "--report", tmp_path / "report.html"
    )
    assert result.exit_code == 0
    for text in (result.output, (tmp_path / "report.html").read_text()):
        assert all(expected in text for expected in ("intermittent", "macro F1", "missed", "during faults"))


@pytest.mark.parametrize(
    ("command_line", "expected_error"),
    [
        ("replay {recording} --model {directory} --out {directory}/x.csv", "is not a complete model"),
        ("replay {directory}/none.csv --model {model} --out {directory}/x.csv", "none.csv"),
        ("replay {recording} --model {model} --out {recording}", "would overwrite the recording"),
        ("replay {directory}/none.csv --model {model} --out {directory}/x.json", "must end in .parquet"),
        ("replay {other} --model {model} --out {directory}/x.csv", "none of the model's sensors"),
        ("evaluate {other} --model {model}", "0 valid readings of vibration"),
        ("train {recording} --out {directory}", "not part of a model"),
        ("train {recording} --out {directory}/new --config {directory}/bad.toml", "bad.toml"),
    ],
)
def test_invalid_input_exits_with_cause(recording_file, tmp_path, command_line, expected_error):
    (tmp_path / "other.csv").write_text("time,flow\n2026-01-01 00:00,1.5\n2026-01-01 00:01,2.5\n")
    (tmp_path / "bad.toml").write_text("[sensors.current]\nvalid = [0, 1]\n")
    paths = {
        "recording": recording_file,
        "directory": tmp_path,
        "model": DEMO_MODEL_DIRECTORY,
        "other": tmp_path / "other.csv",
    }
    result = run_cli(*(argument.format(**paths) for argument in command_line.split()))
    assert result.exit_code == 1
    assert expected_error in result.output


def test_missing_library_error_names_required_extra(recording_file, tmp_path, monkeypatch):
    def raise_missing_pyarrow(*_):
        raise ModuleNotFoundError(name="pyarrow")

    for command in ("train", "replay"):
        monkeypatch.setattr(
            sys.modules[f"steadfuse_services.cli.commands.{command}"], "read_with_progress", raise_missing_pyarrow
        )
    assert "steadfuse[cloud]" in run_cli("train", recording_file, "--out", tmp_path / "model").output
    assert (
        "steadfuse[files]"
        in run_cli("replay", recording_file, "--model", DEMO_MODEL_DIRECTORY, "--out", tmp_path / "x.csv").output
    )
