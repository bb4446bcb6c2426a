"""Benchmarks of the MQTT interface, through a real Mosquitto. CPU time and memory are those of the services."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from datetime import datetime
from pathlib import Path

import numpy as np

from benchmarks.features.cases import DEMO_DIRECTORY, DEMO_MODEL_DIRECTORY
from benchmarks.features.inputs import PUMP_DURATION_S, START_US
from benchmarks.features.resource_usage import ResourceCost, measure_command, read_cpu_time, read_peak_memory
from steadfuse import topics
from steadfuse.timestamps import SECOND_US, to_datetime
from steadfuse.topics import Topic
from tests.support.live_servers import STEADFUSE_COMMAND, LocalSite, LoggedProcess, RecordingClient, wait_until

PUMP_COUNT = 6
SETTLING_TIME_S = 3
MEASUREMENT_TIME_S = 6
READING_COUNT = 2000
SENSOR_COUNT = 10
BURST_SIZE = 100
READINGS_PER_S = 4000  # below the rate limit
DEVICE_COUNT = 40
DISCOVERY_TIME_S = 3
PIPELINE_SERVICES = ("preprocess", "fusion", "monitor")


@contextmanager
def open_local_site() -> Iterator[LocalSite]:
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(None), closing(LocalSite(Path(directory))) as site:
        yield site


def connect_listener(site: LocalSite, topic_filter: str) -> RecordingClient:
    site.clients.append(RecordingClient(site.port, topic_filter=topic_filter))
    return site.clients[-1]


def start_services(site: LocalSite, names: tuple[str, ...], *arguments: object) -> list[LoggedProcess]:
    processes = [site.start_steadfuse("serve", name, *arguments) for name in names]
    connect_listener(site, topics.PRESENCE.format_name()).wait_for_presence("online", *names)
    return processes


@contextmanager
def measure_processes(processes: list[LoggedProcess]) -> Iterator[list[ResourceCost]]:
    """Yield a list to which the cost of the block is appended. The peak memory is that of the largest process."""
    pids = [process.popen.pid for process in processes]
    costs = list[ResourceCost]()
    start_s = time.perf_counter()
    start_cpu_s = read_cpu_time(pids)
    yield costs
    costs.append(
        ResourceCost(time.perf_counter() - start_s, read_cpu_time(pids) - start_cpu_s, max(map(read_peak_memory, pids)))
    )


def _measure_fleet_delay(
    size: float, services: tuple[str, ...], response_topic: Topic, *config: object
) -> ResourceCost:
    """Measure the p99 delay of `response_topic` from the tick's time, which includes the simulator's own delay."""
    assets = [argument for index in range(max(round(PUMP_COUNT * size), 1)) for argument in ("--asset", f"pump{index}")]
    with open_local_site() as site:
        arguments = *config, *assets, "--redis", site.start_redis()[1]
        processes = start_services(site, services, *arguments)
        received = list[tuple[float, bytes]]()
        start_services(site, ("simulator",), *arguments)
        time.sleep(SETTLING_TIME_S)
        client = connect_listener(site, response_topic.format_name())
        client.mqtt.on_message = lambda _c, _u, message: received.append((time.time(), message.payload))
        with measure_processes(processes) as costs:
            time.sleep(MEASUREMENT_TIME_S)
    delays_s = [
        arrival_s - datetime.fromisoformat(json.loads(payload)["time"]).timestamp() for arrival_s, payload in received
    ]
    return costs[0]._replace(wall_time_s=float(np.percentile(delays_s, 99)))


def measure_status(size: float) -> ResourceCost:
    return _measure_fleet_delay(size, PIPELINE_SERVICES, topics.STATUS, "--model", DEMO_MODEL_DIRECTORY)


def measure_control(size: float) -> ResourceCost:
    return _measure_fleet_delay(size, (*PIPELINE_SERVICES, "controller"), topics.COMMAND, DEMO_DIRECTORY / "plant.toml")


def _send_readings(client: RecordingClient, reading_count: int) -> None:
    for index in range(reading_count):
        client.publish(topics.PLAIN_READING.format_name("mill", f"TT{index % SENSOR_COUNT}"), {"value": index})
        if index % BURST_SIZE == 0:
            time.sleep(BURST_SIZE / READINGS_PER_S)


def measure_gateway(size: float) -> ResourceCost:
    with open_local_site() as site:
        processes = start_services(site, ("gateway",), "--asset", "mill")
        reading_count = round(READING_COUNT * size)
        client = connect_listener(site, topics.SENSOR.format_name())
        with measure_processes(processes) as costs:
            _send_readings(client, reading_count)
            wait_until(lambda: len(client.received) >= reading_count, "the blocks")
    return costs[0]


def measure_record(size: float) -> ResourceCost:
    with open_local_site() as site:
        client = connect_listener(site, "nothing")
        path = site.directory / "recorded.csv"
        reading_count = round(READING_COUNT * size)
        process = site.start_steadfuse("record", "--asset", "mill", "--out", path)

        def count_rows() -> int:
            time.sleep(0.05)
            return path.read_bytes().count(b"\n") if path.exists() else 0

        wait_until(lambda: _send_readings(client, 1) or count_rows() > 1, "the first row")
        with measure_processes([process]) as costs:
            _send_readings(client, reading_count)
            wait_until(lambda: count_rows() > reading_count + 1, "the rows")
    return costs[0]


def measure_init(size: float) -> ResourceCost:
    with open_local_site() as site:
        client = connect_listener(site, "nothing")
        process = site.start_steadfuse("init", "--seconds", 60, "--out", site.directory / "plant.toml")
        time.sleep(2)
        with measure_processes([process]) as costs:
            for iteration in range(2 * DISCOVERY_TIME_S):
                for device in range(round(DEVICE_COUNT * size)):
                    client.publish(f"hall/{device}/state", {"data": {"heat": iteration}, "ts": time.time()})
                time.sleep(0.5)
    return costs[0]


def measure_play(size: float) -> ResourceCost:
    """The measured time includes the player's final wait of 2 s for a status."""
    until = to_datetime(START_US + round(0.1 * PUMP_DURATION_S * size) * SECOND_US).isoformat()
    with open_local_site() as site:
        processes = start_services(
            site, PIPELINE_SERVICES, "--model", DEMO_MODEL_DIRECTORY, "--asset", "pump", "--clock", "data"
        )
        arguments = "play", "faulty.parquet", "--until", until, "--asset", "pump", "--broker", site.broker_url
        with measure_processes(processes) as costs:
            player_cost = measure_command([*STEADFUSE_COMMAND, *arguments])
    return ResourceCost(
        player_cost.wall_time_s, (player_cost.cpu_time_s or 0) + (costs[0].cpu_time_s or 0), player_cost.peak_bytes
    )
