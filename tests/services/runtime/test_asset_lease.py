"""One process of a service for each asset, with a real broker."""

import signal

import pytest

from steadfuse.errors import SteadfuseError
from steadfuse.messages.service import LeaseClaim
from steadfuse_services.demo.tour import DEMO_CONFIG_FILE
from steadfuse_services.runtime import asset_lease
from tests.support.live_servers import wait_until
from tests.support.service_harness import ServiceHarness

COMMAND = "steadfuse/pump/command"


def test_second_controller_is_refused_and_standby_replaces_hung_holder(site):
    client = site.connect_client()
    first = site.start_steadfuse("serve", "controller", DEMO_CONFIG_FILE)
    client.wait_for_presence("online", "controller")
    rivals = [
        site.start_steadfuse(
            "serve", "controller", DEMO_CONFIG_FILE, "--asset", "fan", "--asset", "pump", "--instance", "other"
        ),
        site.start_steadfuse("run", DEMO_CONFIG_FILE, "--no-dashboard"),
    ]
    standby = site.start_steadfuse("serve", "controller", DEMO_CONFIG_FILE, "--standby")
    for rival in rivals:
        assert rival.popen.wait(120) == 1
        assert f"Error: 'pump' already has a controller: 'process {first.popen.pid} on " in rival.log_text
    wait_until(lambda: "waiting" in standby.log_text, "the standby", 120)
    assert client.get_payloads("steadfuse/_service/controller") == [b"online"]
    assert not client.get_payloads("steadfuse/fan/loop")

    first.popen.send_signal(signal.SIGSTOP)
    wait_until(lambda: "online at" in standby.log_text, "the standby to take over")
    first.popen.send_signal(signal.SIGCONT)
    assert first.popen.wait(60) == 1
    assert f"already has a controller: 'process {standby.popen.pid} on " in first.log_text
    command_count = len(client.get_payloads(COMMAND))
    wait_until(lambda: len(client.get_payloads(COMMAND)) > command_count + 3, "more commands")
    times = [command["time"] for command in client.get_json_payloads(COMMAND)]
    assert len(times) == len({*times})
    assert "lost the broker" not in standby.log_text


@pytest.fixture
def create_monitor_lease(site):
    leases = []

    def create_lease(*assets):
        harness = ServiceHarness(["monitor"], assets=assets, broker={"url": site.broker_url})
        leases.append(asset_lease.AssetLease(harness.services["monitor"]))
        return leases[-1]

    yield create_lease
    for lease in leases:
        lease.release()


def test_unanswered_claim_is_cleared(site, create_monitor_lease, monkeypatch):
    monkeypatch.setattr(asset_lease, "RESPONSE_TIMEOUT_S", 0.3)
    client = site.connect_client()
    topic = "steadfuse/_claim/monitor/1"
    client.publish("steadfuse/_claim/monitor/junk", b"\xc1", retain=True)
    client.publish(topic, LeaseClaim(holder="gone", assets=["pump"], held=True).encode(), retain=True)
    wait_until(lambda: client.get_payloads(topic), "the claim")
    assert create_monitor_lease("pump").acquire(watchdog=lambda _: None)
    wait_until(lambda: client.get_payloads(topic)[-1] == b"", "the claim to be cleared")


def test_earlier_of_two_holders_keeps_the_asset(site, create_monitor_lease):
    """Two processes can hold an asset after the broker has lost a claim."""
    client = site.connect_client()
    early_lease = create_monitor_lease("pump")
    late_lease = create_monitor_lease("pump")
    other_lease = create_monitor_lease("fan")
    assert early_lease.acquire(watchdog=lambda _: None)
    wait_until(lambda: len(client.get_payloads(early_lease.topic)) == 2, "the claim to be held")
    client.publish(early_lease.topic, b"", retain=True)
    wait_until(lambda: client.get_payloads(early_lease.topic)[-1] == b"", "the claim to be lost")
    assert late_lease.acquire(watchdog=lambda _: None) and other_lease.acquire(watchdog=lambda _: None)
    with pytest.raises(SteadfuseError, match="'pump' already has a monitor"):
        wait_until(lambda: early_lease.poll(True) or late_lease.poll(True), "the later lease to be given up")
    wait_until(lambda: early_lease.confirm_held() and other_lease.confirm_held(), "the other leases to be confirmed")
