"""The report of `evaluate`."""

from pathlib import Path

from steadfuse.enums import LEARNED_FAULTS
from steadfuse.formatting import format_duration, format_quantity
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.evaluation.evaluate import Evaluation
from steadfuse_cloud.evaluation.scores import SCORED_FAULTS, DetectionSummary
from steadfuse_edge.model import Model, ModelDescription
from steadfuse_services.pages import Line, chart, figures, heat_table, section, table, write_report

TextTable = tuple[list[str], list[list[str]]]
PREDICTED_LABELS = ["missed", *LEARNED_FAULTS[1:]]
TRUE_LABELS = ["no fault", *SCORED_FAULTS]


def build_evaluation_tables(evaluation: Evaluation, description: ModelDescription) -> dict[str, TextTable]:
    """Return the tables of `evaluation` as text, for both the terminal and the report."""
    units = {sensor.name: sensor.unit for sensor in description.sensors}
    target = description.target

    def format_detection_cells(summary: DetectionSummary) -> list[str]:
        delay = (
            "–"
            if summary.delay_ticks is None
            else format_duration(summary.delay_ticks * description.period_us / SECOND_US)
        )
        return [f"{summary.detected_fraction:.0%}", f"{summary.classified_fraction:.0%}", delay]

    def format_error(rms_error: float | None, unit: str) -> str:
        return "–" if rms_error is None else format_quantity(rms_error, unit)

    headings = ["detected", "correctly classified", "median delay"]
    duration_s = evaluation.tick_count * description.period_us / SECOND_US
    tables = {
        "scenarios": (
            ["scenario", "faults", *headings],
            [
                [name, str(summary.fault_count), *format_detection_cells(summary)]
                for name, summary in evaluation.by_scenario.items()
            ],
        ),
        "sensors": (
            ["sensor", *headings, "raw error", "validated error"],
            [
                [
                    name,
                    *format_detection_cells(summary),
                    *(format_error(rms_error, units[name]) for rms_error in errors),
                ]
                for name, (summary, *errors) in evaluation.by_sensor.items()
            ],
        ),
        "confusion": (
            ["true fault", *PREDICTED_LABELS],
            [[name, *map(str, row)] for name, row in zip(TRUE_LABELS, evaluation.confusion.tolist(), strict=False)],
        ),
        "overall": (
            [
                "macro F1",
                f"false flags in {format_duration(duration_s)}",
                *(f"AUC {kind}" for kind in evaluation.roc_curves),
            ],
            [
                [
                    f"{evaluation.macro_f1:.3f}",
                    str(evaluation.false_flag_count),
                    *(f"{roc.area:.3f}" for roc in evaluation.roc_curves.values()),
                ]
            ],
        ),
    }
    if target and evaluation.estimate:
        tables["estimate"] = (
            [f"estimate of {target.name}", "RMS error", "within its 95 % interval"],
            [
                [condition, format_error(rms_error, target.unit), "–" if coverage is None else f"{coverage:.1%}"]
                for condition, (rms_error, coverage) in evaluation.estimate.items()
            ],
        )
    return tables


def write_evaluation_report(path: Path, model: Model, evaluation: Evaluation, file: Path) -> None:
    tables = build_evaluation_tables(evaluation, model.description)
    headings, (headline,) = tables["overall"]
    curves = [
        Line(f"{kind} ({roc.area:.3f})", roc.false_positive_rates.clip(min=1e-5), roc.true_positive_rates)
        for kind, roc in evaluation.roc_curves.items()
    ]
    write_report(
        path,
        "Injected faults",
        f"Model {model.id}, on {file.name}",
        figures(dict(zip(headings, headline, strict=True))),
        section(
            "By scenario",
            "Sequential is a bias and then another sensor stuck. Simultaneous is a bias and impulses on two sensors. "
            "Noisy is a bias under three times the noise. Intermittent alternates between stuck and healthy.",
            table(*tables["scenarios"]),
        ),
        section(
            "By sensor",
            "The errors are RMS over the whole of each fault, including the time before it was flagged.",
            table(*tables["sensors"]),
        ),
        *([section("The estimate", table(*tables["estimate"]))] if "estimate" in tables else []),
        section(
            "Confusion matrix",
            "The first row counts flags on healthy sensors.",
            heat_table(
                "true fault", TRUE_LABELS, PREDICTED_LABELS, evaluation.confusion[: len(TRUE_LABELS)], "{:.0f}".format
            ),
        ),
        section(
            "ROC curves",
            "The curves compare the confidence at faulty ticks with that at healthy ticks. A bias is injected as a "
            "ramp, and counts from its first tick, when its size is still zero.",
            chart("True positive rate", *curves, x="false positive rate", log_x=True, y_range=(0, 1), height=320),
        ),
    )
