"""File locks between the runs that share a state directory. A lock ends with its process."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from steadfuse.config.root import Config
from steadfuse.errors import SteadfuseError

LOCK_TIMEOUT_S = 2  # another run holds the lock briefly when it calls `is_locked`


def try_lock(path: Path, open_flags: int = os.O_RDONLY) -> int | None:
    """Return a descriptor that holds the lock on the file or directory `path`, or None if another holds it."""
    descriptor = os.open(path, open_flags, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_locked(path: Path) -> bool:
    if (descriptor := try_lock(path)) is not None:
        os.close(descriptor)
    return descriptor is None


def get_broker_directory(config: Config, name: int | str) -> Path:
    """Return the directory of the broker `name`, which is its port unless that is chosen at each start."""
    return config.state_directory / f"broker-{name}"


@contextmanager
def lock_broker_directory(directory: Path) -> Iterator[None]:
    deadline_s = time.monotonic() + LOCK_TIMEOUT_S
    while (descriptor := try_lock(directory)) is None:
        if time.monotonic() > deadline_s:
            raise SteadfuseError(f"another `steadfuse run` uses {directory}; give another --broker-port or --state")
        time.sleep(0.05)
    try:
        yield
    finally:
        os.close(descriptor)


@contextmanager
def wait_for_lock(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
