"""A queue of upload batches on disk, with one file for each batch."""

import shutil
from pathlib import Path

from steadfuse.atomic_write import write_file_atomically
from steadfuse.stored_formats import NewerFormatError, quarantine_and_describe
from steadfuse_services.recording.batch_codec import BatchContents
from steadfuse_services.runtime.error_log import ErrorLog

BATCH_SUFFIX = ".parcel"


class DiskQueue:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        paths = sorted(directory.glob(f"*{BATCH_SUFFIX}"))
        self.file_sizes = {path.stem: path.stat().st_size for path in paths}  # The oldest batch comes first.
        self.size_bytes = sum(self.file_sizes.values())

    @staticmethod
    def has_batches(directory: Path) -> bool:
        return any(directory.glob(f"*{BATCH_SUFFIX}"))

    def remove_temporary_files(self) -> None:
        """Remove the temporary files that a crash has left."""
        for path in self.directory.glob(".*"):
            shutil.rmtree(path, ignore_errors=True)

    def get_path(self, name: str) -> Path:
        return self.directory / f"{name}{BATCH_SUFFIX}"

    def add_batch(self, name: str, data: bytes) -> None:
        with write_file_atomically(self.get_path(name)) as temporary_path:
            temporary_path.write_bytes(data)
        self.size_bytes += len(data) - self.file_sizes.get(name, 0)
        self.file_sizes[name] = len(data)

    def read_batch(self, name: str, error_log: ErrorLog) -> tuple[bytes, BatchContents] | None:
        """Return the batch `name`, compressed and decoded. If it is unreadable, report to `error_log` and return None.

        A damaged batch is quarantined, and a newer one stays for the release that reads it. The caller must then
        call `skip_batch`, or the batch would block the queue.
        """
        path = self.get_path(name)
        try:
            data = path.read_bytes()
            return data, BatchContents.decompress(data)
        except NewerFormatError as error:
            error_log.record_error("unusable state", f"{path} is skipped: {error}")
        except (OSError, ValueError) as error:
            error_log.record_error(
                "lost parcel", f"{path} cannot be read, and {quarantine_and_describe(path)}: {error}"
            )
        return None

    def remove_batch(self, name: str) -> None:
        self.get_path(name).unlink(missing_ok=True)
        self.skip_batch(name)

    def skip_batch(self, name: str) -> None:
        """Remove the batch `name` from the queue until the next start, and keep its file."""
        self.size_bytes -= self.file_sizes.pop(name, 0)


def format_serial(serial: int) -> str:
    """Pad `serial` with zeros, so that the names sort in numeric order."""
    return f"{serial:019d}"
