"""A controller's settings at one period, with every default filled in. Times are in seconds."""

import math
from dataclasses import dataclass

from steadfuse.config.controller import ControllerConfig, Gains, GainSets, PlantModel
from steadfuse.errors import SteadfuseError
from steadfuse_edge.monitor.modes import DWELL_TICKS


@dataclass(frozen=True)
class ControllerParameters:
    config: ControllerConfig
    period_s: float

    @property
    def gains(self) -> tuple[Gains, Gains, Gains]:
        if self.config.gains is None:
            raise SteadfuseError("the config has no [controller.gains]; `steadfuse verify CONFIG` proposes them")
        return self.config.gains.by_mode

    @property
    def plant(self) -> PlantModel:
        if self.config.plant is None:
            raise SteadfuseError("the config has no [controller.plant]; `steadfuse verify --step FILE` fits one")
        return self.config.plant

    def with_gains(self, gains: GainSets) -> "ControllerParameters":
        return ControllerParameters(self.config.model_copy(update={"gains": gains}), self.period_s)

    def to_ticks(self, duration_s: float) -> int:
        return math.ceil(duration_s / self.period_s - 1e-9)

    @property
    def dwell_ticks(self) -> int:
        return max(self.to_ticks(self.config.dwell), 1) if self.config.dwell else DWELL_TICKS

    @property
    def delay_s(self) -> float:
        return self.period_s if self.config.delay is None else self.config.delay

    @property
    def time_scale_s(self) -> float:
        """The plant's time scale. Without a plant model, the nominal integral time is used."""
        if (plant := self.config.plant) is None:
            return max(self.gains[0].kp / self.gains[0].ki, 5 * self.period_s)
        time_scale_s = plant.lag + plant.second_lag + plant.dead_time
        if plant.integrating:  # An integrator has no time constant, so that of the closed loop is added.
            nominal = self.gains[0]
            time_scale_s += 1 / (abs(plant.gain * nominal.kp) or math.sqrt(abs(plant.gain * nominal.ki)))
        return max(time_scale_s, 5 * self.period_s)

    @property
    def effective_gain(self) -> float:
        """The plant's change per unit of output: in steady state or, if it is integrating, within `time_scale_s`."""
        return self.plant.gain * (self.time_scale_s if self.plant.integrating else 1)

    @property
    def operating_point(self) -> tuple[float, float]:
        """An output, and the plant's steady-state value at that output."""
        return self.plant.rest or (sum(self.config.output_range) / 2, sum(self.config.setpoint_range) / 2)

    @property
    def derivative_decay(self) -> float:
        """The fraction of the filtered derivative that remains after one tick."""
        nominal = self.gains[0]
        default_lag_s = max(nominal.kd / nominal.kp / 8 if nominal.kp else 0, self.period_s)
        return math.exp(-self.period_s / (self.config.derivative_lag or default_lag_s))

    @property
    def max_move(self) -> float:
        return (self.config.rate_limit or math.inf) * self.period_s

    @property
    def fallback_move(self) -> float:
        low, high = self.config.output_range
        return min(
            (self.config.fallback_rate or (high - low) / (10 * self.time_scale_s)) * self.period_s, self.max_move
        )

    @property
    def tolerance(self) -> float:
        low, high = self.config.setpoint_range
        return self.config.tolerance or 0.05 * (high - low)

    @property
    def tracking_timeout_ticks(self) -> int:
        return self.to_ticks(self.config.follow_time or 10 * self.time_scale_s)
