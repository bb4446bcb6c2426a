"""Uploads samples and statuses to the recorder. Each batch stays on disk until the recorder acknowledges it."""

from collections import Counter
from typing import Any

from steadfuse import topics
from steadfuse.config.retraining import RetrainingConfig
from steadfuse.errors import SteadfuseError
from steadfuse.formatting import format_count, format_duration
from steadfuse.messages.alarms import Alarm, Event
from steadfuse.messages.samples import SampleBlock, Status
from steadfuse.messages.upload import UploadAck, UploadBatch
from steadfuse.stored_names import map_stored_names
from steadfuse.timestamps import MAX_TIME_US, SECOND_US
from steadfuse.topics import Message, Role
from steadfuse.validation import StrictModel
from steadfuse_edge.preprocess.tick_scheduler import CLOCK_TOLERANCE_US, NEVER_US, to_tick_count
from steadfuse_services.live.clock_correction import ClockCorrector
from steadfuse_services.recording.batch_codec import MAX_BATCH_VALUES, BatchContents, UploadBatchBuilder
from steadfuse_services.recording.disk_queue import DiskQueue, format_serial
from steadfuse_services.runtime.service import Service, ServiceContext
from steadfuse_services.storage.state_file import recover_state_file, write_state_file
from steadfuse_services.storage.state_paths import get_state_path

BATCH_INTERVAL_US = 5 * SECOND_US
RETRY_TIMEOUT_US = 10 * SECOND_US
MAX_IN_FLIGHT = 4
LOSS_REPORT_INTERVAL_US = 600 * SECOND_US  # This applies while losses continue.
DISK_BLOCK_BYTES = 4096  # This is the least space that a file occupies.
LOSS_REASONS = {
    "full": "the queue for the cloud is full",
    "disk": "the queue's disk has failed",
    "gap": "no status was received for them",
}


class UploaderState(StrictModel):
    last_tick_times_us: dict[str, int] = {}  # noqa: RUF012 - The time of each asset's last tick in a batch, in µs.
    unreported_losses: dict[str, dict[str, int]] = {}  # noqa: RUF012 - Unreported lost ticks, by cause and asset.

    model_config = map_stored_names(last_tick_times_us="newest", unreported_losses="untold")


class UploaderService(Service):
    role = Role.COURIER

    def __init__(self, context: ServiceContext) -> None:
        config = context.config
        self.retraining_config = config.retraining or RetrainingConfig()
        super().__init__(
            ServiceContext(
                config.model_copy(update={"assets": config.shard_recorded_assets, "shard": None}), context.error_log
            )
        )
        self.name = config.get_service_name(self.role)
        self.period_us = context.model.description.period_us
        self.sensor_names = context.model.description.sensor_names
        self._correctors = {asset: ClockCorrector(config, self.period_us) for asset in config.shard_recorded_assets}
        self.queue = DiskQueue(get_state_path(config, "queue") / self.name)
        self.batch_builder = UploadBatchBuilder()
        state = recover_state_file(self.queue.directory, UploaderState(), UploaderState(), context.error_log)
        self._last_tick_times_us = state.last_tick_times_us
        self._unreported_losses = {cause: Counter(state.unreported_losses.get(cause)) for cause in LOSS_REASONS}
        self._offsets: dict[str, dict[str, float | None]] = {asset: {} for asset in config.shard_recorded_assets}
        self._serial = int(max(self.queue.file_sizes, default=0))
        self._in_flight: dict[str, int] = {}  # Each unacknowledged batch has its send time in µs.
        self._next_flush_us = NEVER_US
        self._next_loss_report_us = 0
        self._window_size = 1

    def handle_message(self, message: Message, now_us: int) -> None:
        payload = message.payload
        if isinstance(payload, UploadAck):
            if message.names == (self.name,) and (name := format_serial(payload.serial)) in self.queue.file_sizes:
                self.queue.remove_batch(name)
                self._in_flight.pop(name, None)
                self._window_size = MAX_IN_FLIGHT
        elif isinstance(payload, Alarm):
            self._offsets[message.names[0]][payload.sensor] = None if payload.is_in_maintenance else payload.offset
        elif isinstance(payload, Status):
            self._add_status(message.names[0], payload, now_us)
        elif isinstance(payload, SampleBlock) and message.names[1] in self.sensor_names and not message.is_retained:
            asset, sensor = message.names
            signal = self._correctors[asset].correct_signal(sensor, payload.to_signal(), now_us, is_retained=False)
            # `preprocess` refuses samples from the future too.
            if signal is not None and signal.time[-1] <= self._get_max_time_us(now_us):
                self._reserve_capacity(len(signal.time), now_us)
                self.batch_builder.add_samples(asset, sensor, signal)

    def handle_clock_step(self, step_us: int, now_us: int) -> None:
        """Shift the last tick times by `step_us`, so that the ticks that a forward step skips do not count as lost."""
        if self.context.clock.uses_host_time:
            shift_us = to_tick_count(step_us, self.period_us) * self.period_us
            self._last_tick_times_us = {
                asset: time_us + shift_us for asset, time_us in self._last_tick_times_us.items()
            }
            for corrector in self._correctors.values():
                corrector.handle_clock_step(step_us)

    def _add_status(self, asset: str, status: Status, now_us: int) -> None:
        time_us = status.time_us
        offsets = self._offsets[asset]
        if not 0 <= time_us <= self._get_max_time_us(now_us):
            raise ValueError("the status is dated before 1970, or in the future")
        row: dict[str, Any] = status.columns | {f"{name}.offset": offsets.get(name, 0.0) for name in self.sensor_names}
        del row["time"]
        self._reserve_capacity(len(row), now_us)
        self.batch_builder.add_tick(asset, time_us, row)
        if (missed_count := (time_us - self._last_tick_times_us.get(asset, time_us)) // self.period_us - 1) > 0:
            self._record_loss("gap", {asset: missed_count})
        self._last_tick_times_us[asset] = time_us

    def _get_max_time_us(self, now_us: int) -> int:
        return now_us + CLOCK_TOLERANCE_US if self.context.clock.uses_host_time else MAX_TIME_US

    def _reserve_capacity(self, value_count: int, now_us: int) -> None:
        if self.batch_builder.value_count + value_count > MAX_BATCH_VALUES:
            self._flush_batch(now_us)
        self._next_flush_us = min(self._next_flush_us, now_us + BATCH_INTERVAL_US)

    def step(self, now_us: int) -> list[Message]:
        if not 0 < self._next_flush_us - now_us <= BATCH_INTERVAL_US:
            self._flush_batch(now_us)
        return self._report_losses(now_us) + self._send_batches(now_us)

    def get_wake_time(self, now_us: int) -> int:
        return self._next_flush_us

    def get_retained_messages(self) -> list[Message]:
        self.queue.remove_temporary_files()
        self._in_flight.clear()
        return []

    def shut_down(self, now_us: int) -> None:
        self._flush_batch(now_us)

    def _flush_batch(self, now_us: int) -> None:
        builder = self.batch_builder
        self.batch_builder = UploadBatchBuilder()
        self._next_flush_us = NEVER_US
        if not builder.value_count:
            return
        contents = builder.build_contents()
        data = contents.compress()
        self._serial = max(self._serial + 1, now_us)
        capacity_bytes = self.retraining_config.queue_megabytes * 1e6 - len(data)
        try:
            # The newest data matters most for retraining, so the oldest batches are discarded.
            while (
                self.queue.file_sizes
                and self.queue.size_bytes + DISK_BLOCK_BYTES * (len(self.queue.file_sizes) + 1) > capacity_bytes
            ):
                self._discard_batch(next(iter(self.queue.file_sizes)))
            self.queue.add_batch(format_serial(self._serial), data)
        except (SteadfuseError, OSError) as error:
            self.context.error_log.record_error("disk failure", str(error))
            self._record_loss("disk", _count_ticks(contents))
        self._save_state()

    def _discard_batch(self, name: str) -> None:
        if data := self._read_or_skip_batch(name):
            self._record_loss("full", _count_ticks(BatchContents.decompress(data)))
            self.queue.remove_batch(name)
        self._in_flight.pop(name, None)

    def _read_or_skip_batch(self, name: str) -> bytes | None:
        """Return the compressed batch `name`. An unreadable batch is skipped, or it would block the queue."""
        if batch := self.queue.read_batch(name, self.context.error_log):
            return batch[0]
        self.queue.skip_batch(name)
        return None

    def _save_state(self) -> None:
        try:
            write_state_file(
                self.queue.directory,
                UploaderState(
                    last_tick_times_us=self._last_tick_times_us, unreported_losses=dict(self._unreported_losses)
                ),
            )
        except SteadfuseError as error:
            self.context.error_log.record_error("disk failure", str(error))

    def _record_loss(self, cause: str, tick_counts: dict[str, int]) -> None:
        self._unreported_losses[cause].update(tick_counts)
        self.context.error_log.error_counts["unrecorded tick"] += sum(tick_counts.values())

    def _report_losses(self, now_us: int) -> list[Message]:
        is_rate_limited = 0 < self._next_loss_report_us - now_us <= LOSS_REPORT_INTERVAL_US
        if is_rate_limited or not any(self._unreported_losses.values()):
            return []
        self._flush_batch(now_us)  # Otherwise the state file would cover ticks that a crash can still lose.
        self._next_loss_report_us = now_us + LOSS_REPORT_INTERVAL_US
        messages = []
        for cause, tick_counts in self._unreported_losses.items():
            for asset, tick_count in tick_counts.items():
                duration = format_duration(tick_count * self.period_us / SECOND_US)
                text = f"the recording lacks {format_count(tick_count, 'tick')} ({duration}): {LOSS_REASONS[cause]}"
                self.context.error_log.record_error("lost recording", f"{asset}: {text}")
                messages.append(
                    topics.EVENT.create_message(
                        Event.create_for_asset(asset, now_us, "input", text, "unrecorded"), asset
                    )
                )
            tick_counts.clear()
        self._save_state()
        return messages

    def _send_batches(self, now_us: int) -> list[Message]:
        if any(abs(now_us - sent_us) > RETRY_TIMEOUT_US for sent_us in self._in_flight.values()):
            self._in_flight = {}
            self._window_size = 1  # One batch is enough to detect that the recorder is reachable again.
        messages = []
        while len(self._in_flight) < self._window_size:
            if (name := next((name for name in self.queue.file_sizes if name not in self._in_flight), None)) is None:
                break
            if data := self._read_or_skip_batch(name):
                self._in_flight[name] = now_us
                messages.append(topics.UPLOAD_BATCH.create_message(UploadBatch(serial=int(name), data=data), self.name))
        return messages


def _count_ticks(contents: BatchContents) -> dict[str, int]:
    return {asset: len(ticks.times_us) for asset, ticks in contents.ticks.items()}
