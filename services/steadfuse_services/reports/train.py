"""The report of `train`."""

from collections.abc import Sequence
from pathlib import Path

import htpy as h
import numpy as np

from steadfuse.formatting import format_duration, format_list, format_quantity
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.evaluation.holdout_metrics import TRIALS_PER_KIND, HoldoutMetrics, SensorMetrics
from steadfuse_edge.model import Model
from steadfuse_edge.monitor.alarm_text import AlarmTextFormatter
from steadfuse_edge.preprocess.frames import LEVEL
from steadfuse_edge.preprocess.sensor_spec import SensorSpec
from steadfuse_services.pages import badge, bar, figures, heat_table, section, table, write_report
from steadfuse_services.reports.training_limitations import describe_false_alarm_rate, describe_limitations


def write_training_report(path: Path, model: Model, metrics: HoldoutMetrics, files: Sequence[Path]) -> None:
    description = model.description
    target = model.description.target
    headline = {
        "Period": format_duration(description.period_us / SECOND_US),
        "Sensors": str(len(description.sensors)),
        "Tested on the last": format_duration(metrics.holdout_s),
        "False flags in that time": str(metrics.false_flag_count),
    }
    if target and metrics.estimate_error is not None:
        headline[f"RMS error of {target.name}"] = format_quantity(metrics.estimate_error, target.unit)
    fault_rows = [
        [
            kind.kind,
            bar(kind.detected_fraction),
            bar(kind.classified_fraction),
            "–" if kind.delay_s is None else format_duration(kind.delay_s),
        ]
        for kind in metrics.kinds
    ]
    write_report(
        path,
        "Training results",
        f"Model {model.id}, from {format_list([file.name for file in files])}",
        figures(headline),
        section("False alarms", *describe_false_alarm_rate(metrics)),
        section(
            "Detection coverage",
            "Bias and gain errors are detected by comparison with other sensors. A sensor without predictors is never "
            "flagged for either, and never reconstructed; it is still monitored for stuck values, spikes, noise and "
            "dropouts.",
            *describe_limitations(metrics),
            table(
                [
                    "sensor",
                    "cross-check",
                    "variance explained by its predictors",
                    "reconstruction error",
                    "smallest detectable bias",
                ],
                map(_build_coverage_row, description.sensors, metrics.sensors),
                text=(1,),
            ),
        ),
        section(
            "Injected faults",
            f"{TRIALS_PER_KIND} faults of each kind were injected into the end of the recording, which was held "
            "out from training.",
            table(["fault", "detected", "correctly classified", "median delay"], fault_rows),
        ),
        section(
            "Predictors",
            "Each row shows the weight of each other sensor in predicting it.",
            _render_predictor_weights(model),
        ),
        section(
            "Sampling and healthy ranges",
            table(
                ["sensor", "sample interval", "dropout timeout", "healthy range", "baseline weight"],
                [_build_sampling_row(model, index) for index in range(len(description.sensors))],
            ),
        ),
    )


def _render_cross_check_badge(sensor: SensorSpec, metrics: SensorMetrics) -> h.Element:
    if sensor.is_input:
        return badge("input")
    return badge("yes", "good") if metrics.is_reconstructable else badge("none", "warn")


def _build_coverage_row(sensor: SensorSpec, metrics: SensorMetrics) -> list[h.Node]:
    return [
        metrics.name,
        _render_cross_check_badge(sensor, metrics),
        bar(metrics.explained_variance, f"{metrics.explained_variance:.1%}"),
        format_quantity(metrics.reconstruction_error, metrics.unit)
        if metrics.is_reconstructable
        else "not reconstructed",
        "none" if metrics.min_detectable_bias is None else format_quantity(metrics.min_detectable_bias, metrics.unit),
    ]


def _render_predictor_weights(model: Model) -> h.Node:
    tables = model.tables
    names = model.description.sensor_names
    target = model.description.target
    weights = np.full((len(tables.predictors), len(names)), np.nan)
    np.put_along_axis(weights, tables.predictors, tables.predictor_weights[:, -1], axis=1)
    weights[: len(names)][~tables.is_predictable[: len(names), -1]] = np.nan
    np.fill_diagonal(weights, np.nan)
    return heat_table("predicted", [*names, f"estimate of {target.name}"] if target else names, names, weights)


def _build_sampling_row(model: Model, index: int) -> list[h.Node]:
    sensor = model.description.sensors[index]
    return [
        sensor.name,
        f"{'' if sensor.is_regular else 'about '}{format_duration(sensor.interval_us / SECOND_US)}",
        format_duration(sensor.dropout_timeout_us / SECOND_US),
        format_healthy_range(model, index),
        bar(model.description.calibration.weights[index]),
    ]


def format_healthy_range(model: Model, index: int) -> str:
    tables = model.tables
    text_formatter = AlarmTextFormatter(model)
    low, high = tables.centre[index, LEVEL] + tables.scale[index, LEVEL] * tables.level_bounds[:, index]
    return f"{text_formatter.format_sensor_reading(index, low)} to {text_formatter.format_sensor_reading(index, high)}"
