"""Repairs the damaged files that prevent Mosquitto or Redis from starting. The original is always kept."""

import re
import shutil
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from steadfuse_services.runtime.error_log import log

DAMAGED_DIRECTORY = "damaged"  # in the state directory
REDIS_COPY_PREFIX = "redis-"
CRASH_STATUSES = (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS)
MOSQUITTO_DAMAGE_MESSAGE = "Couldn't open database"
REDIS_DAMAGE_MESSAGES = re.compile(
    r"reading the append only file|Error reading the RDB|rdb file reading failure|AOF MANIFEST"
    r"|AOF file .* doesn't exist|truncated file is not the last"
    r"|\nloading:1"  # in the report of a crash while it reads its files
)
REPAIR_TIMEOUT_S = 60


def recover_mosquitto(directory: Path, report_damage: Callable[[str], None], status: int, output: str) -> None:
    """Rename the database in `directory` if Mosquitto's exit `status` or `output` shows that it is damaged."""
    database_path = directory / "mosquitto.db"
    # Mosquitto trusts the lengths in the file, so damage can also crash it.
    if not database_path.exists() or not (MOSQUITTO_DAMAGE_MESSAGE in output or status in CRASH_STATUSES):
        return
    copy_path = directory / f"mosquitto.db.damaged-{_format_timestamp()}"
    try:
        database_path.rename(copy_path)
    except OSError as error:
        log.warning("cannot rename the damaged %s: %s", database_path, error.strerror)
        return
    report_damage(
        "the broker's database was damaged, so its sessions and retained messages are lost;"
        f" the file is kept as {copy_path}"
    )


def recover_redis(directory: Path, program: Path, _status: int, output: str) -> None:
    """If `output` shows damage, copy the append-only files of `directory` and cut them at the last whole record."""
    # Redis 7 and Valkey keep several files and a manifest, and Redis 6 keeps one file.
    has_manifest = (directory / "appendonlydir").is_dir()
    source_path = directory / ("appendonlydir" if has_manifest else "appendonly.aof")
    if not source_path.exists() or not REDIS_DAMAGE_MESSAGES.search(output):
        return
    file_paths = list(source_path.iterdir()) if has_manifest else [source_path]
    partial_path = directory / DAMAGED_DIRECTORY / "partial"
    copy_path = partial_path.with_name(f"{REDIS_COPY_PREFIX}{_format_timestamp()}")
    try:
        partial_path.mkdir(parents=True, exist_ok=True)
        for path in file_paths:
            shutil.copy(path, partial_path)
        partial_path.rename(copy_path)
        # Only the newest command log can be cut. Valkey 9's checker also refuses its own intact base file.
        log_paths = sorted(source_path.glob("*.incr.aof"), key=_get_sequence_key) if has_manifest else file_paths
        # The checker reads only the framing: it passes a record with a damaged command name, which Redis refuses.
        if log_paths and (cut_bytes := _truncate_aof(program, log_paths[-1])):
            log.warning("cut %d damaged bytes from %s; the original is in %s", cut_bytes, source_path, copy_path)
            return
        for path in file_paths:
            path.unlink()
        log.warning("cannot repair %s, so Redis starts empty; the original is in %s", source_path, copy_path)
    except OSError as error:
        shutil.rmtree(partial_path, ignore_errors=True)
        log.warning("cannot copy and repair the damaged %s: %s", source_path, error.strerror)


def _truncate_aof(server_program: Path, path: Path) -> int:
    """Cut `path` at its last whole record with the checker of `server_program`, and return the bytes removed."""
    original_bytes = path.stat().st_size
    # The checker is the server's own executable, which chooses its mode by argv[0].
    command = [server_program.name.replace("-server", "-check-aof"), "--fix", str(path)]
    with suppress(subprocess.TimeoutExpired):
        subprocess.run(command, executable=server_program, input=b"y\n", capture_output=True, timeout=REPAIR_TIMEOUT_S)
    return original_bytes - path.stat().st_size


def _get_sequence_key(path: Path) -> tuple[int, str]:
    """The names differ only in a decimal sequence number, so a longer name is a later file."""
    return len(path.name), path.name


def _format_timestamp() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"
