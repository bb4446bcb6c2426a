"""The report of `prognosis train`."""

from itertools import pairwise
from pathlib import Path

import htpy as h
import numpy as np

from steadfuse.formatting import format_list, format_quantity
from steadfuse_cloud.prognosis.validation_metrics import LifeResults, ValidationMetrics
from steadfuse_edge.prognosis.model import PrognosisDescription, PrognosisModel
from steadfuse_services.pages import Band, Line, bar, chart, figures, grid, heat_table, section, table, write_report

LIFE_STAGE_COUNT = 5  # equal ranges of remaining life


def format_headline_metrics(description: PrognosisDescription, metrics: ValidationMetrics) -> dict[str, str]:
    values: dict[str, str] = {}
    if metrics.life_results and description.life_spec:
        below_cap = metrics.life_results.select_range(0, description.life_spec.cap_cycles)
        values |= {
            "RMS error": format_quantity(below_cap.rmse, "cycles", 3),
            "RMS error from age alone": format_quantity(metrics.age_baseline_rmse, "cycles", 3),
            "Overestimates": f"{below_cap.overestimate_fraction:.0%}",
            "Inside the interval": f"{below_cap.coverage:.0%}",
            "Interval width": format_quantity(below_cap.mean_interval_width, "cycles"),
        }
    if metrics.detection_rate is not None and metrics.false_alarm_rate is not None:
        values |= {
            "Faults detected": f"{metrics.detection_rate:.1%}",
            "False alarms": f"{metrics.false_alarm_rate:.1%}",
        }
    if description.classes:
        values["Correctly classified"] = f"{metrics.accuracy:.1%}"
    return values


def describe_validation(description: PrognosisDescription) -> str:
    if life_spec := description.life_spec:
        return (
            f"Each unit was predicted by the one of {description.member_count} networks that was not trained on it. "
            f"Errors are over the last {life_spec.cap_cycles:g} cycles, "
            f"and a fault is a life under {life_spec.horizon_cycles:g}."
        )
    return f"Each interval was classified by the one of {description.member_count} networks that was not trained on it."


def write_prognosis_training_report(path: Path, model: PrognosisModel, metrics: ValidationMetrics, file: Path) -> None:
    description = model.description
    life_spec = model.description.life_spec
    parts = []
    if metrics.life_results and life_spec:
        parts += [
            _render_life_stages(metrics.life_results, life_spec.cap_cycles),
            _render_example_units(metrics.life_results, life_spec.cap_cycles),
        ]
    if classes := description.classes:
        fractions = metrics.confusion / metrics.confusion.sum(axis=1, keepdims=True).clip(min=1)
        parts.append(section("Classes", heat_table("true class, by predicted class", classes, classes, fractions)))
    max_importance = max(metrics.importance.values()) or 1
    unit = "cycles" if life_spec else ""
    channels = [
        [name, bar(importance / max_importance, f"{importance:.2f} {unit}")]
        for name, importance in metrics.importance.items()
    ]
    write_report(
        path,
        "Prognosis training results",
        f"Model {model.id}, from {file.name}",
        figures(format_headline_metrics(description, metrics)),
        describe_validation(description),
        *metrics.warnings,
        parts,
        section(
            "Channel importance",
            table(["channel", "mean absolute SHAP value"], channels),
            f"Excluded as constant: {format_list(description.constant_columns)}."
            if description.constant_columns
            else None,
        ),
    )


def _render_life_stages(results: LifeResults, cap: float) -> h.Element:
    bounds = pairwise(np.linspace(0, cap, LIFE_STAGE_COUNT + 1))
    stages = {f"{low:g} to {high:g}": results.select_range(low, high) for low, high in bounds}
    stages[f"{cap:g} or more"] = results.select_range(cap, np.inf)
    rows = [
        [
            name,
            f"{stage.rmse:.1f}",
            f"{stage.overestimate_fraction:.0%}",
            bar(stage.coverage),
            f"{stage.mean_interval_width:.0f}",
        ]
        for name, stage in stages.items()
        if len(stage.true_rul)
    ]
    headings = ["cycles left", "RMS error", "overestimates", "inside the interval", "interval width"]
    return section("Accuracy by remaining life", table(headings, rows))


def _render_example_units(results: LifeResults, cap: float) -> h.Element:
    below_cap = results.select_range(0, cap)
    units, unit_indices, counts = np.unique(below_cap.units, return_inverse=True, return_counts=True)
    units_by_error = units[np.argsort(np.bincount(unit_indices, (below_cap.rul - below_cap.true_rul) ** 2) / counts)]
    charts = []
    for title, unit in (
        ("The median unit", units_by_error[len(units_by_error) // 2]),
        ("The worst unit", units_by_error[-1]),
    ):
        unit_results = LifeResults(*(column[below_cap.units == unit] for column in below_cap))
        marks = (
            Band("interval", -unit_results.true_rul, unit_results.rul_low, unit_results.rul_high),
            Line("predicted", -unit_results.true_rul, unit_results.rul),
        )
        true_line = Line("true", -unit_results.true_rul, unit_results.true_rul, "ink", dashed=True)
        charts.append(chart(title, *marks, true_line, x="cycles from failure", y="cycles left", y_range=(0, cap)))
    return section("Example runs to failure", grid(*charts))
