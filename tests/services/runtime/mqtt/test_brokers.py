"""Half-closed connections, shared brokers, and the behaviour of RabbitMQ and NATS, imitated in front of Mosquitto."""

from contextlib import ExitStack, closing

import pytest
from click.testing import CliRunner

from steadfuse import topics
from steadfuse_services.cli import main
from steadfuse_services.runtime import service_metrics, shutdown
from steadfuse_services.runtime.runner import get_time_us
from tests.support import broker_checks as checks
from tests.support.broker_checks import run_dashboard, run_service, wait_for_state
from tests.support.live_servers import wait_until
from tests.support.mqtt_proxy import MqttProxy, shut_down
from tests.support.service_harness import ServiceHarness


@pytest.fixture(autouse=True)
def _report_metrics_often(monkeypatch):
    monkeypatch.setattr(service_metrics, "REPORT_INTERVAL_US", 200_000)


@pytest.fixture
def start_proxy(site):
    site.connect_client()  # waits until the broker listens
    with ExitStack() as stack:
        yield lambda imitates=None: stack.enter_context(closing(MqttProxy(site.port, imitates)))


def get_presence(client, name):
    """Return the payloads on each of a service's presence topics."""
    names = {
        topic
        for topic, _ in list(client.received)
        if topic.split("/")[1:3] in (["_service", name], ["_presence", name])
    }
    return [client.get_payloads(topic) for topic in names]


def test_stale_last_will_is_corrected(site, start_proxy):
    name = "gateway"
    client = site.connect_client()
    proxy = start_proxy()
    with run_service(name, proxy.url):
        client.wait_for_presence("online", name)
        stale_connections = proxy.half_close_connections()
        wait_until(
            lambda: all(payloads.count(b"online") > 1 for payloads in get_presence(client, name)), "the reconnection"
        )
        for connection in stale_connections:
            shut_down(connection.broker)

        def is_corrected():
            return all(b"offline" in payloads and payloads[-1] == b"online" for payloads in get_presence(client, name))

        wait_until(is_corrected, "`online` after the last will", 20)
    client.wait_for_presence("stopped", name)


def test_dashboard_corrects_own_presence(site):
    client = site.connect_client()
    with run_dashboard(site.broker_url):
        client.wait_for_presence("online", "dashboard")
        for topic in {topic for topic, payload in list(client.received) if payload == b"online"}:
            checks.publish_retained(client, topic, b"offline")
            wait_until(lambda topic=topic: client.get_payloads(topic)[-2:] == [b"offline", b"online"], topic, 20)
    client.wait_for_presence("stopped", "dashboard")


def test_second_run_does_not_affect_dashboard(site):
    client = site.connect_client()
    url = site.broker_url
    with run_dashboard(url, ["first"]) as dashboard, run_service("monitor", url, ["first"]) as first:
        wait_for_state(dashboard, "monitor", "online")
        with run_service("monitor", url, ["second"]), run_service("gateway", url, ["second"]):
            wait_until(lambda: len(client.get_payloads("steadfuse/_vitals/gateway")) > 1, "the second run")
        wait_until(lambda: b"stopped" in client.get_payloads("steadfuse/_service/monitor"), "the second run to stop")
        wait_until(
            lambda: client.get_payloads("steadfuse/_service/monitor")[-1] == b"online", "the shared presence", 20
        )
        assert dashboard.get_service_state("monitor", get_time_us()) == "online"
        assert "gateway" not in dashboard.list_expected_services()
        assert not first.error_log.error_counts


def test_live_monitor_does_not_hide_dead_monitor_of_other_run(site, start_proxy):
    client = site.connect_client()
    proxy = start_proxy()
    url = site.broker_url
    with run_service("monitor", proxy.url, ["first"]):
        client.wait_for_presence("online", "monitor")
        proxy.close()
    with run_service("monitor", url, ["second"]), run_dashboard(url, ["first"]) as dashboard:
        report_count = len(client.get_payloads("steadfuse/_vitals/monitor"))
        wait_until(lambda: len(client.get_payloads("steadfuse/_vitals/monitor")) > report_count + 2, "metrics")
        assert dashboard.get_service_state("monitor", get_time_us()) in ("offline", "stopped")
        assert dashboard.peers["monitor"].metrics is None


def test_dashboard_follows_services_with_subsets_of_its_assets(site):
    url = site.broker_url
    with run_dashboard(url, ["a", "b"]) as dashboard, run_service("gateway", url, ["a"]):
        with run_service("gateway", url, ["b"]):
            wait_for_state(dashboard, "gateway", "online")
            wait_until(lambda: len(dashboard.peers["gateway"]._processes_by_group) == 2, "both heartbeats")
        wait_for_state(dashboard, "gateway", "stopped")


def test_dashboard_ignores_rollout_of_other_run():
    harness = ServiceHarness(["dashboard"])
    own_rollout = checks.build_rollout(harness.context.model.id, "pump")
    for rollout in (own_rollout, checks.build_rollout(own_rollout.family, "other")):
        harness.publish_messages([topics.ROLLOUT.create_message(rollout, "fusion")])
    assert harness.services["dashboard"].rollout_view.get_statuses() == {"fusion": own_rollout}


def test_standby_waits_without_retained_messages_on_wildcards(start_proxy):
    checks.check_standby_waits_for_a_holder_that_does_not_answer(start_proxy("rabbitmq").url)


def test_retained_state_arrives_without_retained_messages_on_wildcards(site, start_proxy):
    checks.check_late_subscribers_get_retained_state(site, start_proxy("rabbitmq").url)


def test_models_command_works_without_retained_messages_on_wildcards(site, start_proxy, monkeypatch):
    checks.check_models_command_finds_rollout(site, start_proxy("rabbitmq").url, monkeypatch)


def test_fleet_resubscribes_to_every_alarm_topic(start_proxy):
    proxy = start_proxy()
    assets = [f"pump{index}" for index in range(30)]
    with run_dashboard(proxy.url, assets) as dashboard, run_service("fusion", proxy.url, assets):
        expected = {
            topics.FAULT.format_name(asset, sensor) for asset in assets for sensor in dashboard.description.sensor_names
        }

        def count_subscribers():
            return sum(expected <= set(connection.subscriptions.copy()) for connection in proxy.connections)

        wait_until(lambda: count_subscribers() == 2, "the subscriptions", 20)
        proxy.half_close_connections()
        wait_until(lambda: count_subscribers() == 4, "the subscriptions after the reconnection", 20)


def test_persistent_sessions_have_only_qos_1_filters(site, start_proxy):
    client = site.connect_client()
    proxy = start_proxy()
    with run_dashboard(proxy.url), run_service("fusion", proxy.url):
        client.wait_for_presence("online", "fusion", "dashboard")
    subscriptions = [
        item for connection in proxy.connections if connection.has_session for item in connection.subscriptions.items()
    ]
    assert {("steadfuse/pump/event", 1), ("steadfuse/pump/model", 1)} <= set(subscriptions)
    assert {qos for _, qos in subscriptions} == {1}


@pytest.mark.parametrize(
    ("imitates", "command", "sensor", "asset", "expected"),
    [
        ("rabbitmq", "serve preprocess", "TT101.PV", "pump", "contains '.', so it cannot carry the sensor 'TT101.PV'"),
        ("rabbitmq", "run", "flow rate", "line.1", "contains '.', so it cannot carry the asset 'line.1'"),
        ("nats", "serve dashboard", "flow rate", "pump", "closes the connection on a topic that contains ' '"),
    ],
)
def test_start_up_reports_name_that_broker_cannot_carry(
    start_proxy, tmp_path, monkeypatch, imitates, command, sensor, asset, expected
):
    monkeypatch.setattr(shutdown, "install_handlers", lambda: None)
    monkeypatch.setattr("faulthandler.dump_traceback_later", lambda *_, **__: None)
    for target in (
        "launcher.launch.launch_services",
        "runtime.runner.ServiceRunner",
        "dashboard.server.serve_dashboard",
    ):
        monkeypatch.setattr(f"steadfuse_services.{target}", lambda *_: pytest.fail("it started"))
    model = checks.save_model_with_sensor(tmp_path / "model", sensor)
    options = ["--model", str(model), "--asset", asset, "--broker", start_proxy(imitates).url]
    result = CliRunner().invoke(main, [*command.split(), *options])
    assert result.exit_code == 1
    assert expected in result.output


def test_mosquitto_carries_every_name(site, tmp_path):
    client = site.connect_client()
    model = checks.save_model_with_sensor(tmp_path / "model", "TT101.PV *")
    site.start_steadfuse("serve", "gateway", "--model", model, "--asset", "pump")
    client.wait_for_presence("online", "gateway")
    client.publish("steadfuse/pump/in/TT101.PV *", "1.5")
    wait_until(lambda: client.get_payloads("steadfuse/pump/sensor/TT101.PV *"), "the reading")
