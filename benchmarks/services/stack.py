"""Recovery, flood and soak benchmarks of the containers. The requirements are those of `make test-stack`."""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import click
import msgpack
import numpy as np

from steadfuse import topics
from steadfuse_services.demo.tour import INJECTION_SCRIPT, SETPOINTS
from tests.support.containers import (
    OWN_PLANT_COMPOSE_FILE,
    ComposeStack,
    flood_topic,
    get_timestamp_s,
    write_plant_directory,
)
from tests.support.live_servers import RecordingClient, wait_until

MAX_RECOVERY_S = 5
MIN_UPTIME_S = 11  # Docker doubles its restart delay unless a container has run for 10 s.
TICKS_PER_S = 10
SIMULATOR_OVERRIDE = 'services: {simulator: {deploy: {replicas: 1}, volumes: ["${STEADFUSE_PLANT}:/plant:ro"]}}'
QUEUED_COUNT_TOPIC = "$SYS/broker/store/messages/count"


@contextmanager
def run_pump_stack(asset_count: int) -> Iterator[tuple[ComposeStack, list[str]]]:
    assets = [f"pump{index}" for index in range(asset_count)]
    with tempfile.TemporaryDirectory() as name:
        directory = write_plant_directory(Path(name), assets)
        (directory / "simulated.yaml").write_text(SIMULATOR_OVERRIDE)
        with closing(
            ComposeStack(OWN_PLANT_COMPOSE_FILE, directory / "simulated.yaml", plant_directory=directory)
        ) as stack:
            stack.start_containers()
            stack.wait_until_healthy()
            yield stack, assets
    click.echo(f"load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")


class StatusRow(NamedTuple):
    asset: str
    tick_s: float
    delay_s: float
    has_estimate: bool


class StatusCollector:
    """Records a `StatusRow` for each status, and discards the payload."""

    def __init__(self, client: RecordingClient) -> None:
        self.rows: list[StatusRow] = []
        client.mqtt.message_callback_add(
            topics.STATUS.format_name(),
            lambda _client, _userdata, message: self._record_status(message.topic, message.payload),
        )

    def _record_status(self, topic: str, payload: bytes) -> None:
        status = json.loads(payload)
        tick_s = get_timestamp_s(status)
        self.rows.append(StatusRow(topic.split("/")[1], tick_s, time.time() - tick_s, status["estimate"] is not None))

    def format_summary(self, assets: list[str], start_s: float, end_s: float) -> str:
        rows = [row for row in self.rows if row.asset in assets and start_s < row.tick_s <= end_s]
        if not rows:
            return "no status at all"
        fused_fraction = sum(row.has_estimate for row in rows) / (len(assets) * round((end_s - start_s) * TICKS_PER_S))
        median_ms, p99_ms, max_ms = 1000 * np.percentile([row.delay_s for row in rows], [50, 99, 100])
        return (
            f"{fused_fraction:7.2%} of ticks fused;"
            f" delay {median_ms:.0f} ms median, {p99_ms:.0f} ms p99, {max_ms:.0f} ms at worst"
        )


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--rounds", default=3, show_default=True)
def recovery(rounds: int) -> None:
    """Measure the time from `kill -9` of each container to the next status with an estimate."""
    with run_pump_stack(1) as (stack, _):
        client = stack.connect_client(topic_filter=topics.STATUS.format_name())
        statuses = StatusCollector(client)
        recovery_times_s = {service: list[float]() for service in stack.list_running_services()}
        for _ in range(rounds):
            time.sleep(MIN_UPTIME_S)
            for service, service_times_s in recovery_times_s.items():
                wait_until(lambda: all(row.has_estimate for row in statuses.rows[-20:]), "steady statuses")
                kill_time_s, restart_time_s = stack.kill_service(service)
                # A tick from before the restart may have been in flight, or may not need this container.
                tick_s, delay_s = wait_until(
                    lambda after_s=restart_time_s: next(
                        (
                            (row.tick_s, row.delay_s)
                            for row in statuses.rows
                            if row.tick_s > after_s and row.has_estimate
                        ),
                        None,
                    ),
                    "statuses",
                )
                fused_rows = [row for row in statuses.rows if kill_time_s < row.tick_s <= tick_s and row.has_estimate]
                service_times_s.append(
                    0 if len(fused_rows) >= (tick_s - kill_time_s) * TICKS_PER_S - 1 else tick_s + delay_s - kill_time_s
                )
                time.sleep(2)
        for service, service_times_s in recovery_times_s.items():
            click.echo(
                f"{service:13} median {statistics.median(service_times_s):.1f} s, worst {max(service_times_s):.1f} s"
            )
    if max(map(max, recovery_times_s.values())) > MAX_RECOVERY_S:
        raise click.ClickException(f"statuses did not resume within {MAX_RECOVERY_S} s")


@main.command()
@click.option("--rate", default=40_000, show_default=True, help="Messages a second.")
@click.option("--seconds", default=60, show_default=True)
def flood(rate: int, seconds: int) -> None:
    """Measure one asset's statuses before and while another's sensor topic is flooded through TLS."""
    with run_pump_stack(2) as (stack, (other_asset, flooded_asset)):
        (ca_path := Path(stack.env["STEADFUSE_PLANT"], "ca.crt")).write_text(
            stack.run_compose("run", "--rm", "setup", "certificate")
        )
        statuses = StatusCollector(stack.connect_client(topic_filter=topics.STATUS.format_name()))
        device = stack.connect_client("simulator", "MQTTS", ca_file=ca_path, topic_filter="nothing")
        block = msgpack.packb({"t": time.time_ns() // 1000, "dt": 2000, "values": [1.0] * 4})
        time.sleep(20)
        start_s = time.time()
        with flood_topic(device, topics.SENSOR.format_name(flooded_asset, "current"), block, rate, seconds) as sent:
            time.sleep(seconds)
        time.sleep(1)
        click.echo(f"before:       {statuses.format_summary([other_asset], start_s - 15, start_s)}")
        click.echo(f"other asset:  {statuses.format_summary([other_asset], start_s, start_s + seconds)}")
        click.echo(f"flooded:      {statuses.format_summary([flooded_asset], start_s, start_s + seconds)}")
        click.echo(f"the broker received {sent[0] / seconds:.0f} messages a second")


@main.command()
@click.option("--assets", "asset_count", default=10, show_default=True)
@click.option("--minutes", default=20, show_default=True)
def soak(asset_count: int, minutes: int) -> None:
    """Run closed loops with the demo's faults and set points, and print each container's memory every minute."""
    with run_pump_stack(asset_count) as (stack, assets):
        operator = stack.connect_client("operator", topic_filter=topics.STATUS.format_name())
        broker_metrics = stack.connect_client("operator", topic_filter=QUEUED_COUNT_TOPIC)
        statuses = StatusCollector(operator)
        faults = cycle(INJECTION_SCRIPT)
        setpoints = cycle(SETPOINTS)
        asset_cycle = cycle(assets)
        pids = {service: stack.inspect_container(service)["State"]["Pid"] for service in stack.list_running_services()}
        click.echo(f"MB of {', '.join(pids)}; messages in the broker")
        start_s = time.time()
        memory_mb = []
        for minute in range(minutes):
            for step in range(2 * asset_count):  # each asset gets two faults a minute, as in the demo's tour
                asset = next(asset_cycle)
                operator.publish(topics.INJECT.format_name(asset), next(faults).encode(), qos=1)
                operator.publish(topics.SETPOINT.format_name(asset), str(next(setpoints)), qos=1)
                time.sleep(max(start_s + 60 * minute + 30 * (step + 1) / asset_count - time.time(), 0))
            memory_mb.append([_read_resident_mb(pid) for pid in pids.values()])
            end_s = time.time() - 1
            queued_count = int(broker_metrics.get_payloads(QUEUED_COUNT_TOPIC)[-1])
            sizes = " ".join(f"{size:5.1f}" for size in memory_mb[-1])
            click.echo(
                f"{minute + 1:3} {sizes}; {queued_count:4}; {statuses.format_summary(assets, end_s - 59, end_s)}"
            )
        click.echo(f"total: {statuses.format_summary(assets, start_s, end_s)}")
        for service, sizes in zip(pids, np.transpose(memory_mb), strict=True):
            restart_count = stack.inspect_container(service)["RestartCount"]
            halfway_mb = sizes[(minutes - 1) // 2]
            trend = f"{sizes[0]:5.1f} MB at the start, {halfway_mb:5.1f} halfway, {sizes[-1]:5.1f} at the end"
            click.echo(f"{service:13} {trend}; {restart_count} restarts")


def _read_resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


if __name__ == "__main__":
    main()
