"""`init`, `record` and `play`, as commands on a real broker."""

import json
import tomllib

import numpy as np
import pytest

from steadfuse.config.loader import load_config
from steadfuse.config.root import Config
from steadfuse.files import read_recording, write_recording
from steadfuse.messages.samples import SampleBlock
from steadfuse.simulation import pump
from steadfuse.timestamps import SECOND_US
from steadfuse_edge import replay
from steadfuse_services.clients.config_generator import generate_config
from steadfuse_services.clients.topic_discovery import TopicDiscovery
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from steadfuse_services.service_registry import EDGE_SERVICES
from tests.support.live_servers import wait_until
from tests.support.service_harness import START_US, ServiceHarness

NOW_S = START_US // SECOND_US


def discover_sources(*messages):
    harness = ServiceHarness([])
    discovery = TopicDiscovery(harness.context, ["#"], is_rebirth_enabled=False)
    for topic, payload, *retained in messages:
        discovery.handle_external_message(
            topic, (payload if isinstance(payload, str) else json.dumps(payload)).encode(), any(retained), START_US
        )
    text = generate_config(harness.context.config, list(discovery.series.values()))
    return Config.model_validate(tomllib.loads(text)).sources, text


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([("cellar/sensor/heat/state", "4.5"), ("cellar/status", "online")], {"heat": 4.5}),
        ([("z/a", {"heat": 1, "linkquality": 90}), ("z/b", {"heat": 2})], {"a.heat": 1, "b.heat": 2}),
        ([("rpc", {"params": {"ts": NOW_S, 'probe:"1"': {"°C": "7.5"}}})], {"°C": 7.5}),
        (
            [("opc", {"values": [{"id": "it's", "v": 1, "q": True, "t": NOW_S}, {"id": "`b`", "v": 2, "q": True}]})],
            {"it's": 1, "`b`": 2},
        ),
        (
            [("t", {"name": "m", "tags": {"at": at}, "fields": {"p": value}}) for at, value in (("in", 1), ("out", 2))],
            {"in.p": 1, "out.p": 2},
        ),
        ([("t", f'm,host=h,at=a\\ b p=1,note="x" {NOW_S}\nm,at=c p=2i')], {"a b.p": 1, "c.p": 2}),
        ([("s", [{"bn": "tank:", "n": "level", "u": "m", "v": 2}])], {"level": 2}),
        (
            [
                ("ua", {"Payload": {"Drum": {"Value": 3, "SourceTimestamp": NOW_S}}}),
                ("ua", {"Payload": {"Drum": {"Value": 0, "Status": {"Code": 0x808C0000}}}}),
            ],
            {"Drum": np.nan},
        ),
        ([("fan/shake", {"fs": 100, "start": NOW_S, "x": [1, 2, 3]})], {"x": 3}),
        ([("a/old", "1", True), ("a/new", "2", True), ("a/new", "3"), ("steadfuse/a/in/b", "4")], {"new": 3}),
    ],
)
def test_generated_config_decodes_discovered_messages(messages, expected):
    sources, _ = discover_sources(*messages)
    harness = ServiceHarness(["gateway"], model=None, sources=sources)
    for topic, payload, *_ in messages:
        harness.publish(topic, payload)
    harness.advance_time()
    np.testing.assert_equal({source.sensor: harness.get_samples(source.sensor)[1][-1] for source in sources}, expected)


def test_generated_config_uses_only_current_timestamps_and_comments_out_metadata():
    sources, text = discover_sources(("a", {"x": 1, "time": NOW_S}), ("b", {"y": 1, "time": 1234, "battery": 90}))
    assert [source.time for source in sources] == ["time", None]
    assert '# value = "battery"' in text


def publish_until(client, messages, is_done):
    def publish_and_check():
        for topic, payload in messages:
            client.publish(topic, payload)
        return is_done()

    return wait_until(publish_and_check, "the command")


def test_record_uses_config_from_init(site):
    name = "healthy.parquet"
    client = site.connect_client()
    config = site.directory / "plant.toml"
    output_file = site.directory / name
    messages = [("shed/climate", {"=heat °C": 21.5, "battery": 80})]
    init_process = site.start_steadfuse("init", "--seconds", 2, "--out", config)
    publish_until(client, messages, lambda: init_process.popen.poll() is not None)
    assert [source.sensor for source in load_config(config).sources] == ["=heat °C"]

    messages += [
        ("steadfuse/machine/in/a%2Fb", "unavailable"),
        ("steadfuse/machine/sensor/fast", SampleBlock(t=START_US, dt=1000, values=[1.0, -9999.0]).encode()),
        ("steadfuse/machine/sensor/=heat °C", SampleBlock(t=START_US, values=[21.5]).encode()),  # as from a gateway
    ]
    record_process = site.start_steadfuse("record", "--config", config, "--out", output_file)
    publish_until(
        client, messages, lambda: any(path.read_text().count("fast") > 6 for path in site.directory.glob("*.csv"))
    )
    assert record_process.stop() == 0
    recording = read_recording(output_file)
    assert [path.name for path in site.directory.glob("healthy*")] == [name]
    assert (recording["fast"].time.tolist(), recording["fast"].value.tolist()) == (
        [START_US, START_US + 1000],
        [1, -9999],
    )
    assert np.isnan(recording["a/b"].value).all()
    assert set(recording["=heat °C"].value) == {21.5}
    original_bytes = output_file.read_bytes()
    second_run = site.start_steadfuse("record", "--config", config, "--out", output_file)
    assert second_run.popen.wait() == 1
    assert "exists already" in second_run.log_text
    assert output_file.read_bytes() == original_bytes


def test_play_matches_replay_and_injected_fault_raises_alarm(site, pump_model):
    recording = pump.simulate_recording(40, START_US, np.random.default_rng(2))
    # Insert a gap of 9 s. Playback must lose no sample across it.
    recording = {
        name: signal._replace(time=signal.time + 9 * SECOND_US * (signal.time > START_US + 5 * SECOND_US))
        for name, signal in recording.items()
    }
    write_recording(recording, file := site.directory / "pump.parquet")
    client = site.connect_client()
    site.start_steadfuse("run", "--model", DEMO_MODEL_DIRECTORY, "--asset", "pump", "--clock", "data")
    client.wait_for_presence("online", *EDGE_SERVICES)
    assert site.start_steadfuse("play", file, "--asset", "pump").popen.wait() == 0
    expected = replay(pump_model, recording)["estimate"]
    wait_until(lambda: len(client.get_json_payloads("steadfuse/pump/status")) >= len(expected) - 1, "the last status")
    actual = np.array([status["estimate"] for status in client.get_json_payloads("steadfuse/pump/status")], float)
    np.testing.assert_allclose(actual, expected[: len(actual)], atol=2e-3)

    second_run = site.start_steadfuse("play", file, "--asset", "pump", "--spoil", "current", "stuck")
    assert second_run.popen.wait() == 0
    client.wait_for_json("steadfuse/pump/fault/current", fault="stuck", ne107="failure")
