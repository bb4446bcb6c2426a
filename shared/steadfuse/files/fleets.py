"""Read tables that have a row for each unit and cycle into cycle histories."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any
from unicodedata import normalize

import numpy as np

from steadfuse.cycle_history import CycleHistory, FleetHistories
from steadfuse.errors import SteadfuseError
from steadfuse.files.formats.table import MAX_SERIES, ProgressCallback, Table, check_limit
from steadfuse.files.options import ReadOptions
from steadfuse.files.reader import DEFAULT_READ_OPTIONS, open_source
from steadfuse.files.schema.column_types import (
    Column,
    ColumnKind,
    describe_columns,
    find_column,
    get_decimal_separators,
)
from steadfuse.files.schema.header_patterns import TIME_HEADER, normalise_header
from steadfuse.files.values.error_codes import mask_error_codes
from steadfuse.files.values.label_column import LabelColumn
from steadfuse.files.values.number_parsing import NumberColumn
from steadfuse.formatting import format_list
from steadfuse.recording import Floats, Ints, Signal

MAX_FLEET_CELLS = 100 * 10**6
_ID_SUFFIX_PATTERN = r"(?: ?(?:id|name|number|num|nr|no))?"
# The header patterns of each role, in order of preference.
ROLE_PATTERNS = {
    "unit": (f"unit{_ID_SUFFIX_PATTERN}", f"(?:engine|machine|asset|device|serial|run){_ID_SUFFIX_PATTERN}", "id"),
    "cycle": (f"cycles?{_ID_SUFFIX_PATTERN}", "time(?: in)? cycles?", f"sample{_ID_SUFFIX_PATTERN}"),
    "class": ("(?:fault )?class", "label", "(?:fault|failure) (?:mode|type)"),
    "failed": ("failed",),
    "rul": ("rul|remaining (?:useful )?life|(?:time|cycles) to failure|ttf",),
    "rate": ("(?:sample|sampling) rate(?: hz)?",),
}
SUMMARY_ROW_PATTERN = re.compile("(?:grand )?totals?|sum|summe|gesamt|average|mean")  # in place of a unit's name


@dataclass(frozen=True)
class FleetOptions:
    unit_column: str | None = None
    cycle_column: str | None = None
    expected_columns: Sequence[str] = ()  # Another spelling of one of these names is read as that name.
    is_vibration: bool = False  # whether the rows are vibration samples, which need no unit and no cycle


def read_fleet(
    source: Any,
    layout: FleetOptions = FleetOptions(),
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    progress: ProgressCallback = lambda fraction: None,
    on_note: Callable[[str], None] = lambda note: None,
) -> FleetHistories:
    """Read `source` into one history for each unit.

    Args:
        source: A path, or a pandas or Arrow table.
        layout: The names of the unit, cycle and sensor columns, where they are known.
        options: The options that resolve what `source` leaves ambiguous.
        progress: Called with the fraction that has been read, from 0 to 1.
        on_note: Called with a sentence for each assumption that was made.
    """
    with open_source(source, options, progress) as table:
        fleet = _read_fleet_table(table, layout, options)
    for note in table.notes:
        on_note(note)
    return fleet


def _read_fleet_table(table: Table, fleet_options: FleetOptions, options: ReadOptions) -> FleetHistories:
    first_batch = next(table.batches, None)
    if first_batch is None:
        raise SteadfuseError("the table has no rows of data")
    columns = [column for column in describe_columns(table, first_batch) if column.name not in options.ignore]
    roles = _detect_roles(columns, fleet_options)
    sensors = _select_sensor_columns(
        [column for column in columns if column not in roles.values()], fleet_options.expected_columns, table.notes
    )
    label_roles = {role: roles.pop(role) for role in ("unit", "class") if role in roles}
    numeric = [*roles.values(), *sensors.values()]
    decimal_separators = get_decimal_separators(numeric, table, options)
    label_columns = {column.index: LabelColumn(table.is_from_text) for column in label_roles.values()}
    number_columns = {column.index: NumberColumn(decimal_separators[column.index], is_dense=True) for column in numeric}
    row_count = 0
    for batch in chain([first_batch], table.batches):
        row_count += len(batch[0])
        check_limit(row_count * len(batch), MAX_FLEET_CELLS, "or more cells")
        for index, accumulator in (label_columns | number_columns).items():
            accumulator.add_cells(batch[index])
    readings = {
        name: Signal(np.empty(0), number_columns[column.index].take_values()[0]) for name, column in sensors.items()
    }
    for name, column in sensors.items():
        if text := number_columns[column.index].text_example:
            table.notes.append(f"{name!r} holds text, such as {text!r}, which counts as no reading.")
    table.notes += mask_error_codes(readings, list(readings), options)
    return _split_by_unit(
        {name: signal.value for name, signal in readings.items()},
        {role: number_columns[column.index].take_values()[0] for role, column in roles.items()},
        {role: _merge_spellings(label_columns[column.index], column) for role, column in label_roles.items()},
        table.notes,
    )


def _detect_roles(columns: list[Column], fleet_options: FleetOptions) -> dict[str, Column]:
    explicit_names = {"unit": fleet_options.unit_column, "cycle": fleet_options.cycle_column}
    roles = {role: find_column(columns, name, f"--{role}-column") for role, name in explicit_names.items() if name}
    for role, patterns in ROLE_PATTERNS.items():
        unassigned = [
            column
            for column in columns
            if column not in roles.values() and column.name not in fleet_options.expected_columns
        ]
        matches = [
            column for pattern in patterns for column in unassigned if re.fullmatch(pattern, column.normalised_name)
        ]
        if matches and role not in roles:
            roles[role] = matches[0]
    for role in () if fleet_options.is_vibration else explicit_names:
        if role not in roles:
            column_names = ", ".join(repr(column.name) for column in columns[:30])
            raise SteadfuseError(
                f"no column is called `{role}`: name it with --{role}-column. The columns are {column_names}"
            )
    for role in ("cycle", "failed", "rul", "rate"):
        if role in roles and roles[role].kind is not ColumnKind.NUMBER:
            raise SteadfuseError(
                f"the column {roles[role].name!r} must hold numbers{', or yes and no' * (role == 'failed')}"
            )
    return roles


def _select_sensor_columns(columns: list[Column], expected_names: Sequence[str], notes: list[str]) -> dict[str, Column]:
    """Return the columns of readings by name. Times and row numbers are skipped, since they reveal a unit's age."""

    def normalise_name(name: str) -> str:
        return normalise_header(name.lower()).replace(" ", "")

    present_names = {column.name for column in columns}
    sensors = {}
    skipped_names = []
    spellings = {normalise_name(name): name for name in expected_names if name not in present_names}
    for column in columns:
        name = column.name if column.name in expected_names else spellings.pop(normalise_name(column.name), column.name)
        is_index = TIME_HEADER.fullmatch(column.normalised_name) or column.normalised_name in (
            "index",
            "row",
            "unnamed 0",
            "index level 0",
            "column 1",
        )
        if column.kind is ColumnKind.NUMBER and (name in expected_names or not is_index):
            sensors[name] = column
        else:
            skipped_names.append(repr(column.name))
    if not sensors:
        raise SteadfuseError("the table has no column of readings")
    if skipped_names:
        notes.append(f"Not taken for readings: {format_list(skipped_names)}.")
    return sensors


def _merge_spellings(label_column: LabelColumn, column: Column) -> tuple[list[str], Ints]:
    """Return the distinct texts of `label_column`, each in its commonest spelling, and each row's index."""
    if label_column.has_overflowed:
        raise SteadfuseError(f"the column {column.name!r} has more than {MAX_SERIES:,} different entries")
    # Strip a zero fraction, except three zeros, which may follow a thousands separator.
    texts = [re.sub(r"^(\d+)[.,](?!000$)0+$", r"\1", normalize("NFC", text.strip())) for text in label_column.labels]
    keys = [" ".join(normalize("NFKC", text).casefold().split()).rstrip(".") for text in texts]
    spellings = {
        keys[label_index]: texts[label_index]
        for label_index in np.bincount(label_column.label_indexes, minlength=len(texts)).argsort(kind="stable")
    }
    indices_by_key = {key: index for index, key in enumerate(spellings)}
    return list(spellings.values()), np.array([indices_by_key[key] for key in keys])[label_column.label_indexes]


def _split_by_unit(
    readings: dict[str, Floats], numbers: dict[str, Floats], texts: dict[str, tuple[list[str], Ints]], notes: list[str]
) -> FleetHistories:
    row_count = len(next(iter(readings.values())))
    labels = None
    if "class" in texts:
        classes, class_indices = texts["class"]
        labels = np.array(["" if _is_missing_label(text) else text for text in classes], object)[class_indices]
    # Samples without a unit are one recording for each class.
    names, unit_indices = texts.get("unit") or texts.get("class") or (["1"], np.zeros(row_count, int))
    cycles = numbers.get("cycle", np.arange(1.0, row_count + 1))
    has_reading = np.any([~np.isnan(values) for values in readings.values()], axis=0)
    is_unnamed = np.array([not name for name in names])[unit_indices] & ("unit" in texts)
    if (unnamed_rows := np.flatnonzero(is_unnamed & has_reading & ~np.isnan(cycles))).size:
        raise SteadfuseError(f"data row {unnamed_rows[0] + 1:,} names no unit; every row needs one")
    if skipped_count := np.sum(np.isnan(cycles) & has_reading):
        notes.append(f"Rows without a cycle number are skipped: {skipped_count:,}.")
    order = np.flatnonzero(~np.isnan(cycles) & ~is_unnamed)
    if not order.size:
        raise SteadfuseError("no row has both a unit and a cycle number")
    order = order[np.lexsort((cycles[order], unit_indices[order]))]
    duplicate_indices = np.flatnonzero((np.diff(unit_indices[order]) == 0) & (np.diff(cycles[order]) == 0))
    for values in readings.values():
        earlier = values[order[duplicate_indices]]
        later = values[order[duplicate_indices + 1]]
        if (
            conflicting_rows := order[duplicate_indices[(earlier != later) & ~(np.isnan(earlier) & np.isnan(later))]]
        ).size:
            raise SteadfuseError(
                f"unit {names[unit_indices[conflicting_rows[0]]]} has cycle {cycles[conflicting_rows[0]]:g} twice, "
                "with other readings. "
                "Each life of a machine needs a unit name of its own"
            )
    order = np.delete(order, duplicate_indices + 1)
    fleet = {}
    for rows in np.split(order, np.flatnonzero(np.diff(unit_indices[order])) + 1):
        name = names[unit_indices[rows[0]]]
        unit_numbers = {role: values[rows] for role, values in numbers.items()}
        if len(rows) == 1 and SUMMARY_ROW_PATTERN.fullmatch(normalise_header(name)):
            notes.append(f"The row {name!r} is skipped.")
            continue
        unit_cycles = unit_numbers.get("cycle", np.arange(1.0, len(rows) + 1))
        fleet[name] = CycleHistory(
            unit_cycles,
            {sensor: values[rows] for sensor, values in readings.items()},
            remaining_cycles=_fill_remaining_cycles(unit_cycles, unit_numbers["rul"], name)
            if "rul" in unit_numbers
            else None,
            has_failed=bool((unit_numbers["failed"] > 0).any())
            if "failed" in unit_numbers
            else "rul" not in unit_numbers,
            labels=None if labels is None else labels[rows].tolist(),
            sample_rate_hz=_get_sample_rate_hz(unit_numbers["rate"], name) if "rate" in unit_numbers else None,
        )
    if not fleet:
        raise SteadfuseError("the table has no rows of data")
    return dict(sorted(fleet.items(), key=lambda item: (len(item[0]) * item[0].isdecimal(), item[0])))


def _fill_remaining_cycles(cycles: Floats, stated_remaining: Floats, unit: str) -> Floats | None:
    """Fill the gaps in `stated_remaining` from its last stated value. Return None if no row states one."""
    if not (failure_cycles := (cycles + stated_remaining)[~np.isnan(stated_remaining)]).size:
        return None
    if ((remaining := np.where(np.isnan(stated_remaining), failure_cycles[-1] - cycles, stated_remaining)) < 0).any():
        raise SteadfuseError(f"unit {unit} has a remaining life below zero")
    return remaining


def _is_missing_label(text: str) -> bool:
    return text.casefold() in ("nan", "n/a", "null", "unknown", "?", "-")


def _get_sample_rate_hz(rates_hz: Floats, unit: str) -> float:
    distinct_rates_hz = np.unique(rates_hz[~np.isnan(rates_hz)])
    if len(distinct_rates_hz) != 1 or distinct_rates_hz[0] <= 0:
        raise SteadfuseError(
            f"unit {unit} needs one sample rate above zero, and has {distinct_rates_hz[:3].tolist() or 'none'}"
        )
    return float(distinct_rates_hz[0])
