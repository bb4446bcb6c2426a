"""Batches of simulated plants, for closed-loop trials."""

from typing import Protocol

import numpy as np

from steadfuse.recording import Floats, Recording, Signal
from steadfuse.simulation import pump
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_edge.control.state_space import discretise_plant

DISTURBANCE_FRACTION = 0.05  # the load disturbance's standard deviation, as a fraction of the set-point range
DISTURBANCE_TIME_SCALES = 8  # its time constant, in multiples of the plant's time scale


class PlantBatch(Protocol):
    """Plants that start at rest at time 0. Each array has one entry for each plant."""

    value: Floats

    def step(self, commands: Floats, noise_scale: Floats) -> None:
        """Advance by one tick under `commands`, with the sensors' noise multiplied by `noise_scale`."""

    def get_samples(self) -> list[Recording]:
        """Return each plant's samples since the previous tick."""


class SimulationRig(Protocol):
    """A kind of plant, with sensors."""

    name: str
    healthy_recording: Recording
    true_value: Signal  # the plant's value in `healthy_recording`

    def create_plants(self, plant_count: int, rng: np.random.Generator) -> PlantBatch:
        """The same `rng` gives the same disturbances and noise, whatever the commands."""


class LinearPlantBatch:
    """The configured plant model, with its stiction and a random load disturbance. It has no sensors."""

    def __init__(self, parameters: ControllerParameters, plant_count: int, rng: np.random.Generator) -> None:
        self.plant = discretise_plant(parameters)
        self.stiction = parameters.plant.stiction
        self.rng = rng
        self.rest_output, self.rest_value = parameters.operating_point
        low, high = parameters.config.setpoint_range
        self.disturbance_sigma = DISTURBANCE_FRACTION * (high - low)
        if parameters.plant.integrating:
            self.disturbance_sigma /= 2  # such a loop's slow integral term rejects very little of a load disturbance
        self.disturbance_decay = np.exp(-parameters.period_s / parameters.time_scale_s / DISTURBANCE_TIME_SCALES)
        self.effective_gain = parameters.effective_gain
        self.state = np.zeros((plant_count, len(self.plant.a)))
        self.position = np.full(plant_count, self.rest_output)
        self.load = np.zeros(plant_count)
        self.value = np.full(plant_count, self.rest_value)

    def step(self, commands: Floats, noise_scale: Floats) -> None:
        # The actuator holds its position until the command differs by more than `stiction`, and then jumps to it.
        self.position = np.where(np.abs(commands - self.position) > self.stiction, commands, self.position)
        innovation_sigma = self.disturbance_sigma * np.sqrt(1 - self.disturbance_decay**2)
        self.load = self.disturbance_decay * self.load + innovation_sigma * self.rng.standard_normal(len(commands))
        drive = self.position - self.rest_output + self.load / self.effective_gain
        self.state = self.state @ self.plant.a.T + np.outer(drive, self.plant.b)
        self.value = self.rest_value + self.state @ self.plant.c[0]

    def get_samples(self) -> list[Recording]:
        return [{} for _ in self.value]


class PumpBatch:
    """As in the simulator service, a command acts from the tick after its own."""

    def __init__(self, plant_count: int, rng: np.random.Generator) -> None:
        self.pump = pump.Pump(0, rng, (plant_count,))
        self.drive = np.zeros(plant_count)
        self.value = np.zeros(plant_count)

    def step(self, commands: Floats, noise_scale: Floats) -> None:
        self.signals = self.pump.step(self.drive, noise_scale)
        self.drive = commands
        self.value = self.pump.load

    def get_samples(self) -> list[Recording]:
        return [
            {name: Signal(signal.time, signal.value[plant]) for name, signal in self.signals.items()}
            for plant in range(len(self.value))
        ]


class PumpRig:
    name = "the simulated pump"

    def __init__(self, duration_s: float = 600) -> None:
        self.healthy_recording = pump.simulate_recording(duration_s, 0, np.random.default_rng(0))
        self.true_value = self.healthy_recording.pop(pump.REFERENCE_NAME)

    def create_plants(self, plant_count: int, rng: np.random.Generator) -> PlantBatch:
        return PumpBatch(plant_count, rng)
