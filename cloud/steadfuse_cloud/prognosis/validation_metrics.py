"""Computes a prognosis model's metrics from its cross-validated predictions."""

from typing import NamedTuple

import numpy as np
from sklearn.metrics import confusion_matrix

from steadfuse.cycle_history import FleetHistories
from steadfuse.formatting import format_list
from steadfuse.recording import Floats, Ints
from steadfuse_cloud.prognosis.batch_generator import compute_remaining_cycles
from steadfuse_cloud.prognosis.train import CrossValidation
from steadfuse_edge.prognosis.cycle_windows import Windows
from steadfuse_edge.prognosis.model import PrognosisModel
from steadfuse_edge.prognosis.predictor import Predictor, to_life_cycles

AGE_GROUP_COUNT = 30


class LifeResults(NamedTuple):
    """True and predicted lives, in cycles."""

    units: Ints
    true_rul: Floats
    rul: Floats
    rul_low: Floats
    rul_high: Floats

    def select_range(self, min_rul: float, max_rul: float) -> "LifeResults":
        """Return the results whose true life is at least `min_rul` and below `max_rul`."""
        is_selected = (self.true_rul >= min_rul) & (self.true_rul < max_rul)
        return LifeResults(*(column[is_selected] for column in self))

    @property
    def rmse(self) -> float:
        return float(np.sqrt(np.mean((self.rul - self.true_rul) ** 2)))

    @property
    def overestimate_fraction(self) -> float:
        return float(np.mean(self.rul > self.true_rul))

    @property
    def coverage(self) -> float:
        # The tolerance allows for rounding: the true lives were divided by the cap and multiplied again.
        return float(np.mean((self.rul_low <= self.true_rul + 1e-9) & (self.true_rul - 1e-9 <= self.rul_high)))

    @property
    def mean_interval_width(self) -> float:
        return float(np.mean(self.rul_high - self.rul_low))


class ValidationMetrics(NamedTuple):
    life_results: LifeResults | None
    age_baseline_rmse: float | None  # of a prediction from the unit's age alone, within the cap of failure
    detection_rate: float | None  # the fraction of the faulty windows
    false_alarm_rate: float | None  # the fraction of the healthy windows
    confusion: Ints  # (true class, predicted class)
    importance: dict[str, float]  # each channel's mean absolute SHAP value, largest first
    warnings: list[str]

    @property
    def accuracy(self) -> float:
        return float(self.confusion.trace() / self.confusion.sum())


def compute_validation_metrics(
    model: PrognosisModel, cross_validation: CrossValidation, fleet: FleetHistories
) -> ValidationMetrics:
    description = model.description
    targets = cross_validation.targets
    heads = cross_validation.heads
    life_results = None
    age_baseline_rmse = None
    warnings = []
    if description.life_spec and description.interval:
        cap_cycles = description.life_spec.cap_cycles
        has_life = ~np.isnan(targets.life)
        labelled_fleet_interval = description.interval.model_copy(update={"width_factor": 1})
        predicted = to_life_cycles(heads.life[has_life], cap_cycles, labelled_fleet_interval)
        life_results = LifeResults(cross_validation.units[has_life], targets.life[has_life] * cap_cycles, *predicted)
        age_baseline_rmse = _compute_age_baseline_rmse(fleet, cap_cycles)
        if life_results.select_range(0, cap_cycles).rmse > 0.9 * age_baseline_rmse:
            warnings.append(
                "The readings predict the life little better than age alone. Check that the histories end in failure, "
                "and that --settings names the columns that set the operating point."
            )
    if description.shifted_columns:
        warnings.append(
            f"Left out, since they wear differently in the --adapt fleet: {format_list(description.shifted_columns)}."
        )
    if description.is_adapted:
        warnings.append("These figures are for the labelled fleet. The --adapt fleet has no labels to check against.")
    if description.interval and description.interval.width_factor > 1:
        warnings.append(description.interval.widening_warning)
    if not cross_validation.is_complete:
        warnings.append("Training was cut short by --minutes; more time may give a better model.")
    return ValidationMetrics(
        life_results=life_results,
        age_baseline_rmse=age_baseline_rmse,
        detection_rate=_compute_alarm_rate(heads.fault[targets.fault == 1]),
        false_alarm_rate=_compute_alarm_rate(heads.fault[targets.fault == 0]),
        confusion=_compute_confusion(targets.label, heads.classes, len(description.classes)),
        importance=_compute_importance(model, cross_validation.sample_windows),
        warnings=warnings,
    )


def _compute_alarm_rate(fault_probabilities: Floats) -> float | None:
    return float((fault_probabilities > 0.5).mean()) if fault_probabilities.size else None


def _compute_confusion(labels: Floats, class_probabilities: Floats, class_count: int) -> Ints:
    has_label = ~np.isnan(labels)
    if not has_label.any():
        return np.zeros((class_count, class_count), int)
    predicted_labels = class_probabilities[has_label].argmax(axis=1)
    return confusion_matrix(labels[has_label].astype(int), predicted_labels, labels=np.arange(class_count))


def _compute_age_baseline_rmse(fleet: FleetHistories, cap_cycles: float) -> float:
    """Return the RMSE, within `cap_cycles` of failure, of predicting each age group's mean remaining life."""
    ages = np.concatenate([history.cycles - history.cycles[0] for history in fleet.values()])
    lives = np.concatenate([compute_remaining_cycles(history, cap_cycles) for history in fleet.values()])
    has_life = ~np.isnan(lives)
    ages = ages[has_life]
    lives = lives[has_life].clip(max=cap_cycles)
    groups = np.quantile(ages, np.linspace(0, 1, AGE_GROUP_COUNT + 1)).searchsorted(ages)
    predicted_lives = np.bincount(groups, lives)[groups] / np.bincount(groups)[groups]
    return float(np.sqrt(np.mean((predicted_lives - lives)[lives < cap_cycles] ** 2)))


def _compute_importance(model: PrognosisModel, windows: Windows) -> dict[str, float]:
    predictor = Predictor(model)
    shap_values = [
        predictor.explain_window(windows.select_windows(slice(index, index + 1)))[1]
        for index in range(len(windows.readings))
    ]
    importance = np.abs(shap_values).mean(axis=0).tolist()
    return dict(sorted(zip(model.description.channels, importance, strict=True), key=lambda item: -item[1]))
