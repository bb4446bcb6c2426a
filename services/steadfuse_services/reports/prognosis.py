"""The report of `prognosis predict`."""

from collections.abc import Sequence
from pathlib import Path

import htpy as h
import numpy as np

from steadfuse.formatting import format_count
from steadfuse_edge.prognosis.fleet_prediction import get_latest_predictions, split_by_unit
from steadfuse_edge.prognosis.model import PrognosisDescription, PrognosisModel
from steadfuse_edge.prognosis.predictor import Prediction
from steadfuse_edge.result_columns import ResultColumns
from steadfuse_services.pages import Band, Level, Line, badge, bar, chart, figures, grid, section, table, write_report

MAX_LISTED_UNITS = 1000
MAX_CHARTED_UNITS = 6
MAX_SHOWN_CHANNELS = 6


def write_prognosis_report(
    path: Path, model: PrognosisModel, result: ResultColumns, file: Path, notes: Sequence[str]
) -> None:
    description = model.description
    predictions = get_latest_predictions(model.description, result)
    trajectories = split_by_unit(result)
    headline = {"Units": f"{len(predictions):,}"}
    if description.has_detection_head:
        faulty_label = (
            f"Likely to fail within {description.life_spec.horizon_cycles:g} cycles"
            if description.life_spec
            else "Faulty"
        )
        headline[faulty_label] = f"{sum(prediction.fault > 0.5 for prediction in predictions.values()):,}"
    if description.life_spec:
        headline["Shortest remaining life"] = format_count(round(next(iter(predictions.values())).rul), "cycle")
    rows = [
        {"unit": unit} | _build_cells(description, predictions[unit]) for unit in list(predictions)[:MAX_LISTED_UNITS]
    ]
    headings = list(rows[0])
    write_report(
        path,
        "Remaining life" if description.life_spec else "Fault classes",
        f"{file.name}, with model {model.id}",
        figures(headline),
        *notes,
        [
            _render_unit(description, unit, predictions[unit], trajectories[unit])
            for unit in list(predictions)[:MAX_CHARTED_UNITS]
        ],
        section(
            "All units" if len(predictions) <= MAX_LISTED_UNITS else f"The {MAX_LISTED_UNITS:,} most urgent units",
            table(
                headings,
                [list(row.values()) for row in rows],
                text=[index for index, name in enumerate(headings) if name in ("state", "class", "leading channels")],
            ),
        ),
    )


def format_remaining_life(prediction: Prediction, cap: float) -> tuple[str, str]:
    """Format the remaining life of `prediction` and its interval. A life of `cap` or more gets a plus sign."""
    rul, low, high = (f"{life:.0f}{'+' * (life >= cap)}" for life in map(float, prediction[1:4]))
    return rul, low if low == high else f"{low} to {high}"


def _build_cells(description: PrognosisDescription, prediction: Prediction) -> dict[str, h.Node]:
    cells: dict[str, h.Node] = {"cycle" if description.life_spec else "sample": f"{prediction.cycle:.12g}"}
    if description.life_spec and description.interval:
        names = ("cycles left", f"{description.interval.coverage:.0%} interval")
        cells |= dict(zip(names, format_remaining_life(prediction, description.life_spec.cap_cycles), strict=True))
    if description.has_detection_head:
        cells["state"] = badge("faulty", "bad") if prediction.fault > 0.5 else badge("healthy")
    if description.classes:
        cells["class"] = f"{prediction.fault_class} ({prediction.class_probability:.0%})"
    if prediction.shap:
        cells["leading channels"] = ", ".join(prediction.leading())
    return cells


def _render_unit(
    description: PrognosisDescription, unit: str, prediction: Prediction, trajectory: ResultColumns
) -> h.Element:
    cycles = trajectory["cycle"]
    life_spec = description.life_spec
    if life_spec:
        rul, interval = format_remaining_life(prediction, life_spec.cap_cycles)
        title = f"Unit {unit}: {rul} cycles left ({interval})"
        measure = "cycles"
        marks = (
            Band("interval", cycles, trajectory["rul_low"], trajectory["rul_high"]),
            Line("remaining life", cycles, trajectory["rul"]),
        )
        trend_chart = chart(
            "Predicted life",
            *marks,
            Level("horizon", life_spec.horizon_cycles),
            x="cycle",
            y="cycles",
            y_range=(0, life_spec.cap_cycles),
        )
    else:
        title = f"Unit {unit}: {prediction.fault_class}"
        measure = f"probability of {prediction.fault_class}"
        lines = [Line(name, cycles, trajectory[f"class.{name}"]) for name in description.classes]
        trend_chart = chart("Probability of each class", *lines, x="sample", y_range=(0, 1))
    return section(title, grid(trend_chart, _render_shap_table(prediction, measure) if prediction.shap else None))


def _render_shap_table(prediction: Prediction, measure: str) -> h.Element:
    """Tabulate each channel's SHAP value, from the base value to the prediction."""
    leading = prediction.leading(MAX_SHOWN_CHANNELS)
    max_magnitude = max(np.abs(list(prediction.shap.values()))) or 1
    values = [(name, prediction.shap[name]) for name in leading]
    if remainder := sum(value for name, value in prediction.shap.items() if name not in leading):
        values.append(("the other channels", remainder))
    decimal_count = 1 if measure == "cycles" else 2
    rows: list[Sequence[h.Node]] = [
        ["with healthy readings", f"{prediction.base:.{decimal_count}f}"],
        *([name, bar(min(abs(value) / max_magnitude, 1), f"{value:+z.{decimal_count}f}")] for name, value in values),
        ["predicted", f"{prediction.base + sum(prediction.shap.values()):z.{decimal_count}f}"],
    ]
    return table(["SHAP value", measure], rows)
