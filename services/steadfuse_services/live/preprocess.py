"""The preprocess service: turns sensor blocks into one frame for each tick."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from steadfuse import topics
from steadfuse.recording import Signal
from steadfuse.timestamps import SECOND_US
from steadfuse.topics import Message, Role
from steadfuse_edge.preprocess.frames import FrameBuilder
from steadfuse_edge.preprocess.lags import LoopTiming
from steadfuse_edge.preprocess.tick_scheduler import NEVER_US, BlockError, TickScheduler, to_tick_count
from steadfuse_services.live.clock_correction import ClockCorrector
from steadfuse_services.live.clock_reporter import ClockReporter
from steadfuse_services.live.input_checks import InputChecks
from steadfuse_services.live.model_metadata import apply_model_metadata
from steadfuse_services.runtime.asset_state_store import AssetStateStore
from steadfuse_services.runtime.service import ConnectionOptions, Service, ServiceContext

BATCH_GATHERING_US = 20_000  # a late batch comes as many blocks, and its ticks go to fusion in few messages


class PreprocessService(Service):
    role = Role.PREPROCESS
    connection_options = ConnectionOptions(has_admission_control=True)
    has_warmup = True

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        self.sensors = context.model.description.sensors
        period_us = context.model.description.period_us
        self.frame_builder = FrameBuilder(self.sensors, period_us)
        self.state_store = AssetStateStore(context, "frames", self.frame_builder.create_state(len(context.assets)))
        loop_timing = _get_loop_timing(context)
        self.schedulers = {
            asset: TickScheduler(
                self.sensors, period_us, context.lateness_us, not context.clock.uses_host_time, loop_timing
            )
            for asset in context.assets
        }
        self.correctors = {asset: ClockCorrector(context.config, period_us) for asset in context.assets}
        estimators = {
            asset: {sensor.name: corrector.get_estimator(sensor.name) for sensor in self.sensors}
            for asset, corrector in self.correctors.items()
        }
        self.reporter = ClockReporter(context, self.schedulers, estimators)
        self._wake_times_us = dict.fromkeys(context.assets, NEVER_US)
        self._next_ticks: dict[str, int] = {}
        self._min_batch_wait_us = context.diagnosis_timeout_us
        self.input_checks = InputChecks(context)
        self._warmup_tick: tuple[str, int, dict[str, Signal]] | None = None

    def handle_message(self, message: Message, now_us: int) -> None:
        if message.topic is topics.MODEL_METADATA:
            if model := apply_model_metadata(self.context, message.payload):
                self.input_checks.set_model(model)
            return
        asset, sensor = message.names
        scheduler = self.schedulers[asset]
        if sensor not in scheduler.queues:
            self.input_checks.report_unknown_sensor(asset, sensor, now_us)
            self.context.error_log.error_counts["unknown sensor"] += 1
            return
        signal = message.payload.to_signal()
        corrected_signal = self.correctors[asset].correct_signal(sensor, signal, now_us, message.is_retained)
        block_error = (
            BlockError.FUTURE if corrected_signal is None else scheduler.add_samples(sensor, corrected_signal, now_us)
        )
        self.input_checks.check_block(asset, sensor, signal, now_us)
        if corrected_signal is not signal or scheduler.lags_us:
            self.reporter.watch_asset(asset, now_us)
        if block_error:
            self.context.error_log.record_error(
                f"{block_error.name.lower()} block", f"a block of {asset}/{sensor} {block_error}"
            )
        is_batched = scheduler.wait_us > self._min_batch_wait_us
        self._wake_times_us[asset] = (
            min(self._wake_times_us[asset], now_us + BATCH_GATHERING_US) if is_batched else now_us
        )

    def handle_clock_step(self, step_us: int, now_us: int) -> None:
        self.state_store.handle_clock_step(step_us)
        if not self.context.clock.uses_host_time:
            return
        self.frame_builder.shift_times(self.state_store.state, step_us)
        self.input_checks.handle_clock_step(step_us)
        self.reporter.handle_clock_step(step_us, now_us)
        for asset, scheduler in self.schedulers.items():
            scheduler.handle_clock_step(step_us)
            self.correctors[asset].handle_clock_step(step_us)
            self._wake_times_us[asset] = scheduler.get_wake_time(now_us)
        tick_count = to_tick_count(step_us, self.frame_builder.period_us)
        self._next_ticks = {asset: tick + tick_count for asset, tick in self._next_ticks.items()}

    def step(self, now_us: int) -> list[Message]:
        closed_by_tick_count: dict[int, list[tuple[str, int, dict[str, Signal]]]] = defaultdict(list)
        # A tick's missing samples may be in the backlog. The grace period ends before the monitor's timeout.
        grace_us = (self.context.diagnosis_timeout_us - self.context.lateness_us) // 2 if self.has_backlog else 0
        for asset in [asset for asset, time_us in self._wake_times_us.items() if time_us <= now_us]:
            ticks, samples = self.schedulers[asset].close_ticks(now_us, grace_us)
            self._wake_times_us[asset] = self.schedulers[asset].get_wake_time(now_us)
            if ticks:
                if ticks.start < self._next_ticks.get(asset, ticks.start):  # the stored samples are now in the future
                    self.state_store.put_state([asset], self.frame_builder.create_state(1), now_us)
                self._next_ticks[asset] = ticks.stop
                closed_by_tick_count[len(ticks)].append((asset, ticks.start, samples))
        messages = []
        for tick_count, closed_ticks in closed_by_tick_count.items():
            assets = [asset for asset, _, _ in closed_ticks]
            first_ticks = [first_tick for _, first_tick, _ in closed_ticks]
            state = self.state_store.take_state(assets)
            frames = self.frame_builder.step(
                state, [samples for _, _, samples in closed_ticks], np.array(first_ticks), tick_count
            )
            self.state_store.put_state(assets, state, now_us)
            messages.append(self.state_store.create_message(topics.FRAMES, assets, first_ticks, frames))
            self.input_checks.check_frames(assets, frames, now_us)
            self._warmup_tick = closed_ticks[0] if tick_count == 1 else self._warmup_tick
        return messages + self.reporter.create_messages(now_us) + self.input_checks.take_messages(now_us)

    def get_wake_time(self, now_us: int) -> int:
        return min(min(self._wake_times_us.values()), self.reporter.wake_at_us)

    def warm_up(self) -> None:
        if self._warmup_tick:
            asset, tick, samples = self._warmup_tick
            frames = self.frame_builder.step(self.state_store.take_state([asset]), [samples], np.array([tick]), 1)
            self.state_store.create_message(topics.FRAMES, [asset], [tick], frames).payload.encode()

    def get_state_keys(self) -> Sequence[str]:
        return list(self.state_store.keys.values())

    def restore_state(self, saved_state: Mapping[str, bytes], now_us: int) -> None:
        """Restore each sensor's last reading, which stays valid across a restart until its dropout timeout."""
        dropout_timeouts_us = np.array([sensor.dropout_timeout_us for sensor in self.sensors])
        for asset, state in self.state_store.decode_saved_states(saved_state):
            scheduler = self.schedulers[asset]
            last_sample_times_us = state["heard"][0]
            is_valid = (last_sample_times_us <= now_us) & (now_us - last_sample_times_us <= dropout_timeouts_us)
            if scheduler.next_tick is None and is_valid.any():
                self.state_store.put_state([asset], state, now_us)
                scheduler.resume_from(
                    [
                        int(time_us) if is_sensor_valid else None
                        for time_us, is_sensor_valid in zip(last_sample_times_us, is_valid, strict=True)
                    ],
                    now_us,
                )
                self._wake_times_us[asset] = now_us

    def collect_unsaved_state(self, now_us: int, is_forced: bool) -> dict[str, bytes]:
        return self.state_store.collect_unsaved_state(now_us, is_forced)


def _get_loop_timing(context: ServiceContext) -> LoopTiming | None:
    if (controller := context.config.controller) is None:
        return None
    description = context.model.description
    delay_us = description.period_us if controller.delay is None else round(controller.delay * SECOND_US)
    return LoopTiming(description.period_us, delay_us, description.target.name if description.target else None)
