"""Read files and tables into a recording."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from steadfuse.errors import SteadfuseError
from steadfuse.files.formats.format_detection import open_table
from steadfuse.files.formats.table import MAX_CELLS, ProgressCallback, Table, check_limit
from steadfuse.files.options import ReadOptions
from steadfuse.files.schema.column_roles import detect_layouts
from steadfuse.files.schema.column_types import describe_columns
from steadfuse.files.schema.header_detection import deduplicate_names
from steadfuse.files.signal_builder import SignalBuilder
from steadfuse.files.time.ordering import drop_duplicate_times
from steadfuse.files.time.range_filter import apply_time_range
from steadfuse.files.values.compact_storage import CompactRecording
from steadfuse.files.values.error_codes import mask_error_codes
from steadfuse.recording import Recording, Signal, get_time_range

DEFAULT_READ_OPTIONS = ReadOptions()


class FileContents(NamedTuple):
    """A file's recording, and how it was read."""

    recording: MutableMapping[str, Signal]
    format: str
    layout: str
    row_count: int
    notes: list[str]
    is_elapsed: bool  # The times count from the file's start, not from 1970.


def read_recording(
    sources: Any,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    progress: ProgressCallback = lambda fraction: None,
    on_note: Callable[[str], None] = lambda note: None,
) -> Recording:
    """Read `sources` into one recording, merged by sensor.

    Args:
        sources: A path, a pandas or Arrow table, or a sequence of them.
        options: The options that resolve what a source leaves ambiguous.
        progress: Called with the fraction that has been read, from 0 to 1.
        on_note: Called with a sentence for each assumption that was made.
    """
    if not isinstance(sources, Sequence) or isinstance(sources, str):
        sources = [sources]
    if not sources:
        raise SteadfuseError("no file was given")

    def report_progress(source_index: int, fraction: float) -> None:
        progress((source_index + fraction) / len(sources))

    merged: Recording = {}
    unfiltered_options = replace(options, since=None, until=None)
    for source_index, source in enumerate(sources):
        contents = read_file(source, unfiltered_options, partial(report_progress, source_index))
        for note in contents.notes:
            on_note(note if len(sources) == 1 else f"{_get_source_name(source)}: {note}")
        recording = _shift_after(merged, contents.recording) if contents.is_elapsed else contents.recording
        for name, signal in recording.items():
            merged[name] = _merge_signals(name, merged[name], signal) if name in merged else signal
    apply_time_range(merged, options)
    return merged


def read_file(
    source: Any,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    progress: ProgressCallback = lambda fraction: None,
    is_compact: bool = False,
) -> FileContents:
    """Read one `source`. If `is_compact`, the recording takes less memory and unpacks a signal on each access."""
    if options.interval is not None and not (
        math.isfinite(options.interval) and 1e-6 <= options.interval <= 366 * 86_400
    ):
        raise SteadfuseError(f"--interval must be between a microsecond and a year, not {options.interval:g} s")
    with open_source(source, options, progress) as table:
        return _read_table(table, options, CompactRecording if is_compact else dict)


@contextmanager
def open_source(source: Any, options: ReadOptions, progress: ProgressCallback) -> Iterator[Table]:
    """Open `source` as a table, and add its name to any error that is raised while the table is read."""
    name = _get_source_name(source)
    try:
        with open_table(source, options, progress) as table:
            yield table
    except (SteadfuseError, pa.ArrowException) as error:
        raise SteadfuseError(f"cannot read {name}: {error}") from error
    except OSError as error:
        raise SteadfuseError(f"cannot read {name}: {error.strerror or error}") from error


def _get_source_name(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the table"


def _read_table(
    table: Table, options: ReadOptions, create_recording: Callable[[], MutableMapping[str, Signal]]
) -> FileContents:
    first_batch = next(table.batches, None)
    if first_batch is None:
        raise SteadfuseError("the table has no rows of data")
    builders = [
        SignalBuilder(table, layout, options)
        for layout in detect_layouts(describe_columns(table, first_batch), options)
    ]
    row_count = 0
    for batch in chain([first_batch], table.batches):
        row_count += len(batch[0])
        check_limit(row_count * len(batch), MAX_CELLS, "or more cells")
        for builder in builders:
            builder.add_batch(batch)
    recording = create_recording()
    names = list[str]()
    for name, signal in chain.from_iterable(builder.build_signals() for builder in builders):
        names.append(name)
        unique_name = deduplicate_names(names)[-1] if name in recording or name in options.ignore else name
        if unique_name not in options.ignore:
            recording[unique_name] = signal
        del signal
    if not recording:
        raise SteadfuseError("the table holds no readings beside the time")
    names_to_scan = [] if any(builder.has_validity_column for builder in builders) else list(recording)
    notes = list(dict.fromkeys(table.notes + mask_error_codes(recording, names_to_scan, options)))
    apply_time_range(recording, options)
    layout = builders[0].describe_layout() if len(builders) == 1 else "a time column for each sensor"
    return FileContents(
        recording, table.format, layout, row_count, notes, all(builder.is_elapsed for builder in builders)
    )


def _shift_after(earlier: Recording, run: Mapping[str, Signal]) -> Mapping[str, Signal]:
    """Shift `run` to ten intervals after `earlier` if the two overlap. Both have elapsed times."""
    common_signals = {name: earlier[name] for name in run if name in earlier}
    if not common_signals:
        return run
    start_us, end_us = get_time_range(common_signals)
    run_start_us, run_end_us = get_time_range(run)
    if run_start_us > end_us or run_end_us < start_us:
        return run
    interval_us = max(
        int(np.median(np.diff(signal.time))) if len(signal.time) > 1 else 1 for signal in common_signals.values()
    )
    shift_us = (-(-(end_us - run_start_us) // interval_us) + 10) * interval_us
    return {name: signal._replace(time=signal.time + shift_us) for name, signal in run.items()}


def _merge_signals(name: str, earlier: Signal, later: Signal) -> Signal:
    if earlier.unit and later.unit and earlier.unit != later.unit:
        raise SteadfuseError(f"{name!r} is in {earlier.unit} in one file and in {later.unit} in another")
    time = np.concatenate([earlier.time, later.time])
    value = np.concatenate([earlier.value, later.value])
    order = np.argsort(time, kind="stable")
    time, value, _ = drop_duplicate_times(time[order], value[order])
    return Signal(time, value, earlier.unit or later.unit)
