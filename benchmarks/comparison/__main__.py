"""Run as `python -m benchmarks.comparison --keep DIR methods`, `presets` or `ablations`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal
from unittest.mock import patch

import click
import numpy as np
from scipy.stats import ttest_rel
from threadpoolctl import threadpool_limits

from benchmarks.comparison import filters, learned_methods
from benchmarks.comparison.ablations import ABLATIONS
from benchmarks.comparison.trials import Method, MethodOutput, TrialSet, build_trial_set, score_method, simulate_pump
from steadfuse.config.loader import load_config
from steadfuse.simulation import pump
from steadfuse_cloud.train import train
from steadfuse_edge import Model
from steadfuse_edge.fusion.engine import FusionEngine
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY

RUN_COUNT = 10
TRIALS_PER_SCENARIO = 4
METRIC_NAMES = ("RMSE", "macro F1", "detected")
ABLATION_TOKEN_COUNT = 6e6


def create_fusion_method(model: Model) -> Method:
    engine = FusionEngine(model)

    def run_fusion(trial_set: TrialSet) -> MethodOutput:
        diagnosis = engine.step(engine.create_state(len(trial_set.trials)), trial_set.frames)[0]
        return MethodOutput(diagnosis.estimate, diagnosis.fault)

    return run_fusion


def print_table(methods: Mapping[str, Method], runs: list[TrialSet]) -> None:
    """Print each metric's mean and standard deviation over the `runs`, and a paired t-test against the first row."""
    print("\n| method |", " | ".join(METRIC_NAMES), "|\n|", " --- |" * (len(METRIC_NAMES) + 1))
    baseline_values: dict[str, list[float]] = {}
    for name, method in methods.items():
        scores = [score_method(method, run) for run in runs]
        cells = dict.fromkeys(METRIC_NAMES, "")
        for metric in scores[0]:
            values = [score[metric] for score in scores]
            cells[metric] = f"{np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}"
            if values != baseline_values.setdefault(metric, values):
                cells[metric] += f" (p = {ttest_rel(values, baseline_values[metric]).pvalue:.1g})"
        print("|", name, "|", " | ".join(cells.values()), "|", flush=True)


@click.command()
@click.option("--keep", "cache_directory", type=Path, required=True, help="A cache directory for the trained models.")
@click.argument("table", type=click.Choice(["methods", "presets", "ablations"]))
@threadpool_limits.wrap(1)
def main(cache_directory: Path, table: str) -> None:
    healthy = simulate_pump(20, seed=0)
    controller = load_config(DEMO_MODEL_DIRECTORY.parent / "plant.toml").controller

    def load_or_train(name: str, preset: Literal["default", "paper"] = "default") -> Model:
        if not (cache_directory / name).exists():
            train(healthy, reference=pump.REFERENCE_NAME, controller=controller, preset=preset).model.save(
                cache_directory / name
            )
        return Model.load(cache_directory / name)

    model = Model.load(DEMO_MODEL_DIRECTORY)  # This model was trained with the same arguments.
    runs = [
        build_trial_set(model, simulate_pump(10, seed), TRIALS_PER_SCENARIO, seed)
        for seed in range(101, 101 + RUN_COUNT)
    ]
    if table == "ablations":
        ablated = {}
        for name, ablation in ABLATIONS.items():
            with ablation, patch("steadfuse_cloud.train.TOKEN_COUNT_RANGE", (ABLATION_TOKEN_COUNT,) * 2):
                ablated[name] = create_fusion_method(load_or_train(name))
        print_table(ablated, runs)
        return
    methods = {"steadfuse": create_fusion_method(model)}
    if table == "presets":
        print_table(
            methods | {"steadfuse, `--preset paper`": create_fusion_method(load_or_train("paper", "paper"))}, runs
        )
        return
    healthy_set = build_trial_set(model, healthy, 12, seed=1, has_faults=False)
    training_set = build_trial_set(model, healthy, 100, seed=2)
    validation = build_trial_set(model, simulate_pump(10, seed=100), 3, seed=3)
    linear_model = filters.PumpStateSpace(healthy_set, is_nonlinear=False)
    nonlinear_model = filters.PumpStateSpace(healthy_set, is_nonlinear=True)
    gates = [np.inf, 6, 4, 2.5]
    methods |= {
        "Kalman filter": lambda trial_set: filters.run_kalman_filter(linear_model, np.inf, trial_set),
        "Kalman filter with a tuned gate": filters.tune_method(
            filters.run_kalman_filter, linear_model, gates, validation
        ),
        "extended Kalman filter with a tuned gate": filters.tune_method(
            filters.run_kalman_filter, nonlinear_model, gates, validation
        ),
        "particle filter with tuned tails": filters.tune_method(
            filters.run_particle_filter, nonlinear_model, [1, 3, 10], validation
        ),
        "fixed average": filters.fit_fixed_average(healthy_set),
        "LSTM fusion": learned_methods.train_lstm(training_set, step_count=3000),
        "SVM": learned_methods.train_svm(healthy_set, training_set, validation),
    }
    print_table(methods, runs)


main()
