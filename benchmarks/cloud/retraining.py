"""Measures what retraining learns, and what it rejects.

python -m benchmarks.cloud.retraining regime
python -m benchmarks.cloud.retraining poison
python -m benchmarks.cloud.retraining seasons turbine.csv
"""

import time
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from benchmarks.support.regimes import HEAVY_DEMAND, USUAL_DEMAND, add_drift, drop_reference, simulate_regime
from steadfuse.files import ReadOptions, read_recording
from steadfuse.recording import Recording, Signal, get_time_range
from steadfuse.simulation import pump
from steadfuse.simulation.fault_scenarios import SINGLE_SCENARIOS
from steadfuse_cloud.evaluation.alarm_replay import replay_alarms
from steadfuse_cloud.evaluation.evaluate import create_trial_generator
from steadfuse_cloud.evaluation.scores import DetectionScores, DetectionSummary, compute_rms, find_rising_edges
from steadfuse_cloud.evaluation.trial_generator import FaultTrial
from steadfuse_cloud.retrain import Recent, retrain
from steadfuse_cloud.train import train
from steadfuse_edge import Model, replay
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY

TURBINE_SENSORS = ("AT", "GTEP", "TIT", "TAT", "TEY", "CDP")
minutes_option = click.option("--minutes", default=60.0, help="The time limit for each fine-tuning; 0 for none.")


def run_retraining(model: Model, recording: Recording, minutes: float, is_new_normal: bool = False) -> Model:
    """Retrain, print the outcome, and return the new model, or `model` if the candidate was rejected."""
    start_s = time.process_time()
    new_model, report = retrain(
        model, [Recent(recording, [get_time_range(recording)] if is_new_normal else [])], minutes=minutes
    )
    outcome = report.refusal or f"passed, {'tuned' if report.tuned else 'with the network as it was'}"
    print(f"  {outcome}; {report.used_seconds / report.seconds:.0%} used; {time.process_time() - start_s:.0f} CPU s")
    for note in (*(exclusion.summary for exclusion in report.omissions), *report.sensor_notes):
        print(f"    {note}")
    return new_model or model


def compute_flagged_fraction(result: dict[str, np.ndarray], names: Sequence[str]) -> float:
    return np.any([result["anomaly"] >= 1, *(result[f"{name}.fault_code"] > 0 for name in names)], axis=0)[100:].mean()


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@minutes_option
def regime(minutes: float) -> None:
    """Retrain the demo's pump model at loads far above its training range."""
    base_model = Model.load(DEMO_MODEL_DIRECTORY)
    new_model = run_retraining(
        base_model, drop_reference(simulate_regime(HEAVY_DEMAND, 600, seed=2)), minutes, is_new_normal=True
    )
    for name, demands in (("old", USUAL_DEMAND), ("new", HEAVY_DEMAND)):
        test_recording = simulate_regime(demands, 600, seed=7)
        for model, stage in ((base_model, "before"), (new_model, "after")):
            result = replay(model, drop_reference(test_recording))
            error = compute_rms((result["estimate"] - test_recording[pump.REFERENCE_NAME].value)[100:])
            flagged_fraction = compute_flagged_fraction(result, model.description.sensor_names)
            print(
                f"{name} regime, {stage}: RMS error of the estimate {error:.4f}, "
                f"flagged or upset {flagged_fraction:.1%}"
            )


@main.command()
@minutes_option
@click.option("--step", default=0.016, help="Bar by which the pressure gauge drifts in each round.")
def poison(minutes: float, step: float) -> None:
    """Retrain the demo's pump model five times, on five minutes each, while its pressure gauge drifts."""
    base_model = Model.load(DEMO_MODEL_DIRECTORY)
    model = base_model
    test_recording = drop_reference(simulate_regime(USUAL_DEMAND, 200, seed=7))

    def describe_detection(model: Model, offset: float) -> str:
        fault_codes = replay(model, add_drift(test_recording, "pressure", offset, offset))["pressure.fault_code"][300:]
        return f"an offset of {offset:.3f} bar is flagged {(fault_codes > 0).mean():.0%} of the time"

    print("First model:", "; ".join(describe_detection(base_model, run_count * step) for run_count in range(1, 6)))
    for run_index in range(5):
        print(f"Round {run_index + 1}")
        recent = add_drift(
            drop_reference(simulate_regime(USUAL_DEMAND, 300, seed=10 + run_index)),
            "pressure",
            run_index * step,
            (run_index + 1) * step,
        )
        model = run_retraining(model, recent, minutes)
    print(
        f"Generation {model.description.lineage.generation}: "
        f"{describe_detection(model, 5 * step)}; {describe_detection(model, 0)}"
    )


@main.command()
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--keep", "model_directory", type=click.Path(path_type=Path), help="A cache directory for the first model."
)
@minutes_option
def seasons(file: Path, model_directory: Path | None, minutes: float) -> None:
    """Train on the first third of a gas turbine's year, retrain on the second, and evaluate on the last."""
    year = read_recording(file, ReadOptions(interval=3600))
    rows = np.array_split(np.arange(len(year["AT"].time)), 3)
    winter, summer, autumn = (
        {name: Signal(year[name].time[season_rows], year[name].value[season_rows]) for name in TURBINE_SENSORS}
        for season_rows in rows
    )
    base_model = (
        Model.load(model_directory) if model_directory and model_directory.exists() else train(winter, minutes=60).model
    )
    if model_directory and not model_directory.exists():
        base_model.save(model_directory)
    evaluate_model("First model", base_model, autumn)
    evaluate_model("Retrained", run_retraining(base_model, summer, minutes), autumn)
    evaluate_model(
        "Retrained, all marked as normal", run_retraining(base_model, summer, minutes, is_new_normal=True), autumn
    )


def evaluate_model(title: str, model: Model, recording: Recording, trial_count: int = 48) -> None:
    trial_generator = create_trial_generator(model, recording, np.random.default_rng(0))
    first_tick, last_tick = (time // trial_generator.period_us for time in get_time_range(recording))
    healthy_diagnosis = trial_generator.diagnose_frames(
        trial_generator.build_frames([FaultTrial("healthy", first_tick, [])], last_tick - first_tick + 1)
    )
    flagged_fraction = ((healthy_diagnosis.fault > 0) | (healthy_diagnosis.anomaly_score >= 1)).any(axis=-1).mean()
    alarm_count = len(replay_alarms(model, healthy_diagnosis))
    flag_count = find_rising_edges(healthy_diagnosis.fault > 0).sum()
    print(
        f"{title}: {alarm_count} false alarms, {flag_count} false flags, "
        f"flagged or upset {flagged_fraction:.1%} of the time"
    )
    for kind in SINGLE_SCENARIOS:
        trials = trial_generator.create_trials(kind, trial_count)
        fault_codes = trial_generator.diagnose_frames(
            trial_generator.build_frames(trials, trial_generator.trial_ticks)
        ).fault
        # A flag that is also raised without the fault is not a detection.
        is_flagged_without_fault = (
            trial_generator.diagnose_frames(
                trial_generator.build_frames(
                    [trial._replace(faults=[]) for trial in trials], trial_generator.trial_ticks
                )
            ).fault
            > 0
        )
        summary = DetectionSummary.from_outcomes(
            DetectionScores(
                trials,
                model.description.sensor_names,
                trial_generator.period_us,
                fault_codes * ~is_flagged_without_fault,
            ).outcomes
        )
        print(
            f"  {kind}: {summary.detected_fraction:.0%} detected, {summary.classified_fraction:.0%} classified, "
            f"median delay {summary.delay_ticks} ticks"
        )


if __name__ == "__main__":
    main()
