"""Predicts for a whole fleet, and summarises the resulting table."""

from collections.abc import Callable
from itertools import compress
from typing import Literal

import numpy as np

from steadfuse.cycle_history import CycleHistory, FleetHistories
from steadfuse.errors import SteadfuseError
from steadfuse.formatting import format_list
from steadfuse.messages.prognosis import UNUSABLE_CYCLE_REASON
from steadfuse_edge.prognosis.model import PrognosisDescription, PrognosisModel
from steadfuse_edge.prognosis.predictor import Prediction, Predictor
from steadfuse_edge.prognosis.window_builders import VibrationWindowSpec
from steadfuse_edge.result_columns import ResultColumns

MAX_UNIT_READINGS = 2 * 10**6  # in one unit's cycles, whose windows are all in memory at once
MAX_LISTED_UNITS = 10  # in one warning

ExplainedRows = Literal["last", "all", "none"]


def predict_fleet(
    model: PrognosisModel,
    fleet: FleetHistories,
    explain: ExplainedRows = "last",
    progress: Callable[[float], None] = lambda fraction: None,
) -> ResultColumns:
    """Return one row for each cycle in `fleet`, or for each vibration window.

    `explain` selects the rows of each unit that get SHAP values. `progress` is called with the fraction of units done.
    """
    present_columns = {name for history in fleet.values() for name in history.readings}
    if missing_columns := [name for name in model.description.columns if name not in present_columns]:
        raise SteadfuseError(f"the model needs {format_list(missing_columns)}, which the table lacks")
    predictor = Predictor(model)
    unit_results = []
    for name, history in fleet.items():
        try:
            unit_results.append(_predict_unit(predictor, history, explain))
        except SteadfuseError as error:
            raise SteadfuseError(f"unit {name}: {error}") from error
        progress(len(unit_results) / len(fleet))
    has_integer_names = all(name.isdecimal() and len(name) < 18 and str(int(name)) == name for name in fleet)
    units = np.array(list(map(int, fleet))) if has_integer_names else np.array(list(fleet), "T")
    result = {"unit": units.repeat([len(columns["cycle"]) for columns in unit_results])}
    result |= {name: np.concatenate([columns[name] for columns in unit_results]) for name in unit_results[0]}
    if model.description.life_spec and np.isnan(result["rul"]).all():
        raise SteadfuseError(f"every row has {UNUSABLE_CYCLE_REASON}; for other settings, see --adapt")
    if not len(result["cycle"]):
        raise SteadfuseError("no unit has one whole window of samples without a gap")
    if (result["cycle"] % 1 == 0).all():
        result["cycle"] = result["cycle"].astype(np.int64)
    return result


def _predict_unit(predictor: Predictor, history: CycleHistory, explain: ExplainedRows) -> ResultColumns:
    description = predictor.model.description
    cycle_count = len(history.cycles)
    reading_count = cycle_count * len(description.channels)
    if description.life_spec and reading_count > MAX_UNIT_READINGS:
        raise SteadfuseError(
            f"the history has {reading_count:,} readings and the limit is {MAX_UNIT_READINGS:,}: make the cycles longer"
        )
    rows, windows, is_reconstructed = predictor.model.window_builder.build_windows(history)
    trajectory = predictor.predict_windows(rows, windows)
    columns: ResultColumns = {}
    if description.life_spec:
        columns |= {"rul": trajectory.rul, "rul_low": trajectory.rul_low, "rul_high": trajectory.rul_high}
    if description.has_detection_head:
        columns["fault"] = trajectory.fault
    columns |= {f"class.{name}": trajectory.classes[:, index] for index, name in enumerate(description.classes)}
    if explain != "none":
        explanations = np.full((len(rows), 1 + len(description.channels)), np.nan)
        for index in range(len(rows))[0 if explain == "all" else -1 :]:
            window = windows.select_windows(slice(index, index + 1))
            explanations[index, 0], explanations[index, 1:] = predictor.explain_window(window, is_reconstructed[index])
        columns |= dict(zip(["base", *(f"{name}.shap" for name in description.channels)], explanations.T, strict=True))
    class_indexes = trajectory.classes.argmax(axis=1) if description.classes else []
    class_names = np.array([*description.classes, ""], "T")[class_indexes]
    if not description.life_spec:
        return {"cycle": history.cycles[rows], "class": class_names} | columns
    # An unusable cycle keeps its row, with empty cells.
    result = {"cycle": history.cycles} | {name: np.full(cycle_count, np.nan) for name in columns}
    if description.classes:
        result["class"] = np.zeros(cycle_count, "T")
        columns["class"] = class_names
    reconstructed_names = [", ".join(compress(description.channels, row)) for row in is_reconstructed.tolist()]
    result["rebuilt"] = np.zeros(cycle_count, "T")
    columns["rebuilt"] = np.array(reconstructed_names, "T")
    for name, column in columns.items():
        result[name][rows] = column
    return result


def split_by_unit(result: ResultColumns) -> dict[str, ResultColumns]:
    units = result["unit"]
    starts = np.flatnonzero(units[1:] != units[:-1]) + 1
    bounds = zip([0, *starts], [*starts, len(units)], strict=True)
    return {str(units[start]): {name: column[start:end] for name, column in result.items()} for start, end in bounds}


def get_latest_predictions(description: PrognosisDescription, result: ResultColumns) -> dict[str, Prediction]:
    """Return each unit's last prediction in `result`, with the most urgent unit first."""
    predictions = {}
    for unit, columns in split_by_unit(result).items():
        usable_rows = np.flatnonzero(~np.isnan(columns["rul"])) if description.life_spec else [-1]
        if len(usable_rows):
            row = {name: column[usable_rows[-1]] for name, column in columns.items()}
            numbers = {name: row.get(name, np.nan) for name in ("cycle", "rul", "rul_low", "rul_high", "fault", "base")}
            predictions[unit] = Prediction(
                fault_class=row.get("class"),
                class_probability=row.get(f"class.{row.get('class')}", np.nan),
                shap={name: row[f"{name}.shap"] for name in description.channels if "base" in row},
                rebuilt=row["rebuilt"].split(", ") if row.get("rebuilt") else [],
                **numbers,
            )
    return dict(sorted(predictions.items(), key=lambda item: item[1].rul if description.life_spec else -item[1].fault))


def collect_warnings(description: PrognosisDescription, fleet: FleetHistories, result: ResultColumns) -> list[str]:
    """Return the warnings to show with `result`, which `predict_fleet` computed from `fleet`."""
    warnings = []
    life_spec = description.life_spec
    if life_spec:
        if empty_count := np.isnan(result["rul"]).sum():
            warnings.append(f"Rows left empty, with {UNUSABLE_CYCLE_REASON}: {empty_count:,}.")
        if stale := [unit for unit, columns in split_by_unit(result).items() if np.isnan(columns["rul"][-1])]:
            warnings.append(
                f"Units whose last row is empty, so that any life shown is from before it: {_format_units(stale)}."
            )
        if late_count := sum(not life_spec.is_from_new(history) for history in fleet.values()):
            warnings.append(
                f"Units first seen after cycle {life_spec.max_new_cycle:g}, "
                f"whose healthy start is unknown: {late_count:,}."
            )
    reconstructed_units = [
        f"{unit} ({format_list(prediction.rebuilt)})"
        for unit, prediction in get_latest_predictions(description, result).items()
        if prediction.rebuilt
    ]
    if reconstructed_units:
        warnings.append(
            f"Units with a lost, stuck or drifting sensor, which was rebuilt: {_format_units(reconstructed_units)}."
        )
    if isinstance(window_spec := description.window_spec, VibrationWindowSpec):
        if omitted_count := len(fleet) - len(np.unique(result["unit"])):
            warnings.append(f"Units left out, without one whole window: {omitted_count:,}.")
        if window_spec.sample_rate_hz and not all(history.sample_rate_hz for history in fleet.values()):
            warnings.append(
                "The table has no `sample rate` column, "
                f"so it is taken to be at the model's {window_spec.sample_rate_hz:g} Hz."
            )
    if description.interval and description.interval.width_factor > 1:
        warnings.append(description.interval.widening_warning)
    return warnings


def _format_units(units: list[str]) -> str:
    text = ", ".join(units[:MAX_LISTED_UNITS])
    unlisted_count = len(units) - MAX_LISTED_UNITS
    return f"{text} and {unlisted_count:,} more" if unlisted_count > 0 else text
