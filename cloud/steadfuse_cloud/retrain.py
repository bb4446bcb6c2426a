"""Retrains a model on recent recordings, and returns a better model or the reason for rejecting it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from steadfuse.config.controller import ControllerConfig
from steadfuse.config.retraining import DEFAULT_TUNING_MINUTES
from steadfuse.errors import SteadfuseError
from steadfuse.formatting import format_duration
from steadfuse.lineage import GateCheck, Round
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.retraining.archive import attach_archive, read_archive_segments
from steadfuse_cloud.retraining.candidates import build_candidate, replace_tables
from steadfuse_cloud.retraining.concatenation import SegmentConcatenation
from steadfuse_cloud.retraining.data_selection import (
    SelectedData,
    build_sensor_drift,
    select_data,
    select_new_normal_data,
)
from steadfuse_cloud.retraining.data_split import extend_archive, split_segments
from steadfuse_cloud.retraining.drift import DriftEstimate, apply_linear_errors, estimate_drifts, shift_table_ranges
from steadfuse_cloud.retraining.gate import Gate, format_rejection_reason, has_false_flags
from steadfuse_cloud.retraining.recent import Recent, split_into_segments
from steadfuse_cloud.retraining.refit import refit_tables
from steadfuse_cloud.retraining.screening import merge_exclusions
from steadfuse_cloud.retraining.segments import Segment, count_ticks
from steadfuse_edge.model import Model

__all__ = ["MIN_RECENT_TICKS", "Recent", "RetrainingResult", "retrain"]

MIN_RECENT_TICKS = 1000  # Half of this has to remain after data selection.


class RetrainingResult(NamedTuple):
    model: Model | None  # None unless the candidate passed the gate
    round: Round


def retrain(
    model: Model,
    recent: Sequence[Recent],
    *,
    accept: Collection[str] = (),
    controller: ControllerConfig | None = None,
    minutes: float = DEFAULT_TUNING_MINUTES,
    seed: int = 0,
    progress: Callable[[float], None] = lambda _: None,
) -> RetrainingResult:
    """Adapt a model to recent recordings.

    A rejected candidate is a result, whose `round` gives the reason. Unusable data raises a `SteadfuseError`.

    Args:

    model: The current model, with its archive.
    recent: One recording for each asset.
    accept: Sensors whose changed readings are correct, such as one that was replaced.
    controller: A control loop. The cost of the estimate's error in that loop is added to the loss.
    minutes: The time limit for fine-tuning the network, which happens only if new tables are not enough.
    seed: The random seed for fine-tuning and calibration.
    progress: A callback that receives the completed fraction, from 0 to 1.
    """
    archive = read_archive_segments(model)
    assets = [split_into_segments(asset_data, model) for asset_data in recent]
    if (tick_count := sum(map(count_ticks, assets))) < MIN_RECENT_TICKS:
        raise SteadfuseError(
            f"the recent data covers {format_duration(_to_seconds(tick_count, model))}, and retraining needs "
            f"{format_duration(_to_seconds(MIN_RECENT_TICKS, model))}"
        )
    with threadpool_limits(1):
        reference_model = replace_tables(model, refit_tables(model, archive, is_mixture_refitted=False))
        # Until the final fit, an accepted sensor's change is undone, so that the other sensors are diagnosed as usual.
        accepted_drifts = _estimate_accepted_drifts(accept, assets, reference_model)
        linear_errors = {sensor: drift.interpolate_error(drift.ticks[-1]) for sensor, drift in accepted_drifts.items()}
        corrections = {sensor: line.invert() for sensor, line in linear_errors.items()}
        assets = [[apply_linear_errors(run, corrections, model) for run in runs] for runs in assets]
        selections = _select_asset_data(
            assets, archive, model, reference_model, lambda done: progress(0.05 + 0.15 * done)
        )
        report = _create_report(model, assets, selections, accepted_drifts)
        training_segments, gate_segments = split_segments(
            [asset_data.segments for asset_data in selections], archive, model
        )
        if report.used_seconds < _to_seconds(MIN_RECENT_TICKS / 2, model) or not gate_segments:
            return RetrainingResult(None, report.model_copy(update={"refusal": _describe_insufficient_data(report)}))

        shifted_model = replace(model, tables=shift_table_ranges(model.tables, linear_errors))
        data = refit_tables(
            shifted_model,
            [apply_linear_errors(segment, linear_errors, model) for segment in (*archive, *training_segments)],
        )
        gate = Gate(model, archive, gate_segments, linear_errors)
        candidate = build_candidate(model, data, 0, seed, controller, progress)
        report = _add_checks(report, gate.run_checks(candidate), is_tuned=False)
        progress(0.4)
        # New tables are usually enough, and an unchanged network cannot learn a fault.
        if minutes and (not report.has_passed or has_false_flags(report.checks)):
            tuned_candidate = build_candidate(
                model, data, 60 * minutes, seed, controller, lambda done: progress(0.4 + 0.45 * done)
            )
            tuned_report = _add_checks(report, gate.run_checks(tuned_candidate), is_tuned=True)
            candidate, report = (tuned_candidate, tuned_report) if tuned_report.has_passed else (candidate, report)
        if not report.has_passed:
            return RetrainingResult(None, report)
        description = candidate.description.model_copy(
            update={"lineage": model.description.lineage.derive_child(report)}
        )
        new_archive = [
            apply_linear_errors(segment, linear_errors, model)
            for segment in extend_archive(archive, training_segments, reference_model)
        ]
        return RetrainingResult(attach_archive(replace(candidate, description=description), new_archive), report)


def _add_checks(report: Round, checks: tuple[GateCheck, ...], is_tuned: bool) -> Round:
    return report.model_copy(update={"checks": checks, "tuned": is_tuned, "refusal": format_rejection_reason(checks)})


def _estimate_accepted_drifts(
    names: Collection[str], assets: list[list[Segment]], reference_model: Model
) -> dict[int, DriftEstimate]:
    if not names:
        return {}
    sensor_names = reference_model.description.sensor_names
    if unknown_names := set(names) - set(sensor_names):
        raise SteadfuseError(
            f"the model has no sensor {min(unknown_names)!r} to accept; it has {', '.join(sensor_names)}"
        )
    if len(assets) > 1:
        raise SteadfuseError("a sensor is accepted from the recording of one asset, since they all share the model")
    sensor_indexes = [sensor_names.index(name) for name in names]
    drifts = estimate_drifts(SegmentConcatenation(assets[0], reference_model), reference_model.tables, sensor_indexes)
    if unmeasured := set(sensor_indexes) - drifts.keys():
        raise SteadfuseError(
            f"no other sensors can measure how {sensor_names[min(unmeasured)]} has changed; "
            "mark the interval as normal instead"
        )
    return {sensor: drifts[sensor] for sensor in sensor_indexes}


def _select_asset_data(
    assets: list[list[Segment]],
    archive: list[Segment],
    model: Model,
    reference_model: Model,
    progress: Callable[[float], None],
) -> list[SelectedData]:
    selections: list[SelectedData] = []
    for runs in assets:
        selections.append(
            select_data(
                runs, model, reference_model.tables, lambda done: progress((len(selections) + done) / len(assets))
            )
        )
    if not any(segment.is_new_normal for selection in selections for segment in selection.segments):
        return selections
    training_segments, gate_segments = split_segments([selection.segments for selection in selections], archive, model)
    provisional_model = replace_tables(model, refit_tables(model, [*archive, *training_segments, *gate_segments]))
    return [select_new_normal_data(selection, provisional_model, reference_model.tables) for selection in selections]


def _create_report(
    model: Model, assets: list[list[Segment]], selections: list[SelectedData], accepted_drifts: dict[int, DriftEstimate]
) -> Round:
    runs = [run for asset_runs in assets for run in asset_runs]
    period_us = model.description.period_us
    drifts = [build_sensor_drift(model, sensor, drift, is_accepted=True) for sensor, drift in accepted_drifts.items()]
    return Round(
        parent=model.id,
        start=min(run.ticks[0] for run in runs) * period_us,
        end=max(run.ticks[-1] for run in runs) * period_us,
        seconds=_to_seconds(count_ticks(runs), model),
        used_seconds=_to_seconds(sum(count_ticks(selection.segments) for selection in selections), model),
        omissions=merge_exclusions([exclusion for selection in selections for exclusion in selection.exclusions]),
        acquitted=tuple(dict.fromkeys(name for asset_data in selections for name in asset_data.cleared_sensors)),
        drifts=(*drifts, *(drift for asset_data in selections for drift in asset_data.drifts)),
    )


def _describe_insufficient_data(report: Round) -> str:
    cause = f", since {report.omissions[0].summary}" if report.omissions else ""
    return (
        f"only {format_duration(report.used_seconds)} of {format_duration(report.seconds)} is fit to learn from{cause}"
    )


def _to_seconds(tick_count: float, model: Model) -> float:
    return tick_count * model.description.period_us / SECOND_US
