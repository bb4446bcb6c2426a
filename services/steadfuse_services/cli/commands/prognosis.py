"""`steadfuse prognosis`"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from steadfuse.errors import SteadfuseError
from steadfuse.files import ReadOptions
from steadfuse_services.cli.commands.cycles import cycles
from steadfuse_services.cli.options import (
    PATH_TYPE,
    POSITIVE_FLOAT,
    add_cell_options,
    check_report_location,
    report_option,
)

if TYPE_CHECKING:
    from steadfuse.cycle_history import FleetHistories

unit_option = click.option("--unit-column", metavar="NAME", help="The column that identifies the machine [unit].")
cycle_option = click.option("--cycle-column", metavar="NAME", help="The column with the cycle number [cycle].")


@click.group(commands=[cycles])
def prognosis() -> None:
    """Predict remaining life and fault class from a fleet's histories."""


@prognosis.command()
@click.argument("file", type=PATH_TYPE)
@click.option(
    "--out", "output_directory", type=PATH_TYPE, metavar="DIR", required=True, help="The directory for the model."
)
@click.option("--cap", type=POSITIVE_FLOAT, metavar="N", help="The longest life to predict [0.6 of the typical life].")
@click.option("--settings", default="", metavar="A,B", help="Columns that give the operating condition.")
@click.option(
    "--horizon",
    type=POSITIVE_FLOAT,
    metavar="N",
    help="The remaining life below which a unit is faulty [0.24 of the cap].",
)
@click.option(
    "--adapt", type=PATH_TYPE, metavar="FILE", help="Unlabelled data from the fleet that the model will monitor."
)
@click.option("--window", type=click.IntRange(1), metavar="N", help="For vibration data: the samples in each window.")
@click.option("--healthy", metavar="CLASS", help="The class of healthy windows [normal, healthy or ok].")
@click.option(
    "--overestimate",
    type=click.FloatRange(1, 100),
    default=1.5,
    metavar="W",
    show_default=True,
    help="The cost of overestimating the remaining life, relative to underestimating it.",
)
@click.option(
    "--networks",
    "network_count",
    type=click.IntRange(2, 10),
    metavar="N",
    help="Networks in the ensemble [6; 4 for vibration].",
)
@click.option(
    "--steps",
    "step_count",
    type=click.IntRange(1),
    metavar="N",
    help="Optimiser steps per network [900; 200 for vibration].",
)
@click.option(
    "--minutes", type=POSITIVE_FLOAT, default=15.0, metavar="N", show_default=True, help="The training time limit."
)
@click.option(
    "--seed", type=click.IntRange(0), default=0, metavar="N", help="The random seed for the folds and weights."
)
@report_option
@unit_option
@cycle_option
@add_cell_options
def train(
    file: Path,
    output_directory: Path,
    cap: float | None,
    settings: str,
    horizon: float | None,
    adapt: Path | None,
    window: int | None,
    healthy: str | None,
    overestimate: float,
    network_count: int | None,
    step_count: int | None,
    minutes: float,
    seed: int,
    report_path: Path | None,
    unit_column: str | None,
    cycle_column: str | None,
    options: ReadOptions,
) -> None:
    """Train a remaining-life model on run-to-failure histories, or a fault classifier on labelled vibration.

    FILE has a row for each unit and cycle. Each unit's last row counts as its failure, unless a `failed` column
    says no. Remaining life cannot be trained on healthy operation alone.
    """
    from steadfuse_cloud.prognosis.train import train as train_model
    from steadfuse_cloud.prognosis.trainer import select_hyperparameters
    from steadfuse_cloud.prognosis.validation_metrics import compute_validation_metrics
    from steadfuse_edge.model_directory import PROGNOSIS_KIND, check_destination
    from steadfuse_services.cli.output.progress import show_progress
    from steadfuse_services.cli.output.tables import show_table
    from steadfuse_services.reports.prognosis_training import (
        describe_validation,
        format_headline_metrics,
        write_prognosis_training_report,
    )

    if window and (cap or horizon or settings):
        raise SteadfuseError("--cap, --horizon and --settings are for histories of cycles, and --window for vibration")
    if healthy and not window:
        raise SteadfuseError("--healthy is for vibration, and needs --window")
    check_destination(output_directory, PROGNOSIS_KIND)
    check_report_location(report_path, output_directory)
    setting_names = list(dict.fromkeys(filter(None, map(str.strip, settings.split(",")))))
    read_histories = partial(_read_histories, options, unit_column, cycle_column, is_vibration=bool(window))
    fleet = read_histories(file, setting_names)
    target_fleet = read_histories(adapt, list(next(iter(fleet.values())).readings)) if adapt else None
    defaults = select_hyperparameters(is_vibration=bool(window), is_adapting=bool(target_fleet))
    hyperparameters = defaults._replace(
        overestimate_weight=overestimate,
        member_count=network_count or defaults.member_count,
        step_count=step_count or defaults.step_count,
    )
    with show_progress("Training") as progress:
        model, cross_validation = train_model(
            fleet,
            settings=setting_names,
            cap=cap,
            horizon=horizon,
            window=window,
            healthy=healthy,
            adapt=target_fleet,
            hyperparameters=hyperparameters,
            minutes=minutes,
            seed=seed,
            progress=progress,
        )
    model.save(output_directory)
    metrics = compute_validation_metrics(model, cross_validation, fleet)
    click.echo(f"The model is in {output_directory}. {describe_validation(model.description)}")
    show_table(["held out", ""], format_headline_metrics(model.description, metrics).items())
    for warning in metrics.warnings:
        click.echo(warning)
    if report_path:
        write_prognosis_training_report(report_path, model, metrics, file)


@prognosis.command()
@click.argument("file", type=PATH_TYPE)
@click.option(
    "--model",
    "model_directory",
    type=PATH_TYPE,
    metavar="DIR",
    required=True,
    help="The model directory that `prognosis train` wrote.",
)
@click.option(
    "--out", "output_file", type=PATH_TYPE, metavar="FILE", required=True, help="The result: .parquet or .csv."
)
@click.option(
    "--explain",
    type=click.Choice(["last", "all", "none"]),
    default="last",
    show_default=True,
    help="Which of a unit's rows get SHAP values.",
)
@click.option("--raw", "is_raw", is_flag=True, help="Use raw readings: do not reconstruct drifting or stuck sensors.")
@report_option
@unit_option
@cycle_option
@add_cell_options
def predict(
    file: Path,
    model_directory: Path,
    output_file: Path,
    explain: Literal["last", "all", "none"],
    is_raw: bool,
    report_path: Path | None,
    unit_column: str | None,
    cycle_column: str | None,
    options: ReadOptions,
) -> None:
    """Predict each unit's remaining life, with its interval, fault class and leading channels."""
    from steadfuse.files.writer import check_output_path, write_table
    from steadfuse_edge.prognosis import fleet_prediction
    from steadfuse_edge.prognosis.fleet_prediction import collect_warnings
    from steadfuse_edge.prognosis.model import PrognosisModel
    from steadfuse_services.cli.output.prognosis import show_latest_predictions
    from steadfuse_services.cli.output.progress import show_progress
    from steadfuse_services.reports.prognosis import write_prognosis_report

    check_output_path(output_file, [file])
    model = PrognosisModel.load(model_directory)
    description = model.description
    fleet = _read_histories(
        options, unit_column, cycle_column, file, description.columns, is_vibration=not description.life_spec
    )
    with show_progress("Predicting") as progress:
        result = fleet_prediction.predict_fleet(
            model.disable_validation() if is_raw else model, fleet, explain, progress
        )
    write_table(result, output_file)
    notes = collect_warnings(description, fleet, result)
    show_latest_predictions(description, result)
    for note in notes:
        click.echo(note, err=True)
    if report_path:
        write_prognosis_report(report_path, model, result, file, notes)


def _read_histories(
    options: ReadOptions,
    unit_column: str | None,
    cycle_column: str | None,
    file: Path,
    required_columns: Sequence[str],
    is_vibration: bool,
) -> "FleetHistories":
    from steadfuse.files.fleets import FleetOptions, read_fleet
    from steadfuse_services.cli.output.progress import show_progress

    fleet_options = FleetOptions(unit_column, cycle_column, required_columns, is_vibration)
    with show_progress("Reading") as progress:
        return read_fleet(file, fleet_options, options, progress, lambda note: click.echo(note, err=True))
