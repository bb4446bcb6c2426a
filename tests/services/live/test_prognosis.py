"""The prognosis service, on the demo's pump and its life model."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from steadfuse import topics
from steadfuse.config.loader import load_config
from steadfuse.errors import SteadfuseError
from steadfuse.files import write_recording
from steadfuse.messages.control import LoopStatus
from steadfuse.messages.prognosis import LifeTrend
from steadfuse.messages.samples import Status
from steadfuse.recording import Signal
from steadfuse.simulation import pump
from steadfuse.timestamps import SECOND_US, to_datetime
from steadfuse_edge import replay
from steadfuse_edge.prognosis.cycle_aggregation import Cycle
from steadfuse_edge.prognosis.cycle_store import CycleStoreSnapshot
from steadfuse_services.cli import main
from steadfuse_services.clients.csv_recorder import CsvRecorder
from steadfuse_services.demo.tour import DEMO_CONFIG_FILE, DEMO_MODEL_DIRECTORY, DemoTour
from steadfuse_services.live.prognosis import PrognosisService
from tests.support.dashboard_client import DashboardClient
from tests.support.live_servers import wait_until
from tests.support.service_harness import START_US, ServiceHarness

PROGNOSIS_CONFIG = load_config(DEMO_CONFIG_FILE).model_dump(include={"prognosis", "controller"}, exclude_unset=True)
CYCLE_TICKS = 30
CYCLE_COUNT = 100


@pytest.fixture(scope="module")
def recording():
    return pump.simulate_recording(CYCLE_COUNT * CYCLE_TICKS / 10, START_US, np.random.default_rng(2024), "erosion")


def build_tick_payloads(model, recording):
    """Return the loop status and the status that the controller and the monitor would publish for each tick."""
    rows = pd.DataFrame(replay(model, recording)).to_json(orient="records", date_format="iso", double_precision=15)
    fixed = {"station": "manual", "interlock": False, "mode": "nominal", "basis": "measured", "not_following": False}
    return [
        (
            LoopStatus(time=to_datetime(int(time)), output=drive, setpoint=0, advice=0, **fixed),
            Status(row | {"time": row["time"] + "Z"}),
        )
        for time, drive, row in zip(*recording["drive"][:2], json.loads(rows), strict=True)
    ]


@pytest.fixture(scope="module")
def ticks(pump_model, recording):
    return build_tick_payloads(pump_model, recording)


class PrognosisHarness(ServiceHarness):
    def __init__(self, **config):
        super().__init__(["prognosis"], **PROGNOSIS_CONFIG | config)
        self.service = self.services["prognosis"]

    def play_ticks(self, ticks):
        for loop, status in ticks:
            self.now_us = status.time_us
            self.publish_messages(
                [topics.LOOP.create_message(loop, "pump"), topics.STATUS.create_message(status, "pump")]
            )
            self.advance_time()
        return self

    def send_overhaul(self, is_retained=False):
        self.publish("steadfuse/pump/operator", {"action": "overhaul"}, is_retained)
        self.advance_time()
        return self

    def collect_state(self):
        return self.service.collect_unsaved_state(self.now_us, is_forced=True)


def create_redis_harness():
    return PrognosisHarness(redis={"url": "redis://localhost"})


@pytest.fixture(scope="module")
def full_life(ticks):
    return PrognosisHarness().send_overhaul().play_ticks(ticks)


def test_full_life_gives_rul_class_channels_and_one_warning(full_life):
    unknown, *lives = full_life.get_json_payloads("life")
    assert (unknown["cycle"], unknown["rul"]) == (0, None)
    assert [life["cycle"] for life in lives] == list(range(1, CYCLE_COUNT + 1))
    true_rul = np.minimum(np.arange(CYCLE_COUNT)[::-1], lives[0]["cap"])
    rul, low, high = (np.array([life[name] for life in lives]) for name in ("rul", "rul_low", "rul_high"))
    assert np.abs(rul - true_rul).mean() < 7
    assert ((low <= true_rul) & (true_rul <= high)).mean() > 0.7
    last = lives[-1]
    assert (last["fault_class"], last["fault_class_code"], last["due"], lives[30]["due"]) == ("erosion", 0, True, False)
    shap = {name: last[f"{name}.shap"] for name in pump.PUMP_SENSORS}
    assert last["base"] + sum(shap.values()) == pytest.approx(last["rul"], abs=1e-3)
    assert last["leading_channels"].startswith(min(shap, key=shap.get))
    assert [event["state"] for event in full_life.get_events("life")] == ["new", "due"]
    trend = LifeTrend.decode([payload for topic, payload in full_life.published if topic.endswith("trend")][-1])
    assert [point.rul for point in trend.points] == rul.tolist()


def test_cycles_and_predict_commands_match_live_service(full_life, recording, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for day, (after, until) in {9: (-1, 100), 10: (90, 400)}.items():
        part = {
            name: signal.slice_time(START_US + after * SECOND_US, START_US + until * SECOND_US)
            for name, signal in recording.items()
        }
        write_recording(part, Path("archive", f"day {day}.parquet"))
    Path("erosion").mkdir()
    Path("erosion", "pump 7").symlink_to(tmp_path / "archive")
    for arguments in (
        ["cycles", "erosion/pump 7", "--config", DEMO_CONFIG_FILE, "--class-by-folder", "--out", "cycles.csv"],
        ["predict", "cycles.csv", "--model", PROGNOSIS_CONFIG["prognosis"]["model"], "--out", "life.csv"],
    ):
        result = CliRunner().invoke(main, ["prognosis", *map(str, arguments)])
        assert result.exit_code == 0, result.output
    assert pd.read_csv("cycles.csv")[["unit", "class"]].drop_duplicates().values.tolist() == [["pump 7", "erosion"]]
    predicted = pd.read_csv("life.csv")
    live = pd.DataFrame(full_life.get_json_payloads("life")[1:])
    for name in ("cycle", "rul", "rul_low", "rul_high"):
        assert predicted[name].tolist() == pytest.approx(live[name].tolist(), abs=1e-3)


def test_sensor_drift_is_not_taken_for_wear(pump_model, recording, full_life):
    until = START_US + 50 * CYCLE_TICKS * pump.PUMP_PERIOD_US
    early = {name: signal.slice_time(START_US - 1, until - (name == "drive")) for name, signal in recording.items()}
    time, value, _ = early["current"]
    drift = np.clip(np.linspace(-1, 1, len(time)), 0, None) * pump.PUMP_SENSORS["current"].gain
    drifted = (
        PrognosisHarness()
        .send_overhaul()
        .play_ticks(build_tick_payloads(pump_model, early | {"current": Signal(time, value - drift)}))
    )
    assert drifted.get_last_json("life")["rebuilt_channels"] == "current"
    assert drifted.get_last_json("life")["rul"] == pytest.approx(full_life.get_json_payloads("life")[50]["rul"], abs=3)


def test_restart_within_cycle_changes_no_prediction(full_life, ticks):
    restart_tick = 12 * CYCLE_TICKS + 11
    end_tick = 14 * CYCLE_TICKS
    first = PrognosisHarness().send_overhaul().play_ticks(ticks[:restart_tick])
    second = create_redis_harness()
    second.service.restore_state(first.collect_state(), first.now_us)
    second.advance_time()
    assert (
        second.play_ticks(ticks[restart_tick:end_tick]).get_json_payloads("life")
        == full_life.get_json_payloads("life")[12:15]
    )


def test_redis_outage_delays_publishing_and_loses_no_cycle(full_life, ticks):
    first = PrognosisHarness().send_overhaul().play_ticks(ticks[: 4 * CYCLE_TICKS])
    second = create_redis_harness()
    assert not second.play_ticks(ticks[4 * CYCLE_TICKS : 7 * CYCLE_TICKS]).get_json_payloads("life")
    second.service.restore_state(first.collect_state(), second.now_us)
    second.advance_time()
    assert second.get_json_payloads("life") == [full_life.get_json_payloads("life")[7]]


def test_overhaul_during_redis_outage_resets_history(full_life, ticks):
    harness = create_redis_harness()
    harness.advance_time(1)
    harness.send_overhaul().play_ticks(ticks[:CYCLE_TICKS])
    harness.service.restore_state(full_life.collect_state(), harness.now_us)
    harness.advance_time()
    assert (harness.get_last_json("life")["cycle"], harness.get_last_json("life")["due"]) == (1, False)
    assert harness.send_overhaul(is_retained=True).get_last_json("event")["state"] == "refused"
    assert harness.get_last_json("life")["cycle"] == 1


def test_damaged_state_and_invalid_statuses_are_skipped(ticks):
    harness = create_redis_harness()
    harness.service.restore_state(dict.fromkeys(harness.service.get_state_keys(), b"\x81junk"), harness.now_us)
    assert harness.context.unreadable_keys == dict.fromkeys(harness.service.get_state_keys(), "pump")
    columns = ticks[0][1].columns
    for invalid_change in (
        {"time": 5},
        {"time": "9999-01-01T00:00:00Z"},
        {"current.value": "x"},
        {"current.value": {}},
    ):
        with pytest.raises(ValueError):
            harness.publish("steadfuse/pump/status", columns | invalid_change)
    with pytest.raises(ValueError, match="no status of this model"):
        harness.publish("steadfuse/pump/status", {"time": columns["time"], "mode": "safe"})
    assert harness.play_ticks(ticks[:CYCLE_TICKS]).get_last_json("life")["cycle"] == 1


def test_healthy_machine_keeps_long_life_and_bounded_history(full_life):
    harness = PrognosisHarness()
    rng = np.random.default_rng(0)
    cycle_store = harness.service.units["pump"].cycle_store
    healthy_means = full_life.service.units["pump"].cycle_store.means[:20]
    for number in range(3000):
        cycle_store.add_cycle(Cycle(START_US + number, rng.choice(healthy_means) * rng.normal(1, 1e-4, 5)))
    harness.advance_time()
    life = harness.get_last_json("life")
    assert life["cycle"] == 3000
    assert life["rul"] > 0.85 * life["cap"]
    assert len(cycle_store.means) < 500


@pytest.mark.parametrize(
    ("changes", "expected_error"),
    [
        ({"output": None}, "needs drive"),
        ({"model": None}, "no life model"),
        ({"model": DEMO_CONFIG_FILE.with_name("model")}, "model"),
        ({"cycle": 0.01}, "shorter than the model's tick"),
        ({"running": {"sensor": "speed"}}, "'speed' is none of"),
    ],
)
def test_invalid_config_is_refused_at_start(changes, expected_error):
    context = ServiceHarness([], **PROGNOSIS_CONFIG | {"prognosis": PROGNOSIS_CONFIG["prognosis"] | changes}).context
    with pytest.raises(SteadfuseError, match=expected_error):
        PrognosisService(context)


def test_history_survives_kill_and_dashboard_overhaul_resets_it(site, page, ticks):
    _, url, store = site.start_redis()
    config = site.directory / "plant.toml"
    life = DEMO_CONFIG_FILE.with_name("life")
    config_text = (
        DEMO_CONFIG_FILE.read_text()
        .replace('"model"', repr(str(DEMO_MODEL_DIRECTORY)))
        .replace('"life"', repr(str(life)))
    )
    config.write_text(f'{config_text}\n[redis]\nurl = "{url}"\n')
    service = site.start_steadfuse("serve", "prognosis", config)
    client = site.connect_client()
    dashboard = DashboardClient(site, config)
    topic = "steadfuse/pump/life"
    client.wait_for_json(topic, cycle=0)
    for loop, status in ticks[-3 * CYCLE_TICKS :]:
        client.publish("steadfuse/pump/loop", loop.encode())
        client.publish("steadfuse/pump/status", status.encode())
    published_life = client.wait_for_json(topic, cycle=3)
    key = "steadfuse/pump/cycles/3.0"
    wait_until(
        lambda: (saved := store.get(key)) and CycleStoreSnapshot.decode(saved).last_cycle_us == ticks[-1][1].time_us,
        "the save",
    )
    service.kill()
    client.received.clear()
    service.start()
    assert client.wait_for_json(topic, cycle=3) == published_life

    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(dashboard.url)
    expect(page.locator("#life dd").first).to_contain_text(f"{published_life['rul']:.0f}")
    expect(page.locator("#life .share b")).to_have_text(list(pump.PUMP_SENSORS))
    page.wait_for_function("() => document.querySelector('#life .chart').plot?.data[0].length")
    dashboard.wait_for_services("prognosis")
    assert dashboard.get_metric("life_remaining_cycles", asset="pump") == published_life["rul"]
    page.get_by_role("button", name="Overhauled").click()
    expect(page.locator("#life")).to_contain_text("0 cycles since the overhaul")
    expect(page.locator("#events")).to_contain_text("the life starts afresh, after 3 cycles")
    assert "Traceback" not in service.log_text + dashboard.process.log_text


def test_tour_wears_and_overhauls_pump():
    harness = ServiceHarness(["simulator", "monitor", "prognosis"], **PROGNOSIS_CONFIG)
    tour = DemoTour(harness.context, is_scripted=True)
    harness.services["tour"] = tour
    tour.handle_message(topics.STATUS.create_message(Status({"mode": "nominal"}), "pump"), harness.now_us)
    wear_loads = []
    for seconds in (0, 0.1, pump.WEAR_DURATION_S - 1, 0.1, 1, 0.1, 0.1, pump.WEAR_DURATION_S - 1, 0.1):
        harness.advance_time(seconds)
        wear_loads.append(harness.services["simulator"].simulated_assets["pump"].pump.wear_load)
    assert [wear_loads[index] for index in (1, 3, 6, 8)] == pytest.approx([0, 0.7, 0, -0.7], abs=0.02)
    assert [event["text"] for event in harness.get_events("operator")] == ["overhaul, by: the tour"]


def test_csv_recorder_saves_controller_output_under_its_name(ticks):
    recorder = CsvRecorder(ServiceHarness([], **PROGNOSIS_CONFIG).context, file := io.StringIO())
    assert "steadfuse/pump/loop" in recorder.get_external_filters()
    recorder.handle_external_message(
        "steadfuse/pump/loop", ticks[0][0].model_copy(update={"output": 1.25}).encode(), False, START_US
    )
    assert file.getvalue().splitlines()[1] == "2026-03-14T09:30:00.000000Z,drive,1.25,,true"
