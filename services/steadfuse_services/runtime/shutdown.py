"""Handles Ctrl-C and SIGTERM as a request to shut down.

The handlers only set a flag. An exception from a handler could be raised anywhere: in an import, which turns it into
another error, in a finaliser, which discards it, or in the clean-up after an earlier signal.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_is_requested = False
_is_interruptible = False


def install_handlers() -> None:
    global _is_requested
    _is_requested = False
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _handle_signal)


def is_shutdown_requested() -> bool:
    return _is_requested


def raise_if_requested() -> None:
    """Raise KeyboardInterrupt if either signal has been received."""
    if _is_requested:
        raise KeyboardInterrupt


@contextmanager
def allow_interrupt() -> Iterator[None]:
    """Let the first signal raise KeyboardInterrupt, during a long wait that cannot call `raise_if_requested`."""
    global _is_interruptible
    _is_interruptible = True
    try:
        raise_if_requested()
        yield
    finally:
        _is_interruptible = False


def _handle_signal(*_: object) -> None:
    global _is_requested
    is_first = not _is_requested
    _is_requested = True
    if is_first and _is_interruptible:
        raise KeyboardInterrupt
