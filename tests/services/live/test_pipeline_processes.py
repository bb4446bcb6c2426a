"""Preprocess, fusion and monitor as real processes around a real broker."""

import json

import msgpack
import numpy as np

from steadfuse.simulation import fault_scenarios, pump
from steadfuse.simulation.fault_injection import inject_faults
from steadfuse.timestamps import SECOND_US
from steadfuse_edge import replay
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from tests.support.live_servers import wait_until
from tests.support.service_harness import START_US

SERVICES = ("preprocess", "fusion", "monitor")
TICK_COUNT = 400
INVALID_PAYLOADS = [
    b"",
    b"\xc1",
    b"{}",
    msgpack.packb({"t": "now"}),
    msgpack.packb({"t": 1, "dt": -1, "values": [1.0, 2.0]}),
]


def test_live_statuses_equal_replay_despite_invalid_messages(site, pump_model):
    rng = np.random.default_rng(5)
    time_range = (START_US + 10 * SECOND_US, START_US + 60 * SECOND_US)
    faults = fault_scenarios.plan_injections(
        "simultaneous", ["pressure", "current"], time_range, pump.HEALTHY_MOMENTS, pump.PUMP_PERIOD_US, rng
    )
    recording = {
        name: inject_faults(name, signal, faults)
        for name, signal in pump.simulate_recording(42, START_US, rng).items()
        if name != "load"
    }
    client = site.connect_client()
    for name in SERVICES:
        site.start_steadfuse("serve", name, "--model", DEMO_MODEL_DIRECTORY, "--asset", "pump", "--clock", "data")
    client.wait_for_presence("online", *SERVICES)

    for tick in range(TICK_COUNT + 10):
        for name, signal in recording.items():
            time, value, _ = signal.slice_time(
                START_US + tick * pump.PUMP_PERIOD_US, START_US + (tick + 1) * pump.PUMP_PERIOD_US
            )
            if len(time):
                block = {"t": int(time[0]), "dt": pump.PUMP_SENSORS[name].interval_us, "values": value.tolist()}
                client.publish(f"steadfuse/pump/sensor/{name}", msgpack.packb(block))
        if tick % 20 == 19:
            client.publish("steadfuse/pump/sensor/current", INVALID_PAYLOADS[tick // 20 % len(INVALID_PAYLOADS)])
            client.publish("steadfuse/pump/sensor/unknown", msgpack.packb(block))
            wait_until(lambda tick=tick: len(client.get_payloads("steadfuse/pump/status")) >= tick - 10, "the statuses")

    statuses = wait_until(
        lambda: (received := client.get_json_payloads("steadfuse/pump/status"))[TICK_COUNT:] and received[:TICK_COUNT],
        "the rest",
    )
    for column, replayed in replay(pump_model, recording).items():
        live = [status[column] for status in statuses]
        if replayed.dtype.kind == "f":
            np.testing.assert_allclose(np.array(live, float), replayed[:TICK_COUNT], atol=2e-3, err_msg=column)
        elif column == "time":
            assert [np.datetime64(time.rstrip("Z")) for time in live] == list(replayed[:TICK_COUNT])
        else:
            assert live == replayed[:TICK_COUNT].tolist(), column
    alarms = {name: json.loads(client.get_payloads(f"steadfuse/pump/fault/{name}")[-1])["fault"] for name in recording}
    assert alarms == {"vibration": "ok", "temperature": "ok", "pressure": "bias", "current": "impulse"}
