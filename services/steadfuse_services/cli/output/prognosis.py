"""The terminal output of `prognosis predict`: a table of the most urgent units."""

from steadfuse_edge.prognosis.fleet_prediction import get_latest_predictions
from steadfuse_edge.prognosis.model import PrognosisDescription
from steadfuse_edge.result_columns import ResultColumns
from steadfuse_services.cli.output.tables import show_table
from steadfuse_services.reports.prognosis import format_remaining_life

MAX_SHOWN_UNITS = 10


def show_latest_predictions(description: PrognosisDescription, result: ResultColumns) -> None:
    rows = []
    for unit, prediction in list(get_latest_predictions(description, result).items())[:MAX_SHOWN_UNITS]:
        row = {"unit": unit}
        if description.life_spec:
            row["cycles left"], row["interval"] = format_remaining_life(prediction, description.life_spec.cap_cycles)
        if prediction.fault_class:
            row["class"] = prediction.fault_class
        if prediction.shap:
            row["leading channels"] = ", ".join(prediction.leading())
        rows.append(row)
    show_table(list(rows[0]), [list(row.values()) for row in rows])
