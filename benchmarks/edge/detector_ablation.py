"""Measure each detector rule's contribution: the demo's model on the simulated pump, with one rule disabled at a time.

python -m benchmarks.edge.detector_ablation [--trials N]

The pump's regressions are accurate enough that training leaves the gain detector out, so it is fitted here.
"""

from dataclasses import replace
from typing import NamedTuple

import click
import numpy as np

from steadfuse.enums import Fault
from steadfuse.recording import Floats, Recording
from steadfuse.simulation import pump
from steadfuse.simulation.fault_injection import BiasFault, DropoutFault, FaultInjection, GainFault
from steadfuse.simulation.fault_scenarios import SCENARIOS
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.evaluation.scores import DetectionScores, DetectionSummary, find_rising_edges
from steadfuse_cloud.evaluation.trial_generator import FaultTrial, TrialGenerator
from steadfuse_cloud.fitting import mixture
from steadfuse_cloud.verification.simulation.feedback import build_healthy_frames
from steadfuse_edge import Model
from steadfuse_edge.fusion.diagnosis import Diagnosis
from steadfuse_edge.fusion.engine import FusionEngine
from steadfuse_edge.fusion.fault_category import is_signal_fault
from steadfuse_edge.fusion.parameters import DEFAULT_PARAMETERS, RULE_ABLATIONS
from steadfuse_edge.fusion.regression_bank import standardise_frames
from steadfuse_edge.preprocess.frames import LEVEL
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY

RECORDING_TICKS = 12_000
LONG_TRIAL_TICKS = 1200
ONSET_TICKS = 100
SETTLING_TICKS = 20  # until the slowest sensor has sent a sample
FOLD_COUNT = 3
HEADINGS = (
    *("disabled rule", "published: detected", "right kind", "false flags"),
    *("slow: flagged ticks", "flags raised", "false flags", "process change: flagged ticks", "changed results"),
)


class TrialSet(NamedTuple):
    trials: list[FaultTrial]
    frames: Floats


def record_pump(rng: np.random.Generator) -> Recording:
    recording = pump.simulate_recording(RECORDING_TICKS * pump.PUMP_PERIOD_US / SECOND_US, 0, rng)
    del recording[pump.REFERENCE_NAME]
    return recording


def add_gain_detector(model: Model, recording: Recording) -> Model:
    """Return `model` with a mixture fitted to `recording`, as if its regressions were too coarse to show any gain."""
    frames = build_healthy_frames(model, recording)[1][SETTLING_TICKS:]
    level = standardise_frames(frames, model.tables.centre, model.tables.scale)[..., LEVEL]
    coarse_tables = replace(model.tables, mean_residual_sigma=np.full_like(model.tables.mean_residual_sigma, np.inf))
    fold = np.arange(len(level)) * FOLD_COUNT // len(level)
    return replace(model, mixture=mixture.fit_mixture(level, coarse_tables, np.ones(level.shape, bool), fold))


def plan_long_trials(generator: TrialGenerator, trial_count: int) -> tuple[list[FaultTrial], list[FaultTrial]]:
    """Return the slow faults (a drift, and a 5 % gain with a dropout), and process changes that move two sensors."""
    slow_faults = []
    process_changes = []
    for index in range(trial_count):
        first_tick = int(generator.rng.integers(1, RECORDING_TICKS - LONG_TRIAL_TICKS))
        start_us = (first_tick + ONSET_TICKS) * generator.period_us
        end_us = (first_tick + LONG_TRIAL_TICKS) * generator.period_us
        name = ("pressure", "current")[index % 2]
        sigma = generator.moments[name].sigma
        drift = FaultInjection(name, Fault.BIAS, start_us, end_us, BiasFault(slope_per_s=0.002 * sigma))
        gain = FaultInjection(name, Fault.GAIN, start_us, end_us, GainFault(0.95))
        dropout = FaultInjection(name, Fault.DROPOUT, end_us - 40 * SECOND_US, end_us - 35 * SECOND_US, DropoutFault())
        slow_faults += [FaultTrial("drift", first_tick, [drift]), FaultTrial("gain", first_tick, [gain], [dropout])]
        rates = {name: 0.03 * sigma, "temperature": -0.03 * generator.moments["temperature"].sigma}
        shifts = [
            FaultInjection(key, Fault.OK, start_us, end_us, BiasFault(slope_per_s=rate)) for key, rate in rates.items()
        ]
        process_changes.append(FaultTrial("process", first_tick, [], shifts))
    return slow_faults, process_changes


def format_row(
    generator: TrialGenerator, trial_sets: list[TrialSet], diagnoses: list[Diagnosis], baselines: list[Diagnosis]
) -> list[str]:
    published, slow, _ = (
        DetectionScores(trial_set.trials, list(generator.recording), generator.period_us, diagnosis.fault)
        for trial_set, diagnosis in zip(trial_sets, diagnoses, strict=True)
    )
    summary = DetectionSummary.from_outcomes(
        [outcome for outcome in published.outcomes if outcome.kind is not Fault.DROPOUT]
    )
    is_slow_fault_flagged = diagnoses[1].fault.astype(bool) & (slow.true_codes > 0)
    changed_count = sum(
        np.count_nonzero((new.fault != old.fault) | ~np.isclose(new.value, old.value, rtol=1e-3, equal_nan=True))
        for new, old in zip(diagnoses, baselines, strict=True)
    )
    return [
        f"{summary.detected_fraction:.1%}",
        f"{summary.classified_fraction:.1%}",
        str(len(published.false_flags)),
        f"{is_slow_fault_flagged.sum() / np.count_nonzero(slow.true_codes):.1%}",
        str(find_rising_edges(is_slow_fault_flagged).sum()),
        str(len(slow.false_flags)),
        f"{is_signal_fault(diagnoses[2].fault).any(axis=-1).mean():.1%}",
        f"{changed_count:,}",
    ]


@click.command()
@click.option("--trials", "trial_count", type=click.IntRange(1), default=40, help="For each scenario.")
@click.option("--seed", default=0)
def main(trial_count: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    model = add_gain_detector(Model.load(DEMO_MODEL_DIRECTORY), record_pump(rng))
    generator = TrialGenerator(model, record_pump(rng), range(1, RECORDING_TICKS), rng)
    published = [trial for scenario in SCENARIOS for trial in generator.create_trials(scenario, trial_count)]
    trial_sets = [TrialSet(published, generator.build_frames(published, generator.trial_ticks))]
    for trials in plan_long_trials(generator, trial_count):
        trial_sets.append(TrialSet(trials, generator.build_frames(trials, LONG_TRIAL_TICKS)))

    click.echo(f"| {' | '.join(HEADINGS)} |\n|{' --- |' * len(HEADINGS)}")
    baselines: list[Diagnosis] = []
    for rule, parameters in ({"none": DEFAULT_PARAMETERS} | RULE_ABLATIONS).items():
        generator.pipeline.engine = FusionEngine(model, parameters)
        diagnoses = [generator.diagnose_frames(trial_set.frames) for trial_set in trial_sets]
        baselines = baselines or diagnoses
        click.echo(f"| {rule} | {' | '.join(format_row(generator, trial_sets, diagnoses, baselines))} |")


if __name__ == "__main__":
    main()
