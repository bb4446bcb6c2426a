"""The terminal output of `retrain`."""

import click

from steadfuse.formatting import format_duration
from steadfuse.lineage import Round
from steadfuse_services.cli.output.tables import show_table
from steadfuse_services.reports.retrain import format_longest_interval, suggest_next_steps


def show_retraining_run(retraining_run: Round) -> None:
    recent_duration = format_duration(retraining_run.seconds)
    click.echo(
        f"Of {recent_duration} of recent data, {format_duration(retraining_run.used_seconds)} was usable for training."
    )
    for exclusion in retraining_run.omissions:
        click.echo(f"  Excluded: {exclusion.summary}. The longest interval is {format_longest_interval(exclusion)}")
    for sentence in (*retraining_run.sensor_notes, *suggest_next_steps(retraining_run)):
        click.echo(sentence)
    for dataset in dict.fromkeys(check.data for check in retraining_run.checks):
        show_table(
            [f"on {dataset} held-out data", "current", "candidate", "limit", ""],
            [
                [check.measure, *check.formatted_values, "pass" if check.has_passed else "FAIL"]
                for check in retraining_run.checks
                if check.data == dataset
            ],
        )
