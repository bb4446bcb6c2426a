"""Format versions of stored data, and the quarantine of files that cannot be read."""

from itertools import count
from pathlib import Path

from steadfuse.errors import SteadfuseError

FORMAT_KEY = "format"
FIRST_FORMAT = 1  # of data that names no format, as 0.1.0 wrote it
QUARANTINE_SUFFIX = ".damaged"


class NewerFormatError(SteadfuseError):
    """A later release wrote the data. It is intact, so it must be neither quarantined nor overwritten."""


def check_format(subject: object, stored_format: object, supported_format: int) -> None:
    """Raise NewerFormatError if `stored_format` exceeds `supported_format`, and ValueError if it is no version."""
    if type(stored_format) is not int or stored_format < FIRST_FORMAT:
        raise ValueError(f"the format is {stored_format!r:.40}, not a positive integer")
    if stored_format > supported_format:
        raise NewerFormatError(
            f"{subject} has format {stored_format}, and this steadfuse reads up to {supported_format}: "
            "upgrade steadfuse"
        )


def quarantine_path(path: Path) -> Path:
    """Rename a file or directory to `<stem>.damaged`, or `<stem>.2.damaged` and so on, and return the new path."""
    names = (f"{path.stem}{f'.{number}' if number > 1 else ''}{QUARANTINE_SUFFIX}" for number in count(1))
    return path.rename(next(target for target in map(path.with_name, names) if not target.exists()))


def quarantine_and_describe(path: Path) -> str:
    """Quarantine `path` if the disk allows it, and return a clause for the report that says where the data is now."""
    try:
        return f"it is kept as {quarantine_path(path).name}"
    except OSError as error:
        return f"it cannot be moved aside: {error.strerror}"
