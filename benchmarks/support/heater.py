"""A slow plant for `closed_loop`: a steam heater with a lag of 60 s, a dead time of 10 s and a sticky valve."""

import numpy as np

from steadfuse.config.controller import ControllerConfig, PlantModel
from steadfuse.config.sensors import SensorConfig
from steadfuse.recording import Floats, Recording, Signal
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.verification.simulation.closed_loop import SampleGetter, TrialInputs, simulate_closed_loop
from steadfuse_cloud.verification.simulation.plants import LinearPlantBatch
from steadfuse_edge.control.controller_input import ControllerInput
from steadfuse_edge.control.parameters import ControllerParameters

STICKY_PLANT = PlantModel(gain=0.6, lag=60, dead_time=10, stiction=2)
HEATER_CONTROLLER = ControllerConfig(
    setpoint=70, setpoint_range=(55, 85), output_range=(0, 100), fallback=20, plant=STICKY_PLANT
)
CONTROLLED_SENSOR = "outlet"
SENSOR_CONFIGS = {"command": SensorConfig(is_input=True)}
# Each sensor's noise, slow drift and resolution. Their units are °C, kg/h and bar.
HEATER_SENSORS = {
    "outlet": (0.05, 0.04, 0.01),
    "pipe": (0.08, 0.08, 0.01),
    "shell": (0.1, 0.15, 0.1),
    "steam flow": (2.0, 1.5, 0.1),
    "steam pressure": (0.02, 0.01, 0.001),
}
DRIFT_DECAY = np.exp(-1 / 120)


class HeaterBatch(LinearPlantBatch):
    def __init__(self, parameters: ControllerParameters, plant_count: int, rng: np.random.Generator) -> None:
        super().__init__(parameters, plant_count, rng)
        self.time_us = 0
        self.pipe = self.value
        self.wall = self.position
        self.sensor_drifts = np.zeros((len(HEATER_SENSORS), plant_count))

    def step(self, commands: Floats, noise_scale: Floats) -> None:
        super().step(commands, noise_scale)
        self.time_us += SECOND_US
        self.pipe = self.pipe + (self.value - self.pipe) / 8
        self.wall = self.wall + (self.position - self.wall) / 15
        true_values = [
            self.value,
            0.96 * self.pipe + 1,
            0.9 * self.value + 0.08 * self.wall + 12,
            8 * self.position - 0.01 * self.position**2,
            1 + 0.04 * self.position,
        ]
        noise_sigma, drift_sigma, resolution = np.array(list(HEATER_SENSORS.values())).T[..., None]
        drift_innovations, white_noise = self.rng.standard_normal((2, *self.sensor_drifts.shape))
        self.sensor_drifts = (
            DRIFT_DECAY * self.sensor_drifts + drift_sigma * np.sqrt(1 - DRIFT_DECAY**2) * drift_innovations
        )
        readings = (
            (true_values + self.sensor_drifts + noise_scale * noise_sigma * white_noise) / resolution
        ).round() * resolution
        self.readings = np.vstack([readings, commands]).T[..., None]

    def get_samples(self) -> list[Recording]:
        time_us = np.array([self.time_us])
        names = (*HEATER_SENSORS, *SENSOR_CONFIGS)
        return [
            {name: Signal(time_us, value) for name, value in zip(names, plant_readings, strict=True)}
            for plant_readings in self.readings
        ]


def remove_stiction(parameters: ControllerParameters) -> ControllerParameters:
    return ControllerParameters(
        parameters.config.model_copy(update={"plant": STICKY_PLANT.model_copy(update={"stiction": 0})}),
        parameters.period_s,
    )


class HeaterRig:
    """The heater's trial rig. `healthy_recording` covers six hours in closed loop, without valve stiction."""

    name = "the simulated heater"

    def __init__(self, parameters: ControllerParameters) -> None:
        self.parameters = parameters
        rng = np.random.default_rng(0)
        tick_samples = []
        stiction_free = remove_stiction(parameters)

        def record_and_feed_back(tick: int, value: Floats, get_samples: SampleGetter) -> ControllerInput:
            tick_samples.append(get_samples()[0])
            return ControllerInput.from_estimate(tick_samples[-1][CONTROLLED_SENSOR].value)

        setpoints = rng.uniform(*HEATER_CONTROLLER.setpoint_range, (36, 1)).repeat(600, axis=0)
        trajectory = simulate_closed_loop(
            stiction_free,
            HeaterBatch(stiction_free, 1, rng),
            record_and_feed_back,
            TrialInputs.from_setpoints(setpoints),
        )
        time_us = SECOND_US * np.arange(1, len(tick_samples) + 1)
        self.healthy_recording = {
            name: Signal(time_us, np.concatenate([samples[name].value for samples in tick_samples]))
            for name in tick_samples[0]
        }
        self.true_value = Signal(time_us, trajectory.value[:, 0])

    def create_plants(self, plant_count: int, rng: np.random.Generator) -> HeaterBatch:
        return HeaterBatch(self.parameters, plant_count, rng)
