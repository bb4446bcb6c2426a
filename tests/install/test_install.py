"""The install without extras, outside the checkout, and the download of the server binaries."""

import os
import re
import subprocess
from contextlib import ExitStack, closing

import pytest
import redis

from steadfuse.errors import SteadfuseError
from steadfuse_services.launcher import server_binaries, servers
from steadfuse_services.launcher.process_supervisor import ProcessSupervisor
from tests.support.containers import ROOT, run_command
from tests.support.live_servers import LoggedProcess, RecordingClient, wait_until

UV = os.environ.get("UV", "uv")


def build_wheel(output_directory):
    run_command(UV, "build", "--out-dir", output_directory)  # builds the wheel from the source distribution
    return next(output_directory.glob("*.whl"))


def get_git_url(output_directory):
    return f"git+{ROOT.as_uri()}@{run_command('git', 'rev-parse', 'HEAD').strip()}"


@pytest.mark.parametrize("get_requirement", [build_wheel, get_git_url], ids=["wheel", "git_url"])
def test_demo_runs_without_extras(get_requirement, tmp_path, monkeypatch):
    run_command(UV, "venv", tmp_path / "venv")
    run_command(UV, "pip", "install", "--python", tmp_path / "venv", "--compile-bytecode", get_requirement(tmp_path))
    assert not re.search(
        r"^(torch|scipy|pyarrow|pandas)=", run_command(UV, "pip", "freeze", "--python", tmp_path / "venv"), re.M
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    executable = tmp_path / "venv/bin/steadfuse"

    demo = LoggedProcess([executable, "demo", "--port", servers.find_free_port(0)], tmp_path / "demo.log")
    try:
        port = wait_until(lambda: re.search(r"mqtt://127\.0\.0\.1:(\d+)", demo.log_text), "the broker's address")[1]
        with closing(RecordingClient(int(port))) as client:
            client.wait_for_presence("online", "simulator", "fusion", "monitor", "controller", "dashboard")
            client.wait_for_json("steadfuse/pump/loop", station="automatic", basis="measured")
        wait_until(lambda: re.search(r"inject.*raise", demo.log_text, re.S), "a fault of the tour, and its alarm", 180)
    finally:
        exit_code = demo.stop()
        print(demo.log_text)
    assert exit_code == 0

    (tmp_path / "export.csv").write_text("time,a\n")
    stderr = subprocess.run([executable, "inspect", "export.csv"], capture_output=True, text=True).stderr
    assert "pip install 'steadfuse[files]'" in stderr


@pytest.mark.parametrize("python", ["3.11", "3.13"])  # the oldest supported version, and that of the images
def test_edge_dependencies_have_arm64_wheels(python, tmp_path):
    run_command(
        UV, "export", "--frozen", "--no-dev", "--no-emit-project", "--extra", "files", "-o", tmp_path / "locked.txt"
    )
    platform_arguments = "--python-platform", "aarch64-manylinux_2_28", "--python-version", python
    assert "onnxruntime==" in run_command(
        UV, "pip", "compile", tmp_path / "locked.txt", *platform_arguments, "--only-binary", ":all:"
    )


@pytest.fixture
def host_without_servers(monkeypatch, tmp_path):
    monkeypatch.setattr(server_binaries, "SBIN_DIRECTORIES", ())
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_missing_servers_are_downloaded_and_start(site, host_without_servers, tmp_path):
    with ExitStack() as locks, closing(ProcessSupervisor()) as supervisor:
        port = servers.find_free_port(0)
        servers.start_broker(supervisor, site.directory, port, site.directory, [], report_damage=pytest.fail)
        with closing(RecordingClient(port)) as client:
            client.publish("steadfuse/hello", "there")
            wait_until(lambda: client.received, "the echo")
        redis_url = servers.start_redis(supervisor, site.directory, locks)
        assert "valkey_version" in redis.Redis.from_url(redis_url).info("server")
    assert server_binaries.find_program(server_binaries.MOSQUITTO).startswith(str(tmp_path))


def test_find_program_names_package_when_download_fails(host_without_servers):
    with pytest.raises(SteadfuseError, match=r"not on PATH and cannot be fetched .*install the package `mosquitto`"):
        server_binaries.find_program(server_binaries.MOSQUITTO._replace(conda_package="mosquitto <0"))
