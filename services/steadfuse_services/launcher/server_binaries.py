"""Finds Mosquitto and Redis on PATH, or else fetches them once from conda-forge."""

import asyncio
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from steadfuse.errors import SteadfuseError
from steadfuse_services.runtime import shutdown
from steadfuse_services.runtime.error_log import log

# Debian and Homebrew put Mosquitto in an sbin, which is seldom on a user's PATH.
SBIN_DIRECTORIES = ("/usr/sbin", "/usr/local/sbin", "/opt/homebrew/sbin")


class ServerProgram(NamedTuple):
    commands: tuple[str, ...]  # alternative names of the executable
    conda_package: str
    install_hint: str


MOSQUITTO = ServerProgram(("mosquitto",), "mosquitto", "install the package `mosquitto`, or give --broker")
REDIS = ServerProgram(
    ("redis-server", "valkey-server"), "valkey-server", "install the package `redis-server`, or give --redis"
)


def find_program(program: ServerProgram) -> str:
    prefix = user_cache_path("steadfuse") / program.conda_package
    directories = [*os.get_exec_path(), *SBIN_DIRECTORIES, prefix / "bin", prefix / "sbin"]

    def find_executable() -> str | None:
        paths = (shutil.which(command, path=os.pathsep.join(map(str, directories))) for command in program.commands)
        return next(filter(None, paths), None)

    reason = "the package does not contain the executable"
    if find_executable() is None:
        log.info("fetching %s from conda-forge into %s", program.conda_package, prefix)
        try:
            with shutdown.allow_interrupt():
                asyncio.run(_install_package(program.conda_package, prefix))
        except Exception as error:  # rattler's errors share no base class
            reason = str(error).partition("\n")[0]
    if (command := find_executable()) is None:
        raise SteadfuseError(
            f"{program.commands[0]} is not on PATH and cannot be fetched ({reason}): {program.install_hint}"
        )
    return command


async def _install_package(package: str, prefix: Path) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
