"""Shows the progress and the remaining time of a task on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_INTERVAL_S = 20  # between progress lines, when standard error is not a terminal


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[float], None]]:
    """Yield a callback that takes the completed fraction of the task named `title`."""
    if not sys.stderr.isatty():
        start_s = time.monotonic()
        last_log_s = start_s

        def log_progress(fraction: float) -> None:
            nonlocal last_log_s
            if (now_s := time.monotonic()) - last_log_s > LOG_INTERVAL_S and fraction:
                last_log_s = now_s
                remaining_s = (now_s - start_s) * (1 - fraction) / fraction
                print(f"{title}: {fraction:.0%}, about {remaining_s:.0f} s left", file=sys.stderr)

        yield log_progress
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=4) as progress_bar:
        task = progress_bar.add_task(title, total=None)
        yield lambda fraction: progress_bar.update(task, total=1, completed=fraction)
