"""Measures a model swap and a rollback under load: `python -m benchmarks.services.rollout [ASSETS]`.

With the argument `costs`, it measures what retraining costs the services.
"""

import json
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from steadfuse.config.loader import load_config
from steadfuse_edge import Model
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from steadfuse_services.live.fusion import FusionService
from steadfuse_services.trainer.model_registry import ModelRegistry
from tests.support.containers import get_timestamp_s, write_plant_directory
from tests.support.live_servers import LocalSite, RecordingClient, wait_until
from tests.support.retraining_harness import RolloutHarness, make_model_variant, register_model

SERVICES = ("preprocess", "fusion", "monitor", "controller", "simulator")
ESTIMATE_SHIFT = 0.2  # added to the new model's estimate


def measure_rollout(asset_count: int) -> None:
    assets = [f"pump{index}" for index in range(asset_count)]
    model = Model.load(DEMO_MODEL_DIRECTORY)
    with tempfile.TemporaryDirectory() as scratch_directory, closing(LocalSite(Path(scratch_directory))) as site:
        directory = write_plant_directory(
            Path(scratch_directory), assets, "\n[retraining]\n", config_prefix='state = "state"\n'
        )
        new_model_id = register_model(
            ModelRegistry(load_config(directory / "plant.toml"), model, time.time_ns() // 1000),
            make_model_variant(model, ESTIMATE_SHIFT),
        )
        site.clients.append(client := RecordingClient(site.port, topic_filter="steadfuse/_rollout/+"))
        for name in SERVICES:
            site.start_steadfuse("serve", name, directory / "plant.toml")
        time.sleep(20)
        subscribers = {
            topic: RecordingClient(site.port, topic_filter=f"steadfuse/+/{topic}") for topic in ("status", "command")
        }
        site.clients += subscribers.values()
        arrival_times_s: list[float] = []
        received = subscribers["status"].received

        def record_status(_client: object, _userdata: object, message: Any) -> None:
            received.append((message.topic, message.payload))
            arrival_times_s.append(time.time())

        subscribers["status"].mqtt.on_message = record_status

        def send_model_command(action: str, **expected_fields: str) -> None:
            client.publish("steadfuse/pump0/model", {"action": action, "version": new_model_id}, qos=1)
            client.wait_for_json("steadfuse/_rollout/fusion", **expected_fields)
            time.sleep(10)

        start_times_s = {"one model": time.time()}
        time.sleep(15)
        start_times_s["fetch and shadow"] = time.time()
        site.start_steadfuse("serve", "trainer", directory / "plant.toml")
        client.wait_for_json("steadfuse/_rollout/fusion", 300, phase="waiting")
        start_times_s["swap"] = time.time()
        send_model_command("approve", active=new_model_id)
        start_times_s["rollback"] = time.time()
        send_model_command("rollback", active=model.id)
        end_times_s = [*list(start_times_s.values())[1:], time.time() - 1]
        service_processes = site.processes[1:]
        del site.processes[1:]
        for process in service_processes:
            process.stop()

        statuses = [subscribers["status"].get_json_payloads(f"steadfuse/{asset}/status") for asset in assets]
        commands = [subscribers["command"].get_json_payloads(f"steadfuse/{asset}/command") for asset in assets]
        tick_times_s = np.array(
            [get_timestamp_s(json.loads(payload)) for _, payload in received[: len(arrival_times_s)]]
        )
        print(f"{asset_count} assets in closed loops")
        print("| phase | ticks | missed | p99 delay | worst | largest command move |")
        for (phase, start_s), end_s in zip(start_times_s.items(), end_times_s, strict=True):
            first_tick = int(start_s * 10) + 2
            last_tick = int(end_s * 10)
            tick_count = asset_count * (last_tick + 1 - first_tick)
            fused_count = sum(
                first_tick <= round(10 * get_timestamp_s(status)) <= last_tick
                for asset_payloads in statuses
                for status in asset_payloads
                if status["estimate"] is not None
            )
            delays_ms = (
                1000
                * (np.array(arrival_times_s[: len(tick_times_s)]) - tick_times_s)[
                    (tick_times_s >= start_s) & (tick_times_s < end_s)
                ]
            )
            max_move = max(
                np.abs(
                    np.diff(
                        [
                            command["value"]
                            for command in asset_payloads
                            if start_s - 0.2 <= get_timestamp_s(command) < end_s
                        ]
                    )
                ).max()
                for asset_payloads in commands
            )
            p99_ms = np.quantile(delays_ms, 0.99)
            print(
                f"| {phase} | {tick_count:,} | {tick_count - fused_count} |"
                f" {p99_ms:.0f} ms | {delays_ms.max():.0f} ms | {max_move:.3f} |"
            )


def measure_retraining_cost(duration_s: int = 600) -> None:
    """Print the services' CPU time per tick for one pump, and the size of a day's recording."""
    with tempfile.TemporaryDirectory() as scratch_directory:
        harness = RolloutHarness(
            Path(scratch_directory), ("simulator", "preprocess", "fusion", "monitor", "courier", "recorder")
        )
        harness.services["plain fusion"] = FusionService(harness.context)
        cpu_times_s = dict.fromkeys(("fusion", "plain fusion", "courier"), 0.0)

        def wrap_with_timer(name: str, method: Any) -> Any:
            def call_method(*args: Any) -> Any:
                start_s = time.thread_time()
                result = method(*args)
                cpu_times_s[name] += time.thread_time() - start_s
                return [] if name == "plain fusion" else result

            return call_method

        for name in cpu_times_s:
            service = harness.services[name]
            service.handle_message = wrap_with_timer(name, service.handle_message)
            service.step = wrap_with_timer(name, service.step)
        sent_bytes = 0
        other_threads_s = time.process_time() - time.thread_time()
        for _ in range(10 * duration_s):
            harness.advance_time(0.1)
            sent_bytes += sum(len(payload) for topic, payload in harness.published if "/_parcel/" in topic)
            harness.published.clear()
        harness.publish("steadfuse/pump/model", {"action": "retrain"})
        wait_until(
            lambda: harness.advance_time() or not harness.services["recorder"].inbox.file_sizes,
            "the recorder to archive its batches",
        )
        cpu_times_s["recorder's archiving"] = time.process_time() - time.thread_time() - other_threads_s
        for name, cpu_s in cpu_times_s.items():
            print(f"{name}: {1e5 * cpu_s / duration_s:.0f} µs a tick")
        stored_bytes = sum(path.stat().st_size for path in Path(scratch_directory, "recordings").rglob("*.parquet"))
        print(
            f"a day: {sent_bytes * 0.0864 / duration_s:.0f} MB in the queue,"
            f" {stored_bytes * 0.0864 / duration_s:.0f} MB as Parquet"
        )


if __name__ == "__main__":
    if sys.argv[1:] == ["costs"]:
        measure_retraining_cost()
    else:
        measure_rollout(int(sys.argv[1]) if sys.argv[1:] else 20)
