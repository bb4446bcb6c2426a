"""`steadfuse verify`"""

import math
from pathlib import Path

import click

from steadfuse.errors import SteadfuseError
from steadfuse.files import ReadOptions
from steadfuse_services.cli.options import PATH_TYPE, add_reading_options, read_with_progress, report_option


@click.command()
@click.argument("config_file", metavar="CONFIG", type=PATH_TYPE)
@click.option(
    "--model",
    "model_directory",
    type=PATH_TYPE,
    metavar="DIR",
    help="The model directory that `train` wrote [from the config].",
)
@click.option(
    "--period",
    "period_s",
    type=click.FloatRange(0.001, 1e7),
    metavar="SECONDS",
    help="The tick period, if there is no model yet.",
)
@click.option("--propose", is_flag=True, help="Propose gains, even if the config has some.")
@click.option(
    "--step", "step_file", type=PATH_TYPE, metavar="FILE", help="A recorded step test, to fit the plant model to."
)
@click.option("--output", "output_column", metavar="NAME", help="The controller output column of the step test.")
@click.option("--value", "value_column", metavar="NAME", help="The process value column of the step test.")
@click.option(
    "--healthy",
    "healthy_files",
    type=PATH_TYPE,
    metavar="FILE",
    multiple=True,
    help="A healthy recording, for the fault trials.",
)
@click.option(
    "--trials",
    "trial_count",
    type=click.IntRange(0, 5000),
    default=500,
    metavar="N",
    show_default=True,
    help="The number of simulated trials.",
)
@click.option(
    "--seed", type=click.IntRange(0), default=0, metavar="N", help="The random seed for the faults and noise."
)
@report_option
@add_reading_options
def verify(
    config_file: Path,
    model_directory: Path | None,
    period_s: float | None,
    propose: bool,
    step_file: Path | None,
    output_column: str | None,
    value_column: str | None,
    healthy_files: tuple[Path, ...],
    trial_count: int,
    seed: int,
    report_path: Path | None,
    options: ReadOptions,
) -> None:
    """Check that a control loop is stable in every mode, isolates faults and tracks through them, or propose gains.

    Exits with 1 when a check fails.
    """
    from steadfuse.config.loader import load_config
    from steadfuse.timestamps import SECOND_US
    from steadfuse_cloud.verification.criteria import evaluate_criteria
    from steadfuse_cloud.verification.linear.plant_identification import fit_step
    from steadfuse_cloud.verification.verify import verify_loop
    from steadfuse_edge.control.parameters import ControllerParameters
    from steadfuse_edge.model import Model
    from steadfuse_services.cli.output.progress import show_progress
    from steadfuse_services.cli.output.verification import show_verification
    from steadfuse_services.reports.verify import write_verification_report

    config = load_config(config_file, {"model": model_directory})
    if (controller_config := config.controller) is None:
        raise SteadfuseError(f"{config_file} has no [controller]")
    # A loop may be tuned before its model is trained.
    model = None
    if config.model and (period_s is None or config.model.exists()):
        model = Model.load(config.model).apply_sensor_configs(config.sensors)
        if period_s and round(period_s * SECOND_US) != model.description.period_us:
            raise SteadfuseError(f"the model ticks every {model.description.period_us / SECOND_US:g} s; omit --period")
        period_s = model.description.period_us / SECOND_US
    if period_s is None or math.isnan(period_s):
        raise SteadfuseError("the margins depend on the time between ticks: give --model or --period")

    fit = fit_step(read_with_progress([step_file], options), output_column, value_column) if step_file else None
    if fit:
        stiction = {"stiction": controller_config.plant.stiction} if controller_config.plant else {}
        fit = fit._replace(plant=fit.plant.model_copy(update=stiction))
    controller_config = controller_config.model_copy(
        update={
            "plant": fit.plant if fit else controller_config.plant,
            "gains": None if propose else controller_config.gains,
        }
    )
    recording = read_with_progress(healthy_files, options) if healthy_files else None
    with show_progress("Fault trials") as progress:
        verification = verify_loop(
            ControllerParameters(controller_config, period_s),
            model,
            recording,
            trial_count=trial_count,
            seed=seed,
            progress=progress,
        )
    checks = evaluate_criteria(verification)
    show_verification(verification, checks, fit)
    if report_path:
        write_verification_report(report_path, config_file.name, verification, checks, fit)
    if failed_count := sum(not check.has_passed for check in checks):
        raise SteadfuseError(f"{failed_count} of {len(checks)} checks failed")
