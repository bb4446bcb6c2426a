import os
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def pump_model():
    from steadfuse_edge import Model
    from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY

    return Model.load(DEMO_MODEL_DIRECTORY)


@pytest.fixture
def site(monkeypatch):
    from tests.support.live_servers import LocalSite

    # pytest's temporary paths are too long for a socket.
    with tempfile.TemporaryDirectory() as directory, closing(LocalSite(Path(directory))) as site:
        monkeypatch.setenv("XDG_STATE_HOME", directory)
        yield site


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path="/usr/bin/chromium")) as chromium,
    ):
        yield chromium


@pytest.fixture
def page(browser):
    """A page in Chromium, far from UTC. A script error, or a request to another host, fails the test."""
    context = browser.new_context(timezone_id="Asia/Kolkata", locale="en-GB")
    errors = []
    context.set_default_timeout(60_000)
    page = context.new_page()
    page.on("pageerror", errors.append)
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    page.on("request", lambda request: request.url.startswith(("http://127.0.0.1:", "file:")) or errors.append(request))
    yield page
    context.close()
    assert not errors


@pytest.fixture(scope="session")
def hostile_model(pump_model):
    """The pump's model, with names that would be markup or formulas if they were not kept as text."""
    from dataclasses import replace

    names = ["<script>", '"><img src=x onerror=alert(1)>', "=1+1", "</script><b>"]
    sensors = [
        sensor.model_copy(update={"name": name, "unit": "<i>"})
        for sensor, name in zip(pump_model.description.sensors, names, strict=True)
    ]
    return replace(pump_model, description=pump_model.description.model_copy(update={"sensors": tuple(sensors)}))


@pytest.fixture
def small_disk(tmp_path):
    path = tmp_path / "disk"
    path.mkdir()
    if os.getuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=512k", "tmpfs", path]).returncode:
        pytest.skip("mounting a tmpfs needs root")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)
