"""`steadfuse init`"""

import time
from pathlib import Path

import click

from steadfuse.errors import SteadfuseError
from steadfuse_services.cli.options import LOCAL_BROKER_URL, PATH_TYPE


@click.command()
@click.option(
    "--broker",
    metavar="URL",
    default=LOCAL_BROKER_URL,
    show_default=True,
    help="mqtt://HOST[:PORT], or mqtts:// for TLS.",
)
@click.option(
    "--username", metavar="NAME", help="The broker login. Its password is read from STEADFUSE_BROKER_PASSWORD."
)
@click.option("--ca-file", type=PATH_TYPE, metavar="FILE", help="The CA certificate, for a broker with a private CA.")
@click.option(
    "--topic", "filters", metavar="FILTER", multiple=True, default=["#"], help="A topic filter to subscribe to [#]."
)
@click.option(
    "--seconds",
    "duration_s",
    type=click.FloatRange(0.1, 86400),
    metavar="N",
    default=30.0,
    show_default=True,
    help="How long to listen.",
)
@click.option(
    "--rebirth",
    "is_rebirth_enabled",
    is_flag=True,
    help="Request a rebirth from Sparkplug nodes, to get their metric names. Otherwise nothing is published.",
)
@click.option("--asset", metavar="NAME", default="machine", show_default=True, help="The name of the asset.")
@click.option(
    "--out",
    "output_file",
    type=PATH_TYPE,
    metavar="FILE",
    default="plant.toml",
    show_default=True,
    help="The config to write.",
)
def init(
    broker: str,
    username: str | None,
    ca_file: Path | None,
    filters: tuple[str, ...],
    duration_s: float,
    is_rebirth_enabled: bool,
    asset: str,
    output_file: Path,
) -> None:
    """Listen to a broker, and write a config with a source for each numeric signal on it."""
    from steadfuse.config.loader import load_config
    from steadfuse.formatting import format_count
    from steadfuse.topic_filters import check_filter
    from steadfuse_edge.preprocess.tick_scheduler import NEVER_US
    from steadfuse_services.cli.output.progress import show_progress
    from steadfuse_services.clients.client_runner import iterate_client
    from steadfuse_services.clients.config_generator import generate_config, get_exclusion_reason
    from steadfuse_services.clients.topic_discovery import TopicDiscovery
    from steadfuse_services.runtime.error_log import ErrorLog, configure_logging
    from steadfuse_services.runtime.service import ServiceContext

    configure_logging("init")
    if output_file.exists():
        raise SteadfuseError(f"{output_file} exists already; choose another --out")
    try:
        filters = tuple(map(check_filter, filters))
    except ValueError as error:
        raise SteadfuseError(f"--topic: {error}") from error
    overrides = {"broker.url": broker, "broker.username": username, "broker.ca_file": ca_file, "assets": [asset]}
    config = load_config(None, overrides)
    discovery = TopicDiscovery(ServiceContext(config, ErrorLog()), filters, is_rebirth_enabled)
    start_s = time.monotonic()
    with show_progress("Listening") as progress:
        for _ in iterate_client(discovery, duration_s):
            progress(min((time.monotonic() - start_s) / duration_s, 1))

    if discovery.has_overflowed:
        click.echo("The broker has too many signals for one config; select some with --topic.", err=True)
    if incomplete_nodes := [
        "/".join(names)
        for names, node in discovery.nodes.items()
        if node.rebirth_due_us < NEVER_US and not is_rebirth_enabled
    ]:
        click.echo(f"These Sparkplug nodes have unnamed metrics; try --rebirth: {incomplete_nodes}", err=True)
    if not (numeric_series := [series for series in discovery.series.values() if series.value_count]):
        cause = (
            f"{format_count(len(discovery.message_counts), 'topic')} had messages, but no numeric value"
            if discovery.message_counts
            else "no device message was received"
        )
        raise SteadfuseError(f"{cause}. Increase --seconds, and check that this login may read the devices' topics")
    try:
        output_file.parent.mkdir(parents=True, exist_ok=True)
        output_file.write_text(generate_config(config, numeric_series), encoding="utf-8")
    except OSError as error:
        raise SteadfuseError(f"cannot write {output_file}: {error.strerror}") from error
    included_count = sum(get_exclusion_reason(series) is None for series in numeric_series)
    commented_count = len(numeric_series) - included_count
    click.echo(
        f"{output_file} has {format_count(included_count, 'source')}, and {commented_count} more as comments. "
        "Review it, and then run:\n"
        f"  steadfuse record --config {output_file} --out healthy.csv\n"
        f"  steadfuse train healthy.csv --out {output_file.with_name('model')}\n"
        f"  steadfuse run {output_file}"
    )
