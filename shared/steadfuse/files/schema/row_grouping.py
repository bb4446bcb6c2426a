"""Group the rows of a long table by sensor, device or location."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from steadfuse.files.formats.arrow_arrays import GrowableArray
from steadfuse.files.formats.table import MAX_SERIES, check_limit
from steadfuse.files.time.ordering import RowIndexes
from steadfuse.files.time.row_times import RowTimes
from steadfuse.files.values.label_column import LabelColumn
from steadfuse.recording import Ints

_WINCC_MARKER_PATTERN = re.compile(r"\$RT_\w+\$")  # WinCC logs its runtime state as a tag.
_CHUNK_ROW_COUNT = 2**18  # A chunk is sorted within the CPU cache, with little memory.
_MAX_SAMPLE_ROWS = 5_000_000


class RowGroup(NamedTuple):
    key: tuple[str, ...]
    rows: RowIndexes


def group_rows(keys: list[LabelColumn], times: RowTimes) -> list[RowGroup]:
    """Return the rows with a readable time for each combination of `keys`, in order of first appearance."""
    if not keys:
        return [RowGroup((), None if times.is_readable is None else np.flatnonzero(times.is_readable))]
    codes = _combine_keys(keys)
    rows_by_code: defaultdict[int, GrowableArray] = defaultdict(lambda: GrowableArray(np.int32))
    for start in range(0, len(codes), _CHUNK_ROW_COUNT):
        rows = start + np.argsort(codes[start : start + _CHUNK_ROW_COUNT], kind="stable")
        if times.is_readable is not None:
            rows = rows[times.is_readable[rows]]
        for chunk in np.split(rows, np.flatnonzero(np.diff(codes[rows])) + 1) if len(rows) else ():
            rows_by_code[codes[chunk[0]]].extend(chunk)
    row_indices_by_group = sorted((rows.take_values() for rows in rows_by_code.values()), key=lambda rows: rows[0])
    labels = [key.labels for key in keys]
    groups = [
        RowGroup(tuple(texts[key.label_indexes[rows[0]]] for key, texts in zip(keys, labels, strict=True)), rows)
        for rows in row_indices_by_group
    ]
    return [group for group in groups if not any(map(_WINCC_MARKER_PATTERN.fullmatch, group.key))]


def find_required_keys(
    keys: list[LabelColumn], candidates: list[LabelColumn], time_us: Ints, has_single_value_column: bool
) -> list[LabelColumn]:
    """Return the `candidates` that are needed beside `keys` to distinguish rows, whatever their headers say."""
    required: list[LabelColumn] = []
    for candidate in candidates:
        if candidate.has_overflowed or not 2 < len(candidate.labels) <= len(time_us) // 2 + 1:
            continue
        repeat_count = _count_repeated_times([*keys, *required], time_us)
        reduces_repeats = (
            10 * repeat_count > min(len(time_us), _MAX_SAMPLE_ROWS)
            and 4 * _count_repeated_times([*keys, *required, candidate], time_us) < 3 * repeat_count
        )
        if reduces_repeats or (
            has_single_value_column and not keys and not required and _is_interleaved(candidate.label_indexes, time_us)
        ):
            required.append(candidate)
    return required


def _is_interleaved(labels: Ints, time_us: Ints) -> bool:
    """Return whether `labels` name sensors: they alternate, or `time_us` restarts at each change of label.

    A state of the plant does neither: it persists, and time continues through its changes.
    """
    is_label_change = labels[1:] != labels[:-1]
    is_time_reversal = (np.diff(time_us) < 0) == (time_us[-1] >= time_us[0])
    return bool(
        is_label_change.mean() > 0.4
        or (is_label_change.any() and is_time_reversal[is_label_change].all() and is_time_reversal.mean() < 0.5)
    )


def _count_repeated_times(keys: list[LabelColumn], time_us: Ints) -> int:
    sample = (
        slice(None)
        if len(time_us) <= _MAX_SAMPLE_ROWS
        else time_us <= np.partition(time_us, _MAX_SAMPLE_ROWS)[_MAX_SAMPLE_ROWS]
    )
    codes = _combine_keys(keys)[sample] if keys else np.zeros(len(time_us), np.uint8)[sample]
    time_us = time_us[sample]
    order = np.lexsort((time_us, codes))
    return int(np.count_nonzero((np.diff(time_us[order]) == 0) & (np.diff(codes[order]) == 0)))


def _combine_keys(keys: list[LabelColumn]) -> Ints:
    codes = keys[0].label_indexes
    for key in keys[1:]:
        pairs = codes.astype(np.int32) * len(key.labels) + key.label_indexes
        distinct_pairs = np.unique(pairs)
        check_limit(len(distinct_pairs), MAX_SERIES, "series")
        codes = np.searchsorted(distinct_pairs, pairs).astype(np.uint16)
    return codes
