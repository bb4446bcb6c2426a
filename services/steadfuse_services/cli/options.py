"""The options that several commands share."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from steadfuse.errors import SteadfuseError
from steadfuse.files.options import DateOrder, DecimalSeparator, ReadOptions, TimeUnit

if TYPE_CHECKING:
    from steadfuse.config.root import Config
    from steadfuse.recording import Recording
    from steadfuse_edge import Model


PATH_TYPE = click.Path(path_type=Path)
POSITIVE_FLOAT = click.FloatRange(0, 1e7, min_open=True)
port_option = click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="The dashboard's port [8080].")
_LIVE_OPTIONS = {
    "model": click.option("--model", type=PATH_TYPE, metavar="DIR", help="The model directory that `train` wrote."),
    "assets": click.option("--asset", "assets", metavar="NAME", multiple=True, help="An asset to monitor; repeatable."),
    "broker.url": click.option("--broker", metavar="URL", help="mqtt://HOST[:PORT], or mqtts:// for TLS."),
    "redis.url": click.option("--redis", metavar="URL", help="redis://HOST[:PORT], where the state is stored."),
    "clock": click.option(
        "--clock", type=click.Choice(["wall", "data"]), help="`data` follows the samples' timestamps, for playback."
    ),
    "instance": click.option("--instance", metavar="NAME", help="A unique name for these services on the broker."),
    "shard": click.option(
        "--shard",
        type=int,
        metavar="N",
        envvar="STEADFUSE_SHARD",
        help="The index of this shard, from 0 to the config's `shards` - 1.",
    ),
}

LOCAL_BROKER_URL = "mqtt://localhost:1883"
_BROKER_OPTIONS = (
    click.option(
        "--config", "config_file", type=PATH_TYPE, metavar="FILE", help="The config with the broker, login and sources."
    ),
    click.option("--broker", metavar="URL", help=f"mqtt://HOST[:PORT], or mqtts:// for TLS [{LOCAL_BROKER_URL}]."),
    click.option("--asset", metavar="NAME", help="The asset; optional if the config has only one."),
)

_model_option = click.option(
    "--model",
    "model_directory",
    type=PATH_TYPE,
    metavar="DIR",
    required=True,
    help="The model directory that `train` wrote.",
)
_config_option = click.option(
    "--config", "config_file", type=PATH_TYPE, metavar="FILE", help="The config with the sensor settings, as for `run`."
)

_CELL_OPTIONS = (
    click.option("--ignore", metavar="NAME", multiple=True, help="A column or sensor to skip, such as a label."),
    click.option("--decimal", type=click.Choice(get_args(DecimalSeparator)), help="The decimal separator."),
    click.option("--missing", type=float, metavar="NUMBER", multiple=True, help="A number that means no reading."),
    click.option("--keep-codes", is_flag=True, help="Treat common error codes, such as -9999, as readings."),
    click.option("--encoding", metavar="NAME", help="Text encoding, if not UTF-8, UTF-16 or Windows-1252."),
    click.option("--sheet", metavar="NAME", help="The sheet of a workbook."),
)
_TIME_SERIES_OPTIONS = (
    click.option("--timezone", metavar="ZONE", help="For timestamps without a zone: Europe/Rome, +01:00 [UTC]."),
    click.option("--date-order", type=click.Choice(get_args(DateOrder)), help="How to read a date like 01/02/03."),
    click.option("--time-column", metavar="NAME", multiple=True, help="The time column; twice for date and time."),
    click.option("--time-unit", type=click.Choice(get_args(TimeUnit)), help="The unit of numeric timestamps."),
    click.option("--interval", type=float, metavar="SECONDS", help="Time between rows, if there is no time column."),
    click.option("--sensor-column", metavar="NAME", multiple=True, help="A column that holds each row's sensor name."),
    click.option("--good-quality", metavar="CODE", multiple=True, help="A quality code that marks a good reading."),
    click.option("--since", metavar="TIME", help="Read from this time on, such as 2026-03-14 or 2026-03-14T09:30."),
    click.option("--until", metavar="TIME", help="Read only the samples before this time."),
)


def add_live_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add CONFIG and the options that override it. `command` receives `config_file` and `overrides`."""

    @functools.wraps(command)
    def call_command(*args: Any, **kwargs: Any) -> Any:
        overrides = {key: kwargs.pop(key.partition(".")[0]) for key in _LIVE_OPTIONS}
        return command(*args, overrides=overrides, **kwargs)

    for option in reversed(_LIVE_OPTIONS.values()):
        call_command = option(call_command)
    return click.argument("config_file", metavar="[CONFIG]", type=PATH_TYPE, required=False)(call_command)


def add_broker_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_BROKER_OPTIONS):
        command = option(command)
    return command


def load_client_config(config_file: Path | None, broker_url: str | None, asset: str | None) -> "Config":
    """Load a config that is reduced to one asset and its sources, and that always has a broker URL."""
    from steadfuse.config.loader import load_config

    config = load_config(config_file, {"broker.url": broker_url})
    assets = load_config(None, {"assets": [asset]}).assets if asset else config.assets
    if len(assets) != 1:
        raise SteadfuseError("select one asset with --asset")
    sources = tuple(source for source in config.sources if source.asset in (None, *assets))
    broker_config = config.broker.model_copy(update={"url": config.broker.url or LOCAL_BROKER_URL})
    overrides = {"assets": assets, "sources": sources, "broker": broker_config, "model": None, "shard": None}
    return config.model_copy(update=overrides)


def add_model_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add --model and --config. `command` receives `model_directory` and `config_file`."""
    return _model_option(_config_option(command))


def load_model(model_directory: Path, config_file: Path | None) -> "Model":
    from steadfuse_edge import Model

    model = Model.load(model_directory)
    if config_file is None:  # The config classes are slow to import.
        return model
    from steadfuse.config.loader import load_config

    return model.apply_sensor_configs(load_config(config_file).sensors)


def add_reading_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options that control how a file is read. `command` receives them as `options`."""
    return _add_read_options(command, _TIME_SERIES_OPTIONS + _CELL_OPTIONS)


def add_cell_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the subset of `add_reading_options` that applies to a table without timestamps."""
    return _add_read_options(command, _CELL_OPTIONS)


def _add_read_options(
    command: Callable[..., Any], option_decorators: Sequence[Callable[..., Any]]
) -> Callable[..., Any]:
    @functools.wraps(command)
    def call_command(*args: Any, **kwargs: Any) -> Any:
        options = ReadOptions(
            **{field.name: kwargs.pop(field.name) for field in fields(ReadOptions) if field.name in kwargs}
        )
        return command(*args, options=options, **kwargs)

    for option in reversed(option_decorators):
        call_command = option(call_command)
    return call_command


def read_with_progress(files: Sequence[Path], options: ReadOptions) -> "Recording":
    """Read `files` with a progress bar, and print the reader's assumptions to standard error."""
    from steadfuse.files import read_recording
    from steadfuse_services.cli.output.progress import show_progress

    notes: list[str] = []
    with show_progress("Reading") as progress:
        recording = read_recording(files, options, progress, notes.append)
    for note in notes:
        click.echo(note, err=True)
    return recording


def validate_report_path(_context: click.Context, _parameter: click.Parameter, path: Path | None) -> Path | None:
    """Reject an invalid `path` before the work starts, so that a report cannot overwrite a recording."""
    if path and (path.suffix.lower() not in (".html", ".htm") or path.is_dir()):
        raise click.BadParameter("the report must be a file whose name ends in .html")
    return path


def check_report_location(report_path: Path | None, *model_directories: Path) -> None:
    for model_directory in model_directories:
        if report_path and model_directory.resolve() in report_path.resolve().parents:
            raise SteadfuseError(f"{model_directory} is a model directory; choose a --report path outside it")


report_option = click.option(
    "--report",
    "report_path",
    type=PATH_TYPE,
    metavar="FILE",
    callback=validate_report_path,
    help="Also write a report, as one .html file.",
)
