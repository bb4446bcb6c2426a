"""Measures the wall time, CPU time and peak memory of a command or a call. Requires Linux."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

GATE_REJECTION_TEXT = "no model was written"  # not a failure here: the whole retraining has run


class ResourceCost(NamedTuple):
    wall_time_s: float
    cpu_time_s: float | None
    peak_bytes: int


def measure_command(command: Sequence[object], work_directory: Path | None = None) -> ResourceCost:
    """Run `command`. Linux initialises a child's peak memory to its parent's, so the caller must use less."""
    with tempfile.TemporaryFile("w+") as output:
        start_s = time.perf_counter()
        child = subprocess.Popen([*map(str, command)], stdout=output, stderr=output, cwd=work_directory)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        output.seek(0)
        if child.returncode and GATE_REJECTION_TEXT not in (output_text := output.read()):
            raise RuntimeError(output_text[-2000:])
    return ResourceCost(time.perf_counter() - start_s, usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss)


def measure_call(call: Callable[[], object]) -> ResourceCost:
    start_s = time.perf_counter()
    start_cpu_s = time.process_time()
    call()
    return ResourceCost(time.perf_counter() - start_s, time.process_time() - start_cpu_s, read_peak_memory(os.getpid()))


def read_peak_memory(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])


def read_cpu_time(pids: Sequence[int]) -> float:
    threads = (thread for pid in pids for thread in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9
