"""`steadfuse run`"""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from steadfuse.errors import SteadfuseError
from steadfuse_services.cli.options import PATH_TYPE, add_live_options, port_option
from steadfuse_services.runtime import shutdown
from steadfuse_services.service_registry import get_asset_services


@click.command()
@add_live_options
@click.option("--state", type=PATH_TYPE, metavar="DIR", help="The directory for persistent state and the event log.")
@click.option(
    "--broker-port",
    type=click.IntRange(0, 65535),
    default=1883,
    metavar="N",
    help="The port of the built-in broker [1883].",
)
@port_option
@click.option("--no-dashboard", "is_headless", is_flag=True, help="Run without the dashboard.")
def run(
    config_file: Path | None,
    overrides: dict[str, Any],
    state: Path | None,
    broker_port: int,
    port: int | None,
    is_headless: bool,
) -> None:
    """Monitor live sensors. Starts Mosquitto and Redis unless their URLs are given."""
    shutdown.install_handlers()
    from steadfuse import topics
    from steadfuse.config.loader import load_config
    from steadfuse_services.launcher.launch import launch_services
    from steadfuse_services.runtime.error_log import ErrorLog, configure_logging, log
    from steadfuse_services.runtime.mqtt.name_probe import check_names
    from steadfuse_services.runtime.service import ServiceContext

    configure_logging("run")
    overrides |= {"state": state, "dashboard.port": port, "dashboard.enabled": False if is_headless else None}
    config = load_config(config_file, overrides)
    services = get_asset_services(config)
    if config.retraining and config.shard_recorded_assets:
        if config.shards > 1 and config.shard is not None and not config.retraining.elsewhere:
            raise SteadfuseError(
                "the shards share one recorder and one trainer: set `elsewhere = true` under [retraining], "
                "and start those two with `steadfuse serve`"
            )
        services += ("courier",) if config.retraining.elsewhere else topics.RETRAINING_ROLES
    if config.broker.url:
        with suppress(KeyboardInterrupt):
            check_names(ServiceContext(config, ErrorLog()))
    with suppress(KeyboardInterrupt), launch_services(config, services, broker_port) as (config, supervisor):
        asset = config.shard_assets[0]
        reading_topic = topics.PLAIN_READING.format_name(asset, "<sensor>")
        log.info(
            "at %s: publish readings to %s, and subscribe to %s",
            config.broker.url,
            reading_topic,
            topics.FAULT.format_name(asset),
        )
        while True:
            supervisor.poll()
            time.sleep(0.1)
