"""`steadfuse train`"""

from pathlib import Path
from typing import Literal

import click

from steadfuse.files import ReadOptions
from steadfuse_services.cli.options import (
    PATH_TYPE,
    POSITIVE_FLOAT,
    add_reading_options,
    check_report_location,
    read_with_progress,
    report_option,
)


@click.command()
@click.argument("files", metavar="FILE...", type=PATH_TYPE, nargs=-1, required=True)
@click.option(
    "--out", "output_directory", type=PATH_TYPE, metavar="DIR", required=True, help="The directory for the model."
)
@click.option(
    "--period", "period_s", type=POSITIVE_FLOAT, metavar="SECONDS", help="Time between ticks [chosen from the data]."
)
@click.option("--reference", metavar="NAME", help="A column to estimate that only training has, such as a lab value.")
@click.option("--estimate", metavar="NAME", help="The sensor to estimate, if there is no reference.")
@click.option(
    "--config",
    "config_file",
    type=PATH_TYPE,
    metavar="FILE",
    help="The config with valid ranges, filters, inputs and the control loop.",
)
@click.option("--preset", type=click.Choice(["default", "paper"]), default="default", help="The network's size.")
@click.option(
    "--precision",
    type=click.Choice(["fp32", "int8"]),
    help="The precision of the exported network [int8 for the paper preset].",
)
@click.option(
    "--minutes", type=POSITIVE_FLOAT, default=4.0, metavar="N", show_default=True, help="The training time limit."
)
@click.option(
    "--seed", type=click.IntRange(0), default=0, metavar="N", help="The random seed for the faults and weights."
)
@report_option
@add_reading_options
def train(
    files: tuple[Path, ...],
    output_directory: Path,
    period_s: float | None,
    reference: str | None,
    estimate: str | None,
    config_file: Path | None,
    preset: Literal["default", "paper"],
    precision: Literal["fp32", "int8"] | None,
    minutes: float,
    seed: int,
    report_path: Path | None,
    options: ReadOptions,
) -> None:
    """Train a model on recordings of healthy plant operation."""
    from steadfuse.config.loader import load_config
    from steadfuse.files import left_out
    from steadfuse_cloud.train import train as train_model
    from steadfuse_edge.model_directory import check_destination
    from steadfuse_services.cli.output.model_directory import show_model_files
    from steadfuse_services.cli.output.progress import show_progress
    from steadfuse_services.cli.output.training import show_training_summary
    from steadfuse_services.reports.train import write_training_report

    check_destination(output_directory)
    check_report_location(report_path, output_directory)
    config = load_config(config_file)
    recording = read_with_progress(files, options)
    for name, reason in left_out(recording).items():
        click.echo(f"Excluding {name}: {reason}", err=True)
        del recording[name]
    with show_progress("Training") as progress:
        model, metrics = train_model(
            recording,
            period=period_s,
            reference=reference,
            estimate=estimate,
            sensors=config.sensors,
            controller=config.controller,
            preset=preset,
            precision=precision,
            minutes=minutes,
            seed=seed,
            progress=progress,
        )
    model.save(output_directory)
    show_training_summary(model.description, metrics, output_directory)
    show_model_files(output_directory)
    if report_path:
        write_training_report(report_path, model, metrics, files)
