"""`steadfuse play`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from steadfuse.errors import SteadfuseError
from steadfuse.files import ReadOptions
from steadfuse_services.cli.options import (
    PATH_TYPE,
    add_broker_options,
    add_reading_options,
    load_client_config,
    read_with_progress,
)

if TYPE_CHECKING:
    from steadfuse.recording import Recording

INJECTABLE_FAULTS = ("bias", "gain", "stuck", "impulse", "noise", "dropout")


@click.command()
@click.argument("file", type=PATH_TYPE)
@add_broker_options
@click.option(
    "--speed", type=click.FloatRange(1e-3, 1e9), metavar="N", help="A multiple of real time [as fast as possible]."
)
@click.option(
    "--spoil",
    "sensor_faults",
    type=(str, click.Choice(INJECTABLE_FAULTS)),
    metavar="SENSOR FAULT",
    multiple=True,
    help=f"Inject a fault into the second half of the recording: {', '.join(INJECTABLE_FAULTS)}.",
)
@add_reading_options
def play(
    file: Path,
    config_file: Path | None,
    broker: str | None,
    asset: str | None,
    speed: float | None,
    sensor_faults: tuple[tuple[str, str], ...],
    options: ReadOptions,
) -> None:
    """Send a recording to `steadfuse run --clock data`, and print the resulting events."""
    from steadfuse.topic_filters import check_name
    from steadfuse_services.cli.output.progress import show_progress
    from steadfuse_services.clients.client_runner import iterate_client
    from steadfuse_services.clients.player import RecordingPlayer
    from steadfuse_services.runtime.error_log import ErrorLog
    from steadfuse_services.runtime.service import ServiceContext

    config = load_client_config(config_file, broker, asset)
    recording = read_with_progress([file], options)
    for name, signal in recording.items():
        try:
            check_name(name)
        except ValueError as error:
            raise SteadfuseError(f"{error}; exclude it with --ignore") from error
        if signal.time[0] < 0:
            raise SteadfuseError(f"{name} has readings from before 1970; exclude them with --since")
    for name, fault in sensor_faults:
        recording = _inject_fault(recording, name, fault)
    player = RecordingPlayer(ServiceContext(config, ErrorLog()), recording, speed)
    with show_progress("Playing") as progress:
        for _ in iterate_client(player):
            progress((player.time_us - player.start_us) / max(player.end_us - player.start_us, 1))
            while player.events:
                event = player.events.pop(0)
                print(f"{event.time:%Y-%m-%d %H:%M:%S}  {event.kind:<8} {event.text}", flush=True)
            if player.is_finished:
                break
    click.echo(f"{player.tick_count:,} ticks were processed.", err=True)


def _inject_fault(recording: "Recording", name: str, fault: str) -> "Recording":
    import numpy as np

    from steadfuse.enums import Fault
    from steadfuse.recording import get_time_range
    from steadfuse.simulation import fault_injection, fault_scenarios
    from steadfuse.timestamps import to_datetime

    if name not in recording or np.isfinite(recording[name].value).sum() < 2:
        raise SteadfuseError(f"--spoil: the file has no readings of {name!r}; it has {', '.join(recording)}")
    start_us, end_us = get_time_range(recording)
    moments = fault_scenarios.SignalMoments.from_signal(recording[name])
    kind = Fault(fault)
    distortion = fault_scenarios.sample_published_fault(
        kind, moments, round(moments.interval_us), np.random.default_rng(0)
    )
    if kind is Fault.BIAS:
        distortion = fault_injection.BiasFault(step=moments.sigma)
    injection = fault_injection.FaultInjection(name, kind, (start_us + end_us) // 2, end_us, distortion)
    size_text = f" of {moments.sigma:.3g} {recording[name].unit}".rstrip() if kind is Fault.BIAS else ""
    start_time = to_datetime(injection.start_us)
    click.echo(f"Injecting a fault into {name} from {start_time:%Y-%m-%d %H:%M:%S}: {fault}{size_text}.", err=True)
    return recording | {name: fault_injection.inject_faults(name, recording[name], [injection])}
