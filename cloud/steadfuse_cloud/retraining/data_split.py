"""Splits the selected segments into training and gate data, and chooses those that join the archive."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from steadfuse_cloud.retraining.archive import compute_archive_cost
from steadfuse_cloud.retraining.concatenation import SegmentConcatenation
from steadfuse_cloud.retraining.gate import compute_reconstruction_errors
from steadfuse_cloud.retraining.screening import MIN_SEGMENT_TICKS
from steadfuse_cloud.retraining.segments import (
    BLOCK_TICKS,
    Segment,
    compute_level_quantiles,
    count_ticks,
    select_diverse,
)
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import LEVEL

GATE_ARCHIVE_FRACTION = 0.5  # of an archive's capacity
MIN_NOVEL_FRACTION = 0.05  # of a segment's ticks that lie outside every range learned so far
MIN_NOVEL_ERROR_RATIO = 1.5  # relative to the sensor's usual sigma


class DataSplit(NamedTuple):
    training_segments: list[Segment]
    gate_segments: list[Segment]


def split_segments(assets: Sequence[Sequence[Segment]], archive: Sequence[Segment], model: Model) -> DataSplit:
    """Give the gate one block in five. The training segments are limited to the length of `archive`."""
    training_segments = list[Segment]()
    gate_segments = list[Segment]()
    for is_new_normal in (False, True):
        matching = [segment for segments in assets for segment in segments if segment.is_new_normal == is_new_normal]
        matching = [segment for segment in matching if len(segment.ticks) >= MIN_SEGMENT_TICKS]
        block_ticks = int(np.clip(count_ticks(matching) // 5, 100, BLOCK_TICKS))
        for block_index, block in enumerate(
            part for segment in matching for part in segment.split_blocks(model.description.period_us, block_ticks)
        ):
            (gate_segments if block_index % 5 == 2 else training_segments).append(
                replace(block, is_held_out=block_index % 5 == 4)
            )
    max_ticks = count_ticks(archive)
    return DataSplit(
        _select_within_budget(training_segments, [len(block.ticks) / max_ticks for block in training_segments], model),
        _select_within_budget(
            gate_segments, [compute_archive_cost(block) / GATE_ARCHIVE_FRACTION for block in gate_segments], model
        ),
    )


def extend_archive(archive: Sequence[Segment], recent: Sequence[Segment], reference_model: Model) -> list[Segment]:
    """Return `archive` with the `recent` segments that show new states. Its initial segments are never replaced."""
    initial = [segment for segment in archive if segment.generation == 0]
    added = [segment for segment in archive if segment.generation] + [
        segment for segment in recent if _is_novel(segment, reference_model)
    ]
    return initial + _select_within_budget(added, [compute_archive_cost(segment) for segment in added], reference_model)


def _is_novel(segment: Segment, reference_model: Model) -> bool:
    concatenation = SegmentConcatenation([segment], reference_model)
    tables = reference_model.tables
    outside_fractions = concatenation.find_out_of_range(tables).mean(axis=0)
    is_poorly_predicted = (
        compute_reconstruction_errors(reference_model, concatenation)
        > MIN_NOVEL_ERROR_RATIO * tables.sigma[: len(outside_fractions), -1]
    )
    return bool(outside_fractions.max() > MIN_NOVEL_FRACTION or (segment.is_new_normal and is_poorly_predicted.any()))


def _select_within_budget(segments: list[Segment], costs: list[float], model: Model) -> list[Segment]:
    if sum(costs) <= 1:
        return segments
    level_quantiles = [
        compute_level_quantiles(SegmentConcatenation([segment], model).terms[..., LEVEL]) for segment in segments
    ]
    return [segments[index] for index in select_diverse(np.array(level_quantiles), costs)]
