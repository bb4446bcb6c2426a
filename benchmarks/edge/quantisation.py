"""Compare a model in FP32 and in INT8: `python -m benchmarks.edge.quantisation MODEL HEALTHY_FILE`

MODEL must be in FP32, and must not have been trained on HEALTHY_FILE. Times are CPU time on one thread.
"""

import time
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from steadfuse.files import read_recording
from steadfuse.simulation.fault_scenarios import SINGLE_SCENARIOS
from steadfuse_cloud.evaluation.evaluate import create_trial_generator, get_trial_truth
from steadfuse_cloud.evaluation.scores import DetectionScores, DetectionSummary, compute_rms
from steadfuse_cloud.onnx_export import quantise_to_int8
from steadfuse_edge import Model
from steadfuse_edge.fusion.features import CONTEXT_COLUMN_COUNT, FEATURE_COUNT
from steadfuse_edge.fusion.network import NetworkRunner

ROUND_COUNT = 10
ROUND_DURATION_S = 0.05
FLEET_SIZE = 16


def measure_tick_times_us(models: list[Model], asset_count: int) -> list[float]:
    """Return each model's time per tick and asset. The `models` alternate, so speed changes affect all equally."""
    shape = (1, asset_count, len(models[0].description.sensors))
    features = np.random.default_rng(0).standard_normal((*shape, FEATURE_COUNT), np.float32)
    context = np.ones((*shape, CONTEXT_COLUMN_COUNT), np.float32)
    runners = [NetworkRunner(model.graph) for model in models]
    times_us = np.empty((ROUND_COUNT, len(models)))
    for round_index, index in np.ndindex(times_us.shape):
        recurrent_state = runners[index].create_state(asset_count)
        call_count = 0
        start_s = time.thread_time()
        while (elapsed_s := time.thread_time() - start_s) < ROUND_DURATION_S:
            recurrent_state = runners[index].step(features, context, recurrent_state).next_memory
            call_count += 1
        times_us[round_index, index] = 1e6 * elapsed_s / (call_count * asset_count)
    return np.median(times_us, axis=0).tolist()


@click.command(help=__doc__)
@click.argument("model_directory", type=Path)
@click.argument("file", type=Path)
@click.option("--trials", "trial_count", default=24, help="The number of trials for each kind of fault.")
def main(model_directory: Path, file: Path, trial_count: int) -> None:
    fp32_model = Model.load(model_directory)
    recording = read_recording(file)
    models = [fp32_model, replace(fp32_model, graph=quantise_to_int8(fp32_model.graph))]
    target = fp32_model.description.target
    faults = []
    print(f"| | graph | a tick | in a fleet of {FLEET_SIZE} | detected | classified | RMS error | same flags |")
    for name, model, single_us, fleet_us in zip(
        ("FP32", "INT8"),
        models,
        measure_tick_times_us(models, 1),
        measure_tick_times_us(models, FLEET_SIZE),
        strict=True,
    ):
        generator = create_trial_generator(model, recording, np.random.default_rng(0))
        trials = [trial for kind in SINGLE_SCENARIOS for trial in generator.create_trials(kind, trial_count)]
        diagnosis = generator.diagnose_frames(generator.build_frames(trials, generator.trial_ticks))
        summary = DetectionSummary.from_outcomes(
            DetectionScores(trials, model.description.sensor_names, generator.period_us, diagnosis.fault).outcomes
        )
        error = (
            compute_rms(diagnosis.estimate - get_trial_truth(recording[target.name], trials, generator))
            if target
            else np.nan
        )
        faults.append(diagnosis.fault)
        print(
            f"| {name} | {len(model.graph) / 1000:,.0f} kB | {single_us:,.0f} µs | {fleet_us:,.0f} µs "
            f"| {summary.detected_fraction:.0%} | {summary.classified_fraction:.0%} "
            f"| {error:.4f} | {(diagnosis.fault == faults[0]).mean():.2%} |"
        )


if __name__ == "__main__":
    main()
