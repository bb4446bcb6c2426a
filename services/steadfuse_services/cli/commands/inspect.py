"""`steadfuse inspect`"""

import json
from pathlib import Path

import click

from steadfuse.files import ReadOptions
from steadfuse_services.cli.options import PATH_TYPE, add_reading_options


@click.command()
@click.argument("file", type=PATH_TYPE)
@click.option("--json", "is_json", is_flag=True, help="Print JSON instead of a table.")
@add_reading_options
def inspect(file: Path, is_json: bool, options: ReadOptions) -> None:
    """Show how a recording is read: its timestamps, sensors and valid readings."""
    from steadfuse.files.inspection import summarise_file
    from steadfuse.files.reader import read_file
    from steadfuse_services.cli.output.inspection import show_inspection
    from steadfuse_services.cli.output.progress import show_progress

    with show_progress("Reading") as progress:
        summary = summarise_file(read_file(file, options, progress, is_compact=True))
    if is_json:
        click.echo(json.dumps(summary, indent=2, allow_nan=False))
    else:
        show_inspection(summary)
