"""The services on the real RabbitMQ and NATS."""

from contextlib import closing

import pytest

from steadfuse_services.demo.tour import DEMO_CONFIG_FILE, DEMO_MODEL_DIRECTORY
from tests.support import broker_checks as checks
from tests.support.live_servers import wait_until
from tests.support.other_brokers import ExternalSite, start_nats, start_rabbitmq
from tests.support.service_harness import PumpHarness

BROKER_STARTERS = {"rabbitmq": start_rabbitmq, "nats": start_nats}


@pytest.fixture(scope="module", params=BROKER_STARTERS)
def broker_name(request):
    return request.param


@pytest.fixture(scope="module")
def broker_port(broker_name, tmp_path_factory):
    with closing(BROKER_STARTERS[broker_name](tmp_path_factory.mktemp(broker_name))) as broker_site:
        yield broker_site.port


@pytest.fixture
def site(broker_port, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with closing(ExternalSite(tmp_path, broker_port)) as site:
        yield site


@pytest.fixture
def broker_options(broker_name):
    """Return the `[broker]` options that `broker_name` needs."""
    return {"mqtt5": broker_name != "nats"}


@pytest.fixture
def config_file(site, broker_options):
    text = (
        DEMO_CONFIG_FILE.read_text()
        .replace('"model"', f'"{DEMO_MODEL_DIRECTORY}"')
        .replace('"life"', f'"{DEMO_MODEL_DIRECTORY.parent / "life"}"')
    )
    (site.directory / "plant.toml").write_text(f"{text}\n[broker]\nmqtt5 = {str(broker_options['mqtt5']).lower()}\n")
    return site.directory / "plant.toml"


def test_standby_waits_for_unresponsive_lease_holder(site, broker_options):
    checks.check_standby_waits_for_a_holder_that_does_not_answer(site.broker_url, broker=broker_options)


def test_standby_controller_takes_over_only_after_active_exits(site, config_file):
    client = site.connect_client()
    active = site.start_steadfuse("serve", "controller", config_file)
    wait_until(lambda: "online at" in active.log_text, "the first controller", 120)
    standby = site.start_steadfuse("serve", "controller", config_file, "--standby")
    wait_until(lambda: "waiting" in standby.log_text or standby.popen.poll() is not None, "the standby", 120)
    tick_count = len(client.get_payloads("steadfuse/pump/loop"))
    wait_until(lambda: len(client.get_payloads("steadfuse/pump/loop")) > tick_count + 30, "more ticks")
    assert standby.popen.poll() is None
    assert "online at" not in standby.log_text
    assert "lost the broker" not in active.log_text
    active.kill()
    wait_until(lambda: "online at" in standby.log_text, "the standby to take over")


def test_late_subscribers_get_retained_state(site, broker_options):
    checks.check_late_subscribers_get_retained_state(site, site.broker_url, broker=broker_options)


def test_fleet_has_no_refused_subscription(site, broker_options):
    client = site.connect_client()
    assets = [f"fan{index}" for index in range(25)]
    harness = PumpHarness()
    harness.run_pump(1)
    checks.publish_retained(
        client, "steadfuse/fan24/fault/pressure", dict(harness.published)["steadfuse/pump/fault/pressure"]
    )
    with (
        checks.run_dashboard(site.broker_url, assets, broker=broker_options) as dashboard,
        checks.run_service("fusion", site.broker_url, assets, broker=broker_options) as fusion,
    ):
        wait_until(lambda: dashboard.assets["fan24"].alarms, "the last asset's alarm")
        wait_until(lambda: not fusion.connection._pending_batches, "fusion's subscriptions")
        assert not dashboard.context.error_log.error_counts["refused subscription"]
        assert not fusion.error_log.error_counts["refused subscription"]


def test_models_command_finds_rollout(site, broker_options, monkeypatch):
    checks.check_models_command_finds_rollout(site, site.broker_url, monkeypatch, broker=broker_options)


def test_dashboard_session_queues_events_but_not_statuses(site, broker_options, monkeypatch):
    if not broker_options["mqtt5"]:
        pytest.skip("the dashboard has a session only with MQTT 5")
    client = site.connect_client()
    with checks.run_dashboard(site.broker_url):
        pass
    received_topics = []
    monkeypatch.setattr(
        "steadfuse_services.dashboard.mqtt_client.dispatch_message", lambda _, name, *__: received_topics.append(name)
    )
    client.publish("steadfuse/pump/status", b"{}")
    client.mqtt.publish("steadfuse/pump/event", b"{}", qos=1).wait_for_publish(30)
    with checks.run_dashboard(site.broker_url):
        wait_until(lambda: "steadfuse/pump/event" in received_topics, "the queued event")
    assert "steadfuse/pump/status" not in received_topics


@pytest.mark.parametrize("sensor", ["TT101.PV", "flow rate", "flow (m³/h)"])
def test_sensor_name_is_delivered_or_rejected_at_startup(site, broker_options, tmp_path, sensor):
    client = site.connect_client()
    model = checks.save_model_with_sensor(tmp_path / "model", sensor)
    (tmp_path / "plant.toml").write_text(f"[broker]\nmqtt5 = {str(broker_options['mqtt5']).lower()}\n")
    gateway = site.start_steadfuse("serve", "gateway", tmp_path / "plant.toml", "--model", model, "--asset", "pump")
    wait_until(lambda: "online at" in gateway.log_text or gateway.popen.poll() is not None, "the gateway", 120)
    if gateway.popen.poll() is None:
        level = sensor.replace("/", "%2F")
        client.publish(f"steadfuse/pump/in/{level}", "1.5")
        wait_until(lambda: client.get_payloads(f"steadfuse/pump/sensor/{level}"), "the reading", 20)
    else:
        assert f"cannot carry the sensor {sensor!r}" in gateway.log_text
        assert "lost the broker" not in gateway.log_text
