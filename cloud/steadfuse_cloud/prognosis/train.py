"""Trains a prognosis model from a fleet's histories."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from threadpoolctl import threadpool_limits

from steadfuse.cycle_history import FleetHistories
from steadfuse.errors import SteadfuseError
from steadfuse.recording import Floats, Ints
from steadfuse_cloud.prognosis.losses import HeadTargets
from steadfuse_cloud.prognosis.network import Ensemble
from steadfuse_cloud.prognosis.shapley_weights import compute_shapley_weights
from steadfuse_cloud.prognosis.trainer import MemberTrainer, PrognosisHyperparameters, select_hyperparameters
from steadfuse_cloud.prognosis.training_data import PrognosisTrainingData, prepare_life_data, prepare_vibration_data
from steadfuse_edge.prognosis.cycle_windows import Windows
from steadfuse_edge.prognosis.model import PredictionInterval, PrognosisDescription, PrognosisModel
from steadfuse_edge.prognosis.predictor import HeadOutputs
from steadfuse_edge.prognosis.window_builders import CycleWindowBuilder

SHAP_SAMPLE_COUNT = 40  # the windows whose SHAP values give the channels' importance
CONFIDENCE_Z_SCORE = 1.645  # 95 %, one-sided
MAX_WIDTH_FACTOR = 4.0  # of the interval, for an entirely novel fleet; measured between C-MAPSS fleets
MIN_MEMBERS = 2
MAX_THREADS = 2  # the steps are so small that more threads would only wait for the interpreter lock
MAX_VALIDATION_WINDOWS = 20_000  # for each member


class CrossValidation(NamedTuple):
    """Predictions for windows, each by the member whose training excluded that unit or interval of time."""

    units: Ints
    targets: HeadTargets
    heads: HeadOutputs
    sample_windows: Windows  # `SHAP_SAMPLE_COUNT` of them; for a life model, within the cap of failure
    is_complete: bool  # whether every member took all its steps within the time limit


def train(
    fleet: FleetHistories,
    *,
    settings: Sequence[str] = (),
    cap: float | None = None,
    horizon: float | None = None,
    window: int | None = None,
    healthy: str | None = None,
    adapt: FleetHistories | None = None,
    hyperparameters: PrognosisHyperparameters | None = None,
    minutes: float = 15,
    seed: int = 0,
    progress: Callable[[float], None] = lambda fraction: None,
) -> tuple[PrognosisModel, CrossValidation]:
    """Train a life model on cycles that end in failure, or with `window` a classifier on labelled vibration.

    Return the model and its cross-validated predictions. Raise `SteadfuseError` if the data cannot be trained on.

    Args:
        fleet: Each unit's history, as `read_fleet` returns it.
        settings: The columns that set the operating condition, such as the load.
        cap: The longest remaining life to predict, in cycles. The default is 60 % of the median life.
        horizon: The remaining life, in cycles, below which a unit counts as faulty.
        window: The number of samples in a vibration window. `settings`, `cap` and `horizon` are then unused.
        healthy: The name of the healthy vibration class. The default is a class with a name such as "normal".
        adapt: The unlabelled histories of another fleet, on which the model is to be used.
        hyperparameters: The ensemble's size, architecture and optimiser settings. The default depends on the data.
        minutes: The time limit for optimisation. The same `seed` gives the same model only if it is not reached.
        seed: The seed of all random choices.
        progress: A callback that receives the fraction of the optimisation that is done.
    """
    rng = np.random.default_rng(seed)
    target_fleet = adapt or {}
    if hyperparameters is None:
        hyperparameters = select_hyperparameters(is_vibration=bool(window), is_adapting=bool(target_fleet))
    member_count = hyperparameters.member_count
    if member_count < MIN_MEMBERS:
        raise SteadfuseError(
            f"member_count is {member_count} and must be at least {MIN_MEMBERS}: each member holds out one fold for "
            "validation, so a single member would have no training data"
        )
    with threadpool_limits(1):
        if window:
            data = prepare_vibration_data(fleet, target_fleet, window, healthy, member_count)
        else:
            data = prepare_life_data(
                fleet, target_fleet, tuple(settings), cap, horizon, member_count, hyperparameters.augmentation, rng
            )
        ensemble, cross_validation = train_ensemble(data, hyperparameters, minutes, rng, progress)
    window_builder = data.window_builder
    interval = None
    if isinstance(window_builder, CycleWindowBuilder):
        cap_cycles = window_builder.spec.cap_cycles
        interval = calibrate_interval(cross_validation, cap_cycles, hyperparameters.coverage, data.novel_fraction)
    description = PrognosisDescription(
        channels=window_builder.channels,
        settings=data.settings,
        constant_columns=data.constant_columns,
        shifted_columns=data.shifted_columns,
        classes=data.classes,
        has_detection_head=not np.isnan(data.dataset.targets.fault).all(),
        window_spec=window_builder.spec,
        interval=interval,
        is_adapted=bool(target_fleet),
        architecture=hyperparameters.architecture,
        member_count=member_count,
    )
    graph = ensemble.to_onnx(data.dataset.get_windows(np.arange(1)))
    weights = safetensors.torch.save(ensemble.state_dict())
    shapley_weights = compute_shapley_weights(len(window_builder.channels))
    return PrognosisModel(description, window_builder, shapley_weights, graph, weights), cross_validation


def train_ensemble(
    data: PrognosisTrainingData,
    hyperparameters: PrognosisHyperparameters,
    minutes: float,
    rng: np.random.Generator,
    progress: Callable[[float], None],
) -> tuple[Ensemble, CrossValidation]:
    """Train each member without one fold, and validate it on that fold. The core count does not affect the result."""
    dataset = data.dataset
    member_count = hyperparameters.member_count
    worker_count = min(member_count, os.cpu_count() or 1, MAX_THREADS)
    torch.set_num_threads(1)
    torch.manual_seed(int(rng.integers(2**32)))
    example = dataset.get_windows(np.arange(1))
    trainers = [MemberTrainer(hyperparameters, example, len(data.classes)) for _ in range(member_count)]
    time_limit_s = 60 * minutes / math.ceil(member_count / worker_count)
    member_progress = np.zeros(member_count)
    stop_event = Event()
    is_labelled = ~np.isnan(dataset.targets).all(axis=0)

    def train_member(member: int, member_rng: np.random.Generator) -> tuple[Ints, HeadOutputs, bool]:
        def report_progress(fraction: float) -> None:
            if stop_event.is_set():
                raise InterruptedError
            member_progress[member] = fraction
            progress(member_progress.mean())

        trainer = trainers[member]
        is_held_out = data.folds == member
        sampling_weights = dataset.sampling_weights * (is_labelled & ~is_held_out)
        is_complete = trainer.fit(
            dataset, sampling_weights, data.adaptation_dataset, time_limit_s, member_rng, report_progress
        )
        indexes = np.sort(member_rng.permutation(np.flatnonzero(is_labelled & is_held_out))[:MAX_VALIDATION_WINDOWS])
        return indexes, Ensemble([trainer.network]).predict_heads(dataset.get_windows(indexes)), is_complete

    with ThreadPoolExecutor(worker_count) as pool:
        try:
            member_results = list(pool.map(train_member, range(member_count), rng.spawn(member_count)))
        finally:
            stop_event.set()  # otherwise Ctrl-C would wait for the members that are still training
    member_indexes, member_heads, completion_flags = zip(*member_results, strict=True)
    indexes = np.concatenate(member_indexes)
    heads = HeadOutputs(*map(np.concatenate, zip(*member_heads, strict=True)))
    targets = HeadTargets(*(target[indexes] for target in dataset.targets))
    sample_windows = dataset.get_windows(rng.choice(indexes[targets.life != 1], SHAP_SAMPLE_COUNT))
    cross_validation = CrossValidation(dataset.units[indexes], targets, heads, sample_windows, all(completion_flags))
    return Ensemble([trainer.network for trainer in trainers]), cross_validation


def calibrate_interval(
    cross_validation: CrossValidation, cap_cycles: float, coverage: float, novel_fraction: float = 0
) -> PredictionInterval:
    """Apply cross-conformal quantile regression to the cycles within `cap_cycles` of failure, where it matters."""
    is_within_cap = cross_validation.targets.life < 1
    true_life = cross_validation.targets.life[is_within_cap]
    _, low, high = cross_validation.heads.life[is_within_cap].T
    nonconformity: Floats = np.maximum(low - true_life, true_life - high)
    # The errors of one unit's cycles are correlated, so the sample size is the number of units. That is small, so the
    # quantile's level is raised by its sampling error.
    unit_count = len(np.unique(cross_validation.units[is_within_cap]))
    sampling_error = CONFIDENCE_Z_SCORE * math.sqrt(coverage * (1 - coverage) / unit_count)
    margin_cycles = cap_cycles * float(np.quantile(nonconformity, min(coverage + sampling_error, 0.99)))
    # The factor is quadratic, because the more of a fleet's wear is novel, the further from training that wear lies.
    width_factor = 1 + (MAX_WIDTH_FACTOR - 1) * novel_fraction**2
    return PredictionInterval(coverage=coverage, margin_cycles=margin_cycles, width_factor=width_factor)
