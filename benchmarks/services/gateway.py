"""The gateway's CPU time for a message of each format, and the delay that it adds on a real broker."""

import json
import queue
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from socket import IPPROTO_TCP, TCP_NODELAY

from steadfuse.config.root import Config
from steadfuse.messages import sparkplug
from steadfuse.messages.samples import SampleBlock
from steadfuse_services.live.gateway import GatewayService
from steadfuse_services.runtime.error_log import ErrorLog
from steadfuse_services.runtime.runner import get_time_us
from steadfuse_services.runtime.service import ServiceContext
from tests.support.live_servers import LocalSite

NODE_TOPIC = "spBv1.0/works/NDATA/edge"


def build_tag_list_case(tag_count: int) -> tuple[list[dict], Callable[[int], bytes]]:
    sources = [
        {"each": f"values[?id == 'tag{index}']", "value": "v", "time": "t", "good": "q", "sensor": f"s{index}"}
        for index in range(tag_count)
    ]
    return sources, lambda time_ms: encode_json(
        {"values": [{"id": f"tag{index}", "v": 1.5, "q": True, "t": time_ms} for index in range(tag_count)]}
    )


def encode_json(document: object) -> bytes:
    return json.dumps(document).encode()


def encode_sparkplug_metrics(time_ms: int) -> bytes:
    values = [{"name": f"s{index}", "datatype": 10, "double_value": 1.5} for index in range(10)]
    return sparkplug.ProtobufPayload(timestamp=time_ms, metrics=values).SerializeToString()


def build_ten_sources(**source: object) -> list[dict]:
    return [source | {"sensor": f"s{index}"} for index in range(10)]


CASES: dict[str, tuple[list[dict], Callable[[int], bytes]]] = {
    "A bare number": ([{"sensor": "s0"}], lambda time_ms: b"21.5"),
    "JSON with a time": (
        [{"sensor": "s0", "value": "a.b", "time": "t"}],
        lambda time_ms: encode_json({"a": {"b": 1}, "t": time_ms}),
    ),
    "A list of 10 tags": build_tag_list_case(10),
    "A list of 1,000 tags": build_tag_list_case(1000),
    "A block of 1,000 samples": (
        [{"sensor": "s0", "value": "x", "time": "t", "rate": 3000}],
        lambda time_ms: encode_json({"t": time_ms - 400, "x": [0.125] * 1000}),
    ),
    "A block of 10,000 samples": (
        [{"sensor": "s0", "value": "x", "time": "t", "rate": 30000}],
        lambda time_ms: encode_json({"t": time_ms - 400, "x": [0.125] * 10_000}),
    ),
    "SenML, 10 records": (
        build_ten_sources(format="senml"),
        lambda time_ms: encode_json([{"n": f"s{index}", "v": 1.5} for index in range(10)]),
    ),
    "Line protocol, 10 fields": (
        build_ten_sources(format="influx"),
        lambda time_ms: f"m,at=a {','.join(f's{index}=1.5' for index in range(10))} {time_ms}000000".encode(),
    ),
    "Line protocol, 1 of 1,000 sources": (
        [{"format": "influx", "sensor": f"s{index}", "name": "p", "tags": {"at": str(index)}} for index in range(1000)],
        lambda time_ms: b"m,at=7 p=1.5",
    ),
    "Sparkplug B, 10 metrics": (build_ten_sources(format="sparkplug"), encode_sparkplug_metrics),
}


def measure_cpu_time(sources: list[dict], encode_payload: Callable[[int], bytes]) -> tuple[float, int]:
    """Return the CPU seconds per message, from its payload to its encoded blocks, and its count of readings."""
    config = Config.model_validate({"assets": ["a"], "sources": [source | {"topic": NODE_TOPIC} for source in sources]})
    gateway = GatewayService(ServiceContext(config, ErrorLog()))
    payload = encode_payload(get_time_us() // 1000)
    start_s = time.process_time()
    message_count = 0
    while time.process_time() < start_s + 0.5:
        gateway.handle_external_message(NODE_TOPIC, payload, False, get_time_us())
        messages = [message for message in gateway.step(get_time_us()) if message.payload.encode()]
        message_count += 1
    reading_count = sum(len(message.payload.values) for message in messages if isinstance(message.payload, SampleBlock))
    return (time.process_time() - start_s) / message_count, reading_count


def measure_broker_delays() -> list[float]:
    """Return the median delivery time in seconds of a block sent directly, and of one that the gateway builds."""
    with tempfile.TemporaryDirectory() as directory, closing(LocalSite(Path(directory))) as site:
        site.start_steadfuse("serve", "gateway", "--asset", "a")
        client = site.connect_client()
        arrival_times = queue.SimpleQueue()
        client.wait_for_presence("online", "gateway")
        client.mqtt.socket().setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
        client.mqtt.message_callback_add("steadfuse/a/sensor/s", lambda *_: arrival_times.put(time.perf_counter()))

        def measure_delay(topic: str) -> float:
            time.sleep(0.005)
            start_s = time.perf_counter()
            client.publish(topic, b"21.5")
            return arrival_times.get(timeout=10) - start_s

        medians = [
            statistics.median(measure_delay(f"steadfuse/a/{level}/s") for _ in range(300)) for level in ("sensor", "in")
        ]
        site.processes[-1].stop()
        return medians


if __name__ == "__main__":
    print("| Message | Time | For each reading |\n| --- | --- | --- |")
    for name, case in CASES.items():
        cpu_s, reading_count = measure_cpu_time(*case)
        print(f"| {name} | {cpu_s * 1e6:,.0f} µs | {cpu_s * 1e6 / reading_count:.0f} µs |", flush=True)
    direct_s, translated_s = measure_broker_delays()
    print(
        f"Through the broker: {direct_s * 1e3:.2f} ms as a block, and {translated_s * 1e3:.2f} ms through the gateway"
    )
