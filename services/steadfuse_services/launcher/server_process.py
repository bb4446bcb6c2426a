"""A supervised Mosquitto or Redis, whose last output explains each exit."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from steadfuse_services.launcher.process_supervisor import ChildProcess
from steadfuse_services.runtime.error_log import log

MAX_OUTPUT_BYTES = 65536  # holds a crash report of Redis
REASON_LINE_COUNT = 3


@dataclass
class ServerProcess(ChildProcess):
    """The output comes through a pipe, because a log file on a full disk would not hold the reason for an exit."""

    is_piped = True

    log_path: Path | None = None  # where the output is appended; if None, it joins the other children's output
    recover: Callable[[int, str], None] | None = None  # called with each exit status and the last output
    exit_count: int = 0
    exit_reason: str = ""
    _last_output: bytes = b""
    _shared_output: IO[bytes] | None = None

    def poll(self, output: IO[bytes] | None) -> None:
        self._shared_output = output
        self._drain_output()
        super().poll(output)

    def handle_exit(self, status: int) -> None:
        self._drain_output()
        if self.process and self.process.stdout:
            self.process.stdout.close()
        output = self._last_output.decode(errors="replace")
        self._last_output = b""
        self.exit_count += 1
        # Both servers print the same warnings at every start.
        lines = [line for line in output.splitlines() if line.strip() and "warning" not in line.lower()]
        self.exit_reason = " | ".join(lines[-REASON_LINE_COUNT:]) or "none"
        log.warning("%s ended with status %d; starting it again. Last output: %s", self.name, status, self.exit_reason)
        if self.recover:
            self.recover(status, output)

    def _drain_output(self) -> None:
        if self.process and (pipe := self.process.stdout):
            os.set_blocking(pipe.fileno(), False)
            if chunk := pipe.read():
                self._last_output = (self._last_output + chunk)[-MAX_OUTPUT_BYTES:]
                with suppress(OSError):  # the disk may be full
                    self._forward_output(chunk)

    def _forward_output(self, chunk: bytes) -> None:
        if self.log_path:
            with self.log_path.open("ab") as log_file:
                log_file.write(chunk)
        else:
            os.write((self._shared_output or sys.stderr).fileno(), chunk)
