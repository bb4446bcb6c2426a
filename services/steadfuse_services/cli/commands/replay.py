"""`steadfuse replay`"""

from pathlib import Path

import click

from steadfuse.files import ReadOptions
from steadfuse_services.cli.options import (
    PATH_TYPE,
    add_model_options,
    add_reading_options,
    load_model,
    read_with_progress,
    report_option,
)


@click.command()
@click.argument("file", type=PATH_TYPE)
@add_model_options
@click.option(
    "--out", "output_file", type=PATH_TYPE, metavar="FILE", required=True, help="The result: .parquet or .csv."
)
@report_option
@add_reading_options
def replay(
    file: Path,
    model_directory: Path,
    output_file: Path,
    config_file: Path | None,
    report_path: Path | None,
    options: ReadOptions,
) -> None:
    """Run a recording through a model, and write one row per tick, as the live services would report it."""
    import steadfuse_edge
    from steadfuse.files.writer import check_output_path, write_table
    from steadfuse_services.cli.output.progress import show_progress
    from steadfuse_services.cli.output.replay import summarise_replay
    from steadfuse_services.reports.replay import write_replay_report

    check_output_path(output_file, [file])
    model = load_model(model_directory, config_file)
    recording = read_with_progress([file], options)
    with show_progress("Replaying") as progress:
        result = steadfuse_edge.replay(model, recording, progress)
    write_table(result, output_file)
    if report_path:
        write_replay_report(report_path, model, result, file)
    for line in summarise_replay(result, model.description, recording):
        click.echo(line, err=True)
