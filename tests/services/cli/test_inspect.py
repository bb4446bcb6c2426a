"""The `inspect` command, and the imports of the command line at start-up."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from steadfuse_services.cli import main
from steadfuse_services.cli.output import progress

EXPORT_CSV = """Date;Time;[/b] Wärme [°C];RECORD;spare
01/02/2024;10:00;-9999;1;0
01/02/2024;10:01;20,5;2;0
01/02/2024;10:02;21,5;3;0
"""


@pytest.fixture
def run_inspect(tmp_path):
    (tmp_path / "export.csv").write_text(EXPORT_CSV, "utf-8")
    return lambda *options: CliRunner().invoke(main, ["inspect", str(tmp_path / "export.csv"), *options])


def test_inspect_json_has_time_range_and_sensor_statistics(run_inspect):
    summary = json.loads(run_inspect("--json", "--date-order", "dmy", "--timezone", "Europe/Rome").stdout)
    assert (summary["start"], summary["end"]) == ("2024-02-01T09:00:00Z", "2024-02-01T09:02:00Z")
    heat = summary["sensors"]["[/b] Wärme [°C]"]
    assert (heat["count"], heat["first"], heat["invalid"], heat["interval"], heat["unit"]) == (2, 20.5, 1, 60, "°C")
    assert summary["left_out"] == {"RECORD": "counter", "spare": "constant"}


def test_inspect_table_shows_literal_names_and_assumptions(run_inspect):
    output = run_inspect("--date-order", "dmy").stdout
    for expected in ("[/b] Wärme [°C]", "(counter): 'RECORD'", "-9999", "read as UTC"):
        assert expected in output


def test_inspect_reports_ambiguous_dates_in_one_line(run_inspect):
    result = run_inspect()
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "--date-order dmy" in result.stderr


def test_progress_goes_to_stderr(run_inspect, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_S", -1)
    result = run_inspect("--json", "--date-order", "dmy")
    assert "100%" in result.stderr
    assert json.loads(result.stdout)["rows"] == 3


def test_cli_import_loads_no_heavy_library():
    code = "import sys, steadfuse_services.cli.commands.inspect; print({'numpy', 'pyarrow', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
