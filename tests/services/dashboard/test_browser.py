"""The dashboard's pages in a real browser."""

import csv
import re
from datetime import datetime
from zoneinfo import ZoneInfo

from playwright.sync_api import expect

from tests.support.dashboard_client import DashboardClient


def measure_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth - innerWidth")


def test_asset_page_through_fault_acknowledgement_and_broker_restart(site, page):
    dashboard_client = DashboardClient(site, "--no-script", command=["demo"])
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(dashboard_client.url)
    expect(page.locator("#title .badge")).to_have_text("nominal")
    expect(page.locator("#alerts")).to_contain_text("No alarm")
    expect(page.locator("#services li", has_text="fusion")).to_contain_text(re.compile(r"online\s*delay [\d.]+ ms"))

    # Typed text and focus survive page updates, and Enter submits the form.
    setpoint_input = page.get_by_label("New set point")
    setpoint_input.fill("0.75")
    expect(page.locator("#title time")).not_to_have_text(page.locator("#title time").inner_text())
    expect(setpoint_input).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#loop dd").first).to_have_text("0.75")

    page.locator("#inject [name=sensor]").select_option("pressure")
    page.locator("#inject [name=kind]").select_option("stuck")
    page.get_by_label("Seconds").fill("600")
    page.get_by_role("button", name="Inject").click()
    alarm = page.locator('[id="alarm:pressure"]')
    expect(alarm).to_contain_text(re.compile(r"pressure has stayed at [\d.]+ bar for .* impl(y|ies) [\d.]+ bar"))
    expect(page.locator("#title .badge")).to_contain_text("degraded")
    expect(page).to_have_title("▲ pump · steadfuse")
    since = alarm.locator("time").evaluate("time => [time.dateTime, time.textContent]")
    assert since[1].endswith(f"{datetime.fromisoformat(since[0]).astimezone(ZoneInfo('Asia/Kolkata')):%H:%M:%S}")
    has_reconstructed_values = "element => element.plot.data[2].some(value => value != null)"
    assert page.locator("figure", has_text="pressure bar").locator(".chart").evaluate(has_reconstructed_values)

    page.get_by_role("button", name="Acknowledge pressure").click()
    expect(alarm).to_contain_text("acknowledged")

    site.broker.kill()
    expect(page.locator("#outage")).to_contain_text("no broker")
    expect(page.locator("#alerts")).to_contain_text("stale")
    setpoint_input.fill("-1")
    page.keyboard.press("Enter")
    expect(page.locator("#reply")).to_contain_text("nothing was sent")
    site.broker.start()
    expect(page.locator("#outage")).to_have_count(0)
    expect(page.locator("#alerts")).not_to_contain_text("stale")
    expect(alarm).to_contain_text("acknowledged")
    expect(page.locator("#loop dd").first).to_have_text("0.75")

    page.get_by_role("button", name="Manual").click()
    expect(page.locator("#loop .badge")).to_have_text("manual")
    page.get_by_role("button", name="Automatic").click()
    expect(page.locator("#loop .badge")).to_have_text("automatic")
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")

    page.get_by_role("link", name="All events").click()
    expect(page.locator(".events")).to_contain_text("set point 0.75, by: dashboard")
    page.locator("li", has_text="pressure: stuck").get_by_role("link", name="Show data").last.click()
    expect(page.locator("figure").first).to_contain_text("pressure")
    with page.expect_download() as download:
        page.get_by_role("link", name="Export as CSV").click()
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert {"0", "3"} <= {row["pressure.fault_code"] for row in rows}
    assert measure_horizontal_overflow(page) == 0


def test_pages_escape_names_and_report_lost_connection(site, page, hostile_model):
    hostile_model.save(model := site.directory / "model")
    asset = "<svg onload=alert(1)>/../?#"
    options = "--model", model, "--asset", asset, "--asset", "other"
    site.start_steadfuse("serve", "monitor", *options)  # Without fusion, the monitor raises a dropout for each sensor.
    dashboard_client = DashboardClient(site, *options)
    dialogs = []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.accept()))
    markup = page.locator("main :is(script, img, svg, i)")

    page.goto(dashboard_client.url)
    expect(page.locator("h1")).to_have_text("2 of 2 assets need attention")
    expect(page.locator("#alerting")).to_contain_text("<script> has sent nothing for")
    expect(markup).to_have_count(0)
    page.get_by_role("link", name=asset).click()
    expect(page.locator("h1")).to_have_text(asset)
    for name in hostile_model.description.sensor_names:
        expect(page.locator("#alerts")).to_contain_text(f"{name} has sent nothing for")
        expect(page.locator(".u-legend").get_by_text(name, exact=True)).to_have_count(1)

    page.get_by_role("button", name="Acknowledge all").click()
    expect(page.locator("#alerts").get_by_text("acknowledged")).to_have_count(4)

    sensor = page.locator("details", has=page.get_by_text("<script>", exact=True))
    sensor.locator("summary").press("Enter")
    sensor.get_by_label("Note for the log").fill("<img src=x> cable cut")
    for button, state in [
        ("Shelve for", "shelved"),
        ("Unshelve", "dropout"),
        ("Out of service", "out of service"),
        ("Replaced", "learning"),
        ("Back in service", "dropout"),
    ]:
        sensor.get_by_role("button", name=button, exact=True).click()
        expect(sensor.locator("summary .badge")).to_contain_text(state)
    expect(markup).to_have_count(0)

    dashboard_client.process.kill()
    expect(page.locator("#disconnected")).to_contain_text("No connection to the dashboard")
    dashboard_client.process.start()
    expect(page.locator("#disconnected")).to_be_hidden()
    page.get_by_role("link", name="All events").click()
    expect(page.locator(".events")).to_contain_text("note: <img src=x> cable cut")
    expect(markup).to_have_count(0)
    assert dialogs == [f"Stop using <script> of {asset}?", f"Learn the offset of a new <script> on {asset}?"]
