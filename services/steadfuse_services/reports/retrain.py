"""The report of `retrain`."""

from collections.abc import Sequence
from pathlib import Path

import htpy as h

from steadfuse.files.time.date_parsing import format_iso_time
from steadfuse.formatting import format_duration, format_list
from steadfuse.lineage import ExcludedInterval, GateDataset, Round
from steadfuse_edge.model import Model
from steadfuse_services.pages import badge, figures, section, table, write_report
from steadfuse_services.reports.train import format_healthy_range
from steadfuse_services.rollout.sensor_advice import format_sensor_advice

DATASET_DESCRIPTIONS: dict[GateDataset, str] = {
    "recent": "A fifth of the recent data, which was held out from the candidate's training.",
    "earlier": "The data that earlier retraining runs added to the model's archive.",
    "original": "The end of the first recording. The limits here are also bounded by the first model's results.",
}


def write_retraining_report(
    path: Path, current_model: Model, new_model: Model | None, retraining_run: Round, files: Sequence[Path]
) -> None:
    headline: dict[str, h.Node] = {
        "Gate": badge("passed", "good") if new_model else badge("rejected", "bad"),
        "Recent data": format_duration(retraining_run.seconds),
        "Usable for training": format_duration(retraining_run.used_seconds),
    }
    if new_model:
        headline |= {"New model": new_model.id, "Generation": str(new_model.description.lineage.generation)}
        headline["Network"] = "tuned" if retraining_run.tuned else "unchanged"
    exclusion_rows = [
        [
            exclusion.sensor or "all sensors",
            exclusion.cause,
            format_duration(exclusion.seconds),
            format_longest_interval(exclusion),
        ]
        for exclusion in retraining_run.omissions
    ]
    write_report(
        path,
        "Retraining",
        f"Model {current_model.id}, on {format_list([file.name for file in files])}",
        figures(headline),
        None if new_model else f"No model was written: {retraining_run.refusal}.",
        section(
            "The recent data",
            table(["excluded", "cause", "total time", "longest interval"], exclusion_rows, text=(1, 3))
            if exclusion_rows
            else "No sensor was flagged, and no process upset was detected, outside the intervals marked as normal.",
            *retraining_run.sensor_notes,
            *suggest_next_steps(retraining_run),
        ),
        *(
            _render_gate_checks(retraining_run, dataset)
            for dataset in dict.fromkeys(check.data for check in retraining_run.checks)
        ),
        section("Healthy ranges", table(["sensor", "before", "now"], _format_range_rows(current_model, new_model)))
        if new_model
        else None,
    )


def format_longest_interval(exclusion: ExcludedInterval) -> str:
    """Format the longest interval of `exclusion` in the syntax of `--normal`."""
    return f"{format_iso_time(exclusion.start)}Z..{format_iso_time(exclusion.end)}Z"


def suggest_next_steps(retraining_run: Round) -> list[str]:
    upsets = [exclusion for exclusion in retraining_run.long_exclusions if exclusion.sensor is None]
    return [
        *(
            f"If this was normal operation, mark that with --normal {format_longest_interval(exclusion)}"
            for exclusion in upsets
        ),
        *(format_sensor_advice(name, "retrain with --accept") for name in retraining_run.suspect_sensors),
    ]


def _render_gate_checks(retraining_run: Round, dataset: GateDataset) -> h.Element:
    rows: list[list[h.Node]] = [
        [check.measure, *check.formatted_values, badge("pass", "good") if check.has_passed else badge("fail", "bad")]
        for check in retraining_run.checks
        if check.data == dataset
    ]
    headings = ["metric (lower is better)", "current", "candidate", "limit", "result"]
    return section(f"Acceptance gate, on {dataset} data", DATASET_DESCRIPTIONS[dataset], table(headings, rows))


def _format_range_rows(*models: Model) -> list[list[str]]:
    names = models[0].description.sensor_names
    return [[name, *(format_healthy_range(model, index) for model in models)] for index, name in enumerate(names)]
