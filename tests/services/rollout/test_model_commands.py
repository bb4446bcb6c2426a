"""Model commands from the dashboard and the command line, with real processes. tests/stack covers a full run."""

import re
import subprocess
import time

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

from steadfuse.config.loader import load_config
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from steadfuse_services.trainer.model_registry import ModelRegistry
from tests.support.dashboard_client import DashboardClient
from tests.support.live_servers import STEADFUSE_COMMAND, wait_until
from tests.support.regime_change import RETRAINING_CONFIG, ROLLOUT_TOPIC, RegimeChangePlayer
from tests.support.retraining_harness import make_model_variant, register_model

pytestmark = pytest.mark.slow

SERVICES = ("preprocess", "fusion", "monitor", "courier", "recorder", "trainer")
DURATION_S = 32  # This is enough to warm up a candidate, and too little to retrain on.


def test_mark_retrain_approve_and_rollback_survive_kills(site, page, pump_model):
    config = site.directory / "plant.toml"
    config.write_text(f'model = "{DEMO_MODEL_DIRECTORY}"\nstate = "state"\n{RETRAINING_CONFIG}')
    new_id = register_model(
        ModelRegistry(load_config(config), pump_model, time.time_ns() // 1000), make_model_variant(pump_model, 0.01)
    )
    processes = {name: site.start_steadfuse("serve", name, config) for name in SERVICES}
    client = site.connect_client()
    dashboard = DashboardClient(site, config)
    client.wait_for_presence("online", *SERVICES)

    def run_models_command(*arguments):
        result = subprocess.run(
            [*STEADFUSE_COMMAND, "models", *arguments, "--broker", site.broker_url], capture_output=True, text=True
        )
        return result.returncode, result.stdout + result.stderr

    def kill_and_restart(name):
        processes[name].kill()
        client.wait_for_presence("offline", name)
        processes[name].start()
        client.wait_for_presence("online", name)

    player = RegimeChangePlayer(client, client, DURATION_S, 0)
    player.play_until(DURATION_S // 2)
    kill_and_restart("recorder")
    player.play_until(DURATION_S)

    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(dashboard.url)
    page.get_by_role("link", name="Models").click()
    page.get_by_label("From").fill("2026-03-14T15:00")  # The browser's time zone is Asia/Kolkata.
    page.get_by_label("To", exact=True).fill("2026-03-14T15:03")
    page.get_by_label("Note").fill("<b>heavy</b>")
    page.get_by_role("button", name="Mark as normal").click()
    expect(page.locator("#marks li")).to_contain_text("<b>heavy</b>")
    assert (
        client.get_json_payloads(f"steadfuse/_models/{pump_model.id}")[-1]["marks"][0]["start"][:19]
        == "2026-03-14T09:30:00"
    )
    page.get_by_role("button", name="Retrain now").click()
    expect(page.locator("#rounds")).to_contain_text("training since")
    kill_and_restart("trainer")
    expect(page.locator("#rounds")).to_contain_text("the recent data covers 32 s", timeout=200_000)
    assert len(pq.read_table(*site.directory.glob("state/recordings/_played/pump/*/samples/*"))) == DURATION_S * 1601

    page.locator("summary").click()
    expect(page.locator("#rounds tr", has_text="Error of the estimate")).to_contain_text(re.compile("0.31.*0.12.*pass"))
    client.wait_for_json(ROLLOUT_TOPIC, phase="waiting", candidate=new_id)
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("#running b")).to_have_text(f"version 2 ({new_id})")
    wait_until(
        lambda: '"proven": false' in next(site.directory.glob("state/models/_played/*/fusion/ledger.json")).read_text(),
        "the saved probation state",
    )
    kill_and_restart("fusion")
    assert f"fusion runs version 2 ({new_id}); on probation" in run_models_command("list")[1]
    status, output = run_models_command("rollback", "--note", "a drill")
    assert status == 0
    assert "rolled back from version 2" in output
    expect(page.locator("#versions")).to_contain_text("a drill")
    assert not [name for name, process in processes.items() if "Traceback" in process.log_text]
