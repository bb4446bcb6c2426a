"""Runs the dashboard: its web server, its MQTT client and its event log."""

import asyncio
import gc
import os
import signal
import ssl
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from aiohttp import web

from steadfuse.config.dashboard import DEFAULT_PORT, DashboardConfig
from steadfuse.errors import SteadfuseError
from steadfuse_services.dashboard.event_log import EventLog
from steadfuse_services.dashboard.event_log_writer import EventLogWriter
from steadfuse_services.dashboard.mqtt_client import DashboardMqttClient
from steadfuse_services.dashboard.routes import DashboardRoutes
from steadfuse_services.dashboard.state import DashboardState
from steadfuse_services.runtime.error_log import log
from steadfuse_services.runtime.runner import get_time_us
from steadfuse_services.runtime.service import ServiceContext
from steadfuse_services.storage.state_paths import ensure_state_directory

NICENESS = 5  # On a busy host, the control services get the CPU first.
REPORT_INTERVAL_S = 0.5
EVENT_LOG_FILE = "logbook.sqlite"


def serve_dashboard(context: ServiceContext, on_liveness: Callable[[bool], None]) -> None:
    """Serve until SIGINT or SIGTERM. Every `REPORT_INTERVAL_S`, `on_liveness` gets whether the broker is connected."""
    with suppress(asyncio.CancelledError):
        asyncio.run(_serve(DashboardState(context), on_liveness))


async def _serve(dashboard: DashboardState, on_liveness: Callable[[bool], None]) -> None:
    config = dashboard.context.config
    task = asyncio.current_task()
    dashboard_config = config.dashboard.model_copy(
        update={"port": DEFAULT_PORT} if config.dashboard.port is None else {}
    )
    async with AsyncExitStack() as stack:
        if dashboard.context.clock.keeps_state:
            directory = ensure_state_directory(config)
        else:  # Events of a replayed recording do not belong in the plant's log.
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        event_log = EventLog(directory / EVENT_LOG_FILE, dashboard_config.keep_megabytes * 1e6)
        mqtt_client = DashboardMqttClient(dashboard, event_log.secret)
        log_writer = EventLogWriter(dashboard, event_log)
        stack.push_async_callback(log_writer.close)
        runner = web.AppRunner(
            DashboardRoutes(dashboard, mqtt_client, log_writer).app, access_log=None, shutdown_timeout=1
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(
                runner, dashboard_config.host, dashboard_config.port, ssl_context=_create_tls_context(dashboard_config)
            ).start()
        except OSError as error:
            raise SteadfuseError(
                f"cannot listen at {dashboard_config.url}: {error.strerror}; choose another --port"
            ) from error
        log.info("listening at %s", dashboard_config.model_copy(update={"port": runner.addresses[0][1]}).url)
        assert task
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
        gc.freeze()
        os.nice(NICENESS)
        async with asyncio.TaskGroup() as tasks:
            for coroutine in (
                mqtt_client.listen_forever(),
                log_writer.flush_periodically(),
                _report_periodically(dashboard, on_liveness),
            ):
                tasks.create_task(coroutine)


async def _report_periodically(dashboard: DashboardState, on_liveness: Callable[[bool], None]) -> None:
    while True:
        dashboard.step(get_time_us())
        on_liveness(dashboard.is_broker_connected)
        await asyncio.sleep(REPORT_INTERVAL_S)


def _create_tls_context(config: DashboardConfig) -> ssl.SSLContext | None:
    if config.cert_file is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(config.cert_file, config.key_file, password="")
    except OSError as error:
        raise SteadfuseError(f"cannot use the certificate {config.cert_file} and its key: {error}") from error
    return context
