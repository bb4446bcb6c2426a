"""`steadfuse evaluate`"""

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
    "--trials",
    "trial_count",
    type=click.IntRange(1, 1000),
    default=24,
    metavar="N",
    show_default=True,
    help="Trials of each scenario.",
)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="The random seed for the injected faults.")
@report_option
@add_reading_options
def evaluate(
    file: Path,
    model_directory: Path,
    config_file: Path | None,
    trial_count: int,
    seed: int,
    report_path: Path | None,
    options: ReadOptions,
) -> None:
    """Inject faults into a healthy recording that was not used for training, and score the model."""
    from steadfuse_cloud.evaluation import evaluate as evaluate_module
    from steadfuse_services.cli.output.progress import show_progress
    from steadfuse_services.cli.output.tables import show_table
    from steadfuse_services.reports.evaluate import build_evaluation_tables, write_evaluation_report

    model = load_model(model_directory, config_file)
    recording = read_with_progress([file], options)
    with show_progress("Evaluating") as progress:
        evaluation = evaluate_module.evaluate(model, recording, trials=trial_count, seed=seed, progress=progress)
    for table in build_evaluation_tables(evaluation, model.description).values():
        show_table(*table)
    if report_path:
        write_evaluation_report(report_path, model, evaluation, file)
