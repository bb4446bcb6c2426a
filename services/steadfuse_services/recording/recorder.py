"""Writes upload batches to Parquet.

A batch is acknowledged once it is in the inbox on disk, and leaves the inbox once it is in the recordings.
"""

import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate

from steadfuse import topics
from steadfuse.config.retraining import RetrainingConfig
from steadfuse.errors import SteadfuseError
from steadfuse.formatting import format_count
from steadfuse.messages.model_rollout import ModelCommand
from steadfuse.messages.upload import UploadAck, UploadBatch
from steadfuse.stored_formats import NewerFormatError
from steadfuse.timestamps import SECOND_US
from steadfuse.topics import Message, Role
from steadfuse_services.recording.batch_codec import BatchContents
from steadfuse_services.recording.disk_queue import DiskQueue, format_serial
from steadfuse_services.recording.parquet_store import ParquetStore, choose_slot_length
from steadfuse_services.recording.uploader import BATCH_INTERVAL_US
from steadfuse_services.runtime.error_log import log
from steadfuse_services.runtime.service import Service, ServiceContext

WRITE_INTERVAL_US = 300 * SECOND_US
RETRY_INTERVAL_US = 10 * SECOND_US
EXPIRY_INTERVAL_US = 600 * SECOND_US
# Both limits count compressed bytes.
MAX_WRITE_BYTES = 4 << 20
MAX_INBOX_BYTES = 256 << 20


class RecorderService(Service):
    role = Role.RECORDER

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        self.retraining_config = context.config.retraining or RetrainingConfig()
        self.slot_us = choose_slot_length(context.model.description, len(context.config.recorded_assets) or 1)
        self.parquet_store = ParquetStore(context.config)
        self.inbox = DiskQueue(self.parquet_store.inbox_directory)
        self._worker = ThreadPoolExecutor(1)
        self._write_future: Future[dict[str, bool]] | None = None
        self._acknowledgements: list[Message] = []
        self._last_write_us = 0
        self._last_failure_us = 0
        self._last_expiry_us = 0
        self._flush_until_us = 0

    def handle_message(self, message: Message, now_us: int) -> None:
        payload = message.payload
        if isinstance(payload, ModelCommand) and payload.action == "retrain":
            self._flush_until_us = now_us + 6 * BATCH_INTERVAL_US  # The trainer waits for an empty inbox.
        elif isinstance(payload, UploadBatch) and self.inbox.size_bytes < MAX_INBOX_BYTES:
            try:
                BatchContents.decompress(payload.data)  # This raises ValueError for a damaged batch.
            except NewerFormatError as error:
                raise ValueError(f"{error}; the batch stays in the courier's queue") from error
            try:
                self.inbox.add_batch(f"{format_serial(payload.serial)}-{zlib.crc32(payload.data):08x}", payload.data)
            except SteadfuseError as error:
                self.context.error_log.record_error("disk failure", f"{error}; the batch stays in the courier's queue")
            else:
                self._acknowledgements.append(
                    topics.UPLOAD_ACK.create_message(UploadAck(serial=payload.serial), *message.names)
                )

    def step(self, now_us: int) -> list[Message]:
        self._finish_write(now_us)
        if self._is_write_due(now_us):
            self._start_write(now_us)
        messages = self._acknowledgements
        self._acknowledgements = []
        return messages

    def _finish_write(self, now_us: int) -> None:
        future = self._write_future
        if not (future and future.done()):
            return
        self._write_future = None
        try:
            for name, is_written in future.result().items():
                if is_written:
                    self.inbox.remove_batch(name)
                else:
                    self.inbox.skip_batch(name)
        except (SteadfuseError, OSError) as error:
            kind = "unusable state" if isinstance(error, NewerFormatError) else "disk failure"
            self.context.error_log.record_error(kind, f"{error}; the batches stay in the inbox")
            self._last_failure_us = now_us

    def _is_write_due(self, now_us: int) -> bool:
        if self._write_future or not self.inbox.file_sizes or abs(now_us - self._last_failure_us) <= RETRY_INTERVAL_US:
            return False
        return (
            now_us < self._flush_until_us
            or self.inbox.size_bytes > MAX_WRITE_BYTES
            or abs(now_us - self._last_write_us) > WRITE_INTERVAL_US
        )

    def _start_write(self, now_us: int) -> None:
        """Submit the oldest batches, up to the one that reaches `MAX_WRITE_BYTES`."""
        sizes = self.inbox.file_sizes
        offsets = accumulate(sizes.values(), initial=0)
        names = [name for name, offset in zip(sizes, offsets, strict=False) if offset < MAX_WRITE_BYTES]
        if len(names) == len(sizes):
            self._last_write_us = now_us
        self._write_future = self._worker.submit(self._write_batches, names, now_us)

    def get_retained_messages(self) -> list[Message]:
        self.inbox.remove_temporary_files()
        return []

    def _write_batches(self, names: list[str], now_us: int) -> dict[str, bool]:
        """Return, for each of `names`, whether its batch is now in the recordings."""
        error_log = self.context.error_log
        # Expiry comes first, because a full disk may need the space for this write.
        if abs(now_us - self._last_expiry_us) > EXPIRY_INTERVAL_US:
            self._last_expiry_us = now_us
            if deleted_count := self.parquet_store.delete_expired(
                now_us, self.retraining_config.keep_days, self.retraining_config.keep_gigabytes * 1e9
            ):
                log.info("deleted the oldest %s, to stay within keep_gigabytes", format_count(deleted_count, "file"))
        batches = {name: batch[1] for name in names if (batch := self.inbox.read_batch(name, error_log))}
        for path in self.parquet_store.write_batches(batches.values(), self.slot_us):
            error_log.record_error("damaged file", f"a recording could not be read, and is now {path}")
        return {name: name in batches for name in names}
