"""Parse each row's time from the batches of a table."""

import re
from typing import NamedTuple, get_args

import numpy as np
import pyarrow as pa

from steadfuse.errors import SteadfuseError
from steadfuse.files.formats.arrow_arrays import GrowableArray, fill_nulls, is_text, to_bool_array, view_as_numpy
from steadfuse.files.formats.table import Table
from steadfuse.files.options import DateOrder, ReadOptions, TimeUnit
from steadfuse.files.schema.column_types import Column
from steadfuse.files.time.date_order import infer_date_order
from steadfuse.files.time.date_parsing import (
    DAY_US,
    HOUR_US,
    MAX_FILE_TIME_US,
    MIN_FILE_TIME_US,
    MINUTE_US,
    NO_TIME,
    ParsedTimestamps,
    parse_times_of_day,
    parse_timestamps,
    parse_utc_offset,
)
from steadfuse.files.time.time_columns import TimeColumns
from steadfuse.files.time.timezones import TimeZone, parse_timezone
from steadfuse.files.values.number_parsing import parse_cells
from steadfuse.recording import Bools, Floats, Ints
from steadfuse.timestamps import SECOND_US

_US_PER_UNIT = {
    "ns": 1e-3,
    "us": 1,
    "ms": 1000,
    "s": SECOND_US,
    "min": MINUTE_US,
    "h": HOUR_US,
    "days": DAY_US,
    "excel": DAY_US,
}
_UNIX_EPOCH_SERIAL_DAYS = 25_569  # Spreadsheets count days from 1899-12-30.
MAX_FOOTER_ROWS = 10
MAX_ELAPSED_US = 9 * 365 * DAY_US  # An earlier time is taken as elapsed time, not as time since 1970.


class RowTimes(NamedTuple):
    time_us: Ints
    is_readable: Bools | None  # None where every row is
    is_local: Bools | None  # the rows whose zone is `zone`; None where no row's is
    zone: TimeZone | None
    is_elapsed: bool  # The file gives no date, only elapsed time.


class RowTimeParser:
    def __init__(
        self, table: Table, columns: TimeColumns, decimal_separators: dict[int, str], options: ReadOptions
    ) -> None:
        self._decimal_separators = decimal_separators
        self._table = table
        self._columns = columns
        self._options = options
        self._zone = parse_timezone(options.timezone) if options.timezone is not None else self._find_header_timezone()
        self._times: dict[DateOrder | None, GrowableArray] = {None: GrowableArray(np.int64)}
        self._is_local = GrowableArray(np.bool_)
        self._secondary_time: Floats | None = None
        self._row_count = 0
        self._unreadable_count = 0
        self._unreadable_example = ""

    def add_batch(self, batch: list[pa.Array]) -> None:
        times, is_local = self._parse_batch(batch)
        if None not in times and self._options.date_order:
            times = {None: times[self._options.date_order]}
        if None not in times and None in self._times:
            earlier = self._times.pop(None).take_values()
            self._times = {order: GrowableArray(np.int64) for order in get_args(DateOrder)}
            for accumulator in self._times.values():
                accumulator.extend(earlier)
        for order, accumulator in self._times.items():
            accumulator.extend(times[order if order in times else None])
        self._is_local.extend(is_local)
        if self._columns.secondary_time and self._secondary_time is None:
            self._secondary_time = self._parse_numbers(self._columns.secondary_time, batch)
        self._record_unreadable_rows(
            np.logical_and.reduce([~_is_in_range(time_us) for time_us in times.values()]), batch
        )
        self._row_count += len(is_local)

    def build_row_times(self) -> RowTimes:
        notes = self._table.notes
        columns = self._columns
        times = {order: accumulator.take_values() for order, accumulator in self._times.items()}
        order = None
        if columns.timestamp and None not in times:
            candidates = {order: time_us for order, time_us in times.items() if order}
            order = infer_date_order(candidates, columns.timestamp.sample_cells[0], self._secondary_time, notes)
        time_us = times[order]
        is_local = self._is_local.take_values()
        is_readable = _is_in_range(time_us)
        is_footer_only = is_readable[: np.count_nonzero(is_readable)].all()
        if (
            self._unreadable_count > max(MAX_FOOTER_ROWS if is_footer_only else 2, self._row_count // 100)
            or not is_readable.any()
        ):
            option = (
                "--date-order" if self._options.date_order else "--time-unit" if columns.number else "--time-column"
            )
            raise SteadfuseError(
                f"{np.count_nonzero(~is_readable):,} rows have no readable time, "
                f"such as {self._unreadable_example!r}: check {option}"
            )
        if self._unreadable_count:
            notes.append(
                f"Rows with no readable time are skipped: {self._unreadable_count:,}, "
                f"such as {self._unreadable_example!r}."
            )
        is_local &= is_readable
        is_elapsed = not (columns.timestamp or columns.parts) and time_us[is_readable.argmax()] < MAX_ELAPSED_US
        if is_elapsed:
            is_local[:] = False
            notes.append("The file gives no date, so its times count from 1970-01-01.")
        elif is_local.any() and self._zone is None:
            notes.append("The times state no zone and are read as UTC (--timezone).")
        return RowTimes(
            time_us,
            None if is_readable.all() else is_readable,
            is_local if is_local.any() else None,
            self._zone,
            bool(is_elapsed),
        )

    def _find_header_timezone(self) -> TimeZone | None:
        header = " ".join(f"{column.name} {column.unit}" for column in self._columns.columns)
        match = re.search(r"(?i)(?<![a-z])(?:utc|gmt)(?![a-z]) ?(?:[+-][\d:]+)?", header)
        return parse_utc_offset(match[0]) if match else None

    def _parse_batch(self, batch: list[pa.Array]) -> ParsedTimestamps:
        columns = self._columns
        row_count = len(batch[0])
        if columns.timestamp:
            times, is_local = _read_timestamps(batch[columns.timestamp.index])
        else:
            times = {None: np.zeros(row_count, np.int64)}
            is_local = np.full(row_count, bool(columns.parts) or columns.unit == "excel")
        addends = []
        if columns.time_of_day:
            cells = batch[columns.time_of_day.index]
            since_midnight_us, has_no_zone = parse_times_of_day(cells.cast(pa.string()))
            addends.append(since_midnight_us)
            is_local = is_local & has_no_zone
        if columns.number:
            addends.append(self._parse_durations_us(columns.number, columns.unit, batch))
        if "year" in columns.parts:
            addends.append(
                _compute_midnights_us(
                    *(self._parse_numbers(columns.parts[part], batch) for part in ("year", "month", "day"))
                )
            )
        units: dict[str, TimeUnit] = {"hour": "h", "minute": "min", "second": "s"}
        addends += [
            self._parse_durations_us(columns.parts[part], units[part], batch) for part in units if part in columns.parts
        ]
        for addend in addends:
            times = {order: np.maximum(time_us + addend, NO_TIME) for order, time_us in times.items()}
        return ParsedTimestamps(times, is_local)

    def _parse_numbers(self, column: Column, batch: list[pa.Array]) -> Floats:
        return parse_cells(batch[column.index], self._decimal_separators.get(column.index, "."))[0]

    def _parse_durations_us(self, column: Column, unit: TimeUnit, batch: list[pa.Array]) -> Ints:
        cells = batch[column.index]
        if pa.types.is_duration(cells.type):
            return fill_nulls(cells.cast(pa.duration("us"), safe=False), np.int64, NO_TIME)
        numbers = self._parse_numbers(column, batch) - (_UNIX_EPOCH_SERIAL_DAYS if unit == "excel" else 0)
        resolution_us = 1000 if unit in ("excel", "days") else 1  # A float number of days lacks µs precision.
        time_us = np.rint(numbers * (_US_PER_UNIT[unit] / resolution_us)) * resolution_us
        return np.where(np.abs(time_us) < MAX_FILE_TIME_US, time_us, NO_TIME).astype(np.int64)

    def _record_unreadable_rows(self, is_unreadable: Bools, batch: list[pa.Array]) -> None:
        """Count the rows in `is_unreadable`, except blank rows, totals and repeated headers, which need no time."""
        if not is_unreadable.any():
            return
        times = batch[self._columns.columns[0].index].filter(is_unreadable).cast(pa.string()).to_pylist()
        names = self._table.names
        for row, text in zip(np.flatnonzero(is_unreadable), times, strict=True):
            if not text or text.isspace():
                continue
            if text[0] != "#" and any(map(str.isdigit, text)) and text not in names:
                self._unreadable_count += 1
            elif text.strip() in names:
                cells = [str(column[int(row)].as_py() or "").strip() for column in batch]
                if any(cell and not name.startswith(cell) for cell, name in zip(cells[1:], names[1:], strict=True)):
                    raise SteadfuseError(
                        f"a header with other columns follows {self._row_count + row:,} rows: split the file there"
                    )
                continue
            elif self._unreadable_example:
                continue
            if self._unreadable_count <= 1:
                self._unreadable_example = text


def _is_in_range(time_us: Ints) -> Bools:
    return (time_us > MIN_FILE_TIME_US) & (time_us < MAX_FILE_TIME_US)


def _read_timestamps(cells: pa.Array) -> ParsedTimestamps:
    if is_text(cells) or not pa.types.is_temporal(cells.type):
        return parse_timestamps(cells.cast(pa.string()))
    zone = getattr(cells.type, "tz", None)
    time_us = view_as_numpy(cells.cast(pa.timestamp("us", zone), safe=False), np.int64)
    if cells.null_count:
        time_us = np.where(to_bool_array(cells.is_null()), NO_TIME, time_us)
    return ParsedTimestamps({None: time_us}, np.full(len(cells), zone is None))


def _compute_midnights_us(year: Floats, month: Floats, day: Floats) -> Ints:
    is_valid = (year > 1900) & (year < 2200) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)
    months = np.where(is_valid, (year - 1970) * 12 + month - 1, 0).astype(np.int64).astype("datetime64[M]")
    dates = months.astype("datetime64[D]") + np.where(is_valid, day - 1, 0).astype(np.int64)
    return np.where(is_valid & (dates.astype("datetime64[M]") == months), dates.astype(np.int64) * DAY_US, NO_TIME)
