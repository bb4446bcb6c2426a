"""`steadfuse retrain`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from steadfuse.errors import SteadfuseError
from steadfuse.files import ReadOptions
from steadfuse_services.cli.options import (
    PATH_TYPE,
    add_reading_options,
    check_report_location,
    read_with_progress,
    report_option,
)

if TYPE_CHECKING:
    from steadfuse.recording import Recording

UNBOUNDED_RANGE_US = (-(2**62), 2**62)


@click.command()
@click.argument("files", metavar="FILE...", type=PATH_TYPE, nargs=-1, required=True)
@click.option("--model", "model_directory", type=PATH_TYPE, metavar="DIR", required=True, help="The current model.")
@click.option(
    "--out", "output_directory", type=PATH_TYPE, metavar="DIR", required=True, help="The directory for the new model."
)
@click.option("--normal", metavar="FROM..TO", multiple=True, help="An interval of new normal operation, or `all`.")
@click.option("--accept", metavar="NAME", multiple=True, help="A sensor whose shifted readings are correct.")
@click.option(
    "--config",
    "config_file",
    type=PATH_TYPE,
    metavar="FILE",
    help="The config with valid ranges, inputs and the control loop.",
)
@click.option(
    "--minutes",
    type=click.FloatRange(0, 1e7),
    default=2.0,
    metavar="N",
    show_default=True,
    help="The time limit for tuning the network, if refitting the sensor relations is not enough.",
)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="The random seed for the training faults.")
@click.option("--json", "is_json", is_flag=True, help="Print the result as JSON.")
@report_option
@add_reading_options
def retrain(
    files: tuple[Path, ...],
    model_directory: Path,
    output_directory: Path,
    normal: tuple[str, ...],
    accept: tuple[str, ...],
    config_file: Path | None,
    minutes: float,
    seed: int,
    is_json: bool,
    report_path: Path | None,
    options: ReadOptions,
) -> None:
    """Adapt a model to newer data, and write the result only if it passes the acceptance gate."""
    import steadfuse_cloud.retrain as retraining
    from steadfuse.config.loader import load_config
    from steadfuse_edge.model import Model
    from steadfuse_edge.model_directory import check_destination
    from steadfuse_services.cli.output.model_directory import show_model_files
    from steadfuse_services.cli.output.progress import show_progress
    from steadfuse_services.cli.output.retraining import show_retraining_run
    from steadfuse_services.reports.retrain import write_retraining_report

    if output_directory.resolve() == model_directory.resolve():
        raise SteadfuseError("--out would replace the current model, which a rollback needs; choose a new directory")
    check_destination(output_directory)
    check_report_location(report_path, output_directory, model_directory)
    config = load_config(config_file)
    normal_intervals = [_parse_interval(text, options.timezone) for text in normal]
    current_model = Model.load(model_directory).apply_sensor_configs(config.sensors)
    recent = retraining.Recent(read_with_progress(files, options), normal_intervals)
    _check_overlap(recent.recording, dict(zip(normal, normal_intervals, strict=True)))
    with show_progress("Retraining") as progress:
        model, retraining_run = retraining.retrain(
            current_model,
            [recent],
            accept=accept,
            controller=config.controller,
            minutes=minutes,
            seed=seed,
            progress=progress,
        )
    if model:
        model.save(output_directory)
    if is_json:
        click.echo(retraining_run.model_dump_json(indent=1))
    else:
        show_retraining_run(retraining_run)
    if report_path:
        write_retraining_report(report_path, current_model, model, retraining_run, files)
    if model is None:
        raise SteadfuseError(f"no model was written: {retraining_run.refusal}")
    click.echo(f"Model {model.id} passed the gate, and is in {output_directory}.", err=is_json)
    show_model_files(output_directory, is_stderr=is_json)


def _parse_interval(text: str, timezone: str | None) -> tuple[int, int]:
    from steadfuse.files.time.range_filter import parse_time_option

    bounds = ["", ""] if text.lower() == "all" else [end_us.strip() for end_us in text.split("..")]
    if len(bounds) != 2:
        raise SteadfuseError(f"--normal takes FROM..TO, such as 2026-03-14..2026-03-16T12:00, or `all`; not {text!r}")
    start_us, end_us = (
        parse_time_option(bound, timezone) if bound else unbounded_us
        for bound, unbounded_us in zip(bounds, UNBOUNDED_RANGE_US, strict=True)
    )
    if start_us >= end_us:
        raise SteadfuseError(f"--normal {text} does not end after it begins")
    return start_us, end_us


def _check_overlap(recording: "Recording", normal_intervals: dict[str, tuple[int, int]]) -> None:
    from steadfuse.files.time.date_parsing import format_iso_time
    from steadfuse.recording import get_time_range

    first_us, last_us = get_time_range(recording)
    for text, (start_us, end_us) in normal_intervals.items():
        if start_us > last_us or end_us < first_us:
            time_range = f"from {format_iso_time(first_us)}Z to {format_iso_time(last_us)}Z"
            raise SteadfuseError(f"--normal {text} lies outside the recording, {time_range}")
