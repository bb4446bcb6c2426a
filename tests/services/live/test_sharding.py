"""The services with their assets split over shards."""

import json

import numpy as np
import pytest
from safetensors import numpy as safetensors

from steadfuse import topics
from steadfuse.messages.samples import SampleBlock
from steadfuse.sharding import get_shard
from steadfuse.simulation import fault_scenarios, pump
from steadfuse.simulation.fault_injection import inject_faults
from steadfuse.timestamps import SECOND_US
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from steadfuse_services.provisioning.acl import build_edge_grants
from tests.support.live_servers import wait_until
from tests.support.service_harness import START_US, ServiceHarness
from tests.support.weight_baselines import delete_saved_baselines

ASSETS = ["pump1", "pump2", "pump3", "pump4", "pump5"]
PIPELINE = ("preprocess", "fusion", "monitor")


def write_config(site, shards, config_suffix=""):
    path = site.directory / f"plant{shards}.toml"
    if not path.exists():  # A process may be reading an existing file.
        model = json.dumps(str(DEMO_MODEL_DIRECTORY))
        path.write_text(f"model = {model}\nassets = {json.dumps(ASSETS)}\nshards = {shards}\n{config_suffix}")
    return path


def test_gateway_reads_only_its_shards_sources():
    sources = [{"sensor": "pressure", "topic": "site/{asset}/p"}]
    sources += [{"sensor": "current", "topic": f"meter/{asset}", "asset": asset} for asset in ASSETS]
    for shard in (0, 1):
        gateway = ServiceHarness(["gateway"], assets=ASSETS, shards=2, shard=shard, sources=sources).services["gateway"]
        shard_assets = [asset for asset in ASSETS if get_shard(asset, 2) == shard]
        assert gateway.get_external_filters() == [
            name for asset in shard_assets for name in (f"site/{asset}/p", f"meter/{asset}")
        ]


def test_dashboard_and_acl_cover_every_shard():
    harness = ServiceHarness(["dashboard"], assets=ASSETS, shards=2, instance="north")
    dashboard = harness.services["dashboard"]
    dashboard.is_broker_connected = True
    harness.publish("steadfuse/_service/fusion-north-0", "online")
    harness.publish("steadfuse/_service/fusion-north-1", "offline")
    states = {name: dashboard.get_service_state(name, harness.now_us) for name in dashboard.list_expected_services()}
    assert states.items() >= {"fusion-north-0": "online", "fusion-north-1": "offline"}.items()
    assert {"monitor-north-1", "dashboard-north"} <= states.keys()
    writes = build_edge_grants(harness.context.config)["fusion"].write_filters
    assert {"steadfuse/_service/fusion-north-1", "steadfuse/_claim/fusion/+"} <= {*writes}
    assert "steadfuse/_claim/+/+" not in writes


def test_uploader_is_sharded_and_trainer_is_not_duplicated(site):
    config = {"assets": ASSETS, "shards": 2, "shard": 1, "state": site.directory, "retraining": {"assets": ASSETS[:3]}}
    assert ServiceHarness(["courier"], **config).services["courier"].context.assets == ("pump2", "pump3")
    process = site.start_steadfuse("run", write_config(site, 2, "[retraining]"), "--shard", 1)
    assert process.popen.wait(120) == 1
    assert "elsewhere = true" in process.log_text


@pytest.mark.parametrize(
    ("arguments", "expected_text"), [([], "say which with --shard"), (["--shard", 2], "there is no shard 2")]
)
def test_missing_or_invalid_shard_is_refused(site, arguments, expected_text):
    process = site.start_steadfuse("serve", "monitor", write_config(site, 2), *arguments)
    assert process.popen.wait(120) == 1
    assert expected_text in process.log_text


def build_tick_messages(ticks):
    """Return each tick's messages, from pumps with different seeds and a fault each."""
    by_tick = [[] for _ in range(ticks)]
    for seed, asset in enumerate(ASSETS):
        rng = np.random.default_rng(seed)
        time_range = (START_US + 3 * SECOND_US, START_US + 60 * SECOND_US)
        faults = fault_scenarios.plan_injections(
            "simultaneous", ["pressure", "current"], time_range, pump.HEALTHY_MOMENTS, pump.PUMP_PERIOD_US, rng
        )
        recording = pump.simulate_recording(ticks * pump.PUMP_PERIOD_US // SECOND_US + 1, START_US, rng)
        for name, sensor in pump.PUMP_SENSORS.items():
            signal = inject_faults(name, recording[name], faults)
            for tick, messages in enumerate(by_tick):
                time, value, _ = signal.slice_time(
                    START_US + tick * pump.PUMP_PERIOD_US, START_US + (tick + 1) * pump.PUMP_PERIOD_US
                )
                if len(time):
                    block = SampleBlock(t=int(time[0]), dt=sensor.interval_us, values=value.tolist())
                    messages.append((topics.SENSOR.format_name(asset, name), block.encode()))
    return by_tick


def test_two_shards_match_one_and_fail_independently(site):
    client = site.connect_client()
    config = write_config(site, 2, 'clock = "data"')
    shards = [[site.start_steadfuse("serve", name, config, "--shard", shard) for name in PIPELINE] for shard in (0, 1)]
    client.wait_for_presence("online", *(f"{name}-{shard}" for name in PIPELINE for shard in (0, 1)))
    unsharded = ServiceHarness(PIPELINE, assets=ASSETS, clock="data")
    messages = build_tick_messages(140)

    def play_ticks(ticks, assets):
        for topic, payload in (message for tick in ticks for message in tick):
            client.publish(topic, payload)
            unsharded.publish(topic, payload)
        unsharded.advance_time()
        for topic in map(topics.STATUS.format_name, assets):
            expected = [
                json.loads(payload) for published_topic, payload in unsharded.published if published_topic == topic
            ]
            count = len(expected)
            wait_until(lambda topic=topic, count=count: len(client.get_payloads(topic)) >= count, "the statuses")
            assert client.get_json_payloads(topic) == [pytest.approx(status, abs=1e-4) for status in expected]
            assert len(expected) > 50
            assert expected[-1]["current.fault"] != "ok"

    play_ticks(messages[:70], ASSETS)
    for process in shards[1]:
        process.kill()
    client.wait_for_presence("offline", *(f"{name}-1" for name in PIPELINE))
    play_ticks(messages[70:], [asset for asset in ASSETS if get_shard(asset, 2) == 0])


def test_resharding_keeps_one_owner_baselines_and_alarms(site, pump_model):
    (_, url, store) = site.start_redis()
    client = site.connect_client()
    initial_state = ServiceHarness(["monitor"]).services["monitor"].state_store.state
    # While every sensor has a dropout, a monitor does not change the baseline.
    baselines = {asset: np.random.default_rng(seed).dirichlet(np.ones(4), 1) for seed, asset in enumerate(ASSETS)}
    keys = {asset: f"steadfuse/{asset}/baselines/{pump_model.id}" for asset in ASSETS}
    wait_until(lambda: "Ready to accept" in site.processes[1].log_text, "Redis")
    store.mset({keys[asset]: safetensors.save(initial_state | {"baseline": baselines[asset]}) for asset in ASSETS})

    def start_monitor(shard, shards):
        return site.start_steadfuse(
            "serve", "monitor", write_config(site, shards), "--shard", shard, "--redis", url, "--standby"
        )

    def wait_for_alarm(asset, **fields):
        return client.wait_for_json(f"steadfuse/{asset}/fault/pressure", fault="dropout", **fields)

    old_monitors = [start_monitor(shard, 2) for shard in range(2)]
    client.wait_for_presence("online", "monitor-0", "monitor-1")
    new_monitors = [start_monitor(shard, 3) for shard in range(3)]
    wait_until(lambda: all("waiting" in process.log_text for process in new_monitors), "the new shards to wait", 120)
    for asset in ASSETS:
        wait_for_alarm(asset, state="unacknowledged")
        client.publish(f"steadfuse/{asset}/operator", {"action": "acknowledge"}, qos=1)
    alarms_before = {asset: wait_for_alarm(asset, state="acknowledged") for asset in ASSETS}

    assert [process.stop() for process in old_monitors] == [0, 0]
    wait_until(lambda: all("online at" in process.log_text for process in new_monitors), "the new shards")
    for asset in ASSETS:
        topic = topics.STATUS.format_name(asset)
        received_count = len(client.get_payloads(topic))
        wait_until(
            lambda topic=topic, received_count=received_count: len(client.get_payloads(topic)) > received_count + 5,
            "more statuses",
        )
        times = [status["time"] for status in client.get_json_payloads(topic)]
        assert times == sorted({*times}), "two monitors published the same tick"
        assert (
            wait_for_alarm(asset).items() >= {"state": "acknowledged", "since": alarms_before[asset]["since"]}.items()
        )
        raise_ids = {
            event["id"] for event in client.get_json_payloads(f"steadfuse/{asset}/event") if event["kind"] == "raise"
        }
        assert len(raise_ids) == len(pump.PUMP_SENSORS)

    delete_saved_baselines(store, client, keys)
    assert [process.stop() for process in new_monitors] == [0, 0, 0]
    for asset in ASSETS:
        assert (safetensors.load(store.get(keys[asset]))["baseline"] == baselines[asset]).all()
