"""A fleet in one batch, and a host that cannot keep up with it."""

import json
import time

import numpy as np
import pytest
from paho.mqtt.client import MQTTMessage

from steadfuse import topics
from steadfuse.messages.samples import SampleBlock, TickArrays
from steadfuse.simulation import pump
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.preprocess.frames import FRAME_COLUMN_COUNT
from steadfuse_services.live.monitor import MAX_ALARM_UPDATES_PER_STEP
from steadfuse_services.runtime.cache_warmup import CacheWarmup
from steadfuse_services.runtime.mqtt.load_shedding import MAX_BACKLOG_MESSAGES, SHEDDING_DURATION_S, LoadShedder
from steadfuse_services.runtime.runner import ServiceRunner
from tests.support.live_servers import wait_until
from tests.support.service_harness import PumpHarness, ServiceHarness


class SlowPumpHarness(PumpHarness):
    """Fusion's results are delayed by `tick_cost_us` for each tick that it processes."""

    def __init__(self):
        super().__init__()
        self.fusion = self.services.pop("fusion")
        self.topic = topics.FRAMES.format_name(self.context.group_id)
        self.load_shedder = LoadShedder(self.topic, self.context.error_log)
        self.tick_cost_us = 0
        self._pending_results = []
        self._busy_until_us = 0

    def publish(self, topic, payload, is_retained=False):
        super().publish(topic, payload, is_retained)
        if topic == self.topic:
            self.load_shedder.add_message(message := MQTTMessage(topic=topic.encode()))
            message.payload = payload

    def advance_time(self, seconds=0):
        super().advance_time(seconds)
        for _ in range(2):
            if self.now_us >= self._busy_until_us:
                self.publish_messages(self._pending_results)
                messages = self.load_shedder.take_messages(self.now_us / SECOND_US)
                for message in messages:
                    self.fusion.handle_message(
                        topics.FRAMES.create_message(TickArrays.decode(message.payload)), self.now_us
                    )
                self._pending_results = self.fusion.step(self.now_us)
                self._busy_until_us = self.now_us + self.tick_cost_us * len(messages)
        super().advance_time()

    def collect_statuses(self, seconds, tick_cost_us):
        self.published = []
        self.tick_cost_us = tick_cost_us
        self.run_pump(seconds)
        return self.get_json_payloads("status")


def test_overloaded_fusion_processes_newest_ticks_and_recovers():
    harness = SlowPumpHarness()
    harness.collect_statuses(6, tick_cost_us=0)
    harness.collect_statuses(4, tick_cost_us=150_000)
    overloaded = harness.collect_statuses(SHEDDING_DURATION_S + 2, tick_cost_us=150_000)
    assert 50 < len(overloaded) < 100
    assert all(status["estimate"] is not None and status["mode"] == "nominal" for status in overloaded)
    assert harness.context.error_log.error_counts["shed tick"]
    harness.collect_statuses(1, tick_cost_us=0)
    harness.context.error_log.error_counts.clear()
    assert len(harness.collect_statuses(3, tick_cost_us=0)) == 30
    assert not harness.context.error_log.error_counts


def test_no_tick_is_shed_after_short_stall():
    harness = SlowPumpHarness()
    harness.collect_statuses(6, tick_cost_us=0)
    statuses = harness.collect_statuses(0.1, tick_cost_us=300_000) + harness.collect_statuses(1.9, tick_cost_us=0)
    assert [status["estimate"] is not None for status in statuses] == [True] * 20
    assert not harness.context.error_log.error_counts


def test_runner_sheds_long_backlog(site):
    harness = ServiceHarness(["fusion"], broker={"url": site.broker_url})
    client = site.connect_client()
    fusion = harness.services["fusion"]
    tick_count = 4 * MAX_BACKLOG_MESSAGES
    runner = ServiceRunner(fusion)
    wait_until(lambda: runner.run_iteration() or runner.connection.is_ready, "the connection")
    for tick in range(tick_count):
        message = fusion.state_store.create_message(
            topics.FRAMES, ["pump"], [tick], np.zeros((1, 1, 4, FRAME_COLUMN_COUNT))
        )
        client.publish(topic := topics.FRAMES.format_name(*message.names), message.payload.encode())
    wait_until(lambda: len(client.get_payloads(topic)) == tick_count, "the frames")
    wait_until(
        lambda: runner.run_iteration() or fusion.state_store.state["next_tick"][0] == tick_count, "the newest tick"
    )
    runner.connection.close()
    assert harness.context.error_log.error_counts["shed tick"]


def test_overloaded_preprocess_pauses_last_asset_until_caught_up(site):
    assets = ["a", "b", "c"]
    client = site.connect_client()
    received = []
    harness = ServiceHarness(["preprocess"], assets=assets, broker={"url": site.broker_url})
    preprocess = harness.services["preprocess"]
    preprocess.handle_message = lambda message, _now: received.append(message.names) or time.sleep(0.005)
    runner = ServiceRunner(preprocess)
    wait_until(lambda: runner.run_iteration() or runner.connection.is_ready, "the connection")

    def send_block(asset, sensor):
        client.publish(topics.SENSOR.format_name(asset, sensor), SampleBlock(t=harness.now_us, values=[1.0]).encode())

    for asset in assets * 120:
        send_block(asset, "old")
    wait_until(lambda: len(client.get_payloads("steadfuse/c/sensor/old")) == 120, "the blocks")
    while received.count(("a", "old")) < 120:
        runner.run_iteration()
    assert received.count(("c", "old")) < 120 and harness.context.error_log.error_counts["backlog"]
    wait_until(
        lambda: send_block("c", "new") or runner.run_iteration() or ("c", "new") in received,
        "the last asset to be back",
    )
    runner.connection.close()


def test_tick_waits_for_samples_in_backlog():
    harness = PumpHarness()
    harness.run_pump(1)
    preprocess = harness.services["preprocess"]
    preprocess.has_backlog = True
    assert not preprocess.step(harness.now_us + 300_000)
    assert preprocess.step(harness.now_us + 350_000)


def test_warmup_changes_no_output():
    plain_harness = PumpHarness()
    warmed_harness = PumpHarness()
    warmups = [CacheWarmup(service) for service in warmed_harness.services.values() if service.has_warmup]
    for tick in range(100):
        for warmup in warmups:
            due_us = warmup.get_due_time(warmed_harness.now_us + 1)
            assert warmed_harness.now_us < due_us < warmed_harness.now_us + pump.PUMP_PERIOD_US
            warmup.poll(due_us)
            assert warmup.get_due_time(due_us) > warmed_harness.now_us + pump.PUMP_PERIOD_US
        for harness in (plain_harness, warmed_harness):
            harness.run_pump(0.1, pressure=lambda values, tick=tick: values + (tick > 50))
    assert len(warmups) == 3
    assert plain_harness.get_last_json("fault/pressure")["fault"] != "ok"
    assert warmed_harness.published == plain_harness.published


def test_asset_has_same_results_in_fleet_and_alone():
    assets = [f"pump{number}" for number in range(MAX_ALARM_UPDATES_PER_STEP + 1)]
    fleet = ServiceHarness(assets=assets)
    alone = ServiceHarness(assets=assets[-1:])
    rng = np.random.default_rng(0)
    pumps = pump.Pump(fleet.now_us, rng, (len(assets),))
    for tick in range(80):
        samples = pumps.step(np.linspace(-1, 1, len(assets)))
        fleet.now_us = pumps.time_us
        alone.now_us = pumps.time_us
        for name, (times, values, _) in samples.items():
            for asset, asset_values in zip(assets, values + (name == "pressure" and tick > 45), strict=True):
                # The others' blocks differ in length, and some are lost.
                if length := len(times) if asset == assets[-1] else rng.integers(len(times) + 1):
                    block = SampleBlock(
                        t=int(times[-length]),
                        dt=pump.PUMP_SENSORS[name].interval_us,
                        values=asset_values[-length:].tolist(),
                    )
                    for harness in (fleet, alone) if asset == assets[-1] else (fleet,):
                        harness.publish_messages([topics.SENSOR.create_message(block, asset, name)])
        for harness in (fleet, fleet, alone):
            harness.advance_time()
    for topic in ("status", "fault/pressure", "health"):
        name = f"steadfuse/{assets[-1]}/{topic}"
        in_fleet, expected = (
            [json.loads(payload) for published_topic, payload in harness.published if published_topic == name]
            for harness in (fleet, alone)
        )
        assert len(expected) > 1
        assert in_fleet == [pytest.approx(message, abs=1e-3) for message in expected]
