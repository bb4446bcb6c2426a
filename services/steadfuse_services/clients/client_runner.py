"""Runs a service for the duration of a command. Unlike a daemon, a command fails if the broker is unreachable."""

import math
import time
from collections.abc import Generator

from steadfuse.errors import SteadfuseError
from steadfuse_services.runtime import shutdown
from steadfuse_services.runtime.runner import ServiceRunner
from steadfuse_services.runtime.service import Service

CONNECT_TIMEOUT_S = 5


def iterate_client(
    service: Service, duration_s: float | None = None, retained_requests: list[str] | None = None
) -> Generator[None, None, None]:
    """Run `service`, and yield after each loop iteration until `duration_s` has passed or Ctrl-C is pressed.

    The service may append exact topics to `retained_requests` to receive their retained messages.
    """
    runner = ServiceRunner(service)
    deadline_s = time.monotonic() + CONNECT_TIMEOUT_S
    shutdown.install_handlers()
    try:
        while not runner.connection.is_ready:
            shutdown.raise_if_requested()
            if time.monotonic() > deadline_s:
                raise SteadfuseError(f"cannot use the broker at {service.context.config.broker.url}")
            runner.connection.poll(0.05)
        deadline_s = time.monotonic() + (duration_s or math.inf)
        while not shutdown.is_shutdown_requested() and time.monotonic() < deadline_s:
            runner.run_iteration()
            while retained_requests and runner.connection.is_ready:
                runner.connection.fetch_retained(retained_requests.pop())
            yield
    finally:
        runner.connection.close()
