"""Starts the servers that a config lacks, and then the services, each as `steadfuse serve`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from steadfuse.config.dashboard import DEFAULT_PORT, DashboardConfig
from steadfuse.config.root import Config
from steadfuse.errors import SteadfuseError
from steadfuse.topics import LEASED_ROLES, Role
from steadfuse_services.launcher import servers
from steadfuse_services.launcher.damage_reporter import DamageReporter
from steadfuse_services.launcher.locks import get_broker_directory, lock_broker_directory
from steadfuse_services.launcher.logins import Logins, create_logins, find_shared_logins
from steadfuse_services.launcher.process_supervisor import ChildProcess, ProcessSupervisor
from steadfuse_services.launcher.temporary_directory import DISK_FULL_ERRORS, create_scratch_directory
from steadfuse_services.runtime.asset_lease import AssetLease
from steadfuse_services.runtime.error_log import ErrorLog, log
from steadfuse_services.runtime.service import Service, ServiceContext
from steadfuse_services.service_registry import load_service_class


@contextmanager
def launch_services(
    config: Config,
    services: Sequence[str],
    broker_port: int,
    output: IO[bytes] | None = None,
    *,
    is_simulated: bool = False,
) -> Iterator[tuple[Config, ProcessSupervisor]]:
    """Start `services`, the dashboard and any missing server. Yield the completed `config` and the supervisor.

    The caller keeps calling the supervisor's `poll`. The children write to `output`. A broker that is started here
    listens on `broker_port` and, with a controller, requires logins unless the plant `is_simulated`.
    """
    # Validating here reports a config error once, instead of at every restart of every service.
    context = ServiceContext(config, ErrorLog())
    if not context.assets:
        raise SteadfuseError(f"no asset falls to shard {config.shard}")
    if config.dashboard.enabled:
        config = config.model_copy(update={"dashboard": _assign_port(config.dashboard)})
        services = [*services, "dashboard"]
    instances = [load_service_class(name)(context) for name in services]
    for server in (config.broker, config.redis):
        server.get_password()
    logins = find_shared_logins(config)
    if config.broker.url:
        _check_leases_available([service for service in instances if service.role in LEASED_ROLES], logins)
    del instances  # Otherwise their memory would be held for the whole run.

    with ExitStack() as cleanup:
        scratch_directory = Path(cleanup.enter_context(create_scratch_directory()))
        if None in (config.broker.url, config.redis.url) and context.clock.keeps_state:
            config = config.model_copy(
                update={"state": _create_directory(config.state_directory, scratch_directory / "state")}
            )
        reporter = cleanup.enter_context(closing(DamageReporter(context.assets, context.error_log)))
        locks = cleanup.enter_context(ExitStack())  # released only after the servers have ended
        supervisor = cleanup.enter_context(closing(ProcessSupervisor(output)))
        if config.broker.url is None:
            if (port := servers.find_free_port(broker_port)) is None:
                raise SteadfuseError(
                    f"port {broker_port} is taken; if by your broker, give --broker mqtt://localhost:{broker_port},"
                    " or else choose another with --broker-port"
                )
            # A port that changes at each start cannot identify the broker's files.
            directory = get_broker_directory(config, broker_port or f"0-{context.group_id}")
            # The messages of a replayed recording are not plant state, so they are not persisted.
            directory = (
                _create_directory(directory, scratch_directory) if context.clock.keeps_state else scratch_directory
            )
            locks.enter_context(lock_broker_directory(directory))
            is_required = config.controller is not None and not is_simulated
            logins, settings = create_logins(config, directory, scratch_directory, is_required=is_required)
            url = servers.start_broker(supervisor, scratch_directory, port, directory, settings, reporter.add_report)
            config = config.model_copy(update={"broker": config.broker.model_copy(update={"url": url})})
        if config.redis.url is None and context.clock.keeps_state:
            reporter.watch_redis(config.state_directory)
            url = servers.start_redis(supervisor, config.state_directory, locks)
            config = config.model_copy(update={"redis": config.redis.model_copy(update={"url": url})})
        if logins:
            logins.log_instructions(config)
        supervisor.tasks.append(partial(reporter.publish_reports, _apply_login(config, Role.MONITOR, logins)))
        service_configs = [
            (name, shard_config)
            for name in services
            for shard_config in _apply_login(config, Role(name), logins).split_by_shard(name)
        ]
        supervisor.start_children(
            *(_create_service_child(name, shard_config, scratch_directory) for name, shard_config in service_configs)
        )
        yield config, supervisor


def _apply_login(config: Config, role: Role, logins: Logins | None) -> Config:
    return logins.configure_service(config, role) if logins else config


def _create_directory(directory: Path, fallback: Path) -> Path:
    """Create and return `directory` or, if its disk is full, `fallback`."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        if error.errno not in DISK_FULL_ERRORS:
            raise SteadfuseError(
                f"cannot make the state directory {directory}: {error.strerror}; give --state"
            ) from error
        log.warning(
            "cannot make %s: %s; its files are in %s, and end with this run", directory, error.strerror, fallback
        )
        fallback.mkdir(mode=0o700, exist_ok=True)
        return fallback
    return directory


def _create_service_child(role: str, config: Config, directory: Path) -> ChildProcess:
    """Return the child for `role`. It reads a snapshot of `config` in `directory`, so later edits do not affect it."""
    name = config.get_service_name(role)
    config_path = directory / f"{name}.json"
    config_path.write_text(config.model_dump_json(exclude_unset=True), encoding="utf-8")
    return ChildProcess(
        name, [sys.executable, "-m", "steadfuse_services", "serve", role, "--settled", str(config_path)]
    )


def _check_leases_available(services: Sequence[Service], logins: Logins | None) -> None:
    """Raise if another process holds a lease of `services`. If the broker is unreachable, each checks later."""
    for service in services:
        service.context = replace(service.context, config=_apply_login(service.context.config, service.role, logins))
        lease = AssetLease(service)
        try:
            if not lease.acquire():
                return
        finally:
            lease.release()


def _assign_port(dashboard: DashboardConfig) -> DashboardConfig:
    """Return `dashboard` with a free port: the configured one or, if there is none, the default or any other."""
    for requested_port in (DEFAULT_PORT, 0) if dashboard.port is None else (dashboard.port,):
        if port := servers.find_free_port(requested_port, dashboard.host):
            return dashboard.model_copy(update={"port": port})
    raise SteadfuseError(
        f"the dashboard cannot listen on {dashboard.host}, port {requested_port}; choose another --port"
    )
