"""Removes flagged samples and process anomalies from recent data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.ndimage import maximum_filter1d

from steadfuse.enums import Fault
from steadfuse.lineage import ExcludedInterval
from steadfuse.recording import Bools, Ints, Signal
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.fitting.training_data import SETTLING_TICKS
from steadfuse_cloud.retraining.concatenation import SegmentConcatenation
from steadfuse_cloud.retraining.segments import Segment
from steadfuse_edge.fusion.fault_category import BIAS_OR_GAIN_CODES, is_signal_fault
from steadfuse_edge.monitor.fault_episodes import find_dominant_fault, find_intervals

# This many ticks before a flag are excluded with it. A bias or a gain has been growing for longer by then.
PRE_FLAG_TICKS = 16
SLOW_FAULT_PRE_FLAG_TICKS = 100
MIN_SEGMENT_TICKS = SETTLING_TICKS + 20


def screen_segments(
    concatenation: SegmentConcatenation, fault: Ints, is_anomalous: Bools
) -> tuple[list[Segment], list[ExcludedInterval]]:
    """Return the segments without flagged samples and without ticks that are anomalous or have no complete regression.

    The excluded intervals are returned too.
    """
    is_flagged = _extend_backwards(is_signal_fault(fault), PRE_FLAG_TICKS)
    is_flagged |= _extend_backwards(np.isin(fault, BIAS_OR_GAIN_CODES), SLOW_FAULT_PRE_FLAG_TICKS)
    # A short dropout is harmless, and is part of the sensor's normal sampling.
    is_missing = np.zeros_like(is_flagged)
    for sensor, column in enumerate((fault >= Fault.DROPOUT.code).T):
        for first, last in find_intervals(column):
            is_missing[first : last + 1, sensor] = last - first > MIN_SEGMENT_TICKS
    is_excluded = is_flagged | is_missing
    is_complete = ~is_excluded & ~is_excluded[:, concatenation.tables.predictors[: is_excluded.shape[1]]].any(axis=-1)
    is_usable = is_complete.any(axis=1) & ~_extend_backwards(is_anomalous, PRE_FLAG_TICKS)
    segments = []
    for run in concatenation.runs:
        for first, last in find_intervals(is_usable[run]):
            if last - first >= MIN_SEGMENT_TICKS:
                segments += _extract_segments(concatenation, run.start + first, run.start + last + 1, is_flagged)
    return segments, _describe_exclusions(concatenation, np.where(is_excluded, fault, 0), is_anomalous)


def _extend_backwards(is_active: Bools, tick_count: int) -> Bools:
    return maximum_filter1d(is_active, tick_count + 1, axis=0, mode="constant", origin=-(tick_count // 2))


def _extract_segments(concatenation: SegmentConcatenation, start: int, stop: int, is_flagged: Bools) -> list[Segment]:
    """Return the parts of the segments between the rows `start` and `stop`, without the flagged samples."""
    extracted = []
    period_us = concatenation.period_us
    for segment, rows in zip(concatenation.segments, concatenation.segment_rows, strict=True):
        if rows.start < stop and start < rows.stop:
            part = segment.slice_ticks(max(start - rows.start, 0), stop - rows.start, period_us)
            signals = dict(part.signals)
            for name, column in zip(concatenation.readings, is_flagged[rows].T, strict=True):
                time, value, _ = signals[name]
                is_healthy = ~column[-(-time // period_us) - segment.ticks.start]
                signals[name] = signals[name] if is_healthy.all() else Signal(time[is_healthy], value[is_healthy])
            extracted.append(replace(part, signals=signals))
    return extracted


def _describe_exclusions(
    concatenation: SegmentConcatenation, fault: Ints, is_anomalous: Bools
) -> list[ExcludedInterval]:
    exclusions = []
    for sensor, codes in [(None, is_anomalous), *zip(concatenation.readings, fault.T, strict=True)]:
        if (is_active := (codes > 0) & concatenation.is_in_segment).any():
            longest = max(find_intervals(is_active, MIN_SEGMENT_TICKS), key=lambda rows: rows[1] - rows[0])
            start_us, end_us = (int(concatenation.source_ticks[row]) * concatenation.period_us for row in longest)
            cause = "upset" if sensor is None else find_dominant_fault(codes[is_active])
            duration_s = is_active.sum() * concatenation.period_us / SECOND_US
            is_ongoing = bool(is_active[-len(is_active) // 10 :].any())
            exclusions.append(
                ExcludedInterval(
                    cause=cause, sensor=sensor, seconds=duration_s, start=start_us, end=end_us, lasts=is_ongoing
                )
            )
    return exclusions


def merge_exclusions(exclusions: Sequence[ExcludedInterval]) -> tuple[ExcludedInterval, ...]:
    """Return one exclusion for each sensor and cause, the longest first."""
    groups: dict[tuple[str | None, str], list[ExcludedInterval]] = {}
    for exclusion in exclusions:
        groups.setdefault((exclusion.sensor, exclusion.cause), []).append(exclusion)
    totals = [
        max(group, key=lambda member: member.end - member.start).model_copy(
            update={"seconds": sum(member.seconds for member in group), "lasts": any(member.lasts for member in group)}
        )
        for group in groups.values()
    ]
    return tuple(sorted(totals, key=lambda exclusion: -exclusion.seconds))
