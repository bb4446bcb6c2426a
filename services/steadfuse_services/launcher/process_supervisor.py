"""Supervises child processes, which are restarted when they exit and are terminated with their parent."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, ClassVar

from steadfuse_services.runtime import shutdown
from steadfuse_services.runtime.error_log import log

PR_SET_PDEATHSIG = 1
MIN_STABLE_UPTIME_S = 10
MAX_BACKOFF_S = 10
STOP_TIMEOUT_S = 6


@dataclass
class ChildProcess:
    is_piped: ClassVar[bool] = False  # whether a subclass reads the output from `process.stdout`

    name: str
    command: Sequence[str]
    start_condition: Callable[[], bool] = lambda: True
    process: subprocess.Popen[bytes] | None = None
    start_time_s: float = 0.0
    backoff_s: float = 0.0  # the delay before the next start; it grows with each early exit

    def handle_exit(self, status: int) -> None:
        log.warning("%s ended with status %d; starting it again", self.name, status)

    def poll(self, output: IO[bytes] | None) -> None:
        now_s = time.monotonic()
        if self.process is not None and (status := self.process.poll()) is not None:
            self.backoff_s = (
                0 if now_s - self.start_time_s > MIN_STABLE_UPTIME_S else min(2 * self.backoff_s + 0.25, MAX_BACKOFF_S)
            )
            self.handle_exit(status)
            self.process = None
            self.start_time_s = now_s + self.backoff_s
        if self.process is None and now_s >= self.start_time_s and self.start_condition():
            self.start_time_s = now_s
            # A separate process group shields the servers from Ctrl-C, since they must outlast the services' shutdown.
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if self.is_piped else output,
                stderr=subprocess.STDOUT if self.is_piped else output,
                process_group=0,
                preexec_fn=partial(_terminate_with_parent, os.getpid()) if sys.platform == "linux" else None,
            )


class ProcessSupervisor:
    def __init__(self, output: IO[bytes] | None = None) -> None:
        self.output = output
        self.tasks: list[Callable[[], None]] = []  # each `poll` calls them; none may block
        self._tiers: list[Sequence[ChildProcess]] = []

    def start_children(self, *children: ChildProcess) -> None:
        """Start `children` as one tier. Tiers are stopped in the reverse order of their start."""
        self._tiers.append(children)
        self.poll()

    def poll(self) -> None:
        """Restart exited children and run `tasks`. Raise KeyboardInterrupt once a shutdown has been requested."""
        shutdown.raise_if_requested()
        for tier in self._tiers:
            for child in tier:
                child.poll(self.output)
        for task in self.tasks:
            task()

    def close(self) -> None:
        while self._tiers:
            processes = [child.process for child in self._tiers.pop() if child.process]
            for process in processes:
                process.terminate()
            deadline_s = time.monotonic() + STOP_TIMEOUT_S
            for process in processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(deadline_s - time.monotonic())
                process.kill()
                process.wait()
                if process.stdout:
                    process.stdout.close()


def _terminate_with_parent(parent_pid: int) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Until exec, the handler is still the parent's.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != parent_pid:  # The parent has already exited.
        os._exit(0)
