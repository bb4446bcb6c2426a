"""The paths within the state directory."""

from pathlib import Path
from typing import Literal

from steadfuse.config.root import Config
from steadfuse.errors import SteadfuseError
from steadfuse_services.runtime.clock_policy import get_clock_policy


def get_state_path(config: Config, name: Literal["queue", "inbox", "drafts", "recordings", "store", "models"]) -> Path:
    """Return the subdirectory `name`.

    Data on its own clock may hold injected faults. It is stored apart, so that the plant's models never train on it.
    """
    return config.state_directory / name / ("" if get_clock_policy(config).keeps_state else "_played")


def ensure_state_directory(config: Config) -> Path:
    directory = config.state_directory
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SteadfuseError(
            f"cannot create the state directory {directory}: {error.strerror}; give --state"
        ) from error
    return directory
