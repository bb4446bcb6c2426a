"""Splits a recent recording into segments of valid readings."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from steadfuse.errors import SteadfuseError
from steadfuse.recording import Recording, Signal
from steadfuse.timestamps import to_tick
from steadfuse_cloud.fitting.historian_resampling import detect_compression
from steadfuse_cloud.fitting.sensor_spec import resample_compressed
from steadfuse_cloud.fitting.training_data import MAX_TRAINING_TICKS, compute_max_pause_ticks, find_sampled_ticks
from steadfuse_cloud.retraining.segments import Segment
from steadfuse_edge.model import Model


class Recent(NamedTuple):
    """One asset's recent recording.

    Attributes:

    recording: The asset's signals.
    normal: The start and end, in µs, of each interval that an operator declares to be the new normal.
    """

    recording: Recording
    normal: Sequence[tuple[int, int]] = ()


def split_into_segments(recent: Recent, model: Model) -> list[Segment]:
    """Return the valid readings of `recent`, split at each long pause and at each end of a new-normal interval."""
    description = model.description
    period_us = model.description.period_us
    signals = _prepare_signals(recent.recording, model)
    sampled_ticks = find_sampled_ticks((signals[name] for name in description.sensor_names), period_us)
    run_ends = np.flatnonzero(np.diff(sampled_ticks) > compute_max_pause_ticks(description.sensors, period_us))
    starts = sampled_ticks[np.append(0, run_ends + 1)].tolist()
    stops = (sampled_ticks[np.append(run_ends, -1)] + 1).tolist()
    if (tick_count := sum(stops) - sum(starts)) > MAX_TRAINING_TICKS:
        raise SteadfuseError(
            f"the recording holds {tick_count:,} ticks; retraining takes at most {MAX_TRAINING_TICKS:,}"
        )
    normal_ranges = [range(to_tick(start, period_us), end // period_us + 1) for start, end in recent.normal]
    full_segment = Segment(signals, range(starts[0], stops[-1]), description.lineage.generation + 1)
    runs = []
    for start, stop in zip(starts, stops, strict=True):
        inner_edges = {
            edge
            for normal_range in normal_ranges
            for edge in (normal_range.start, normal_range.stop)
            if start < edge < stop
        }
        for first, end in pairwise([start, *sorted(inner_edges), stop]):
            run = full_segment.slice_ticks(first - starts[0], end - starts[0], period_us)
            runs.append(replace(run, is_new_normal=any(first in normal_range for normal_range in normal_ranges)))
    return runs


def _prepare_signals(recording: Recording, model: Model) -> Recording:
    """Return the model's sensors as they would send live, and its reference if `recording` has it."""
    description = model.description
    signals = {}
    for sensor in description.sensors:
        if sensor.name not in recording:
            raise SteadfuseError(f"the recording has no sensor {sensor.name!r}; it has {', '.join(recording)}")
        signals[sensor.name] = sensor.select_valid_samples(recording[sensor.name])._replace(unit="")
    if not any(len(signal.time) for signal in signals.values()):
        raise SteadfuseError("the recording has no valid reading")
    compressions = {
        name: compression for name, signal in signals.items() if (compression := detect_compression(signal))
    }
    stored = signals | {name: compression.stored_signal for name, compression in compressions.items()}
    signals |= {name: signal for name, signal, _ in resample_compressed(stored, compressions, description.period_us)}
    if description.target and description.target.name in recording.keys() - signals.keys():
        time, value, _ = recording[description.target.name]
        signals[description.target.name] = Signal(time[np.isfinite(value)], value[np.isfinite(value)])
    return signals
