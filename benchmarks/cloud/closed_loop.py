"""Measures the closed loops of the demo's pump and a slow heater, and the controller service's CPU time per tick."""

import time
from collections import Counter
from pathlib import Path

import click
import numpy as np

from benchmarks.support.heater import CONTROLLED_SENSOR, HEATER_CONTROLLER, SENSOR_CONFIGS, HeaterRig, remove_stiction
from steadfuse import topics
from steadfuse.config.loader import load_config
from steadfuse.enums import FAULTS, Fault
from steadfuse.messages.samples import Status
from steadfuse.recording import Bools
from steadfuse.simulation.fault_injection import BiasFault, FaultInjection
from steadfuse.timestamps import SECOND_US, to_datetime
from steadfuse_cloud.verification.criteria import evaluate_criteria, format_seconds
from steadfuse_cloud.verification.linear.tuning import propose_gains
from steadfuse_cloud.verification.simulation.closed_loop import (
    TrialInputs,
    compute_hold_ticks,
    sample_setpoint_steps,
    simulate_closed_loop,
)
from steadfuse_cloud.verification.simulation.feedback import FusionFeedback
from steadfuse_cloud.verification.simulation.plants import PumpRig, SimulationRig
from steadfuse_cloud.verification.verify import verify_loop
from steadfuse_edge import Model, replay
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_services.demo.tour import DEMO_CONFIG_FILE, DEMO_MODEL_DIRECTORY
from steadfuse_services.live.controller import ControllerService
from steadfuse_services.reports.verify_trials import SCENARIO_HEADINGS, format_scenario_rows, format_step_cells
from steadfuse_services.runtime.error_log import ErrorLog
from steadfuse_services.runtime.service import ServiceContext

HEALTHY_HOURS = 10  # simulated in parallel
DRIFT_PER_TICK = 2e-4  # in standard deviations; a fifth of the slowest published bias
DRIFT_TICKS = 3000
DRIFTS_PER_SENSOR = 8
trials_option = click.option("--trials", default=500, show_default=True)
seed_option = click.option("--seed", default=0)


def measure_loop(
    parameters: ControllerParameters,
    model: Model,
    rig: SimulationRig,
    drifting_sensors: list[str],
    trial_count: int,
    seed: int,
) -> None:
    rng = np.random.default_rng(seed)
    measure_healthy_hours(parameters, model, rig, rng)
    measure_masked_drift(parameters, model, rig, drifting_sensors, rng)
    verification = verify_loop(parameters, model, rig, trial_count=trial_count, seed=seed)
    for name, has_passed, text in evaluate_criteria(verification):
        click.echo(f"{'pass' if has_passed else 'FAIL'}  {name}: {text}")
    if (faults := verification.fault_trials) and verification.small_gain:
        for row in (SCENARIO_HEADINGS, *format_scenario_rows(faults, parameters.period_s)):
            click.echo(f"| {' | '.join(row)} |")
        for name, (count, step) in faults.step_responses.items():
            click.echo(f"rise, overshoot and settling {name} ({count} steps): {', '.join(format_step_cells(step))}")
        for size in (1, 2):
            changes = [change for absent, change in verification.small_gain.gain_changes.items() if len(absent) == size]
            click.echo(f"largest gain change with {size} left out: {max(changes, default=np.nan):.3f}")
        click.echo("weight deviation: median {:.2f}, largest {:.2f}".format(*faults.weight_deviation))
        click.echo(
            f"{faults.loop_metrics.fallback_count} trials fell back; "
            f"{faults.loop_metrics.data_loss_switch_count} early switches for lost data"
        )


def measure_healthy_hours(
    parameters: ControllerParameters,
    model: Model,
    rig: SimulationRig,
    rng: np.random.Generator,
    title: str = "healthy hours",
) -> None:
    hold_ticks = compute_hold_ticks(parameters)
    feedback = FusionFeedback(model, parameters.config, HEALTHY_HOURS)
    inputs = TrialInputs.from_setpoints(
        sample_setpoint_steps(parameters, -(-parameters.to_ticks(3600) // hold_ticks) + 1, HEALTHY_HOURS, rng)
    )
    trajectory = simulate_closed_loop(parameters, rig.create_plants(HEALTHY_HOURS, rng), feedback, inputs)
    fault = feedback.get_history("fault")[hold_ticks - 1 :]
    is_nominal = trajectory.mode[hold_ticks:] == 0
    names = model.description.sensor_names

    def count_flags(is_counted: Bools) -> dict[str, int]:
        pairs = zip(is_counted.nonzero()[2], fault[1:][is_counted], strict=True)
        return dict(Counter(f"{names[sensor]} {FAULTS[code]}" for sensor, code in pairs).most_common())

    raised_flags = count_flags((fault[1:] > 0) & (fault[:-1] == 0))
    mode_changing_flags = count_flags(
        (fault[1:] > 0) & (~is_nominal & (trajectory.mode[hold_ticks - 1 : -1] == 0))[..., None]
    )
    click.echo(
        f"{title} with steps: {is_nominal.all(axis=0).sum()} of {HEALTHY_HOURS} wholly nominal, "
        f"{is_nominal.mean():.3%} of the ticks; flags {raised_flags}, of which {mode_changing_flags} ended nominal; "
        f"{trajectory.not_following.any(axis=0).sum()} with the alarm for not following"
    )


def measure_masked_drift(
    parameters: ControllerParameters, model: Model, rig: SimulationRig, sensors: list[str], rng: np.random.Generator
) -> None:
    """The set point is constant, so the loop holds the drifting reading constant and moves the plant instead."""
    onset_tick = compute_hold_ticks(parameters)
    period_us = model.description.period_us
    names = model.description.sensor_names
    trial_sensors = np.repeat(sensors, DRIFTS_PER_SENSOR).tolist()
    low, high = parameters.config.setpoint_range
    setpoints = np.tile(low + (high - low) * rng.uniform(0.3, 0.7, len(trial_sensors)), (onset_tick + DRIFT_TICKS, 1))
    rates = [
        (-1) ** trial_index * DRIFT_PER_TICK * rig.healthy_recording[name].value.std() / parameters.period_s
        for trial_index, name in enumerate(trial_sensors)
    ]
    faults = [
        [
            FaultInjection(
                name, Fault.BIAS, onset_tick * period_us, len(setpoints) * period_us, BiasFault(slope_per_s=rate)
            )
        ]
        for name, rate in zip(trial_sensors, rates, strict=True)
    ]
    feedback = FusionFeedback(model, parameters.config, len(trial_sensors))
    trajectory = simulate_closed_loop(
        parameters,
        rig.create_plants(len(trial_sensors), rng),
        feedback,
        TrialInputs.from_setpoints(setpoints)._replace(injections=faults),
    )
    flags = feedback.get_history("fault")[onset_tick:] > 0
    offsets = (trajectory.estimate - trajectory.value)[onset_tick:]
    for name in sensors:
        is_sensor_trial = np.equal(trial_sensors, name)
        correct_flags = flags[:, is_sensor_trial, names.index(name)]
        wrong_flags = np.delete(flags[:, is_sensor_trial], names.index(name), axis=-1)
        delay_ticks = np.median(np.where(correct_flags.any(axis=0), correct_flags.argmax(axis=0), np.inf))
        click.echo(
            f"drift in {name}: isolated in {correct_flags[-1].sum()} of {DRIFTS_PER_SENSOR}, "
            f"first after {format_seconds(delay_ticks * parameters.period_s)} "
            f"({delay_ticks * DRIFT_PER_TICK:.2f} standard deviations); "
            f"another sensor flagged in {wrong_flags.any(axis=(0, 2)).sum()}; "
            f"the estimate ends {np.abs(offsets[-100:, is_sensor_trial].mean(axis=0)).max():.2g} off at worst"
        )


@click.group()
def main() -> None:
    pass


@main.command()
@trials_option
@seed_option
@click.option("--model", "model_directory", type=Path, default=DEMO_MODEL_DIRECTORY, help="[the demo's]")
def pump(trials: int, seed: int, model_directory: Path) -> None:
    parameters = ControllerParameters(load_config(DEMO_CONFIG_FILE).controller, 0.1)
    measure_loop(parameters, Model.load(model_directory), PumpRig(), ["vibration", "pressure", "current"], trials, seed)


@main.command()
@trials_option
@seed_option
@click.option("--model", "model_directory", type=Path, required=True, help="The model is trained if this is missing.")
@click.option("--minutes", default=4.0, show_default=True, help="The time limit for training.")
def heater(trials: int, seed: int, model_directory: Path, minutes: float) -> None:
    parameters = propose_gains(ControllerParameters(HEATER_CONTROLLER, 1))
    rig = HeaterRig(parameters)
    if not model_directory.exists():
        from steadfuse_cloud.train import train

        train(
            rig.healthy_recording,
            estimate=CONTROLLED_SENSOR,
            sensors=SENSOR_CONFIGS,
            controller=HEATER_CONTROLLER,
            minutes=minutes,
        ).model.save(model_directory)
    click.echo(f"proposed: {parameters.config.gains}")
    measure_healthy_hours(
        parameters,
        Model.load(model_directory),
        HeaterRig(remove_stiction(parameters)),
        np.random.default_rng(seed),
        "free valve, hours",
    )
    measure_loop(parameters, Model.load(model_directory), rig, [CONTROLLED_SENSOR], trials, seed)


@main.command()
def service() -> None:
    """Measure the CPU time from encoded statuses to encoded commands, without a broker."""
    columns = {
        name: column[-1].item()
        for name, column in replay(Model.load(DEMO_MODEL_DIRECTORY), PumpRig(10).healthy_recording).items()
    }
    for asset_count in (1, 20, 200):
        assets = [f"pump{number}" for number in range(asset_count)]
        controller = ControllerService(ServiceContext(load_config(DEMO_CONFIG_FILE, {"assets": assets}), ErrorLog()))
        cpu_times_s = []
        for now_us in range(SECOND_US, 31 * SECOND_US, controller.period_us):
            payload = Status(columns | {"time": to_datetime(now_us).isoformat()}).encode()
            start_s = time.process_time()
            for asset in assets:
                controller.handle_message(topics.STATUS.create_message(Status.decode(payload), asset), now_us)
            for message in controller.step(now_us):
                message.payload.encode()
            controller.get_wake_time(now_us)
            controller.collect_unsaved_state(now_us, is_forced=False)
            cpu_times_s.append(time.process_time() - start_s)
        click.echo(f"{asset_count} assets: {1000 * np.mean(cpu_times_s):.2f} ms of CPU a tick")


if __name__ == "__main__":
    main()
