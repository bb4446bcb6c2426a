"""The containers' Mosquitto and Redis configurations, on local servers."""

import getpass
import os
import subprocess
from contextlib import suppress

import pytest
import redis
import yaml

from steadfuse.config.root import Config
from steadfuse_services.launcher import server_binaries, servers
from steadfuse_services.provisioning.credentials import KEY_DIRECTORIES, CredentialStore
from tests.support.containers import ROOT
from tests.support.live_servers import wait_until
from tests.support.mqtt_access import connect_anonymously, find_writable_topics, open_client

EVENT_TOPIC = "steadfuse/pump/event"


@pytest.fixture(scope="module")
def credentials(tmp_path_factory):
    credentials = CredentialStore(tmp_path_factory.mktemp("keys"))
    for name in KEY_DIRECTORIES:
        (credentials.root / name).mkdir()
    credentials.write_all(Config(assets=("pump",), access={"operators": ["kim"]}), [])
    return credentials


def get_login(credentials, user):
    return user, credentials.require_password_file(user).read_text()


def start_broker(site, credentials, name):
    """Start Mosquitto with mosquitto/common.conf and the keys of the broker `name`, and return its plain port."""
    port = servers.find_free_port(0)
    text = (ROOT / "mosquitto/common.conf").read_text()
    text = text.replace("/keys/", f"{credentials.root / name}/").replace("/data/", f"{site.directory}/")
    text = text.replace("listener 1883", f"listener {port} {servers.LOOPBACK}")
    text = text.replace("listener 8883", f"listener {servers.find_free_port(0)} {servers.LOOPBACK}")
    (site.directory / "stack.conf").write_text(f"user {getpass.getuser()}\n{text}")
    site.start_process(server_binaries.find_program(server_binaries.MOSQUITTO), "-c", site.directory / "stack.conf")
    with open_client(port, get_login(credentials, "viewer")):
        return port


@pytest.mark.parametrize(("name", "publisher"), [("broker", "monitor"), ("cloud-broker", "bridge")])
def test_anonymous_client_cannot_erase_session(site, credentials, name, publisher):
    port = start_broker(site, credentials, name)
    historian_options = {"login": get_login(credentials, "viewer"), "session": "historian", "topic_filter": EVENT_TOPIC}
    with open_client(port, **historian_options):
        pass
    assert find_writable_topics(port, get_login(credentials, publisher), [EVENT_TOPIC])
    assert "not authorised" in connect_anonymously(port, "historian")
    with open_client(port, **historian_options) as historian:
        wait_until(lambda: historian.get_payloads(EVENT_TOPIC), "the queued event")


@pytest.mark.parametrize("name", ["broker", "cloud-broker"])
def test_health_check_logs_in_without_rights(site, credentials, name):
    port = start_broker(site, credentials, name)
    _, *arguments = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"][name]["healthcheck"]["test"]
    command = [argument.replace("/keys", str(credentials.root / name)) for argument in arguments]
    subprocess.run([*command, "-h", servers.LOOPBACK, "-p", str(port)], check=True, timeout=30)
    assert not find_writable_topics(port, get_login(credentials, "_health_check"), ["health-check", EVENT_TOPIC])


def test_each_login_writes_only_its_own_topic_level(site, credentials):
    port = start_broker(site, credentials, "broker")
    expected_suffixes = {
        "operator": {"operator", "setpoint", "operator/operator", "setpoint/operator"},
        "kim": {"operator", "setpoint", "operator/kim", "setpoint/kim"},
        "dashboard": {"operator/dashboard"},
        "monitor": {"_operator_state/monitor", "storage/monitor"},
        "controller": {"_operator_state/controller", "storage/controller"},
        "viewer": set(),
    }
    names = [f"steadfuse/pump/{suffix}" for suffix in set().union(*expected_suffixes.values())]
    for user, suffixes in expected_suffixes.items():
        assert find_writable_topics(port, get_login(credentials, user), names) == {
            f"steadfuse/pump/{suffix}" for suffix in suffixes
        }


def test_redis_starts_with_damaged_append_only_file(site):
    socket_path = site.directory / "redis.sock"
    process = site.start_process(
        "bash", ROOT / "mosquitto/start-redis.sh", site.directory, "--port", 0, "--unixsocket", socket_path
    )
    client = redis.Redis(unix_socket_path=str(socket_path))

    def is_ready():
        with suppress(redis.ConnectionError):
            return client.ping()

    wait_until(is_ready, "Redis")
    client.set("key", "value")
    process.stop()
    process.start()
    wait_until(is_ready, "Redis with an intact file")
    process.stop()
    assert not (site.directory / "damaged").exists()

    (aof_path,) = site.directory.glob("appendonlydir/*.incr.aof")
    os.truncate(aof_path, aof_path.stat().st_size + 4096)
    damaged_bytes = aof_path.read_bytes()
    process.start()
    wait_until(is_ready, "Redis with a repaired file")
    assert client.get("key") == b"value"
    assert [path.read_bytes() for path in site.directory.glob("damaged/*/*.incr.aof")] == [damaged_bytes]
    assert "was damaged" in process.log_text
