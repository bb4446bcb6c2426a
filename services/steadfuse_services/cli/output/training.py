"""The terminal summary of `train`."""

from pathlib import Path

import click

from steadfuse.formatting import format_duration, format_quantity
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.evaluation.holdout_metrics import TRIALS_PER_KIND, HoldoutMetrics
from steadfuse_edge.model import ModelDescription
from steadfuse_services.cli.output.tables import show_table
from steadfuse_services.reports.training_limitations import describe_false_alarm_rate, describe_limitations


def show_training_summary(description: ModelDescription, metrics: HoldoutMetrics, model_directory: Path) -> None:
    click.echo(
        f"The model is in {model_directory}. Its tick period is {format_duration(description.period_us / SECOND_US)}."
    )
    for history in dict.fromkeys(
        sensor.historian_compression for sensor in description.sensors if sensor.historian_compression
    ):
        names = ", ".join(sensor.name for sensor in description.sensors if sensor.historian_compression == history)
        click.echo(f"Stored {history}, and resampled for training: {names}")
    show_table(
        ["sensor", "variance explained\nby its predictors", "reconstruction\nerror", "smallest\ndetectable bias"],
        [
            [
                sensor.name,
                f"{sensor.explained_variance:.1%}",
                format_quantity(sensor.reconstruction_error, sensor.unit)
                if sensor.is_reconstructable
                else "not reconstructed",
                "none"
                if sensor.min_detectable_bias is None
                else format_quantity(sensor.min_detectable_bias, sensor.unit),
            ]
            for sensor in metrics.sensors
        ],
    )
    click.echo(f"On the last {format_duration(metrics.holdout_s)}, which was held out from training:")
    click.echo(f"  false flags: {metrics.false_flag_count}; false alarms: {metrics.false_alarm_count}")
    if description.target and metrics.estimate_error is not None:
        error = format_quantity(metrics.estimate_error, description.target.unit)
        click.echo(f"  RMS error of the estimate of {description.target.name}: {error}")
    show_table(
        [f"injected fault ({TRIALS_PER_KIND} each)", "detected", "correctly classified", "median delay"],
        [
            [
                kind,
                f"{detected_fraction:.0%}",
                f"{classified_fraction:.0%}",
                "–" if delay_s is None else format_duration(delay_s),
            ]
            for kind, detected_fraction, classified_fraction, delay_s in metrics.kinds
        ],
    )
    for sentence in (*describe_false_alarm_rate(metrics), *describe_limitations(metrics)):
        click.echo(sentence)
