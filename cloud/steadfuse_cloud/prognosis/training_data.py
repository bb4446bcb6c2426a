"""Validates a fleet for training, and builds its window builder, datasets and folds."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from steadfuse.cycle_history import CycleHistory, FleetHistories
from steadfuse.errors import SteadfuseError
from steadfuse.formatting import format_count, format_list, round_significant
from steadfuse.recording import Floats, Ints
from steadfuse_cloud.prognosis.batch_generator import (
    AugmentationSettings,
    CycleDataset,
    VibrationDataset,
    WindowDataset,
    compute_remaining_cycles,
    encode_class_labels,
)
from steadfuse_cloud.prognosis.condition_scaling import equalise_condition_gains
from steadfuse_cloud.prognosis.degradation_filter import fit_degradation_model
from steadfuse_cloud.prognosis.domain_shift import measure_domain_shift
from steadfuse_cloud.prognosis.operating_conditions import fit_conditions
from steadfuse_edge.prognosis.cycle_windows import Windows
from steadfuse_edge.prognosis.spectrograms import MIN_WINDOW_SAMPLES, compute_spectrograms
from steadfuse_edge.prognosis.window_builders import (
    BandStatistics,
    CycleWindowBuilder,
    LifeWindowSpec,
    VibrationWindowBuilder,
    VibrationWindowSpec,
    WindowBuilder,
)

MIN_FAILURES = 10  # histories that end in failure
MIN_HISTORY_ROWS = 10  # in the median history
MIN_CLASS_WINDOWS = 10
MAX_CHANNELS = 100
MAX_CLASSES = 50
WINDOW_STEP_COUNT = 12
# The next three are lengths, relative to the cap or to the median life if that is shorter.
WINDOW_FRACTION = 2.2
BASELINE_FRACTION = 0.24
HORIZON_FRACTION = 0.24
STEP_GROWTH_RATIO = 20  # the length of the oldest step relative to the newest
HEALTHY_CLASS_NAMES = ("normal", "healthy", "ok", "good", "baseline")


class PrognosisTrainingData(NamedTuple):
    window_builder: WindowBuilder
    settings: tuple[str, ...]
    constant_columns: tuple[str, ...]
    shifted_columns: tuple[str, ...]
    classes: tuple[str, ...]
    dataset: WindowDataset
    adaptation_dataset: WindowDataset | None  # the fleet to adapt to
    folds: Ints  # for each window, the member whose training excludes it
    novel_fraction: float = 0  # the fraction of the target fleet's wear that the labelled fleet never showed


def prepare_life_data(
    fleet: FleetHistories,
    target_fleet: FleetHistories,
    settings: tuple[str, ...],
    cap_cycles: float | None,
    horizon_cycles: float | None,
    member_count: int,
    augmentation: AugmentationSettings,
    rng: np.random.Generator,
) -> PrognosisTrainingData:
    """Prepare the labelled `fleet` for a life model. `target_fleet` is the fleet to adapt to, and may be empty."""
    histories = list(fleet.values())
    target_histories = list(target_fleet.values())
    all_histories = histories + target_histories
    spec = _derive_window_spec(histories, cap_cycles, horizon_cycles)
    channels, constant_columns = _select_channels(histories, target_histories, settings)
    is_young = np.concatenate(
        [history.cycles - history.cycles[0] < 1.5 * spec.baseline_cycles for history in all_histories]
    )
    setting_rows = _stack_columns(all_histories, settings)
    if not (is_young & ~np.isnan(setting_rows).any(axis=1)).any():
        raise SteadfuseError(f"no unit's first cycles have all of the settings {format_list(settings)}")
    classes = _collect_classes(histories)

    def build_datasets(names: tuple[str, ...]) -> tuple[CycleWindowBuilder, CycleDataset, CycleDataset | None, Floats]:
        readings = _stack_columns(all_histories, names)
        conditions = fit_conditions(setting_rows, readings, is_young, is_discrete_split=bool(target_histories))
        builder = CycleWindowBuilder(spec, settings, names, conditions)
        adaptation_dataset = None
        gains = np.ones(len(names))
        if target_histories:
            builder, gains = equalise_condition_gains(builder, histories, target_histories)
            adaptation_dataset = CycleDataset(builder, target_histories, (), augmentation)
        return builder, CycleDataset(builder, histories, classes, augmentation), adaptation_dataset, gains

    window_builder, dataset, adaptation_dataset, gains = build_datasets(channels)
    shifted_columns: tuple[str, ...] = ()
    novel_fraction = 0.0
    if adaptation_dataset:
        is_shifted, novel_fraction = measure_domain_shift(dataset, adaptation_dataset, gains)
        shifted_columns = tuple(compress(channels, is_shifted))
    if shifted_columns:
        remaining_channels = tuple(name for name in channels if name not in shifted_columns)
        window_builder, dataset, adaptation_dataset, _ = build_datasets(remaining_channels)
    # The fit includes the target fleet, so that its wear is not mistaken for sensor faults either.
    degradation_model = fit_degradation_model(
        [window_builder.compute_residuals(history)[1:] for history in all_histories]
    )
    # Failed units are assigned first, so that every fold has some.
    unit_folds = np.argsort([rng.random() - _has_failed(history) for history in histories]).argsort() % member_count
    return PrognosisTrainingData(
        window_builder=replace(window_builder, degradation_model=degradation_model),
        settings=settings,
        constant_columns=constant_columns,
        shifted_columns=shifted_columns,
        classes=classes,
        dataset=dataset,
        adaptation_dataset=adaptation_dataset,
        folds=unit_folds[dataset.units],
        novel_fraction=novel_fraction,
    )


def prepare_vibration_data(
    fleet: FleetHistories,
    target_fleet: FleetHistories,
    window_samples: int,
    healthy_class: str | None,
    member_count: int,
) -> PrognosisTrainingData:
    """Prepare the labelled `fleet` for a vibration model. `target_fleet` is the fleet to adapt to, and may be empty."""
    histories = list(fleet.values())
    target_histories = list(target_fleet.values())
    classes = _collect_classes(histories)
    if not classes:
        raise SteadfuseError("windows need a `class` column that names at least two classes")
    if window_samples < MIN_WINDOW_SAMPLES:
        raise SteadfuseError(f"--window must be at least {MIN_WINDOW_SAMPLES} samples")
    if healthy_class is not None and healthy_class not in classes:
        raise SteadfuseError(f"--healthy {healthy_class!r} is not among the classes: {format_list(classes)}")
    healthy_class = healthy_class or next((name for name in classes if name.casefold() in HEALTHY_CLASS_NAMES), None)
    channels, constant_columns = _select_channels(histories, target_histories, ())
    rates_hz = [history.sample_rate_hz for history in histories + target_histories if history.sample_rate_hz]
    spec = VibrationWindowSpec(window_samples=window_samples, sample_rate_hz=min(rates_hz, default=None))
    unit_labels = []
    unit_powers = []
    for history in histories:
        rows, power = compute_spectrograms(
            history.to_matrix(channels), spec.window_samples, spec.sample_rate_hz, history.sample_rate_hz
        )
        unit_labels.append(encode_class_labels(history, rows, classes))
        unit_powers.append(power)
    labels = np.concatenate(unit_labels)
    folds = np.zeros(len(labels), int)
    for label, name in enumerate(classes):
        if (window_count := int(np.sum(labels == label))) < MIN_CLASS_WINDOWS:
            raise SteadfuseError(
                f"class {name!r} has {format_count(window_count, 'window')} of {window_samples:,} samples without a "
                f"gap, and each class needs {MIN_CLASS_WINDOWS}: record more, or give a shorter --window"
            )
        # Adjacent windows are correlated, so each fold is one contiguous interval of each class.
        folds[labels == label] = np.arange(window_count) * member_count // window_count
    healthy_label = None if healthy_class is None else classes.index(healthy_class)
    band_statistics = _compute_band_statistics(np.concatenate(unit_powers), labels, healthy_label)
    window_builder = VibrationWindowBuilder(spec, channels, band_statistics)
    dataset = VibrationDataset(*_build_fleet_windows(window_builder, histories), labels, healthy_label)
    adaptation_dataset = None
    if target_histories:
        windows, units = _build_fleet_windows(window_builder, target_histories)
        if not len(units):
            raise SteadfuseError(f"the --adapt file has no window of {window_samples:,} samples without a gap")
        adaptation_dataset = VibrationDataset(windows, units, np.full(len(units), np.nan), None)
    return PrognosisTrainingData(window_builder, (), constant_columns, (), classes, dataset, adaptation_dataset, folds)


def _compute_band_statistics(log_power: Floats, labels: Floats, healthy_label: int | None) -> BandStatistics:
    centres = log_power.mean(axis=(0, 2))[:, None]
    scales = log_power.std(axis=(0, 2))[:, None].clip(min=0.5)
    healthy_mean = centres if healthy_label is None else log_power[labels == healthy_label].mean(axis=(0, 2))[:, None]
    return BandStatistics(centres, scales, (healthy_mean - centres) / scales)


def _build_fleet_windows(window_builder: WindowBuilder, histories: Sequence[CycleHistory]) -> tuple[Windows, Ints]:
    """Return the windows of all `histories`, and each window's unit."""
    unit_rows, unit_windows, _ = zip(*map(window_builder.build_windows, histories), strict=True)
    units = np.repeat(np.arange(len(unit_rows)), list(map(len, unit_rows)))
    return Windows(*map(np.concatenate, zip(*unit_windows, strict=True))), units


def _has_failed(history: CycleHistory) -> bool:
    return history.has_failed if history.remaining_cycles is None else bool(np.isfinite(history.remaining_cycles).any())


def _derive_window_spec(
    histories: Sequence[CycleHistory], cap_cycles: float | None, horizon_cycles: float | None
) -> LifeWindowSpec:
    failed_histories = [history for history in histories if _has_failed(history)]
    if len(failed_histories) < MIN_FAILURES:
        raise SteadfuseError(
            f"remaining life is learned from histories that ran to failure, and there are {len(failed_histories)}. "
            f"Training needs at least {MIN_FAILURES}: with fewer, the variation between lives is unknown, "
            "and the 90 % interval cannot be calibrated"
        )
    if (median_row_count := np.median([len(history.cycles) for history in failed_histories])) < MIN_HISTORY_ROWS:
        raise SteadfuseError(
            f"the median history has {median_row_count:g} cycles, and wear shows only over {MIN_HISTORY_ROWS} or more"
        )
    last_cycles = {history.cycles[-1] for history in failed_histories}
    if len(last_cycles) == 1 and all(history.remaining_cycles is None for history in failed_histories):
        raise SteadfuseError(
            f"every history ends at cycle {last_cycles.pop():g}, so they were cut off there and did not run to "
            "failure. Remaining life needs histories that did; for vibration windows, give --window"
        )
    lives = [np.nanmax(compute_remaining_cycles(history, np.inf)) for history in failed_histories]
    # The targets are fractions of the cap, so a cap far beyond every life would make them all nearly 0.
    cap_cycles = min(cap_cycles, float(max(lives))) if cap_cycles else round_significant(0.6 * np.median(lives), 2)
    within_cap_count = sum(
        np.nanmin(compute_remaining_cycles(history, cap_cycles)) < cap_cycles for history in failed_histories
    )
    if within_cap_count < MIN_FAILURES:
        raise SteadfuseError(
            f"only {within_cap_count} histories come within the cap of {cap_cycles:g} cycles of failure: raise --cap"
        )
    if horizon_cycles is not None and horizon_cycles >= cap_cycles:
        raise SteadfuseError(f"--horizon must be below the cap of {cap_cycles:g} cycles")
    scale_cycles = min(cap_cycles, float(np.median(lives)))
    edges = np.cumsum([0, *np.geomspace(1, STEP_GROWTH_RATIO, WINDOW_STEP_COUNT)])[::-1]
    return LifeWindowSpec(
        cap_cycles=cap_cycles,
        horizon_cycles=horizon_cycles or HORIZON_FRACTION * scale_cycles,
        step_edges_cycles=tuple(edges * WINDOW_FRACTION * scale_cycles / edges[0]),
        baseline_cycles=BASELINE_FRACTION * scale_cycles,
        max_age_cycles=max(np.ptp(history.cycles) for history in histories),
        max_new_cycle=min(history.cycles[0] for history in histories) + BASELINE_FRACTION * scale_cycles / 2,
    )


def _select_channels(
    histories: Sequence[CycleHistory], target_histories: Sequence[CycleHistory], settings: Sequence[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the columns to train on, and the constant columns."""
    names = list(dict.fromkeys(name for history in histories for name in history.readings))
    if unknown_settings := [name for name in settings if name not in names]:
        raise SteadfuseError(
            f"--settings {unknown_settings[0]!r} is not among the columns of readings: {', '.join(names)}"
        )
    channels = tuple(name for name in names if name not in settings and _is_varying(histories, name))
    if not channels:
        raise SteadfuseError("no column of readings ever changes")
    if len(channels) > MAX_CHANNELS:
        raise SteadfuseError(f"there are {len(channels):,} channels and the limit is {MAX_CHANNELS}: --ignore some")
    used_columns = (*settings, *channels)
    if target_histories:
        missing_columns = [name for name in used_columns if np.isnan(_stack_columns(target_histories, [name])).all()]
        if missing_columns:
            raise SteadfuseError(f"the --adapt file has no readings of {format_list(missing_columns)}")
    return channels, tuple(name for name in names if name not in used_columns)


def _collect_classes(histories: Sequence[CycleHistory]) -> tuple[str, ...]:
    """Return the sorted class names, or none if there are fewer than two."""
    classes = sorted({label for history in histories if history.labels is not None for label in history.labels} - {""})
    if len(classes) > MAX_CLASSES:
        raise SteadfuseError(f"there are {len(classes):,} classes and the limit is {MAX_CLASSES}")
    return tuple(classes) if len(classes) > 1 else ()


def _stack_columns(histories: Sequence[CycleHistory], names: Sequence[str]) -> Floats:
    return np.concatenate([history.to_matrix(names) for history in histories])


def _is_varying(histories: Sequence[CycleHistory], name: str) -> bool:
    values = _stack_columns(histories, [name])
    return bool(np.fmax.reduce(values, axis=None) > np.fmin.reduce(values, axis=None))
