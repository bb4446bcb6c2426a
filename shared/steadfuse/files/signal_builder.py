"""Build one signal for each sensor from the batches of a table."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from steadfuse.errors import SteadfuseError
from steadfuse.files.formats.table import MAX_SERIES, Table, check_limit
from steadfuse.files.options import ReadOptions
from steadfuse.files.schema.column_roles import ColumnLayout
from steadfuse.files.schema.column_types import Column, ColumnKind, get_decimal_separators
from steadfuse.files.schema.header_patterns import VALIDITY_HEADER, VALUE_HEADER, extract_unit
from steadfuse.files.schema.row_grouping import RowGroup, find_required_keys, group_rows
from steadfuse.files.time.ordering import RowIndexes, drop_duplicate_times, select_rows, sort_by_time
from steadfuse.files.time.row_times import RowTimeParser
from steadfuse.files.values.label_column import LabelColumn
from steadfuse.files.values.number_parsing import NumberColumn, find_cell_units
from steadfuse.files.values.quality import classify_quality_labels
from steadfuse.recording import Floats, Ints, Signal


class SignalBuilder:
    """Accumulate the columns of one `layout`, then split them into signals."""

    def __init__(self, table: Table, layout: ColumnLayout, options: ReadOptions) -> None:
        self._table = table
        self._layout = layout
        self._options = options
        decimal_separators = _get_layout_separators(table, layout, options)
        self._time_parser = RowTimeParser(table, layout.time, decimal_separators, options)
        self._is_long = layout.sensor is not None and len(layout.values) == 1
        self._number_columns = {
            column.index: NumberColumn(decimal_separators[column.index], is_dense=self._is_long)
            for column in layout.values
        }
        label_columns = (
            layout.sensor,
            layout.unit,
            *layout.key_columns,
            *layout.candidate_key_columns,
            *layout.quality.values(),
        )
        self._label_columns = {column.index: LabelColumn(table.is_from_text) for column in label_columns if column}
        self._keys: list[Column] = []
        self.is_elapsed = False

    def add_batch(self, batch: list[pa.Array]) -> None:
        self._time_parser.add_batch(batch)
        for index, numbers in self._number_columns.items():
            numbers.add_cells(batch[index])
        for index, labels in self._label_columns.items():
            labels.add_cells(batch[index])
            if labels.has_overflowed and all(column.index != index for column in self._layout.candidate_key_columns):
                name = self._table.names[index]
                raise SteadfuseError(
                    f"column {name!r} has over {MAX_SERIES:,} different entries: give --ignore {name!r}"
                )

    def describe_layout(self) -> str:
        time = self._layout.time
        source = " + ".join(repr(column.name) for column in time.columns) or "--interval"
        unit = (
            f" in {time.unit}" if time.number and time.number.kind is ColumnKind.NUMBER and not time.timestamp else ""
        )
        keys = ", ".join(repr(column.name) for column in self._keys)
        return f"{f'long, by {keys}' if keys else 'wide'}; time from {source}{unit}"

    def build_signals(self) -> Iterator[tuple[str, Signal]]:
        layout = self._layout
        times = self._time_parser.build_row_times()
        self.is_elapsed = times.is_elapsed
        self._keys = self._choose_keys(times.time_us)
        groups = group_rows([self._label_columns[column.index] for column in self._keys], times)
        values = [column for column in layout.values if column not in self._keys]
        check_limit(len(groups) * len(values), MAX_SERIES, "series")
        prefixes = self._build_name_prefixes(groups, values)
        is_time_of_day = times.is_elapsed and layout.time.time_of_day is not None
        sorted_groups = [sort_by_time(times, group.rows, is_time_of_day, self._options.interval) for group in groups]
        del times, groups
        skipped_names = []
        invalid_text_notes = []
        total_conflict_count = 0
        for column in values:
            numbers = self._number_columns.pop(column.index)
            all_values, is_empty, is_text = numbers.take_values()
            self._mask_bad_quality(column, all_values)
            for prefix, (time, rows) in zip(prefixes, sorted_groups, strict=True):
                name = self._build_sensor_name(prefix, column, is_only_value=len(values) == 1)
                value = select_rows(all_values, rows)
                if is_empty is not None:
                    is_present = ~select_rows(is_empty, rows)
                    time = time[is_present]
                    value = value[is_present]
                text_count = 0 if is_text is None else np.count_nonzero(select_rows(is_text, rows))
                if not name or not len(time) or (text_count and np.isnan(value).all()):
                    skipped_names += [name] if name and not re.fullmatch(r"column \d+", name) else []
                    continue
                invalid_text_notes += (
                    [f"{name!r} ({text_count:,}, in a column with {numbers.text_example!r})"] if text_count else []
                )
                time, value, conflict_count = drop_duplicate_times(time, value)
                _check_duplicate_times(name, conflict_count, len(time))
                total_conflict_count += conflict_count
                yield name, Signal(time, value, self._find_unit(name, column, rows))
        notes = self._table.notes
        if skipped_names:
            notes.append(f"Not read, since they hold no numbers: {', '.join(map(repr, skipped_names[:20]))}.")
        if invalid_text_notes:
            notes.append(f"Text among the numbers counts as invalid: {', '.join(invalid_text_notes[:5])}.")
        if total_conflict_count:
            notes.append(
                f"Where a sensor has several readings at one time, the last is kept: "
                f"{total_conflict_count:,} are dropped."
            )

    @property
    def has_validity_column(self) -> bool:
        return any(column.name == "valid" for column in self._layout.quality.values())

    def _choose_keys(self, time: Ints) -> list[Column]:
        layout = self._layout
        sensor = [layout.sensor] if layout.sensor else []
        readings = [column for column in layout.values if column.kind is ColumnKind.NUMBER]
        required_keys = find_required_keys(
            [self._label_columns[column.index] for column in (*layout.key_columns, *sensor)],
            [self._label_columns[column.index] for column in layout.candidate_key_columns if layout.time.columns],
            time,
            has_single_value_column=len(readings) == 1 and bool(VALUE_HEADER.fullmatch(readings[0].normalised_name)),
        )
        return [
            *layout.key_columns,
            *(column for column in layout.candidate_key_columns if self._label_columns[column.index] in required_keys),
            *sensor,
        ]

    def _build_name_prefixes(self, groups: list[RowGroup], values: list[Column]) -> list[str]:
        """Return each group's prefix, from the keys that vary, name the sensor, or are in `--sensor-column`."""
        key_indices = [
            key_index
            for key_index, column in enumerate(self._keys)
            if (column is self._layout.sensor and len(values) == 1)
            or column.name in self._options.sensor_column
            or len({group.key[key_index] for group in groups}) > 1
        ]
        return [".".join(group.key[key_index] for key_index in key_indices if group.key[key_index]) for group in groups]

    def _build_sensor_name(self, prefix: str, column: Column, is_only_value: bool) -> str:
        if self._is_long or (prefix and is_only_value and VALUE_HEADER.fullmatch(column.normalised_name)):
            return prefix
        name = re.sub(r"(?<=\S) ValueY$", "", column.name)
        return f"{prefix}.{name}" if prefix else name

    def _find_unit(self, name: str, column: Column, rows: RowIndexes) -> str:
        if self._layout.unit is None:
            cell_unit = "" if self._is_long else _find_cell_unit(column)
            return column.unit or extract_unit(name) or cell_unit
        units = self._label_columns[self._layout.unit.index]
        counts = np.bincount(select_rows(units.label_indexes, rows), minlength=len(units.labels))
        counts[units.labels.index("")] = 0
        return units.labels[counts.argmax()] if counts.any() else ""

    def _mask_bad_quality(self, column: Column, values: Floats) -> None:
        if quality := self._layout.quality.get(column.index):
            labels = self._label_columns[quality.index]
            is_validity_column = bool(VALIDITY_HEADER.fullmatch(quality.normalised_name.split()[-1]))
            is_good = np.array(
                classify_quality_labels(quality.name, labels.labels, is_validity_column, self._options.good_quality)
            )
            values[~is_good[labels.label_indexes]] = np.nan
            bad_labels = ", ".join(repr(label) for label in np.array(labels.labels)[~is_good][:6].tolist())
            if bad_labels and not self.has_validity_column:
                self._table.notes.append(
                    f"A reading is invalid where {quality.name!r} is {bad_labels} (--good-quality)."
                )


def _get_layout_separators(table: Table, layout: ColumnLayout, options: ReadOptions) -> dict[int, str]:
    time = layout.time
    columns = [column for column in (*layout.values, time.number, time.secondary_time, *time.parts.values()) if column]
    return get_decimal_separators(columns, table, options)


def _find_cell_unit(column: Column) -> str:
    units = find_cell_units(column.sample_cells)
    if len(units) > 1:
        raise SteadfuseError(f"column {column.name!r} mixes {' and '.join(units)}: export the numbers unformatted")
    return units[0] if units else ""


def _check_duplicate_times(name: str, conflict_count: int, kept_count: int) -> None:
    if conflict_count >= 10 and conflict_count > 0.6 * kept_count:
        raise SteadfuseError(
            f"{name!r} has {conflict_count + kept_count:,} readings at only {kept_count:,} times. "
            "If the rows are from several sensors, give --sensor-column; "
            "if the times are too coarse, give the seconds between rows with --interval"
        )
