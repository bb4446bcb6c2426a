"""RabbitMQ and NATS on loopback, each as a `LocalSite`."""

import os
import shutil
import socket
from pathlib import Path

import pytest

from steadfuse_services.launcher.servers import LOOPBACK, find_free_port
from tests.support.live_servers import LocalSite, wait_until


def find_program(name):
    search_path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=search_path) or pytest.skip(f"{name} is not on PATH")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


class ExternalSite(LocalSite):
    """A site around a broker that is already running."""

    def __init__(self, directory, port):
        self.directory = directory
        self.processes = []
        self.clients = []
        self.port = port
        self.broker_url = f"mqtt://{LOOPBACK}:{port}"


def start_nats(directory):
    program = find_program("nats-server")
    site = ExternalSite(directory, find_free_port(0))
    config_file = directory / "nats.conf"
    config_file.write_text(
        f'server_name: test\nlisten: "{LOOPBACK}:{find_free_port(0)}"\njetstream {{ store_dir: "{directory}" }}\n'
        f'mqtt {{ listen: "{LOOPBACK}:{site.port}" }}\n'
    )
    site.start_process(program, "--config", config_file)
    wait_until(lambda: is_listening(site.port), "NATS")
    return site


def start_rabbitmq(directory):
    program_directory = Path(find_program("rabbitmq-server")).parent
    site = ExternalSite(directory, find_free_port(0))
    (directory / "plugins").write_text("[rabbitmq_mqtt].")
    (directory / "rabbitmq.conf").write_text(f"listeners.tcp = none\nmqtt.listeners.tcp.1 = {LOOPBACK}:{site.port}\n")
    variables = {
        "PATH": f"{program_directory}{os.pathsep}{os.environ['PATH']}",
        "HOME": directory,
        "ERL_EPMD_ADDRESS": LOOPBACK,
        "ERL_EPMD_PORT": find_free_port(0),
        "RABBITMQ_NODENAME": "test@localhost",
        "RABBITMQ_DIST_PORT": find_free_port(0),
        "RABBITMQ_CONFIG_FILE": directory / "rabbitmq.conf",
        "RABBITMQ_ENABLED_PLUGINS_FILE": directory / "plugins",
        "RABBITMQ_MNESIA_BASE": directory / "data",
        "RABBITMQ_LOG_BASE": directory / "log",
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 -kernel inet_dist_use_interface {127,0,0,1}",
    }
    environment = ["env", *(f"{name}={value}" for name, value in variables.items())]
    site.start_process(*environment, "epmd")  # Erlang would otherwise start it as a daemon, which outlives the test.
    wait_until(lambda: is_listening(variables["ERL_EPMD_PORT"]), "epmd")
    site.start_process(*environment, "rabbitmq-server")
    wait_until(lambda: is_listening(site.port), "RabbitMQ", timeout_s=180)
    return site
