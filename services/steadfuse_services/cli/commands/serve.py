"""`steadfuse serve`"""

import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from steadfuse.errors import SteadfuseError
from steadfuse_services.cli.options import PATH_TYPE, add_live_options, port_option
from steadfuse_services.runtime import shutdown
from steadfuse_services.service_registry import SERVICE_NAMES, create_service

if TYPE_CHECKING:
    from steadfuse.config.root import Config


@click.command()
@click.argument("name", type=click.Choice(SERVICE_NAMES))
@add_live_options
@click.option(
    "--settled", "resolved_config_file", type=PATH_TYPE, hidden=True, help="The resolved config as JSON, from `run`."
)
@click.option(
    "--servers",
    "site_config_file",
    type=PATH_TYPE,
    metavar="FILE",
    help="A config with the server addresses and logins, as in a container.",
)
@click.option(
    "--heartbeat",
    "heartbeat_file",
    type=PATH_TYPE,
    metavar="FILE",
    help="A file to touch each second while online. FILE.alive is always touched.",
)
@click.option(
    "--standby", "is_standby", is_flag=True, help="If another process owns one of the assets, wait until it stops."
)
@port_option
def serve(
    name: str,
    config_file: Path | None,
    overrides: dict[str, Any],
    resolved_config_file: Path | None,
    site_config_file: Path | None,
    heartbeat_file: Path | None,
    is_standby: bool,
    port: int | None,
) -> None:
    """Run one service against an existing broker."""
    shutdown.install_handlers()
    from steadfuse import topics
    from steadfuse.config.loader import load_config
    from steadfuse.config.root import Config
    from steadfuse_services.runtime.error_log import configure_logging

    overrides |= {"dashboard.port": port}
    config = (
        Config.model_validate_json(resolved_config_file.read_bytes())
        if resolved_config_file
        else load_config(config_file, overrides)
    )
    if site_config_file:
        config = config.merge_site_config(load_config(site_config_file))
    configure_logging(config.get_service_name(name))
    if config.broker.url is None:
        raise SteadfuseError("no broker is given: use --broker, or `url` under [broker] in the config")
    if name in topics.SHARDED_ROLES and config.shards > 1 and config.shard is None:
        raise SteadfuseError(f"the config has {config.shards} shards: say which with --shard or STEADFUSE_SHARD")
    with suppress(KeyboardInterrupt):
        _run_service(name, config, heartbeat_file, is_standby)


def _run_service(name: str, config: "Config", heartbeat_file: Path | None, is_standby: bool) -> None:
    from steadfuse import topics
    from steadfuse_services.runtime.asset_lease import AssetLease
    from steadfuse_services.runtime.error_log import ErrorLog, log
    from steadfuse_services.runtime.mqtt.name_probe import check_names
    from steadfuse_services.runtime.runner import ServiceRunner
    from steadfuse_services.runtime.service import ServiceContext
    from steadfuse_services.runtime.watchdog import Watchdog

    context = ServiceContext(config, ErrorLog())
    watchdog = Watchdog(heartbeat_file)
    shutdown.raise_if_requested()
    if not context.assets:
        log.info("no asset is assigned to shard %d, so this service is idle", config.shard)
        while not shutdown.is_shutdown_requested():
            watchdog(True)
            time.sleep(0.5)
    elif name == "dashboard":
        from steadfuse_services.dashboard.server import serve_dashboard

        check_names(context)  # This does not wait for the broker: the pages report when it is unreachable.
        with shutdown.allow_interrupt():  # The event loop installs its own signal handlers later.
            serve_dashboard(context, watchdog)
    else:
        service = create_service(name, context)
        if config.redis.url is None and service.get_state_keys() and context.clock.keeps_state:
            log.warning("no Redis is given, so this service loses its state when it stops")
        check_names(context, watchdog)
        if lease := AssetLease(service) if name in topics.LEASED_ROLES else None:
            lease.acquire(is_standby, watchdog)
        ServiceRunner(service, lease).run(watchdog)
