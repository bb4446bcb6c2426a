"""Logins, cross-site requests, the event log, metrics and slow viewers, against a real dashboard and broker."""

import asyncio
import base64
import csv
import json
import socket
from urllib.parse import urlencode

import aiohttp
import pytest

from steadfuse.config.dashboard import PASSWORD_VARIABLE, DashboardConfig
from steadfuse.errors import SteadfuseError
from steadfuse.messages.alarms import Event
from steadfuse_services.demo.tour import DEMO_CONFIG_FILE, DEMO_MODEL_DIRECTORY
from tests.support.dashboard_client import DashboardClient
from tests.support.live_servers import wait_until

PUMP_ARGUMENTS = ("--model", DEMO_MODEL_DIRECTORY, "--asset", "pump")
PASSWORD = "correct hörse"
HTML_HEADERS = {"Accept": "text/html"}
FORM_HEADERS = {"Content-Type": "application/x-www-form-urlencoded"}
UPGRADE_HEADERS = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": 22 * "A" + "==",
}


def build_basic_auth_headers(name, password):
    return {"Authorization": f"Basic {base64.b64encode(f'{name}:{password}'.encode()).decode()}"}


def start_service(site, dashboard_client, name, *arguments, headers=None):
    """Start the service `name`, and return a client once the dashboard sees it."""
    client = site.connect_client()
    site.start_steadfuse("serve", name, *arguments)
    dashboard_client.wait_for_services("dashboard", name, headers=headers)
    return client


def test_action_requires_same_origin_and_valid_form(site):
    dashboard_client = DashboardClient(site, DEMO_CONFIG_FILE)
    dashboard_client.wait_for_services("dashboard")
    assert "the controller is not running" in dashboard_client.post_action(action="automatic").text
    for headers in (
        {"Origin": "http://elsewhere.example"},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{dashboard_client.port + 1}"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example", "Sec-Fetch-Site": "same-origin"},
    ):
        assert dashboard_client.post_action(headers, action="manual").status == 403
        assert dashboard_client.send_request("/fleet", headers=UPGRADE_HEADERS | headers).status == 403
    assert dashboard_client.send_request("/metrics", headers={"Host": "rebound.example"}).status == 403
    assert dashboard_client.post_action({"Content-Type": "text/plain"}, action="manual").status == 415
    assert dashboard_client.send_request("/act", asset="pump", action="manual").status == 405
    assert "frame-ancestors 'none'" in dashboard_client.send_request("/fleet").headers["Content-Security-Policy"]

    for form, expected_text in [
        ({"action": "setpoint", "value": "1.6"}, "from -1.5 to 1.5"),
        ({"action": "setpoint", "value": "nan"}, "from -1.5 to 1.5"),
        ({"action": "automatic", "output": "9"}, "from -2.5 to 2.5"),
        ({"action": "shelve"}, "needs a sensor"),
        ({"action": "shelve", "sensor": "flow"}, "no such sensor"),
        ({"action": "manual", "asset": "#"}, "no such asset"),
        ({"action": "explode"}, "action"),
        ({"action": ["manual"]}, "valid string"),
        ({"action": "inject", "sensor": "current", "kind": "rust"}, "kind"),
    ]:
        response = dashboard_client.post_action(**form)
        assert (response.status, expected_text in response.text) == (400, True), response.text
    assert dashboard_client.post_action(action="manual", note="x" * 20_000).status == 413

    client = start_service(site, dashboard_client, "controller", DEMO_CONFIG_FILE)
    assert (
        dashboard_client.post_action({"Origin": dashboard_client.url[:-1]}, action="interlock", by="someone else").text
        == "Done."
    )
    client.wait_for_json("steadfuse/pump/operator/dashboard", action="interlock", by="dashboard")
    assert len(client.get_payloads("steadfuse/pump/operator/dashboard")) == 1


def test_action_reports_success_only_if_executed(site):
    dashboard_client = DashboardClient(site, DEMO_CONFIG_FILE)
    client = start_service(site, dashboard_client, "controller", DEMO_CONFIG_FILE)
    controller = site.processes[-1]
    start_service(site, dashboard_client, "monitor", DEMO_CONFIG_FILE)
    assert dashboard_client.post_action(action="out_of_service", sensor="current").status == 200
    response = dashboard_client.post_action(action="shelve", sensor="current")
    assert (response.status, "no alarm to shelve" in response.text) == (400, True)

    controller.kill()
    response = dashboard_client.post_action(action="interlock")
    assert (response.status, "It waits at the broker" in response.text) == (503, True)
    assert "interlock" not in [event["state"] for event in client.get_json_payloads("steadfuse/pump/event")]
    controller.start()
    client.wait_for_json("steadfuse/pump/loop", interlock=True)
    assert [event["state"] for event in client.get_json_payloads("steadfuse/pump/event")].count("interlock") == 1


def test_login_protects_all_routes_and_attributes_actions(site):
    (site.directory / "ada").write_text(f"\ufeff{PASSWORD}\r\n")
    (config := site.directory / "plant.toml").write_text('[dashboard.users]\nada = "ada"\n')
    dashboard_client = DashboardClient(site, config, *PUMP_ARGUMENTS)
    ada_headers = build_basic_auth_headers("ada", PASSWORD)
    client = start_service(site, dashboard_client, "monitor", *PUMP_ARGUMENTS, headers=ada_headers)
    for path in ("/", "/fleet", "/asset", "/events", "/events.csv", "/alarm", "/alarm.csv", "/metrics"):
        assert dashboard_client.send_request(path).status == 401
    assert dashboard_client.post_action(action="acknowledge").status == 401
    assert (
        dashboard_client.send_request("/asset", headers=HTML_HEADERS, name="pump").headers["Location"]
        == "login?then=asset?name%3Dpump"
    )

    login = urlencode({"user": "ada", "password": PASSWORD})
    assert (
        dashboard_client.send_request("/login", login, FORM_HEADERS, then="//elsewhere.example").headers["Location"]
        == "./"
    )
    response = dashboard_client.send_request("/login", login, FORM_HEADERS, then="asset?name=pump")
    assert response.headers["Location"] == "asset?name=pump"
    cookie = response.headers["Set-Cookie"].partition(";")[0]
    assert dashboard_client.post_action({"Cookie": cookie}, action="acknowledge").status == 200
    client.wait_for_json("steadfuse/pump/operator/dashboard", by="ada")
    assert dashboard_client.send_request("/fleet", headers={"Cookie": cookie.replace("=1", "=2")}).status == 401

    statuses = [
        dashboard_client.send_request("/metrics", headers=build_basic_auth_headers("nobody", "")).status
        for _ in range(11)
    ]
    assert statuses == [401] * 10 + [429]

    # A session survives a restart. Guests may view, but not act.
    dashboard_client.process.stop()
    config.write_text(f"[dashboard]\nguests = true\n{config.read_text()}")
    dashboard_client.process.start()
    dashboard_client.wait_until_listening()
    assert "Log out ada" in dashboard_client.send_request("/fleet", headers={"Cookie": cookie}).text
    assert "Log in to act" in dashboard_client.send_request("/asset", name="pump").text
    assert dashboard_client.post_action(action="acknowledge").status == 401


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "plant.example"])
def test_non_loopback_host_requires_password(host, monkeypatch):
    config = DashboardConfig(host=host)
    for password, expected_text in (("", "needs a login"), ("short", "8 characters")):
        monkeypatch.setenv(PASSWORD_VARIABLE, password)
        with pytest.raises(SteadfuseError, match=expected_text):
            config.read_passwords()
    monkeypatch.setenv(PASSWORD_VARIABLE, PASSWORD)
    assert config.read_passwords() == {"operator": PASSWORD}


def test_events_are_stored_exactly_once_across_kill(site):
    dashboard_client = DashboardClient(site, *PUMP_ARGUMENTS)
    client = site.connect_client()
    dashboard_client.wait_for_services("dashboard")
    events = [Event.create_for_asset("pump", 10**15 + index, "operator", f"=SUM({index})") for index in range(150)]

    def publish_events(batch):
        for event in batch:
            client.publish("steadfuse/pump/event", event.encode(), qos=1)

    def read_exported_rows(min_count):
        rows = list(csv.DictReader(dashboard_client.send_request("/events.csv").text.splitlines()))
        return rows if len(rows) >= min_count else None

    client.publish("steadfuse/pump/event", "junk", qos=1)
    publish_events(events[:100])
    wait_until(lambda: read_exported_rows(100), "the events")

    def get_bad_message_count():
        return dashboard_client.get_metric("service_troubles_total", service="dashboard", kind="bad message")

    assert wait_until(get_bad_message_count, "the count of bad messages") == 1
    dashboard_client.process.kill()
    client.wait_for_presence("offline", "dashboard")
    publish_events(events[90:])
    dashboard_client.process.start()
    dashboard_client.wait_until_listening()
    rows = wait_until(lambda: read_exported_rows(150), "the events from while it was down")
    assert [row["text"] for row in rows] == [f"'{event.text}" for event in reversed(events)]
    first_page = dashboard_client.send_request("/events").text
    assert "=SUM(50)" in first_page and "=SUM(49)" not in first_page
    older_page = dashboard_client.send_request("/events", before=10**15 + 50, id=events[50].id).text
    assert "=SUM(49)" in older_page and "=SUM(50)" not in older_page
    assert dashboard_client.process.stop() == 0
    client.wait_for_presence("stopped", "dashboard")


def test_idle_viewer_gets_no_more_frames_and_blocks_no_other(site):
    site.start_steadfuse("serve", "monitor", *PUMP_ARGUMENTS)
    dashboard_client = DashboardClient(site, *PUMP_ARGUMENTS)
    assert wait_until(lambda: dashboard_client.get_metric("mode", asset="pump"), "a status") == 2
    assert dashboard_client.get_metric("sensor_flag", asset="pump", sensor="current") == 6
    assert (
        wait_until(
            lambda: dashboard_client.get_metric("service_delay_seconds", service="monitor"), "the monitor's metrics"
        )
        > 0
    )

    async def receive_frames():
        url = f"{dashboard_client.url}asset?name=pump"
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(url) as idle_viewer,
            session.ws_connect(url) as active_viewer,
        ):
            frames = []
            for _ in range(4):
                frames.append(json.loads((await active_viewer.receive()).data))
                await active_viewer.send_str("next")
            await idle_viewer.receive()
            with pytest.raises(TimeoutError):
                await idle_viewer.receive(timeout=0.05)
            return frames

    with socket.create_connection(("127.0.0.1", dashboard_client.port)) as unresponsive_viewer:
        headers = "".join(f"{name}: {value}\r\n" for name, value in UPGRADE_HEADERS.items())
        unresponsive_viewer.sendall(f"GET /fleet HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n".encode())
        first, *_, last = (frame["charts"][0]["series"][0] for frame in asyncio.run(receive_frames()))
    assert "from" not in first and last["from"] is not None
    assert last["x"][-1] > first["x"][-1]
    wait_until(lambda: dashboard_client.get_metric("dashboard_viewers") == 0, "the viewers to be removed")
