"""Warns, when data first arrives, of any difference from what the model expects."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from steadfuse import topic_filters, topics
from steadfuse.recording import Floats, Signal
from steadfuse.timestamps import SECOND_US
from steadfuse.topics import Message
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import FRESH
from steadfuse_edge.preprocess.input_checks import InputWarning, SensorInputCheck
from steadfuse_edge.preprocess.tick_scheduler import NEVER_US
from steadfuse_services.live.input_warnings import InputWarnings
from steadfuse_services.runtime.service import ServiceContext

FIRST_SAMPLE_TIMEOUT_US = 20 * SECOND_US


class InputChecks:
    def __init__(self, context: ServiceContext) -> None:
        model = context.model
        self.context = context
        sensors = model.description.sensors
        self.sensor_names = model.description.sensor_names
        # An asset is removed once all its sensors have been checked, and then costs nothing.
        self._pending_checks = {asset: _create_checks(model) for asset in context.assets}
        # A retrained model has other ranges, and only fusion knows whether one runs.
        self._has_trained_ranges = context.config.retraining is None
        self._silent_sensors = {(asset, name) for asset in context.assets for name in self.sensor_names}
        self._first_sample_timeout_us = max(FIRST_SAMPLE_TIMEOUT_US, *(sensor.dropout_timeout_us for sensor in sensors))
        self._first_sample_deadline_us: int | None = None if context.clock.has_timers else NEVER_US
        self._warnings = InputWarnings()
        self._outbox: list[Message] = []

    def set_model(self, active_model: Model) -> None:
        self._pending_checks = {asset: _create_checks(active_model) for asset in self._pending_checks}
        self._has_trained_ranges = True

    def report_unknown_sensor(self, asset: str, sensor: str, now_us: int) -> None:
        names_by_casefold = {name.casefold(): name for name in self.sensor_names}
        close_matches = get_close_matches(sensor[: topic_filters.MAX_NAME_LENGTH].casefold(), names_by_casefold, 1)
        hint = (
            f"Is it {names_by_casefold[close_matches[0]]!r}?"
            if close_matches
            else f"It has {', '.join(self.sensor_names)}"
        )
        self._queue_warnings(
            asset, sensor, [("unknown", f"data comes for {sensor!r}, which the model does not have. {hint}")], now_us
        )

    def check_block(self, asset: str, sensor: str, signal: Signal, now_us: int) -> None:
        if (checks := self._pending_checks.get(asset)) and not checks[sensor].is_timing_checked:
            self._silent_sensors.discard((asset, sensor))
            self._queue_warnings(asset, sensor, checks[sensor].check_block(signal), now_us)
            self._remove_if_checked(asset)

    def check_frames(self, assets: Sequence[str], frames: Floats, now_us: int) -> None:
        if not (self._pending_checks and self._has_trained_ranges):
            return
        for row, (asset, fresh_values) in enumerate(zip(assets, frames[..., FRESH].max(axis=0).tolist(), strict=True)):
            if checks := self._pending_checks.get(asset):
                for index, (name, check) in enumerate(checks.items()):
                    if fresh_values[index] and not check.is_level_checked:
                        self._queue_warnings(asset, name, check.check_frames(frames[:, row, index]), now_us)
                        self._remove_if_checked(asset)

    def take_messages(self, now_us: int) -> list[Message]:
        if self._first_sample_deadline_us is None:
            self._first_sample_deadline_us = now_us + self._first_sample_timeout_us
        elif now_us >= self._first_sample_deadline_us:
            self._first_sample_deadline_us = NEVER_US
            for asset, sensor in sorted(self._silent_sensors):
                topic = topics.PLAIN_READING.format_name(asset, sensor)
                text = f"nothing has come from {sensor}. Send to {topic}, or add [[sources]]"
                self._queue_warnings(asset, sensor, [("unheard", text)], now_us)
        messages = self._outbox
        self._outbox = []
        return messages

    def handle_clock_step(self, step_us: int) -> None:
        if self._first_sample_deadline_us is not None:
            self._first_sample_deadline_us += step_us

    def _remove_if_checked(self, asset: str) -> None:
        if all(check.is_timing_checked and check.is_level_checked for check in self._pending_checks[asset].values()):
            del self._pending_checks[asset]

    def _queue_warnings(self, asset: str, sensor: str, warnings: Iterable[InputWarning], now_us: int) -> None:
        for subject, text in warnings:
            self._outbox += self._warnings.warn_once(asset, sensor, subject, text, now_us)


def _create_checks(model: Model) -> dict[str, SensorInputCheck]:
    sensors = model.description.sensors
    return {sensor.name: SensorInputCheck(sensor, model.tables, index) for index, sensor in enumerate(sensors)}
