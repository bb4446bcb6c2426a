"""Benchmarks the dashboard with a fleet, and with slow or unresponsive viewers. Needs Chromium and Mosquitto."""

import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from pathlib import Path

import aiohttp
import click
import numpy as np
from playwright.sync_api import sync_playwright

from steadfuse import topics
from steadfuse.enums import AlarmState, Fault, Quality
from steadfuse.messages.alarms import Alarm
from steadfuse.messages.samples import Status
from steadfuse.simulation import pump
from steadfuse.timestamps import to_datetime
from steadfuse_edge import Model, replay
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from steadfuse_services.runtime.runner import get_time_us
from tests.support.dashboard_client import DashboardClient
from tests.support.live_servers import LocalSite, RecordingClient, wait_until

FAULTY_ASSET_STRIDE = 10  # one asset in this many has an alarm
LOAD_TIME_SCRIPT = "() => performance.getEntriesByType('navigation')[0].loadEventEnd"


def publish_statuses(port: int, assets: list[str]) -> None:
    """Publish a pump's precomputed statuses for each of `assets`, ten a second."""
    result = replay(Model.load(DEMO_MODEL_DIRECTORY), pump.simulate_recording(60, 0, np.random.default_rng(0)))
    rows = [{name: column[tick].item() for name, column in result.items()} for tick in range(100, 600)]
    client = RecordingClient(port)
    faulty_assets = set(assets[::FAULTY_ASSET_STRIDE])
    client.mqtt.unsubscribe("steadfuse/#")
    alarm = Alarm(
        sensor="pressure",
        fault=Fault.BIAS,
        quality=Quality.UNCERTAIN,
        state=AlarmState.UNACKNOWLEDGED,
        since=to_datetime(get_time_us()),
    )
    for asset in faulty_assets:
        client.publish(topics.FAULT.format_name(asset, "pressure"), alarm.encode(), retain=True)
    while True:
        time.sleep((pump.PUMP_PERIOD_US - get_time_us() % pump.PUMP_PERIOD_US) / 1e6)
        tick = get_time_us() // pump.PUMP_PERIOD_US
        row = rows[tick % len(rows)] | {"time": to_datetime(tick * pump.PUMP_PERIOD_US).isoformat()}
        biased_columns = {"pressure.fault_code": 1, "pressure.reading": row["pressure.value"] + 0.4, "mode": "degraded"}
        payloads = Status(row).encode(), Status(row | biased_columns).encode()
        for asset in assets:
            client.publish(topics.STATUS.format_name(asset), payloads[asset in faulty_assets])


async def measure_frame_intervals(
    url: str, duration_s: float, stalled_count: int, read_sample: Callable[[], float | None]
) -> tuple[list[float], list[float]]:
    """Return the intervals between a responsive viewer's frames, and a value of `read_sample` every 2 s.

    For `duration_s`, `stalled_count` slow or unresponsive viewers are connected to `url` as well.
    """

    async def run_viewer(pause_s: float, intervals_s: list[float]) -> None:
        while True:
            async with session.ws_connect(url) as socket:
                last_frame_s = None
                async for _ in socket:
                    intervals_s += [time.monotonic() - last_frame_s] if last_frame_s else []
                    last_frame_s = time.monotonic()
                    await asyncio.sleep(pause_s)
                    if pause_s > 30:  # The server has dropped this unresponsive viewer by now.
                        break
                    await socket.send_str("next")

    intervals_s = list[float]()
    samples = []
    end_s = time.monotonic() + duration_s
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        tasks = [asyncio.create_task(run_viewer(0, intervals_s))]
        tasks += [asyncio.create_task(run_viewer((5, 35)[index % 2], [])) for index in range(stalled_count)]
        while time.monotonic() < end_s:
            await asyncio.sleep(2)
            samples.append(await asyncio.to_thread(read_sample))
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return intervals_s, [value for value in samples if value is not None]


def format_durations(durations_s: list[float]) -> str:
    return f"median {1000 * statistics.median(durations_s):.0f} ms, worst {1000 * max(durations_s):.0f} ms"


def benchmark_fleet(site: LocalSite, asset_count: int, duration_s: float, stalled_count: int) -> None:
    assets = [f"pump-{index:03}" for index in range(asset_count)]
    dashboard_client = DashboardClient(
        site, "--model", DEMO_MODEL_DIRECTORY, *(argument for asset in assets for argument in ("--asset", asset))
    )
    publisher = multiprocessing.get_context("spawn").Process(
        target=publish_statuses, args=(site.port, assets), daemon=True
    )
    publisher.start()
    wait_until(lambda: dashboard_client.get_metric("asset_up", asset=assets[-1]), "statuses")

    def get_dashboard_metric(name: str) -> float:
        return dashboard_client.get_metric(f"service_{name}", service="dashboard")

    start_s = time.monotonic()
    start_cpu_s = get_dashboard_metric("cpu_seconds_total")
    time.sleep(20)
    cpu_fraction = (get_dashboard_metric("cpu_seconds_total") - start_cpu_s) / (time.monotonic() - start_s)
    delay_ms = 1000 * get_dashboard_metric("delay_seconds")
    print(
        f"{asset_count} assets, {10 * asset_count} statuses a second:"
        f" {cpu_fraction:.0%} of a core, {delay_ms:.0f} ms of delay"
    )
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path="/usr/bin/chromium")) as browser,
    ):
        for name, path in (("overview", "fleet"), ("asset page", f"asset?name={assets[0]}")):
            durations_s = []
            for _ in range(7):
                with closing(browser.new_page()) as page:
                    page.goto(dashboard_client.url + path)
                    durations_s.append(page.wait_for_function(LOAD_TIME_SCRIPT).json_value() / 1000)
            print(f"  {name} loaded in Chromium, nothing cached: {format_durations(durations_s)}")
    durations_s = []
    for _ in range(7):
        start_s = time.monotonic()
        dashboard_client.send_request("/metrics")
        durations_s.append(time.monotonic() - start_s)
    print(f"  /metrics: {format_durations(durations_s)}")
    intervals_s, memory_bytes = asyncio.run(
        measure_frame_intervals(
            f"{dashboard_client.url}fleet", duration_s, stalled_count, lambda: get_dashboard_metric("memory_bytes")
        )
    )
    quarters = ", ".join(f"{max(part) / 1e6:.0f}" for part in np.array_split(memory_bytes, 4))
    print(
        f"  frame interval with {stalled_count} stalled viewers for {duration_s:g} s: {format_durations(intervals_s)}"
    )
    print(f"  memory in each quarter of that time: {quarters} MB")
    publisher.terminate()


def benchmark_control_loop(site: LocalSite, duration_s: float, stalled_count: int) -> None:
    dashboard_client = DashboardClient(site, "--no-script", command=["demo"])
    wait_until(lambda: dashboard_client.get_metric("mode", asset="pump") == 0, "the demo")
    for viewer_count in (0, stalled_count):
        url = f"{dashboard_client.url}asset?name=pump"
        intervals_s, delays_s = asyncio.run(
            measure_frame_intervals(
                url,
                duration_s,
                viewer_count,
                lambda: dashboard_client.get_metric("service_delay_seconds", service="controller"),
            )
        )
        print(
            f"demo with {viewer_count} stalled viewers: tick to command {statistics.median(delays_s) * 1000:.1f} ms;",
            f"frame interval {format_durations(intervals_s)}",
        )


@click.command(help=__doc__)
@click.option("--assets", default=200, show_default=True)
@click.option("--seconds", default=120.0, show_default=True, help="The duration of the memory measurement.")
@click.option(
    "--stalled", default=100, show_default=True, help="Stalled viewers: half take 5 s per frame, half never reply."
)
def main(assets: int, seconds: float, stalled: int) -> None:
    for run_benchmark in (
        lambda site: benchmark_fleet(site, assets, seconds, stalled),
        lambda site: benchmark_control_loop(site, min(seconds, 30), stalled),
    ):
        with tempfile.TemporaryDirectory() as directory:
            os.environ["XDG_STATE_HOME"] = directory
            site = LocalSite(Path(directory))
            try:
                run_benchmark(site)
            finally:
                with redirect_stdout(None):
                    site.close()


if __name__ == "__main__":
    main()
