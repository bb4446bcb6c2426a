"""The logins, persistence and repairs of the Mosquitto and Redis that `steadfuse run` starts."""

import errno
import logging
import os
import stat
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import redis

from steadfuse import topics
from steadfuse.config.loader import load_config
from steadfuse.config.root import Config
from steadfuse.errors import SteadfuseError
from steadfuse.topics import Role
from steadfuse_services.demo.tour import DEMO_CONFIG_FILE
from steadfuse_services.launcher import launch, server_binaries, servers
from steadfuse_services.launcher.process_supervisor import ChildProcess
from tests.support.live_servers import wait_until
from tests.support.mqtt_access import find_writable_topics, open_client

ASSETS = ("pump", "fan")
EVENT_TOPIC = "steadfuse/pump/event"
TABLE_TOPICS = [topic.format_name("pump", "x") for topic in topics.TOPICS]
READING_TOPICS = {"steadfuse/pump/sensor/x", "steadfuse/pump/in/x"}


class LocalHost:
    """Runs the real servers of `launch_services`, and records each service's config instead of starting the service."""

    def __init__(self, state_directory):
        self.state_directory = state_directory
        self.port = servers.find_free_port(0)
        self.service_configs = {}

    def record_service(self, role, config, _directory):
        self.service_configs[role] = Config.model_validate_json(config.model_dump_json(exclude_unset=True))
        return ChildProcess(role, [], start_condition=lambda: False)

    @contextmanager
    def launch(self, overrides=None, *, has_controller=True, port=None, **options):
        defaults = {"state": self.state_directory, "assets": ASSETS, "dashboard.port": 0}
        config = load_config(DEMO_CONFIG_FILE, defaults | (overrides or {}))
        config = config if has_controller else config.model_copy(update={"controller": None})
        broker_port = self.port if port is None else port
        with launch.launch_services(config, ["monitor"], broker_port, **options) as (_, supervisor):
            yield supervisor

    def get_login(self, user):
        return user, (self.state_directory / "vault" / f"{user}.password").read_text()

    def connect_redis(self):
        return redis.Redis(unix_socket_path=str(self.state_directory / "redis.sock"))

    def wait_for_events(self, supervisor):
        """Announce the dashboard, and return the text of the event that follows on each asset."""
        with open_client(self.port) as client:
            client.publish("steadfuse/_service/dashboard", "online", qos=1, retain=True)

            def get_texts():
                supervisor.poll()
                events = [client.get_json_payloads(topics.EVENT.format_name(asset)) for asset in ASSETS]
                return all(events) and [asset_events[0]["text"] for asset_events in events]

            return wait_until(get_texts, "an event on each asset", 20)


@pytest.fixture
def host(monkeypatch):
    with tempfile.TemporaryDirectory() as directory:  # pytest's own paths are too long for a socket
        host = LocalHost(Path(directory, "the state"))
        monkeypatch.setattr(launch, "_create_service_child", host.record_service)
        monkeypatch.delenv("STEADFUSE_DASHBOARD_PASSWORD", raising=False)
        yield host


def test_broker_with_controller_restricts_each_login_to_its_topics(host, caplog):
    caplog.set_level(logging.INFO)
    outside_topics = {"site/meter/7", "spBv1.0/plant/NDATA/node", "steadfuse/pump/raw"}
    expected_suffixes = {
        "operator": {"operator", "setpoint", "operator/operator", "setpoint/operator"},
        "kim": {"operator/kim", "setpoint/kim"},
        "dashboard": {"operator/dashboard"},
        "monitor": {"status", "_operator_state/monitor"},
        "controller": {"command", "_operator_state/controller"},
        "viewer": set(),
    }
    names = [f"steadfuse/pump/{suffix}" for suffix in set().union(*expected_suffixes.values())]
    with host.launch({"access.operators": ["kim"]}), open_client(host.port) as actuator:
        anonymous_topics = find_writable_topics(host.port, None, [*TABLE_TOPICS, *names, *outside_topics])
        assert anonymous_topics == READING_TOPICS | outside_topics
        for user, suffixes in expected_suffixes.items():
            writable_topics = find_writable_topics(host.port, host.get_login(user), names)
            assert writable_topics == {f"steadfuse/pump/{suffix}" for suffix in suffixes}
        wait_until(lambda: actuator.get_payloads("steadfuse/pump/command"), "the controller's command")

    assert str(host.state_directory / "vault/operator.password") in caplog.text
    assert {stat.S_IMODE(path.stat().st_mode) for path in host.state_directory.glob("vault/*")} == {0o600}
    broker = host.service_configs["monitor"].broker
    assert (broker.username, broker.get_password(), broker.operator_login) == (*host.get_login("monitor"), "operator")
    dashboard = host.service_configs["dashboard"].dashboard
    assert dashboard.guests and dashboard.read_passwords() == dict(map(host.get_login, ("operator", "kim")))


def test_dashboard_keeps_configured_logins(host, monkeypatch):
    monkeypatch.setenv("STEADFUSE_DASHBOARD_PASSWORD", "chosen by the user")
    with host.launch():
        dashboard = host.service_configs["dashboard"].dashboard
        assert not dashboard.guests and dashboard.read_passwords() == {"operator": "chosen by the user"}


@pytest.mark.parametrize("options", [{"has_controller": False}, {"is_simulated": True}])
def test_broker_without_actuator_needs_no_login_but_services_have_passwords(host, options):
    with host.launch(**options):
        for login in (None, ("any name", "any password")):
            assert find_writable_topics(host.port, login, TABLE_TOPICS) == {*TABLE_TOPICS}
        broker = host.service_configs["monitor"].broker
        assert len(broker.get_password() or "") == 40 and broker.operator_login is None
        assert not host.service_configs["dashboard"].dashboard.read_passwords()


def test_passwords_sessions_and_retained_messages_survive_restart(host):
    with host.launch():
        logins = {user: host.get_login(user) for user in ("operator", "monitor")}
        session_options = {"login": logins["monitor"], "session": "secret", "topic_filter": "steadfuse/pump/operator"}
        with open_client(host.port, **session_options) as monitor:
            monitor.mqtt.publish("steadfuse/pump/health", "retained", qos=1, retain=True).wait_for_publish()
    with host.launch():
        assert find_writable_topics(host.port, logins["operator"], ["steadfuse/pump/operator"])
    with host.launch(), open_client(host.port, **session_options) as monitor, open_client(host.port) as viewer:
        wait_until(lambda: monitor.get_payloads("steadfuse/pump/operator"), "the queued action")
        wait_until(lambda: viewer.get_payloads("steadfuse/pump/health") == [b"retained"], "the retained message")


def test_runs_share_state_directory_with_one_or_several_brokers(host):
    joining_overrides = {"broker.url": f"mqtt://localhost:{host.port}", "assets": ["heater"]}
    with host.launch(), host.launch({"assets": ["boiler"]}, port=0), host.launch({"assets": ["mill"]}, port=0):
        assert len(list(host.state_directory.glob("broker-*"))) == 3
        with host.launch(joining_overrides, has_controller=False):
            broker = host.service_configs["monitor"].broker
            assert find_writable_topics(
                host.port, (broker.username, broker.get_password()), ["steadfuse/heater/status"]
            )
            assert host.service_configs["dashboard"].dashboard.read_passwords()
    with host.launch(has_controller=False), ExitStack() as stack, pytest.raises(SteadfuseError, match="no login"):
        stack.enter_context(host.launch(joining_overrides))


def test_passwords_are_not_sent_to_external_broker(host, site):
    with host.launch():
        pass
    site.start_process(*servers.create_broker_child(site.directory, host.port).command)
    with open_client(host.port), host.launch({"broker.url": f"mqtt://localhost:{host.port}"}):
        assert host.service_configs["monitor"].broker.username is None


@pytest.mark.parametrize("damage", [lambda data: b"garbage" * 100, lambda data: data[:-5]])
def test_damaged_broker_database_is_kept_and_reported(host, damage):
    with host.launch(has_controller=False), open_client(host.port) as client:
        client.mqtt.publish("some/topic", "retained", qos=1, retain=True).wait_for_publish()
    (database_path,) = host.state_directory.glob("broker-*/mosquitto.db")
    damaged_bytes = damage(database_path.read_bytes())
    database_path.write_bytes(damaged_bytes)
    with host.launch(has_controller=False) as supervisor:
        (copy_path,) = database_path.parent.glob("mosquitto.db.damaged-*")
        assert copy_path.read_bytes() == damaged_bytes
        assert all(str(copy_path) in text for text in host.wait_for_events(supervisor))


def damage_redis_file(host, pattern, damage):
    """Save one key, apply `damage` to the bytes of the file that matches `pattern`, and return its path."""
    with host.launch(has_controller=False):
        host.connect_redis().set("key", "value")
    (path,) = host.state_directory.glob(f"appendonlydir/{pattern}")
    path.write_bytes(damage(path.read_bytes()))
    return path


@pytest.mark.parametrize(
    ("pattern", "damage", "expected_value"),
    [
        ("*.incr.aof", lambda data: data + bytes(4096), b"value"),
        ("*.incr.aof", lambda data: data + b"\xfe garbage\r\n*3\r\n", b"value"),
        ("*.incr.aof", lambda data: data + b"*1\r\n$3\r\nS?T\r\n", None),
        ("*.base.rdb", lambda data: data[:12] + bytes(50) + b"garbage", None),
        ("*.manifest", lambda data: b"garbage\n", None),
    ],
)
def test_damaged_redis_file_is_kept_repaired_and_reported(host, pattern, damage, expected_value):
    path = damage_redis_file(host, pattern, damage)
    damaged_bytes = path.read_bytes()
    with host.launch(has_controller=False) as supervisor:
        assert host.connect_redis().get("key") == expected_value
        (copy_path,) = host.state_directory.glob(f"damaged/*/{path.name}")
        assert copy_path.read_bytes() == damaged_bytes
        assert all(str(copy_path.parent) in text for text in host.wait_for_events(supervisor))


def raise_disk_full(*_args, **_options):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_services_start_if_damaged_redis_file_cannot_be_copied(host, monkeypatch, caplog):
    path = damage_redis_file(host, "*.incr.aof", lambda data: data + bytes(4096))
    damaged_bytes = path.read_bytes()
    host.service_configs.clear()
    monkeypatch.setattr("shutil.copy", raise_disk_full)
    monkeypatch.setattr(servers, "MAX_START_COUNT", 1)
    with host.launch():
        assert Role.MONITOR in host.service_configs
    assert path.read_bytes() == damaged_bytes
    assert "Bad file format" in caplog.text and "No space left" in caplog.text


def test_broker_start_failure_reports_reason(host, monkeypatch):
    script_path = host.state_directory.with_name("mosquitto")
    script_path.write_text("#!/bin/sh\necho 'Error: the reason' >&2\nexit 1\n")
    script_path.chmod(0o700)
    monkeypatch.setattr(server_binaries, "find_program", lambda _program: str(script_path))
    monkeypatch.setattr(servers, "MAX_START_COUNT", 1)
    with pytest.raises(SteadfuseError, match="Error: the reason"), host.launch():
        pass


def test_logins_are_enforced_on_full_disk(host, monkeypatch):
    with host.launch():
        operator_login = host.get_login("operator")
    open_path = Path.open

    def open_on_full_disk(path, mode="r", *args, **options):
        if mode[0] != "r" and path.is_relative_to(host.state_directory):
            raise_disk_full()
        return open_path(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    with host.launch({"access.operators": ["kim"]}):
        passwords = host.service_configs["dashboard"].dashboard.read_passwords()
        assert passwords["operator"] == operator_login[1]
        assert find_writable_topics(host.port, ("kim", passwords["kim"]), ["steadfuse/pump/operator/kim"])
        assert not find_writable_topics(host.port, None, ["steadfuse/pump/operator"])


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="only Linux has a temporary directory in memory")
def test_launch_succeeds_with_full_temporary_directory(host, monkeypatch):
    monkeypatch.setattr(tempfile, "gettempdir", raise_disk_full)
    with host.launch():
        assert find_writable_topics(host.port, host.get_login("operator"), ["steadfuse/pump/operator"])
