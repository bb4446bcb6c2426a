"""Measures the estimate's frequency response to the true value, with all sensors and with some absent."""

import itertools
from typing import NamedTuple

import numpy as np

from steadfuse.recording import Floats
from steadfuse_cloud.verification.simulation.closed_loop import (
    SampleGetter,
    TrialInputs,
    compute_hold_ticks,
    simulate_closed_loop,
)
from steadfuse_cloud.verification.simulation.feedback import FrameSource, diagnose_without_sensors
from steadfuse_cloud.verification.simulation.plants import SimulationRig
from steadfuse_edge.control.controller_input import ControllerInput, ControllerInputReader
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_edge.model import Model

PLANT_COUNT = 6
SINE_COUNT = 9
EXCITATION_FRACTION = 0.15  # the RMS of the set point's movement, as a fraction of its range
MIN_USABLE_FRACTION = 0.9  # of the ticks; with fewer the loop is open, and has no gain to change


class EstimatorResponses(NamedTuple):
    omega: Floats  # rad/s
    by_absent_sensors: dict[tuple[str, ...], Floats]  # the estimate over the true value; () has all sensors
    unusable_sensor_sets: list[tuple[str, ...]]  # the sets of absent sensors for which the controller falls back


def measure_estimator_responses(
    parameters: ControllerParameters, model: Model, rig: SimulationRig, max_omega: float, rng: np.random.Generator
) -> EstimatorResponses:
    """Excite the set point with a multisine up to `max_omega` rad/s, and measure with up to two sensors absent."""
    hold_ticks = compute_hold_ticks(parameters)
    low, high = parameters.config.setpoint_range
    tick_count = 6 * hold_ticks
    max_harmonic = np.clip(max_omega * tick_count * parameters.period_s / (2 * np.pi), SINE_COUNT, tick_count // 4)
    harmonics = np.unique(np.geomspace(1, max_harmonic, SINE_COUNT).round().astype(int))
    angles = 2 * np.pi * np.arange(-hold_ticks, tick_count)[:, None, None] * harmonics / tick_count
    multisine = np.sin(angles + rng.uniform(0, 2 * np.pi, (PLANT_COUNT, len(harmonics)))).sum(axis=-1)
    setpoints = (low + high) / 2 + (high - low) * EXCITATION_FRACTION * multisine / multisine.std()
    inputs = TrialInputs.from_setpoints(setpoints.clip(low, high))
    frame_source = FrameSource(model, PLANT_COUNT)
    frames = []

    def record_frames(tick: int, value: Floats, get_samples: SampleGetter) -> ControllerInput:
        frames.append(frame_source.build_frames(tick, get_samples()))
        return ControllerInput.from_estimate(value)

    trajectory = simulate_closed_loop(parameters, rig.create_plants(PLANT_COUNT, rng), record_frames, inputs)
    value_spectrum = np.fft.rfft(trajectory.value[hold_ticks:], axis=0)[harmonics]
    value_power = (np.abs(value_spectrum) ** 2).sum(axis=1)
    sensors = model.description.sensors
    predictors = [
        sensors[index].name for index in np.unique(model.tables.predictors[-1]) if not sensors[index].is_input
    ]
    responses = EstimatorResponses(2 * np.pi * harmonics / (tick_count * parameters.period_s), {}, [])
    input_reader = ControllerInputReader(model, parameters.config)
    for absent_names in itertools.chain(*(itertools.combinations(predictors, count) for count in range(3))):
        is_absent = np.tile(np.isin(model.description.sensor_names, absent_names), (PLANT_COUNT, 1))
        columns = diagnose_without_sensors(model, np.concatenate(frames), is_absent)
        columns = {name: column[hold_ticks:] for name, column in columns.items()}
        estimate = columns["estimate"]
        if np.mean(~input_reader.read_columns(columns).is_uncertain) < MIN_USABLE_FRACTION or np.isnan(estimate).all():
            responses.unusable_sensor_sets.append(absent_names)
            continue
        estimate_spectrum = np.fft.rfft(np.where(np.isnan(estimate), np.nanmean(estimate), estimate), axis=0)[harmonics]
        responses.by_absent_sensors[absent_names] = (estimate_spectrum * value_spectrum.conj()).sum(
            axis=1
        ) / value_power
    return responses
