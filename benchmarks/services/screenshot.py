"""Takes docs/dashboard.png from the running demo. Needs Chromium, Mosquitto, and two minutes on an idle machine."""

import os
import tempfile
import time
from contextlib import closing
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.dashboard_client import DashboardClient
from tests.support.live_servers import LocalSite

ROOT = Path(__file__).parents[2]

SETPOINTS = (0.8, -0.6, 0.4, 1.0, -0.3, -0.9, 0.5, 0.9, 0.1, 0.6, -0.2)
STEP_DURATION_S = 9
FAULTS_BY_STEP = {
    3: {"sensor": "current", "kind": "stuck", "seconds": 12},
    8: {"sensor": "pressure", "kind": "bias", "seconds": 90},
}


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(LocalSite(Path(directory))) as site,
        sync_playwright() as playwright,
    ):
        os.environ["XDG_STATE_HOME"] = directory
        dashboard_client = DashboardClient(site, "--no-script", command=["demo"])
        client = site.connect_client()
        with closing(playwright.chromium.launch(executable_path="/usr/bin/chromium")) as browser:
            page = browser.new_page(viewport={"width": 1440, "height": 905})
            page.goto(dashboard_client.url)
            for step, setpoint in enumerate(SETPOINTS):
                client.publish("steadfuse/pump/setpoint", str(setpoint))
                if step in FAULTS_BY_STEP:
                    client.publish("steadfuse/pump/inject", FAULTS_BY_STEP[step])
                time.sleep(STEP_DURATION_S)
            page.screenshot(path=ROOT / "docs/dashboard.png")


if __name__ == "__main__":
    main()
