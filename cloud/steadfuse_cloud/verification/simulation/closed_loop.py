"""Runs the controller's own code against many simulated plants at once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from steadfuse.recording import Bools, Floats, Ints, Recording
from steadfuse.simulation.fault_injection import FaultInjection, inject_faults
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.verification.simulation.plants import PlantBatch
from steadfuse_edge.control.controller_input import ControllerInput
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_edge.control.state_space import build_closed_loop, compute_spectral_radius
from steadfuse_edge.control.supervisor import ControlSupervisor

MAX_HOLD_TICKS = 3000  # the longest that a set point is held to let a slow integral term settle
SampleGetter = Callable[[], list[Recording]]  # returns a tick's samples, which are generated only on demand
# Maps the tick index, the true values and the samples to the controller's input.
Feedback = Callable[[int, Floats, SampleGetter], ControllerInput]


class TrialInputs(NamedTuple):
    """Each plant's inputs. Arrays are (tick, plant), and row `t` is at the time of `t + 1` periods."""

    setpoints: Floats
    noise_scale: Floats
    injections: Sequence[Sequence[FaultInjection]]

    @classmethod
    def from_setpoints(cls, setpoints: Floats) -> "TrialInputs":
        return cls(setpoints, np.ones(setpoints.shape), [[]] * setpoints.shape[1])


class LoopTrajectory(NamedTuple):
    """Each array is (tick, plant)."""

    value: Floats
    estimate: Floats
    is_data_lost: Bools
    output: Floats
    mode: Ints
    basis: Ints
    not_following: Bools


def read_true_value(tick: int, value: Floats, get_samples: object) -> ControllerInput:
    return ControllerInput.from_estimate(value)


def simulate_closed_loop(
    parameters: ControllerParameters,
    plants: PlantBatch,
    feedback: Feedback,
    inputs: TrialInputs,
    on_tick: Callable[[], None] = lambda: None,
) -> LoopTrajectory:
    """Simulate `plants` under control for each tick of `inputs`, and call `on_tick` after each."""
    supervisor = ControlSupervisor(parameters)
    plant_count = len(inputs.injections)
    period_us = round(parameters.period_s * SECOND_US)
    state = supervisor.create_state(plant_count)
    state |= {"automatic": np.ones(plant_count, bool), "output": np.full(plant_count, parameters.operating_point[0])}

    def get_faulty_samples() -> list[Recording]:
        recordings = plants.get_samples()
        end_us = (tick + 1) * period_us
        for recording, faults in zip(recordings, inputs.injections, strict=True):
            for fault in faults:
                if fault.start_us < end_us and fault.end_us > end_us - period_us:
                    recording[fault.sensor] = inject_faults(fault.sensor, recording[fault.sensor], [fault])
        return recordings

    rows = []
    for tick, (setpoint, noise_scale) in enumerate(zip(inputs.setpoints, inputs.noise_scale, strict=True)):
        plants.step(state["output"], noise_scale)
        controller_input = feedback(tick, plants.value, get_faulty_samples)
        state = supervisor.step(state | {"setpoint": setpoint}, controller_input)
        state_values = (state[name] for name in LoopTrajectory._fields[3:])
        rows.append((plants.value, controller_input.estimate, controller_input.is_data_lost, *state_values))
        on_tick()
    return LoopTrajectory(*map(np.array, zip(*rows, strict=True)))


def compute_hold_ticks(parameters: ControllerParameters) -> int:
    """Return how long each set point is held: enough for the degraded mode, and a slow integral term, to settle."""
    spectral_radius = compute_spectral_radius(build_closed_loop(parameters, parameters.gains[0]).a)
    slowest_pole_ticks = min(round(1.5 / max(1 - spectral_radius, 1e-9)), MAX_HOLD_TICKS)
    return max(parameters.to_ticks(6 * parameters.time_scale_s), slowest_pole_ticks, 60)


def sample_setpoint_steps(
    parameters: ControllerParameters, level_count: int, plant_count: int, rng: np.random.Generator
) -> Floats:
    """Return set points (tick, plant): the middle of the range, and then steps to alternate sides of it."""
    low, high = parameters.config.setpoint_range
    signs = rng.choice([-1, 1], plant_count) * (-1) ** np.arange(level_count)[:, None]
    offsets = signs * rng.uniform(0.1, 0.4, (level_count, plant_count)) * (np.arange(level_count) > 0)[:, None]
    return ((low + high) / 2 + (high - low) * offsets).repeat(compute_hold_ticks(parameters), axis=0)
