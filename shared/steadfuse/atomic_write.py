"""Write directories and files atomically."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from steadfuse.errors import SteadfuseError


@contextmanager
def write_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory to fill with files, which then replaces `directory`."""
    directory = directory.resolve()
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent, prefix=f".{directory.name}-") as scratch_directory:
            temporary_path = Path(scratch_directory, "new")
            previous_path = Path(scratch_directory, "old")
            temporary_path.mkdir()
            yield temporary_path
            for path in temporary_path.iterdir():
                _fsync_path(path)
            if directory.exists():
                directory.rename(previous_path)
            temporary_path.rename(directory)
            _fsync_path(directory.parent)
    except OSError as error:
        raise SteadfuseError(f"cannot write {directory}: {error.strerror}") from error


@contextmanager
def write_file_atomically(path: Path, temporary_directory: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path with the suffix of `path`. The file that is written there then replaces `path`.

    The temporary file is created under `temporary_directory`, or beside `path` by default.
    """
    try:
        for directory in (path.parent, temporary_directory := temporary_directory or path.parent):
            directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=temporary_directory, prefix=".steadfuse-") as scratch_directory:
            temporary_path = Path(scratch_directory, path.name.lower())
            yield temporary_path
            _fsync_path(temporary_path)
            temporary_path.replace(path)
            _fsync_path(path.parent)
    except OSError as error:
        raise SteadfuseError(f"cannot write {path}: {error.strerror or error}") from error


def _fsync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, so that they survive a power failure."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a directory.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
