"""`steadfuse explain`"""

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
@report_option
@click.option(
    "--at", "time_text", metavar="TIME", help="Explain only the faults flagged at this time: 2026-03-14T09:30."
)
@click.option(
    "--trials",
    "trial_count",
    type=click.IntRange(0, 5000),
    default=200,
    metavar="N",
    show_default=True,
    help="Injected faults for testing the explanations.",
)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="The random seed for the injected faults.")
@add_reading_options
def explain(
    file: Path,
    model_directory: Path,
    report_path: Path | None,
    time_text: str | None,
    trial_count: int,
    config_file: Path | None,
    seed: int,
    options: ReadOptions,
) -> None:
    """Explain why sensors in a recording are flagged, and test how reliable the explanations are."""
    import steadfuse_cloud.explanation
    from steadfuse.files.time.range_filter import parse_time_option
    from steadfuse_services.cli.output.progress import show_progress
    from steadfuse_services.reports.explain import summarise_explanation, write_explanation_report

    time_us = None if time_text is None else parse_time_option(time_text, options.timezone)
    model = load_model(model_directory, config_file)
    recording = read_with_progress([file], options)
    with show_progress("Explaining") as progress:
        explanation = steadfuse_cloud.explanation.explain_faults(
            model, recording, at_us=time_us, trial_count=trial_count, seed=seed, progress=progress
        )
    for line in summarise_explanation(explanation, model.description):
        click.echo(line)
    if report_path:
        write_explanation_report(report_path, model, explanation, file)
