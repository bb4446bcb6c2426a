"""Counts errors, and logs them at a limited rate."""

import logging
import time
from collections import Counter

from steadfuse.formatting import replace_unprintable

MIN_LOG_INTERVAL_S = 10
MAX_LINE_LENGTH = 400  # characters

log = logging.getLogger("steadfuse")


class ErrorLog:
    def __init__(self, *, is_silent: bool = False) -> None:
        self._is_silent = is_silent
        self.error_counts: Counter[str] = Counter()
        self._next_log_times_s: dict[str, float] = {}

    def record_error(self, kind: str, text: str, *, has_traceback: bool = False) -> None:
        """Count an error, and log `text` at most once per `MIN_LOG_INTERVAL_S` for each `kind`.

        `kind` is a metric label, so it must be a constant. `text` may be untrusted.
        If `has_traceback` is true, the current exception is logged too.
        """
        self.error_counts[kind] += 1
        if not self._is_silent and (now_s := time.monotonic()) >= self._next_log_times_s.get(kind, 0):
            self._next_log_times_s[kind] = now_s + MIN_LOG_INTERVAL_S
            line = replace_unprintable(text, MAX_LINE_LENGTH)
            log.warning("%s (%s no. %d)", line, kind, self.error_counts[kind], exc_info=has_traceback)


def configure_logging(name: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {name}: %(message)s", level=logging.INFO)
