"""Runs the benchmark cases, and prints their time, memory and scaling as a Markdown table."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.features.cases import CASES, INTERFACES, OPTIONAL_CASES, BenchmarkCase
from benchmarks.features.resource_usage import ResourceCost, measure_command
from benchmarks.features.worker import RESULT_FILE

ROOT = Path(__file__).parents[2]
SCALE_FACTOR = 10
COMMAND_CASES = {case.feature: case for case in CASES if case.interface == "command"}
HEADINGS = "feature", "interface", "typical input", "time", "CPU", "memory", "×10: time", "CPU", "memory", "growth"


class ResultRow(NamedTuple):
    case: BenchmarkCase
    typical: ResourceCost
    large: ResourceCost

    @property
    def growth(self) -> tuple[float, float]:
        """The ratios of large to typical input: of the CPU time (or else the wall time), and of the peak memory."""
        typical, large = (cost.cpu_time_s or cost.wall_time_s for cost in (self.typical, self.large))
        return large / typical, self.large.peak_bytes / self.typical.peak_bytes

    def format_cells(self) -> list[str]:
        costs = [
            cell
            for time_s, cpu_time_s, peak_bytes in (self.typical, self.large)
            for cell in (_format_time(time_s), _format_time(cpu_time_s), f"{peak_bytes / 1e6:,.0f} MB")
        ]
        return [*self.case[:3], *costs, "{:.1f}, {:.1f}".format(*self.growth)]


def _format_time(time_s: float | None) -> str:
    if time_s is None:
        return ""
    return f"{1000 * time_s:.0f} ms" if time_s < 1 else f"{time_s:.1f} s"


def run_in_worker(work_directory: Path, function_name: str, size: float, *arguments: str) -> list[float] | None:
    measure_command(
        [sys.executable, "-m", "benchmarks.features.worker", function_name, size, *arguments], work_directory
    )
    return json.loads((work_directory / RESULT_FILE).read_text())


def measure_case(case: BenchmarkCase, size: float, work_directory: Path) -> ResourceCost:
    work_directory.mkdir(exist_ok=True)
    for name in (name for name in case.inputs if not (work_directory / name).exists()):
        if name in COMMAND_CASES:
            measure_case(COMMAND_CASES[name], size, work_directory)
        else:
            run_in_worker(work_directory, "inputs.write_input", size, name)
    if isinstance(case.job, str):
        return ResourceCost(*run_in_worker(work_directory, case.job, size))
    arguments = (max(round(argument * size), 1) if isinstance(argument, float) else argument for argument in case.job)
    return measure_command([Path(sys.executable).with_name("steadfuse"), *arguments], work_directory)


def describe_worst_cases(rows: list[ResultRow]) -> list[str]:
    worst = max(rows, key=lambda row: max(row.growth))
    resource_name = "time" if worst.growth[0] >= worst.growth[1] else "memory"
    name = f"{worst.case.feature} ({worst.case.interface})"
    growth = max(worst.growth)
    lines = [f"The worst gap: {name} takes {growth:.1f} times the {resource_name} for {SCALE_FACTOR} times the input."]
    wall_times_s = {row.case[:2]: row.large.wall_time_s for row in rows}
    if overheads_s := {
        feature: time_s - wall_times_s[feature, "python"]
        for (feature, interface), time_s in wall_times_s.items()
        if interface == "command" and (feature, "python") in wall_times_s
    }:
        feature = max(overheads_s, key=overheads_s.__getitem__)
        overhead = _format_time(overheads_s[feature])
        lines.append(f"The command line adds the most to {feature}: {overhead}, on the large input.")
    return lines


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice([*INTERFACES, *dict.fromkeys(case.feature for case in CASES)]))
@click.option("--size", default=1.0, help="The size of the smaller input, relative to the typical one.")
def main(parts: tuple[str, ...], size: float) -> None:
    """Print a Markdown table. Name interfaces, features or both as PARTS to measure only those."""
    os.environ |= {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Otherwise every process would recompile its libraries.
    interfaces = {*parts} & {*INTERFACES}
    features = {*parts} - {*INTERFACES}
    rows = []
    failures = []
    click.echo(f"| {' | '.join(HEADINGS)} |\n|{' --- |' * len(HEADINGS)}")
    with tempfile.TemporaryDirectory() as work_directory:
        for case in CASES:
            is_selected = case.interface in (interfaces or INTERFACES) and (not features or case.feature in features)
            if is_selected and (parts or case[:2] not in OPTIONAL_CASES):
                try:
                    costs = [
                        measure_case(case, factor * size, Path(work_directory, str(factor)))
                        for factor in (1, SCALE_FACTOR)
                    ]
                except RuntimeError as error:
                    failures.append(f"{case.feature} ({case.interface}) failed:\n{error}")
                else:
                    rows.append(ResultRow(case, *costs))
                    click.echo(f"| {' | '.join(rows[-1].format_cells())} |")
    if rows:
        click.echo("\n".join(["", *describe_worst_cases(rows)]))
    if failures or not rows:
        raise click.ClickException("\n".join(failures) or "none of the selected features has a selected interface")


if __name__ == "__main__":
    main()
