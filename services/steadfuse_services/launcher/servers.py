"""Starts Mosquitto and Redis if the config names none. Neither can be reached from another host."""

import getpass
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

from steadfuse.errors import SteadfuseError
from steadfuse_services.launcher import file_recovery, server_binaries
from steadfuse_services.launcher.locks import try_lock
from steadfuse_services.launcher.process_supervisor import ProcessSupervisor
from steadfuse_services.launcher.server_process import ServerProcess
from steadfuse_services.runtime.error_log import log

LOOPBACK = "127.0.0.1"
DEFAULT_BROKER_PORT = 1883
MAX_SOCKET_PATH_BYTES = 100
START_TIMEOUT_S = 20
MAX_START_COUNT = 4  # each of the first failures may be followed by a repair


def find_free_port(requested_port: int, host: str = LOOPBACK) -> int | None:
    """Return `requested_port` if it is free on `host`, or else None. Port 0 requests any free port."""
    try:
        with socket.create_server(
            (host, requested_port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ) as probe:
            return probe.getsockname()[1]
    except OSError:
        return None


def create_broker_child(directory: Path, port: int, settings: Sequence[str] = ()) -> ServerProcess:
    """Return a Mosquitto on `port` whose config file, in `directory`, includes the extra lines `settings`."""
    config_path = directory / f"mosquitto-{port}.conf"
    lines = [f"listener {port} {LOOPBACK}", "allow_anonymous true", "set_tcp_nodelay true", "max_queued_messages 20000"]
    # Started by root, Mosquitto would change its user, which clears the parent-death signal.
    lines += [f"user {getpass.getuser()}"] if os.getuid() == 0 else []
    config_path.write_text("\n".join([*lines, *settings, "log_type error", ""]))
    return ServerProcess("mosquitto", [server_binaries.find_program(server_binaries.MOSQUITTO), "-c", str(config_path)])


def start_broker(
    supervisor: ProcessSupervisor,
    directory: Path,
    port: int,
    data_directory: Path,
    settings: Sequence[str],
    report_damage: Callable[[str], None],
) -> str:
    """Start a Mosquitto that keeps its sessions and retained messages in `data_directory`, and return its URL."""
    persistence = ["persistence true", f"persistence_location {data_directory}/", "persistent_client_expiration 14d"]
    # Publishers keep their events for 30 s, which has to cover this interval.
    child = create_broker_child(directory, port, [*persistence, "autosave_interval 10", *settings])
    child.recover = partial(file_recovery.recover_mosquitto, data_directory, report_damage)
    supervisor.start_children(child)
    if not _wait_until_ready(supervisor, child, partial(is_listening, port)):
        raise SteadfuseError(f"Mosquitto did not start: {child.exit_reason or f'no answer in {START_TIMEOUT_S} s'}")
    return f"mqtt://{LOOPBACK}:{port}"


def start_redis(supervisor: ProcessSupervisor, directory: Path, locks: ExitStack) -> str:
    """Start a Redis in the state `directory`, and return its URL.

    Runs that share `directory` share its Redis, which is a child of the run that holds the lock. Closing `locks`
    releases the lock.
    """
    socket_path = directory / "redis.sock"
    if len(os.fsencode(socket_path)) > MAX_SOCKET_PATH_BYTES:
        raise SteadfuseError(
            f"the path of the state directory {directory} is too long for a socket; choose a shorter one"
        )
    lock_descriptor: int | None = None

    def try_acquire_lock() -> bool:
        nonlocal lock_descriptor
        with suppress(OSError):  # a full disk may have no inode for the lock file, and then none for the socket
            if (
                lock_descriptor is None
                and (lock_descriptor := try_lock(directory / "redis.lock", os.O_WRONLY | os.O_CREAT)) is not None
            ):
                locks.callback(os.close, lock_descriptor)
        return lock_descriptor is not None

    settings = {
        "port": 0,
        "unixsocket": socket_path,
        "unixsocketperm": 700,
        "dir": directory,
        "appendonly": "yes",
        "save": "",
    }
    options = [argument for name, value in settings.items() for argument in (f"--{name}", str(value))]
    program = server_binaries.find_program(server_binaries.REDIS)
    child = ServerProcess("redis", [program, *options, "--loglevel", "warning"], try_acquire_lock)
    child.log_path = directory / "redis.log"
    child.recover = partial(file_recovery.recover_redis, directory, Path(program))
    supervisor.start_children(child)
    if not _wait_until_ready(supervisor, child, partial(_has_loaded, socket_path)):
        log.warning("Redis has not started in %s; the services start without it, and use it once it is up", directory)
    return f"unix://{quote(str(socket_path))}"


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def _has_loaded(socket_path: Path) -> bool:
    """Redis listens before it reads its files, so only a reply shows that they are intact."""
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.settimeout(0.5)
        probe.connect(str(socket_path))
        probe.sendall(b"PING\r\n")
        reply = probe.recv(64)
        return bool(reply) and not reply.startswith(b"-LOADING")
    return False


def _wait_until_ready(supervisor: ProcessSupervisor, child: ServerProcess, is_ready: Callable[[], bool]) -> bool:
    deadline_s = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline_s and child.exit_count < MAX_START_COUNT:
        if is_ready():
            return True
        supervisor.poll()
        time.sleep(0.02)
    return False
