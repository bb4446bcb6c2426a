"""The dashboard's connection to a real broker."""

import asyncio

import aiomqtt
import pytest

from steadfuse.config.loader import load_config
from steadfuse_services.dashboard.mqtt_client import DashboardMqttClient
from steadfuse_services.dashboard.state import DashboardState
from steadfuse_services.demo.tour import DEMO_CONFIG_FILE
from steadfuse_services.runtime.error_log import ErrorLog
from steadfuse_services.runtime.service import ServiceContext


@pytest.mark.parametrize("iteration_count", range(3))
@pytest.mark.parametrize("callback_name", ["_on_connect", "_on_subscribe", "_on_publish"])
def test_client_stops_when_cancelled_during_broker_reply(site, monkeypatch, callback_name, iteration_count):
    dashboard = DashboardState(
        ServiceContext(load_config(DEMO_CONFIG_FILE, {"broker.url": site.broker_url}), ErrorLog())
    )
    client = site.connect_client()
    original_callback = getattr(aiomqtt.Client, callback_name)

    async def run_until_cancelled():
        listen_task = asyncio.create_task(DashboardMqttClient(dashboard, b"secret").listen_forever())

        def cancel_after(remaining_count):
            listen_task.get_loop().call_soon(
                cancel_after, remaining_count - 1
            ) if remaining_count else listen_task.cancel()

        def call_and_cancel(*args):
            original_callback(*args)
            if not listen_task.cancelling():
                cancel_after(iteration_count)

        monkeypatch.setattr(aiomqtt.Client, callback_name, call_and_cancel)
        await asyncio.wait([listen_task], timeout=30)
        return listen_task.cancelled()

    assert asyncio.run(run_until_cancelled())
    if callback_name == "_on_publish":
        client.wait_for_presence("stopped", "dashboard")
