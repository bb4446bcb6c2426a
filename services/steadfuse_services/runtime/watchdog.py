"""The hang detector of a service process, and the heartbeat files that its supervisor checks."""

import faulthandler
import time
from pathlib import Path

WATCHDOG_TIMEOUT_S = 60


class Watchdog:
    """Ends a process that hangs, with a traceback in its log, so that it is started again."""

    def __init__(self, heartbeat_file: Path | None) -> None:
        self.heartbeat_file = heartbeat_file
        self._next_reset_s = 0.0

    def __call__(self, is_connected: bool) -> None:
        if (now_s := time.monotonic()) >= self._next_reset_s:
            self._next_reset_s = now_s + 1
            faulthandler.dump_traceback_later(WATCHDOG_TIMEOUT_S, exit=True)
            if self.heartbeat_file:
                Path(f"{self.heartbeat_file}.alive").touch()
                if is_connected:
                    self.heartbeat_file.touch()
