"""The one rule by which `preprocess`, the uploader and `record` correct timestamps, so that they agree."""

from steadfuse.config.root import Config
from steadfuse.recording import Signal
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.preprocess.offsets import OffsetEstimator
from steadfuse_services.runtime.clock_policy import get_clock_policy

DEFAULT_PERIOD_US = SECOND_US // 10  # without a model


class ClockCorrector:
    """The clock offsets of one asset's sensors."""

    def __init__(self, config: Config, period_us: int = DEFAULT_PERIOD_US) -> None:
        self.estimators: dict[str, OffsetEstimator] = {}
        self._config = config
        self._period_us = period_us
        self._is_enabled = get_clock_policy(config).uses_host_time

    def get_estimator(self, sensor: str) -> OffsetEstimator:
        if sensor not in self.estimators:
            self.estimators[sensor] = OffsetEstimator(self._period_us, counts_from_arrival(self._config, sensor))
        return self.estimators[sensor]

    def correct_signal(self, sensor: str, signal: Signal, now_us: int, is_retained: bool) -> Signal | None:
        """Return `signal` on the host's clock, or None if its time is an outlier. A retained block has any age."""
        if is_retained or not self._is_enabled:
            return signal
        return self.get_estimator(sensor).correct_signal(signal, now_us)

    def handle_clock_step(self, step_us: int) -> None:
        for estimator in self.estimators.values():
            estimator.handle_clock_step(step_us)


def counts_from_arrival(config: Config, sensor: str) -> bool:
    return sensor in config.sensors and config.sensors[sensor].time == "arrival"
