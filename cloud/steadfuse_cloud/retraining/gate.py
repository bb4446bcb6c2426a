"""Compares a candidate with the current model on held-out data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steadfuse.formatting import format_list
from steadfuse.lineage import GateCheck, GateDataset
from steadfuse.recording import Floats
from steadfuse.simulation.fault_scenarios import SINGLE_SCENARIOS, SignalMoments
from steadfuse_cloud.evaluation.scores import DetectionScores, DetectionSummary, compute_rms
from steadfuse_cloud.evaluation.trial_generator import TrialGenerator
from steadfuse_cloud.fitting.regression_bank import MIN_SIGMA
from steadfuse_cloud.retraining.concatenation import FIRST_TICK, SegmentConcatenation
from steadfuse_cloud.retraining.drift import LinearErrors, apply_linear_errors
from steadfuse_cloud.retraining.segments import Segment
from steadfuse_edge.fusion.fault_category import is_signal_fault
from steadfuse_edge.fusion.regression_bank import predict_targets
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import LEVEL

TRIALS_PER_KIND = 24
FALSE_TIME_MEASURE = "Healthy time flagged or upset"
# Each tolerance is the factor by which a measure may grow, and an offset on top of that.
ERROR_TOLERANCE = (1.1, 0.0)
SENSOR_ERROR_TOLERANCE = (1.25, 0.0)
FALSE_TIME_TOLERANCE = (1.1, 1.0)
MISS_TOLERANCE = (1.0, 5.0)
DELAY_TOLERANCE = (1.15, 2.0)


class GateMetrics(NamedTuple):
    """The scores of one model on one data set."""

    reconstruction_errors: Floats  # (sensor): RMS of the standardised residual
    estimate_error: float | None
    false_time_percent: float  # of the ticks; a flag or a process anomaly was active
    missed_percent: float  # of the injected faults
    delay_ticks: float  # the mean; a miss counts as the fault's whole length


class Gate:
    def __init__(
        self, model: Model, archive: Sequence[Segment], gate_segments: Sequence[Segment], linear_errors: LinearErrors
    ) -> None:
        """`model` is the current model. `linear_errors` convert the accepted sensors' readings to their new scale."""
        self.model = model
        self.accepted_errors = linear_errors
        holdout_segments = [segment for segment in archive if segment.is_held_out]
        datasets: dict[GateDataset, Sequence[Segment]] = {
            "recent": gate_segments,
            "earlier": [segment for segment in holdout_segments if segment.generation],
            "original": [segment for segment in holdout_segments if not segment.generation],
        }
        self.datasets = {name: segments for name, segments in datasets.items() if segments}
        # Faults keep their initial size, however much the plant's range has grown.
        initial_data = SegmentConcatenation([segment for segment in archive if not segment.generation], model)
        self.moments = {name: SignalMoments.from_signal(signal) for name, signal in initial_data.readings.items()}
        self.current_metrics = {
            name: self._measure_dataset(model, name, linear_errors if name == "recent" else {})
            for name in self.datasets
        }

    def run_checks(self, candidate: Model) -> tuple[GateCheck, ...]:
        metrics = {name: self._measure_dataset(candidate, name, self.accepted_errors) for name in self.datasets}
        return tuple(
            check
            for name in metrics
            for check in _compare_metrics(self.model, name, self.current_metrics[name], metrics[name])
        )

    def _measure_dataset(self, model: Model, dataset: GateDataset, linear_errors: LinearErrors) -> GateMetrics:
        return _compute_gate_metrics(
            model,
            SegmentConcatenation(
                [apply_linear_errors(segment, linear_errors, model) for segment in self.datasets[dataset]], model
            ),
            self.moments,
        )


def _compute_gate_metrics(
    model: Model, concatenation: SegmentConcatenation, moments: dict[str, SignalMoments]
) -> GateMetrics:
    """Score `model`. The seed is fixed, so that every model in every retraining run gets the same faults."""
    diagnosis = concatenation.diagnose_segments(model)
    target = model.description.target
    is_flagged = is_signal_fault(diagnosis.fault)
    errors = compute_reconstruction_errors(model, concatenation)
    estimate_error = None
    if target:
        estimate_error = compute_rms(diagnosis.estimate - target.mean - target.scale * concatenation.truth)
    trial_generator = TrialGenerator(
        model,
        concatenation.readings,
        range(FIRST_TICK, FIRST_TICK + concatenation.tick_count),
        np.random.default_rng(0),
    )
    trial_generator.moments = moments
    trials = [trial for kind in SINGLE_SCENARIOS for trial in trial_generator.create_trials(kind, TRIALS_PER_KIND)]
    fault = trial_generator.diagnose_frames(trial_generator.build_frames(trials, trial_generator.trial_ticks)).fault
    # A flag that is also raised without the fault is not a detection.
    is_flagged_without_fault = np.stack(
        [is_flagged[trial.first_tick - FIRST_TICK :][: trial_generator.trial_ticks] for trial in trials], axis=1
    )
    outcomes = DetectionScores(
        trials, model.description.sensor_names, concatenation.period_us, fault * ~is_flagged_without_fault
    ).outcomes
    fault_rows = [trial.get_fault_rows(trial.faults[0], concatenation.period_us) for trial in trials]
    delays = [
        end - start if outcome.delay_ticks is None else outcome.delay_ticks
        for outcome, (start, end) in zip(outcomes, fault_rows, strict=True)
    ]
    false_time_fraction = (is_flagged.any(axis=1) | diagnosis.is_anomalous)[concatenation.is_settled].mean()
    return GateMetrics(
        errors,
        estimate_error,
        100 * float(false_time_fraction),
        100 * (1 - DetectionSummary.from_outcomes(outcomes).detected_fraction),
        float(np.mean(delays)),
    )


def compute_reconstruction_errors(model: Model, concatenation: SegmentConcatenation) -> Floats:
    sensor_count = concatenation.level.shape[1]
    predicted = predict_targets(model.tables, concatenation.terms[:, None])[:, 0, :sensor_count, -1]
    has_predictors = concatenation.is_present[:, model.tables.predictors[:sensor_count]].all(axis=-1)
    return np.array(
        [compute_rms(column) for column in np.where(has_predictors, concatenation.level - predicted, np.nan).T], float
    )


def _compare_metrics(
    model: Model, dataset: GateDataset, current: GateMetrics, candidate: GateMetrics
) -> list[GateCheck]:
    # On the original data the first model's metrics also set the limits, so that small losses cannot accumulate. The
    # measures' names are stored as the keys of `first_model_metrics`, and must not change.
    initial_metrics = model.description.lineage.first_model_metrics if dataset == "original" else {}

    def create_check(
        measure: str, unit: str, current_value: float, candidate_value: float, tolerance: tuple[float, float]
    ) -> GateCheck:
        limit = tolerance[0] * min(current_value, initial_metrics.get(measure, current_value)) + tolerance[1]
        return GateCheck(
            measure=measure, data=dataset, unit=unit, current=current_value, candidate=candidate_value, limit=limit
        )

    sensors = model.description.sensors
    tables = model.tables
    checks = []
    errors = np.maximum([current.reconstruction_errors, candidate.reconstruction_errors], 1e-3)
    if len(
        compared_sensors := np.flatnonzero(tables.is_predictable[: len(sensors), -1] & ~np.isnan(errors).any(axis=0))
    ):
        current_value, candidate_value = 100 * np.exp(np.log(errors[:, compared_sensors]).mean(axis=1))
        checks.append(
            create_check("Error of the rebuilt readings", "%", current_value, candidate_value, ERROR_TOLERANCE)
        )
        worst_sensor = compared_sensors[(errors[1] / errors[0])[compared_sensors].argmax()]
        current_value, candidate_value = errors[:, worst_sensor] * tables.scale[worst_sensor, LEVEL]
        checks.append(
            create_check(
                f"Error of {sensors[worst_sensor].name}, rebuilt",
                sensors[worst_sensor].unit,
                current_value,
                candidate_value,
                SENSOR_ERROR_TOLERANCE,
            )
        )
    if (target := model.description.target) and current.estimate_error and candidate.estimate_error:
        current_value = current.estimate_error
        candidate_value = candidate.estimate_error
        # A sensor's estimate is so close to its healthy reading that a 10 % increase is insignificant.
        absolute_tolerance = MIN_SIGMA * target.scale * (target.name in model.description.sensor_names)
        checks.append(
            create_check(
                "Error of the estimate",
                target.unit,
                current_value,
                candidate_value,
                (ERROR_TOLERANCE[0], absolute_tolerance),
            )
        )
    return [
        *checks,
        create_check(
            FALSE_TIME_MEASURE, "%", current.false_time_percent, candidate.false_time_percent, FALSE_TIME_TOLERANCE
        ),
        create_check("Injected faults missed", "%", current.missed_percent, candidate.missed_percent, MISS_TOLERANCE),
        create_check("Delay of their flags", "ticks", current.delay_ticks, candidate.delay_ticks, DELAY_TOLERANCE),
    ]


def has_false_flags(checks: Sequence[GateCheck]) -> bool:
    """Return whether the candidate still flags healthy recent data, even if less than the current model does."""
    return any(
        check.candidate > FALSE_TIME_TOLERANCE[1]
        for check in checks
        if (check.measure, check.data) == (FALSE_TIME_MEASURE, "recent")
    )


def format_rejection_reason(checks: Sequence[GateCheck]) -> str | None:
    failures = [
        "{} ({} now, {} for the candidate, and at most {} allowed)".format(
            check.name[0].lower() + check.name[1:], *check.formatted_values
        )
        for check in checks
        if not check.has_passed
    ]
    return f"the candidate is worse than the current model in {format_list(failures)}" if failures else None
