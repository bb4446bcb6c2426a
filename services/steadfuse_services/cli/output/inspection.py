"""The terminal output of `inspect`."""

from typing import Any

import click

from steadfuse_services.cli.output.tables import show_table

COUNT_KEYS = ("count", "invalid")
NUMBER_KEYS = ("interval", "first", "min", "max")


def show_inspection(summary: dict[str, Any]) -> None:
    click.echo(f"Format  {summary['format']}\nLayout  {summary['layout']}")
    click.echo(f"Rows    {summary['rows']:,}, from {summary['start']} to {summary['end']}")
    rows = (
        [
            name,
            sensor["unit"],
            *(f"{sensor[key]:,}" for key in COUNT_KEYS),
            *("" if sensor[key] is None else f"{sensor[key]:.6g}" for key in NUMBER_KEYS),
        ]
        for name, sensor in summary["sensors"].items()
    )
    show_table(["sensor", "unit", "valid", "invalid", "interval (s)", "first", "min", "max"], rows)
    for reason in dict.fromkeys(summary["left_out"].values()):
        names = ", ".join(repr(name) for name, sensor_reason in summary["left_out"].items() if sensor_reason == reason)
        click.echo(f"Excluded from training ({reason}): {names}")
    for note in summary["notes"]:
        click.echo(note)
