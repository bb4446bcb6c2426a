"""`steadfuse run` with the real Mosquitto and Redis that it starts itself."""

import os
import signal
import subprocess
from contextlib import closing, suppress

import numpy as np
import pytest
import redis
from safetensors import numpy as safetensors

from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from steadfuse_services.launcher import servers
from steadfuse_services.service_registry import EDGE_SERVICES
from tests.support.live_servers import STEADFUSE_COMMAND, RecordingClient, wait_until
from tests.support.service_harness import ServiceHarness
from tests.support.weight_baselines import delete_saved_baselines

LEARNED_BASELINE = np.array([[0.7, 0.15, 0.1, 0.05]])  # With every sensor in dropout, the monitor does not update it.


def list_children(process):
    """Return the command line of each child of `process`, by pid."""
    table = subprocess.run(["ps", "-A", "-ww", "-o", "ppid=,pid=,args="], capture_output=True, text=True).stdout
    rows = (line.split(None, 2) for line in table.splitlines())
    return {int(pid): command for parent_pid, pid, command in rows if int(parent_pid) == process.popen.pid}


def find_child(process, command_text):
    return next((pid for pid, command in list_children(process).items() if command_text in command), None)


def kill_and_wait_for_restart(process, command_text, signal_number=signal.SIGKILL):
    old_pid = find_child(process, command_text)
    os.kill(old_pid, signal_number)
    wait_until(lambda: find_child(process, command_text) not in (old_pid, None), f"another {command_text}")


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def read_key(redis_client, key):
    with suppress(redis.ConnectionError):
        return redis_client.get(key)
    return None


def test_run_restarts_children_and_keeps_baseline(site, pump_model):
    port = servers.find_free_port(0)
    state = site.directory / "state"
    options = "--model", DEMO_MODEL_DIRECTORY, "--asset", "pump", "--state", state, "--broker-port", port
    launcher = site.start_process(*STEADFUSE_COMMAND, "run", *options)
    redis_client = redis.Redis(unix_socket_path=str(state / "redis.sock"))
    key = f"steadfuse/pump/baselines/{pump_model.id}"

    def read_baseline():
        return safetensors.load(wait_until(lambda: read_key(redis_client, key), "the baseline"))["baseline"]

    def restart_and_wait_for_monitor(client, command_text, signal_number=signal.SIGKILL):
        online_count = client.get_payloads("steadfuse/_service/monitor").count(b"online")
        kill_and_wait_for_restart(launcher, command_text, signal_number)
        wait_until(
            lambda: client.get_payloads("steadfuse/_service/monitor").count(b"online") > online_count, "the monitor"
        )

    with closing(RecordingClient(port)) as client:
        client.wait_for_presence("online", *EDGE_SERVICES)
        client.wait_for_json("steadfuse/pump/status", mode="safe")
        os.kill(find_child(launcher, "serve monitor"), signal.SIGSTOP)
        initial_state = ServiceHarness(["monitor"]).services["monitor"].state_store.state
        redis_client.set(key, safetensors.save(initial_state | {"baseline": LEARNED_BASELINE}))
        restart_and_wait_for_monitor(client, "serve monitor")
        assert b"offline" in client.get_payloads("steadfuse/_service/monitor")

        kill_and_wait_for_restart(launcher, "-server")
        assert (read_baseline() == LEARNED_BASELINE).all()
        restart_and_wait_for_monitor(client, "mosquitto")

        delete_saved_baselines(redis_client, client, {"pump": key})
        restart_and_wait_for_monitor(client, "serve monitor", signal.SIGTERM)
        assert (read_baseline() == LEARNED_BASELINE).all()

    child_pids = list_children(launcher)
    assert launcher.stop() == 0
    assert not any(map(is_alive, child_pids))
    launcher.start()
    assert (read_baseline() == LEARNED_BASELINE).all()

    child_pids = wait_until(lambda: find_child(launcher, "serve monitor") and list_children(launcher), "the services")
    launcher.kill()
    wait_until(lambda: not any(map(is_alive, child_pids)), "the children to end with their parent")


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["--asset", "pump"], "no model is given"),
        (["--asset", "pump", "--model", DEMO_MODEL_DIRECTORY], "--broker mqtt://localhost:"),
    ],
)
def test_run_reports_config_error_once_and_exits(site, arguments, expected_text):
    site.connect_client()
    launcher = site.start_process(*STEADFUSE_COMMAND, "run", *arguments, "--broker-port", site.port)
    assert launcher.popen.wait(60) == 1
    assert launcher.log_text.count(expected_text) == 1
