"""Benchmarks of the dashboard's HTTP responses, as the median of several requests.

benchmarks/services/dashboard.py loads them in Chromium.
"""

import multiprocessing
import statistics
import time

from benchmarks.features.cases import DEMO_MODEL_DIRECTORY
from benchmarks.features.inputs import START_US
from benchmarks.features.live import open_local_site
from benchmarks.features.resource_usage import ResourceCost, read_peak_memory
from benchmarks.services.dashboard import publish_statuses
from steadfuse.messages.alarms import Event
from steadfuse.timestamps import SECOND_US
from steadfuse_services.dashboard.event_log import EventLog
from steadfuse_services.dashboard.server import EVENT_LOG_FILE
from tests.support.dashboard_client import DashboardClient
from tests.support.live_servers import wait_until

ASSET_COUNT = 20
EVENT_COUNT = 10_000
REQUEST_COUNT = 9


def _measure_requests(client: DashboardClient, path: str, request_count: int = REQUEST_COUNT) -> ResourceCost:
    times_s = []
    for _ in range(request_count):
        start_s = time.perf_counter()
        assert client.send_request(path).status == 200
        times_s.append(time.perf_counter() - start_s)
    return ResourceCost(statistics.median(times_s), None, read_peak_memory(client.process.popen.pid))


def _measure_fleet_page(size: float, path: str) -> ResourceCost:
    """Measure the response time of `path` while every asset publishes ten statuses a second."""
    assets = [f"pump{number}" for number in range(max(round(ASSET_COUNT * size), 2))]
    with open_local_site() as site:
        (config := site.directory / "plant.toml").write_text(f'state = "."\nassets = {assets}')
        client = DashboardClient(site, config, "--model", DEMO_MODEL_DIRECTORY)
        publisher = multiprocessing.get_context("spawn").Process(target=publish_statuses, args=(site.port, assets))
        publisher.start()
        try:
            wait_until(lambda: time.sleep(0.5) or client.get_metric("asset_up", asset=assets[-1]), "statuses")
            return _measure_requests(client, path)
        finally:
            publisher.terminate()


def _measure_event_log_page(size: float, path: str, request_count: int) -> ResourceCost:
    with open_local_site() as site:
        (config := site.directory / "plant.toml").write_text('state = "."\nassets = ["pump"]')
        times_us = range(START_US, START_US + round(EVENT_COUNT * size) * SECOND_US, SECOND_US)
        event_log = EventLog(site.directory / EVENT_LOG_FILE, 1e9)
        event_log.write_records(
            [
                ("pump", Event.create_for_asset("pump", time_us, "mode", "the mode is nominal", "nominal"))
                for time_us in times_us
            ],
            [],
        )
        event_log.close()
        return _measure_requests(DashboardClient(site, config, "--model", DEMO_MODEL_DIRECTORY), path, request_count)


def measure_overview(size: float) -> ResourceCost:
    return _measure_fleet_page(size, "/fleet")


def measure_asset(size: float) -> ResourceCost:
    return _measure_fleet_page(size, "/asset?name=pump0")


def measure_metrics(size: float) -> ResourceCost:
    return _measure_fleet_page(size, "/metrics")


def measure_event_log(size: float) -> ResourceCost:
    """The filter matches none of the events, which makes the longest search."""
    return _measure_event_log_page(size, "/events?show=alarms", REQUEST_COUNT)


def measure_event_log_csv(size: float) -> ResourceCost:
    return _measure_event_log_page(size, "/events.csv", 1)
