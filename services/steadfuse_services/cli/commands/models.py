"""`steadfuse models`"""

import getpass
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from steadfuse_services.cli.options import LOCAL_BROKER_URL, PATH_TYPE

if TYPE_CHECKING:
    from steadfuse_services.clients.model_commands import ModelCommandClient


def _parse_time(text: str) -> datetime:
    try:
        time = datetime.now(UTC) if text == "now" else datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a time such as 2026-03-14T09:30Z, or `now`") from None
    if time.tzinfo is None:
        local_time = f"{time:%Y-%m-%dT%H:%M}"
        raise click.BadParameter(f"{text} needs a time zone, as in {local_time}Z or {local_time}+01:00")
    return time


def _add_client_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--note", metavar="TEXT", help="A note for the event log."),
        click.option("--asset", metavar="NAME", help="Only this asset, and the others on its shard."),
        click.option("--broker", metavar="URL", help=f"mqtt://HOST[:PORT], or mqtts:// for TLS [{LOCAL_BROKER_URL}]."),
        click.option(
            "--config", "config_file", type=PATH_TYPE, metavar="FILE", help="The config with the broker and login."
        ),
    ):
        command = option(command)
    return command


@contextmanager
def _open_client(
    config_file: Path | None, broker: str | None, asset: str | None, note: str | None
) -> Iterator["ModelCommandClient"]:
    from steadfuse.config.loader import load_config
    from steadfuse_services.clients.model_commands import ModelCommandClient

    config = load_config(config_file, {"broker.url": broker})
    broker_config = config.broker.model_copy(update={"url": config.broker.url or LOCAL_BROKER_URL})
    try:
        username = getpass.getuser()
    except (KeyError, OSError):  # The user id has no name.
        username = None
    with closing(ModelCommandClient(broker_config, config.assets, asset, username, note)) as client:
        yield client


@click.group()
def models() -> None:
    """Show and control the retraining and model rollout of a running plant."""


@models.command("list")
@_add_client_options
def list_models(**options: Any) -> None:
    """Show the model versions, the active model, and the last retraining run."""
    with _open_client(**options) as client:
        for line in client.describe_models():  # The active models are printed even if there is no trainer.
            click.echo(line)


@models.command()
@_add_client_options
@click.option("--wait", "is_blocking", is_flag=True, help="Wait for the result, and fail if the model is rejected.")
@click.option("--accept", metavar="NAME", multiple=True, help="A sensor whose shifted readings are correct.")
def retrain(is_blocking: bool, accept: tuple[str, ...], **options: Any) -> None:
    """Start a retraining run now."""
    with _open_client(**options) as client:
        click.echo(client.request_retraining(accept, is_blocking))


@models.command()
@click.argument("start", type=_parse_time)
@click.argument("end", type=_parse_time)
@_add_client_options
def mark(start: datetime, end: datetime, **options: Any) -> None:
    """Mark the data from START to END as the new normal operation."""
    with _open_client(**options) as client:
        click.echo(client.update_normal_interval("mark", start, end))


@models.command()
@click.argument("start", type=_parse_time)
@click.argument("end", type=_parse_time)
@_add_client_options
def unmark(start: datetime, end: datetime, **options: Any) -> None:
    """Remove the marks that overlap the interval from START to END."""
    with _open_client(**options) as client:
        click.echo(client.update_normal_interval("unmark", start, end))


@models.command()
@click.argument("version")
@_add_client_options
def approve(version: str, **options: Any) -> None:
    """Approve VERSION, a version number or model id, for rollout. It may be an older version."""
    with _open_client(**options) as client:
        click.echo("\n".join(client.decide_version("approve", version)))


@models.command()
@click.argument("version")
@_add_client_options
def reject(version: str, **options: Any) -> None:
    """Reject VERSION, so that it does not run."""
    with _open_client(**options) as client:
        click.echo("\n".join(client.decide_version("reject", version)))


@models.command()
@_add_client_options
def rollback(**options: Any) -> None:
    """Roll back to the previous model."""
    with _open_client(**options) as client:
        click.echo("\n".join(client.request_rollback()))
