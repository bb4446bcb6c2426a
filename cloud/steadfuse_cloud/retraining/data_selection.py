"""Selects the recent data that retraining may use."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from steadfuse.enums import Fault
from steadfuse.lineage import ExcludedInterval, SensorDrift
from steadfuse.recording import Bools, Ints, Signal
from steadfuse_cloud.retraining.concatenation import ProgressCallback, SegmentConcatenation
from steadfuse_cloud.retraining.drift import DriftEstimate, apply_linear_errors, estimate_drifts
from steadfuse_cloud.retraining.false_flag_review import find_false_flags
from steadfuse_cloud.retraining.screening import screen_segments
from steadfuse_cloud.retraining.segments import Segment, merge_adjacent
from steadfuse_edge.fusion.fault_category import BIAS_OR_GAIN_CODES, is_signal_fault
from steadfuse_edge.fusion.regression_bank import RegressionTables
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import LEVEL, MEAN
from steadfuse_edge.running_statistics import count_run_lengths, forward_fill

CORRECTION_BLOCK_TICKS = 125  # A drift's correction is constant for this long, so equal readings stay equal.
CONFIRMATION_TICKS = 100
MAX_MEAN_OFFSET = 0.2  # in standard deviations of a tick's mean


class SelectedData(NamedTuple):
    segments: list[Segment]
    exclusions: list[ExcludedInterval]
    drifts: list[SensorDrift]
    cleared_sensors: list[str]


def select_data(
    runs: Sequence[Segment], model: Model, reference_tables: RegressionTables, progress: ProgressCallback
) -> SelectedData:
    """Return `runs` without flagged samples and process anomalies, and with slow drifts corrected.

    In a new-normal interval, an offset is measured and corrected before the model's flags are used. If it were only
    excluded where the model detects it, it would be learned in the new states, where the model cannot.
    """
    segments, exclusions, _, cleared_sensors = _screen_data(runs, model, reference_tables, (), progress)
    drift_estimates = estimate_drifts(SegmentConcatenation(segments, model), reference_tables) if segments else {}
    if drift_estimates:
        segments = merge_adjacent(
            [
                apply_linear_errors(
                    block,
                    {
                        sensor: drift.interpolate_error(block.ticks.start).invert()
                        for sensor, drift in drift_estimates.items()
                    },
                    model,
                )
                for segment in segments
                for block in segment.split_blocks(model.description.period_us, CORRECTION_BLOCK_TICKS)
            ]
        )
    new_normal = [segment for segment in segments if segment.is_new_normal]
    if new_normal and drift_estimates:
        rescreened = _screen_data(new_normal, model, reference_tables, drift_estimates, lambda _: None)
        new_normal = rescreened.segments
        exclusions = exclusions + rescreened.exclusions
    segments = [_remove_mean_offsets(segment, model) for segment in segments if not segment.is_new_normal] + new_normal
    drifts = [build_sensor_drift(model, sensor, drift, is_accepted=False) for sensor, drift in drift_estimates.items()]
    return SelectedData(sorted(segments, key=lambda segment: segment.ticks.start), exclusions, drifts, cleared_sensors)


def _screen_data(
    segments: Sequence[Segment],
    model: Model,
    reference_tables: RegressionTables,
    drifted_sensors: Collection[int],
    progress: ProgressCallback,
) -> SelectedData:
    """Exclude flagged data.

    In a new-normal interval, a flag counts only while the other sensors are in their known range. A bias or gain also
    requires the sensor to be in `drifted_sensors`, since the model may be reacting to the declared change.
    """
    concatenation = SegmentConcatenation(segments, model)
    fault, is_anomalous, _ = concatenation.diagnose_segments(model, progress)
    is_out_of_range = concatenation.find_out_of_range(reference_tables)
    is_unfamiliar = (is_out_of_range.sum(axis=1, keepdims=True) > is_out_of_range) | is_anomalous[:, None]
    is_unconfirmed = np.isin(fault, BIAS_OR_GAIN_CODES) & ~np.isin(np.arange(fault.shape[1]), list(drifted_sensors))
    is_ignored = concatenation.is_new_normal[:, None] & is_signal_fault(fault) & (is_unfamiliar | is_unconfirmed)
    is_cleared = find_false_flags(concatenation, fault, reference_tables)
    latched_fault = _find_latched_faults(
        fault * ~is_cleared, ~is_unfamiliar & concatenation.is_present, concatenation.is_new_normal
    )
    fault = np.where(latched_fault > 0, latched_fault, fault * ~(is_cleared | is_ignored))
    screened, exclusions = screen_segments(concatenation, fault, is_anomalous & ~concatenation.is_new_normal)
    return SelectedData(
        screened, exclusions, [], list(compress(model.description.sensor_names, is_cleared.any(axis=0)))
    )


def _find_latched_faults(fault: Ints, is_familiar: Bools, is_new_normal: Bools) -> Ints:
    """Extend a bias or gain that was confirmed before a new-normal interval, until the sensor is confirmed healthy."""
    initial_counts = np.zeros(fault.shape[1], int)
    is_faulty = (
        count_run_lengths(np.isin(fault, BIAS_OR_GAIN_CODES) & is_familiar & ~is_new_normal[:, None], initial_counts)
        > CONFIRMATION_TICKS
    )
    is_healthy = count_run_lengths((fault == 0) & is_familiar, initial_counts) > CONFIRMATION_TICKS
    return (
        forward_fill((fault * is_faulty)[..., None], is_faulty | is_healthy, initial_counts[:, None])[..., 0]
        * is_new_normal[:, None]
    )


def select_new_normal_data(
    selection: SelectedData, provisional_model: Model, reference_tables: RegressionTables
) -> SelectedData:
    """Screen the new-normal intervals with `provisional_model`, which unlike the current model was fitted on them."""
    if not any(segment.is_new_normal for segment in selection.segments):
        return selection
    concatenation = SegmentConcatenation(selection.segments, provisional_model)
    fault = concatenation.diagnose_segments(provisional_model).fault
    # A plant at a higher load than ever before is also noisier.
    is_expected_noise = (fault == Fault.NOISE.code) & concatenation.find_out_of_range(reference_tables).any(
        axis=1, keepdims=True
    )
    is_counted = concatenation.is_new_normal[:, None] & is_signal_fault(fault) & ~is_expected_noise
    segments, exclusions = screen_segments(concatenation, fault * is_counted, np.zeros(concatenation.tick_count, bool))
    return selection._replace(segments=segments, exclusions=selection.exclusions + exclusions)


def build_sensor_drift(model: Model, sensor: int, drift: DriftEstimate, is_accepted: bool) -> SensorDrift:
    spec = model.description.sensors[sensor]
    scale = model.tables.scale[sensor, LEVEL]
    return SensorDrift(sensor=spec.name, unit=spec.unit, offset=drift.latest_offset * scale, accepted=is_accepted)


def _remove_mean_offsets(segment: Segment, model: Model) -> Segment:
    """Centre each vibration signal. Its mean is in no regression, but the network would learn an offset in it."""
    signals = dict(segment.signals)
    for sensor, centre, scale in zip(model.description.sensors, model.tables.centre, model.tables.scale, strict=True):
        time, value, _ = signals[sensor.name]
        if (
            sensor.is_oscillating
            and len(value)
            and abs(offset := value.mean() - centre[MEAN]) > MAX_MEAN_OFFSET * scale[MEAN]
        ):
            signals[sensor.name] = Signal(time, value - offset)
    return replace(segment, signals=signals)
