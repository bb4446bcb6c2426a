"""Reads and writes a model's archive: a bounded sample of healthy data from every operating state, as first learned."""

import io
import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from steadfuse.recording import Signal
from steadfuse_cloud.fitting.training_data import TrainingData
from steadfuse_cloud.retraining.segments import Segment, compute_level_quantiles, select_diverse
from steadfuse_edge.fusion.regression_bank import standardise_frames
from steadfuse_edge.model import Model
from steadfuse_edge.model_directory import compute_checksum
from steadfuse_edge.preprocess.frames import LEVEL

MAX_ARCHIVE_SAMPLES = 2_000_000
MAX_ARCHIVE_TICKS = 60_000
MIN_ARCHIVE_TICKS = 5000  # This many ticks are kept regardless of the sample rate.
HOLDOUT_FRACTION = 0.2


def compute_archive_cost(segment: Segment) -> float:
    """Return the fraction of the initial archive's capacity that `segment` takes."""
    tick_count = len(segment.ticks)
    return min(
        max(segment.sample_count / MAX_ARCHIVE_SAMPLES, tick_count / MAX_ARCHIVE_TICKS), tick_count / MIN_ARCHIVE_TICKS
    )


def sample_initial_archive(data: TrainingData) -> list[Segment]:
    signals = dict(data.recording)
    period_us = data.period_us
    ticks = range(data.first_tick, data.first_tick + data.tick_count)
    if data.target and data.target.name not in signals:
        is_known = ~np.isnan(data.truth)
        values = data.target.mean + data.target.scale * data.truth[is_known]
        signals[data.target.name] = Signal(np.array(ticks)[is_known] * period_us, values)
    full_segment = Segment(signals, ticks)
    levels = standardise_frames(data.frames, data.tables.centre, data.tables.scale)[..., LEVEL]
    training_segment = full_segment.slice_ticks(0, data.holdout_start, period_us)
    holdout_segment = replace(
        full_segment.slice_ticks(data.holdout_start, data.tick_count, period_us), is_held_out=True
    )
    holdout_fraction = min(
        max(HOLDOUT_FRACTION, 1 - compute_archive_cost(training_segment)), compute_archive_cost(holdout_segment)
    )
    selected = []
    for part, fraction in ((training_segment, 1 - holdout_fraction), (holdout_segment, holdout_fraction)):
        blocks = part.split_blocks(period_us)
        level_quantiles = [
            compute_level_quantiles(levels[block.ticks.start - ticks.start :][: len(block.ticks)]) for block in blocks
        ]
        selected += [
            blocks[index]
            for index in select_diverse(
                np.array(level_quantiles), [compute_archive_cost(block) / (fraction + 1e-6) for block in blocks]
            )
        ]
    return selected


def attach_archive(model: Model, segments: Sequence[Segment]) -> Model:
    content = _serialise_segments(segments)
    description = model.description.model_copy(update={"archive_checksum": compute_checksum(content)})
    return replace(model, description=description, archive=content)


def _serialise_segments(segments: Sequence[Segment]) -> bytes:
    """Return a long-format Parquet table, sorted by sensor for compression.

    Its metadata maps the rows to `segments`.
    """
    names = list(dict.fromkeys(name for segment in segments for name in segment.signals))
    signals = [(name, segment.signals[name]) for name in names for segment in segments if name in segment.signals]
    sensor_indexes = np.repeat(
        [names.index(name) for name, _ in signals], [len(signal.time) for _, signal in signals]
    ).astype(np.int16)
    index = [
        segment.to_stored()
        | {
            "signals": {name: len(signal.time) for name, signal in segment.signals.items()},
            "ticks": [segment.ticks.start, segment.ticks.stop],
        }
        for segment in segments
    ]
    columns = {
        "time": pa.array(np.concatenate([signal.time for _, signal in signals]), pa.timestamp("us", "UTC")),
        "sensor": pa.DictionaryArray.from_arrays(sensor_indexes, names),
        "value": np.concatenate([signal.value for _, signal in signals]).astype(float),
    }
    pq.write_table(
        pa.table(columns, metadata={"excerpts": json.dumps(index)}),
        file := io.BytesIO(),
        compression="zstd",
        use_dictionary=["sensor", "value"],
        column_encoding={"time": "DELTA_BINARY_PACKED"},
    )
    return file.getvalue()


def read_archive_segments(model: Model) -> list[Segment]:
    table = pq.read_table(io.BytesIO(model.read_archive()), columns=["time", "value"], use_threads=False)
    index = json.loads(table.schema.metadata[b"excerpts"])
    time = table["time"].cast(pa.int64()).to_numpy()
    value = table["value"].to_numpy()
    row = 0
    for name in dict.fromkeys(name for entry in index for name in entry["signals"]):
        for signals in (entry["signals"] for entry in index if name in entry["signals"]):
            rows = slice(row, row + signals[name])
            signals[name] = Signal(time[rows], value[rows])
            row = rows.stop
    return [Segment.from_stored(entry | {"ticks": range(*entry["ticks"])}) for entry in index]
