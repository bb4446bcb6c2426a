"""The replica of the operator state in the state directory. It can still be written when the disk is full."""

import hashlib
import os
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

BLOCK_SIZE = 8192  # bytes; a file is padded to at least one spare block


class StateFiles:
    """One file for each asset. It is overwritten in place, within its padding, so a write allocates nothing."""

    def __init__(self, directory: Path, role: str) -> None:
        self.directory = directory
        self.role = role
        self.error: str | None = None  # of the last write
        self._failed_contents: dict[str, bytes] = {}  # by asset; used only on the writer's thread
        self._writer = ThreadPoolExecutor(1)

    def get_path(self, asset: str) -> Path:
        return self.directory / f"{self.role}-{hashlib.sha256(asset.encode()).hexdigest()[:16]}.json"

    def read_state(self, asset: str) -> bytes | None:
        """Return the stored state of `asset`, or None if there is none that can be read."""
        try:
            return self.get_path(asset).read_bytes()
        except OSError:
            return None

    def keep_aside(self, asset: str, content: bytes) -> Path | None:
        """Copy the unreadable `content` beside the file of `asset`, and return its path if that succeeded."""
        path = self.get_path(asset).with_suffix(f".unreadable-{time.time_ns()}")
        with suppress(OSError):
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.write_bytes(content)
            return path
        return None

    def write_states(self, contents: Mapping[str, bytes]) -> Future[None]:
        """Write `contents`, by asset, on a thread, together with any whose last write failed."""
        return self._writer.submit(self._write_all, dict(contents))

    def close(self) -> None:
        self._writer.shutdown()

    def _write_all(self, contents: dict[str, bytes]) -> None:
        contents = self._failed_contents | contents
        self._failed_contents = {}
        last_error = None
        for asset, content in contents.items():
            path = self.get_path(asset)
            try:
                self._overwrite(path, content)
            except OSError as error:
                last_error = f"cannot write to {self.directory}: {error.strerror}"
                self._failed_contents[asset] = content
                with suppress(OSError):  # an outdated file must not count as a replica
                    path.unlink()
        self.error = last_error

    def _overwrite(self, path: Path, content: bytes) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        with path.open("r+b") as file:
            size = os.fstat(file.fileno()).st_size
            file.write(content.ljust(size if len(content) <= size else (len(content) // BLOCK_SIZE + 2) * BLOCK_SIZE))
            file.flush()
            os.fsync(file.fileno())
