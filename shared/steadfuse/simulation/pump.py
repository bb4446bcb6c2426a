"""A simulated pump, whose load shows in its vibration, temperature, pressure and current."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from steadfuse.recording import Floats, Recording, Signal
from steadfuse.simulation.fault_scenarios import SignalMoments
from steadfuse.timestamps import SECOND_US

PUMP_PERIOD_US = SECOND_US // 10  # the duration of one `Pump.step`
STEPS_PER_PERIOD = 100
LOAD_LAG_S = 0.5
CASING_LAG_S = 3.0
REFERENCE_NAME = "load"
DRIVE_NAME = "drive"

WearKind = Literal["friction", "erosion"]  # a rubbing bearing, or an impeller that lifts less
# The additional load of a worn-out pump at the same drive.
END_OF_LIFE_LOAD: dict[WearKind, float] = {"friction": 0.7, "erosion": -0.7}
WEAR_DURATION_S = 240  # the typical time from the onset of wear to failure
WEAR_GROWTH = 2.0  # The wear rate grows by e to this power over that time.


class PumpSensor(NamedTuple):
    unit: str
    interval_us: int
    offset: float
    gain: float
    noise_sigma: float
    resolution: float


PUMP_SENSORS = {
    "vibration": PumpSensor("g", 1_000, 0.0, 0.22, 0.09, 0.001),
    "temperature": PumpSensor("°C", SECOND_US, 58.0, 4.5, 0.1, 0.05),
    "pressure": PumpSensor("bar", 10_000, 5.0, 0.8, 0.08, 0.002),
    "current": PumpSensor("A", 2_000, 14.0, 2.4, 0.45, 0.01),
}
# The approximate moments of healthy operation, for sizing faults.
HEALTHY_MOMENTS = {
    name: SignalMoments(sensor.offset, 0.65 if name == "vibration" else sensor.gain, sensor.interval_us)
    for name, sensor in PUMP_SENSORS.items()
}


class Pump:
    """A pump whose load follows the drive, plus a disturbance, with a first-order lag.

    A non-empty `shape` simulates a batch of pumps, and is the leading shape of every value.
    """

    def __init__(self, time_us: int, rng: np.random.Generator, shape: tuple[int, ...] = ()) -> None:
        self.time_us = time_us // PUMP_PERIOD_US * PUMP_PERIOD_US
        self.rng = rng
        self.demand = 0.0
        self.load: Any = np.zeros(shape)[()]
        self.wear_load = 0.0  # the load that wear adds
        self.casing_heat = np.zeros((*shape, 1))
        self.angle = np.zeros((*shape, 1))
        # First-order random processes: the load disturbance, then each sensor's deviation from the load.
        self._process_sigmas = np.array([0.15, *[0.04] * len(PUMP_SENSORS)])
        time_constants_s = np.array([4.0, *[0.8] * len(PUMP_SENSORS)])
        self._process_decay = np.exp(-PUMP_PERIOD_US / SECOND_US / time_constants_s)
        self._process_state = np.zeros((*shape, len(time_constants_s)))

    def sample_demand(self) -> float:
        """Return the open-loop drive for one period. The demand changes at random every few seconds."""
        if self.rng.random() < PUMP_PERIOD_US / (7 * SECOND_US):
            self.demand = self.rng.uniform(-2, 2)
        return self.demand

    def step(self, drive: ArrayLike, noise_scale: ArrayLike = 1.0) -> Recording:
        """Advance by one period at `drive`, and return its samples. `noise_scale` scales every sensor's noise."""
        period_fractions = np.arange(1, STEPS_PER_PERIOD + 1) / STEPS_PER_PERIOD
        elapsed_s = period_fractions * PUMP_PERIOD_US / SECOND_US
        times_us = self.time_us + np.arange(1, STEPS_PER_PERIOD + 1) * (PUMP_PERIOD_US // STEPS_PER_PERIOD)
        previous_state = self._process_state
        innovations = self.rng.standard_normal(self._process_state.shape)
        self._process_state = (
            self._process_decay * previous_state
            + self._process_sigmas * np.sqrt(1 - self._process_decay**2) * innovations
        )
        steady_state_load = (np.asarray(drive) + previous_state[..., 0] + self.wear_load)[..., None]
        load = steady_state_load + (self.load[..., None] - steady_state_load) * np.exp(-elapsed_s / LOAD_LAG_S)
        sensor_deviations = (
            previous_state[..., 1:, None] + (self._process_state - previous_state)[..., 1:, None] * period_fractions
        )
        vibration_load, heat, head, torque = load + np.moveaxis(sensor_deviations, -2, 0)
        angle = self.angle + 2 * np.pi * np.cumsum(49 + 1.5 * load, axis=-1) * elapsed_s[0]
        heating_fraction = 1 - math.exp(-elapsed_s[-1] / CASING_LAG_S)
        self.casing_heat = self.casing_heat + (heat.mean(axis=-1, keepdims=True) - self.casing_heat) * heating_fraction
        self.time_us = int(times_us[-1])
        self.load = load[..., -1][()]
        self.angle = angle[..., -1:] % (2 * np.pi)
        responses: dict[str, Floats] = {
            "vibration": np.maximum(4 + vibration_load, 0.1) * (np.sin(angle) + 0.3 * np.cos(2 * angle)),
            "temperature": self.casing_heat.repeat(STEPS_PER_PERIOD, axis=-1),
            "pressure": head + 0.05 * head**2,
            "current": torque + 0.08 * np.cos(angle),
        }
        samples = {}
        for name, sensor in PUMP_SENSORS.items():
            is_sampled = times_us % sensor.interval_us == 0
            value = sensor.offset + sensor.gain * responses[name][..., is_sampled]
            value += np.asarray(noise_scale)[..., None] * sensor.noise_sigma * self.rng.standard_normal(value.shape)
            samples[name] = Signal(
                times_us[is_sampled], (value / sensor.resolution).round() * sensor.resolution, sensor.unit
            )
        return samples


class WearProfile(NamedTuple):
    """Wear that grows exponentially from `start_us` to `end_us`."""

    kind: WearKind
    start_us: int
    end_us: int

    def compute_load(self, time_us: int) -> float:
        worn_fraction = min(max((time_us - self.start_us) / (self.end_us - self.start_us), 0), 1)
        return END_OF_LIFE_LOAD[self.kind] * math.expm1(WEAR_GROWTH * worn_fraction) / math.expm1(WEAR_GROWTH)


def simulate_recording(
    duration_s: float, start_us: int, rng: np.random.Generator, wear: WearKind | None = None
) -> Recording:
    """Simulate `duration_s` of open-loop operation from `start_us`, with the true load as a reference.

    With `wear`, the recording also has the drive, and ends in failure.
    """
    pump = Pump(start_us, rng)
    periods = []
    end_us = start_us + round(duration_s * SECOND_US)
    wear_profile = wear and WearProfile(
        wear, end_us - round(rng.uniform(0.8, 1.2) * WEAR_DURATION_S * SECOND_US), end_us
    )
    for _ in range(round(duration_s * SECOND_US / PUMP_PERIOD_US)):
        drive = pump.sample_demand()
        drive_samples = {}
        if wear_profile:
            pump.wear_load = wear_profile.compute_load(pump.time_us)
            drive_samples[DRIVE_NAME] = Signal(np.array([pump.time_us]), np.array([drive]))
        periods.append(
            pump.step(drive) | {REFERENCE_NAME: Signal(np.array([pump.time_us]), np.array([pump.load]))} | drive_samples
        )
    return {
        name: Signal(
            np.concatenate([samples[name].time for samples in periods]),
            np.concatenate([samples[name].value for samples in periods]),
            first_signal.unit,
        )
        for name, first_signal in periods[0].items()
    }
