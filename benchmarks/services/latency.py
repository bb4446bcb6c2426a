"""Measures the latency from a tick's samples to its status, at the edge and behind a link to the cloud.

    python -m benchmarks.services.latency [--assets N] [--link MS]

Both are `steadfuse run` with the demo's model on this machine, so the cloud differs only by its link: a proxy that
delays each byte by half the round trip in each direction.
"""

import argparse
import asyncio
import json
import multiprocessing
import tempfile
import time
from contextlib import ExitStack, closing, redirect_stdout, suppress
from datetime import datetime
from pathlib import Path
from socket import IPPROTO_TCP, TCP_NODELAY

import numpy as np

from steadfuse import topics
from steadfuse.messages.samples import SampleBlock
from steadfuse.simulation import pump
from steadfuse.timestamps import SECOND_US
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from steadfuse_services.launcher.servers import LOOPBACK, find_free_port
from steadfuse_services.service_registry import EDGE_SERVICES
from tests.support.live_servers import LocalSite, RecordingClient

SERVICES = (*EDGE_SERVICES, "dashboard")
SETTLING_TICKS = 90  # The gap before the first sample raises a dropout, which has to clear.


def run_delay_proxy(port: int, broker_port: int, delay_s: float) -> None:
    async def forward_bytes(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                asyncio.get_running_loop().call_later(delay_s, writer.write, data)
        writer.close()

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        from_broker, to_broker = await asyncio.open_connection(LOOPBACK, broker_port)
        await asyncio.gather(forward_bytes(reader, to_broker), forward_bytes(from_broker, writer))

    async def serve_forever() -> None:
        await (await asyncio.start_server(handle_connection, LOOPBACK, port)).serve_forever()

    asyncio.run(serve_forever())


def measure_delays(port: int, assets: list[str], tick_count: int) -> list[float]:
    """Publish `tick_count` ticks for `assets`, and return the delay in seconds of each status with an estimate."""
    received = list[tuple[float, bytes]]()
    send_times_s = dict[int, float]()
    with (
        closing(RecordingClient(port, topic_filter=topics.STATUS.format_name())) as viewer,
        closing(RecordingClient(port, topic_filter="none")) as device,
    ):
        viewer.mqtt.on_message = lambda _client, _userdata, message: received.append((time.time(), message.payload))
        device.mqtt.socket().setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
        plant = pump.Pump(time.time_ns() // 1000 + SECOND_US, np.random.default_rng(0))
        for tick in range(-SETTLING_TICKS, tick_count):
            payloads = {
                name: SampleBlock(
                    t=int(times[0]), dt=pump.PUMP_SENSORS[name].interval_us, values=values.tolist()
                ).encode()
                for name, (times, values, _) in plant.step(plant.sample_demand()).items()
                if len(times)
            }
            time.sleep(max(plant.time_us / SECOND_US - time.time(), 0))
            send_times_s |= {plant.time_us // 1000: time.time()} if tick >= 0 else {}
            for asset in assets:
                for name, payload in payloads.items():
                    device.publish(topics.SENSOR.format_name(asset, name), payload)
        time.sleep(0.5)
    delays_s = []
    for receive_time_s, payload in received:
        status = json.loads(payload)
        send_time_s = send_times_s.get(round(1000 * datetime.fromisoformat(status["time"]).timestamp()))
        delays_s += [receive_time_s - send_time_s] if send_time_s and status["estimate"] is not None else []
    return delays_s


def run_trial(assets: list[str], tick_count: int, round_trip_s: float) -> tuple[list[float], dict[str, int]]:
    """Return the delays in seconds, and each service's memory in bytes."""
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(redirect_stdout(None))
        site = stack.enter_context(closing(LocalSite(Path(directory))))
        port = find_free_port(0) if round_trip_s else site.port
        if round_trip_s:
            (proxy := multiprocessing.Process(target=run_delay_proxy, args=(port, site.port, round_trip_s / 2))).start()
            stack.callback(proxy.terminate)
        site.start_steadfuse(
            "run",
            "--model",
            DEMO_MODEL_DIRECTORY,
            "--state",
            directory,
            "--port",
            0,
            *(f"--asset={name}" for name in assets),
        )
        with closing(RecordingClient(site.port, topic_filter=topics.PRESENCE.format_name())) as client:
            client.wait_for_presence("online", *SERVICES)
        delays_s = measure_delays(port, assets, tick_count)
        with closing(RecordingClient(site.port, topic_filter=topics.SERVICE_METRICS.format_name())) as client:
            time.sleep(3)
            return delays_s, {
                name: client.get_json_payloads(topics.SERVICE_METRICS.format_name(name))[-1]["memory"]
                for name in EDGE_SERVICES
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--assets", type=int, default=1)
    parser.add_argument("--ticks", type=int, default=400)
    parser.add_argument("--link", type=float, default=40, help="the link's round trip in ms; 0 measures only the edge")
    args = parser.parse_args()
    assets = [f"pump{index}" for index in range(args.assets)]
    print("| services | answered | median, ms | 99th percentile, ms | jitter (standard deviation), ms |")
    print("| --- " * 5 + "|")
    for round_trip_ms in sorted({0, args.link}):
        delays_s, memory_bytes = run_trial(assets, args.ticks, round_trip_ms / 1000)
        label = f"behind a link of {round_trip_ms:g} ms" if round_trip_ms else "at the edge"
        answered_fraction = len(delays_s) / args.ticks / len(assets)
        (median_ms, p99_ms) = 1e3 * np.quantile(delays_s or [np.nan], [0.5, 0.99])
        print(
            f"| {label} | {answered_fraction:.1%} | {median_ms:.1f} | {p99_ms:.1f} | {1e3 * np.std(delays_s):.1f} |",
            flush=True,
        )
    print("\nMemory, MB:", ", ".join(f"{name} {size / 1e6:.0f}" for name, size in memory_bytes.items()))


if __name__ == "__main__":
    main()
