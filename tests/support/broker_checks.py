"""Checks that run on an imitated broker in the default suite, and on the real one in tests/brokers."""

import asyncio
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from steadfuse import topics
from steadfuse.enums import AlarmState
from steadfuse.messages.model_rollout import ModelCatalogue, ModelVersion, RolloutStatus
from steadfuse.timestamps import to_datetime
from steadfuse_edge import Model
from steadfuse_services.clients.model_commands import ModelCommandClient
from steadfuse_services.dashboard.mqtt_client import DashboardMqttClient
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from steadfuse_services.runtime import shutdown
from steadfuse_services.runtime.asset_lease import AssetLease
from steadfuse_services.runtime.runner import ServiceRunner, get_time_us
from tests.support.live_servers import wait_until
from tests.support.service_harness import PumpHarness, ServiceHarness


def create_service(name, url, assets=("pump",), **config):
    broker = {"url": url} | config.pop("broker", {})
    return ServiceHarness([name], assets=assets, broker=broker, **config).services[name]


@contextmanager
def run_in_thread(step):
    """Call `step` repeatedly until the block ends."""
    stop = threading.Event()

    def run_until_stopped():
        while not stop.is_set():
            step()

    thread = threading.Thread(target=run_until_stopped)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def run_service(name, url, assets=("pump",), **config):
    runner = ServiceRunner(create_service(name, url, assets, **config))
    with closing(runner.connection), run_in_thread(runner.run_iteration):
        wait_until(lambda: runner.connection.is_ready, f"the {name} to connect")
        yield runner


@contextmanager
def run_dashboard(url, assets=("pump",), **config):
    dashboard = create_service("dashboard", url, assets, **config)
    with closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(DashboardMqttClient(dashboard, b"secret").listen_forever())
        try:
            with run_in_thread(lambda: loop.run_until_complete(asyncio.sleep(0.02))):
                wait_until(lambda: dashboard.is_broker_connected, "the dashboard to connect")
                yield dashboard
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                loop.run_until_complete(task)


def wait_for_state(dashboard, name, expected):
    wait_until(
        lambda: dashboard.get_service_state(name, get_time_us()) == expected,
        f"the dashboard to show {name} as {expected}",
        20,
    )


def publish_retained(client, topic, payload):
    client.mqtt.publish(topic, payload, qos=1, retain=True).wait_for_publish(30)


def build_rollout(base_model_id, asset):
    return RolloutStatus(
        time=to_datetime(get_time_us()),
        family=base_model_id,
        assets=[asset],
        active=base_model_id,
        phase="steady",
        previous=None,
        candidate=None,
        declined={},
    )


def build_catalogue(base_model_id):
    return ModelCatalogue(
        versions=[
            ModelVersion(id=base_model_id, number=0, parent=None, made=to_datetime(get_time_us()), size=1, checksum="")
        ]
    )


def save_model_with_sensor(directory, sensor_name):
    model = Model.load(DEMO_MODEL_DIRECTORY)
    first, *others = model.description.sensors
    sensors = (first.model_copy(update={"name": sensor_name}), *others)
    replace(model, description=model.description.model_copy(update={"sensors": sensors})).save(directory)
    return directory


def check_standby_waits_for_a_holder_that_does_not_answer(url, **config):
    """The holder is never polled, so only its retained lease can stop the standby."""
    holder = AssetLease(create_service("monitor", url, ["pump", "fan"], **config))
    standby = AssetLease(create_service("monitor", url, ["pump"], **config))
    assert holder.acquire(watchdog=lambda _: None)
    assert holder.confirm_held()
    queued_poll_count = 0

    def release_holder_later(is_queued):
        nonlocal queued_poll_count
        queued_poll_count += is_queued
        if is_queued and queued_poll_count == 6:
            holder.release()

    assert standby.acquire(is_standby=True, watchdog=release_holder_later)
    standby.release()
    assert queued_poll_count >= 6


def check_late_subscribers_get_retained_state(site, url, **config):
    client = site.connect_client()
    harness = PumpHarness()
    harness.run_pump(1)
    harness.send_action("out_of_service", "pressure")
    harness.run_pump(1)
    fault_topic = "steadfuse/pump/fault/pressure"
    publish_retained(client, fault_topic, dict(harness.published)[fault_topic])
    publish_retained(
        client,
        topics.CATALOGUE.format_name(harness.context.model.id),
        build_catalogue(harness.context.model.id).encode(),
    )
    with run_service("gateway", url, **config):
        pass
    config |= {"retraining": {}, "state": site.directory}
    with run_service("monitor", url, **config), run_dashboard(url, **config) as dashboard:
        wait_for_state(dashboard, "monitor", "online")
        wait_for_state(dashboard, "gateway", "stopped")
        wait_until(
            lambda: dashboard.rollout_view.catalogue and dashboard.assets["pump"].alarms, "the retained state", 20
        )
    publish_retained(client, fault_topic, dict(harness.published)[fault_topic])
    runner = ServiceRunner(create_service("fusion", url, **config))
    messages = []
    runner.service.handle_message = lambda message, _now: messages.append(message)

    def has_retained_state():
        runner.run_iteration()
        is_withdrawn = any(getattr(message.payload, "state", None) is AlarmState.OUT_OF_SERVICE for message in messages)
        return is_withdrawn and any(message.topic is topics.CATALOGUE for message in messages)

    with closing(runner.connection):
        wait_until(has_retained_state, "fusion to receive the retained state", 20)


def check_models_command_finds_rollout(site, url, monkeypatch, **config):
    monkeypatch.setattr(shutdown, "install_handlers", lambda: None)
    client = site.connect_client()
    base_model_id = Model.load(DEMO_MODEL_DIRECTORY).id
    rollout = build_rollout(base_model_id, "pump")
    publish_retained(client, topics.ROLLOUT.format_name("fusion"), rollout.encode())
    publish_retained(client, topics.CATALOGUE.format_name(base_model_id), build_catalogue(base_model_id).encode())
    with run_service("fusion", url, **config) as runner:
        command_client = ModelCommandClient(runner.service.context.config.broker, [], None, None, None)
        with closing(command_client):
            assert command_client.rollout_view.get_majority_model() == base_model_id
            assert command_client.rollout_view.catalogue is not None
