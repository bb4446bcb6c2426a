"""A private directory for the files that `steadfuse run` writes at each start, even if the disk is full."""

import errno
import tempfile

from steadfuse.errors import SteadfuseError

DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)
MIN_FREE_BYTES = 1 << 20
MEMORY_DIRECTORY = "/dev/shm"


def create_scratch_directory() -> tempfile.TemporaryDirectory[str]:
    """Create it in the default temporary directory or, if that cannot take `MIN_FREE_BYTES`, in memory."""
    errors = []
    for parent in (None, MEMORY_DIRECTORY):
        try:
            with tempfile.TemporaryFile(dir=parent) as probe:
                probe.write(bytes(MIN_FREE_BYTES))
            return tempfile.TemporaryDirectory(dir=parent)
        except OSError as error:
            errors.append(f"{parent or 'TMPDIR'}: {error.strerror}")
    raise SteadfuseError(f"cannot write a temporary directory ({'; '.join(errors)}); set TMPDIR to a writable one")
