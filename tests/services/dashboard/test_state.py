"""The dashboard's state, built from the real services' messages on a simulated clock."""

import asyncio
import re
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import generate_latest

from steadfuse.messages.alarms import Alarm, Event
from steadfuse.timestamps import SECOND_US, to_datetime
from steadfuse_services.dashboard import event_log_writer, tick_buffer
from steadfuse_services.dashboard.event_log import EventLog, TickChunk
from steadfuse_services.dashboard.prometheus import PrometheusCollector
from steadfuse_services.dashboard.views import fleet
from steadfuse_services.dashboard.views.asset import AssetView
from steadfuse_services.service_registry import EDGE_SERVICES
from tests.support.service_harness import START_US, PumpHarness, ServiceHarness

PERIOD_US = SECOND_US // 10


@pytest.fixture(scope="module")
def biased_pump():
    """A pump whose pressure has read 0.8 bar too high for 12 s."""
    harness = PumpHarness(services=(*EDGE_SERVICES, "dashboard"))
    harness.run_pump(14)
    harness.run_pump(12, pressure=lambda values: values + 0.8)
    return harness


@pytest.fixture(scope="module")
def healthy_status(biased_pump):
    return biased_pump.get_json_payloads("status")[130]


def create_dashboard(**config):
    harness = ServiceHarness(["dashboard"], **config)
    return harness, harness.services["dashboard"]


def build_status(template, tick, **changes):
    return template | {"time": to_datetime(START_US + tick * PERIOD_US).isoformat()} | changes


def test_alarm_explanation_gives_current_deviation_and_duration(biased_pump):
    dashboard = biased_pump.services["dashboard"]
    pattern = r"pressure has .*?([\d.]+) bar above what .*vibration.* impl"
    (raise_event,) = (event for event in biased_pump.get_events("raise") if event["sensor"] == "pressure")
    assert re.match(pattern, raise_event["evidence"]) and re.search(r"for [\d.]+ s", raise_event["evidence"])
    assert re.match(pattern, biased_pump.get_last_json("fault/pressure")["evidence"])
    assert biased_pump.get_last_json("fault/current")["evidence"] is None
    (alert,) = dashboard.get_alerts(dashboard.assets["pump"], biased_pump.now_us)
    assert float(re.match(pattern, alert.text)[1]) == pytest.approx(0.8, abs=0.15)
    assert re.search("for 1[0-2] s", alert.text)


def test_stale_data_is_marked_and_omitted_from_metrics(biased_pump):
    dashboard = biased_pump.services["dashboard"]
    for age_us, expected_prefix, is_exported in (
        (0, "pressure has", True),
        (10 * SECOND_US, "the last status is 10 s old", False),
    ):
        assert dashboard.get_alerts(dashboard.assets["pump"], biased_pump.now_us + age_us)[0].text.startswith(
            expected_prefix
        )
        text = generate_latest(PrometheusCollector(dashboard, 0, biased_pump.now_us + age_us)).decode()
        assert ('steadfuse_estimate{asset="pump"}' in text) == is_exported
        assert f'steadfuse_asset_up{{asset="pump"}} {float(is_exported)}' in text
        assert all(line.startswith(("#", "steadfuse_")) for line in text.splitlines())


def test_fleet_page_sorts_assets_by_alert_priority(healthy_status):
    names = ["healthy", "shelved", "acknowledged", "unacknowledged", "safe", "silent"]
    harness, dashboard = create_dashboard(assets=names)
    for name in names[:-1]:
        harness.publish(
            f"steadfuse/{name}/status", build_status(healthy_status, 0, mode="safe" if name == "safe" else "nominal")
        )
    for name in names[1:4]:
        alarm = Alarm(sensor="current", fault="bias", quality="uncertain", state=name, since=to_datetime(START_US))
        harness.publish(f"steadfuse/{name}/fault/current", alarm.encode())
    content = fleet.render_fleet_page(dashboard, harness.now_us)
    assert re.findall('id="asset:(.*?)"', str(content.body)) == names[::-1]
    assert content.title == "? 4 of 6 assets need attention"


def test_recurring_alarms_are_shown_until_acknowledged(healthy_status):
    harness, dashboard = create_dashboard()
    harness.publish("steadfuse/pump/status", build_status(healthy_status, 0))
    for raise_count, is_shown in ((3, True), (0, False)):
        alarm = Alarm(sensor="current", fault="ok", quality="good", confidence=1, raises=raise_count)
        harness.publish("steadfuse/pump/fault/current", alarm.encode())
        text = str(
            AssetView(dashboard, dashboard.assets["pump"], 300, has_action_access=True).render_page(harness.now_us).body
        )
        assert ("3 unacknowledged alarms" in text) == is_shown
        assert ("Acknowledge current" in text) == is_shown
        assert ("No alarm" not in text) == is_shown


def test_tick_buffer_wraps_keeps_gaps_and_preserves_precision(healthy_status):
    harness, dashboard = create_dashboard()
    dashboard.tick_layout.column_offsets[dashboard.tick_layout.column_names.index("pressure.reading")] = 47e6
    ticks = [0, tick_buffer.BUFFER_TICKS - 2, tick_buffer.BUFFER_TICKS, tick_buffer.BUFFER_TICKS + 1]
    for tick in ticks:
        harness.publish(
            "steadfuse/pump/status", build_status(healthy_status, tick, **{"pressure.reading": 47e6 + tick / 1000})
        )
    readings = dashboard.assets["pump"].tick_buffer.get_recent_columns(tick_buffer.BUFFER_TICKS)["pressure.reading"]
    assert len(readings) == tick_buffer.BUFFER_TICKS and np.isnan(readings[[0, -3]]).all()
    assert readings[~np.isnan(readings)] - 47e6 == pytest.approx(np.divide(ticks[1:], 1000), abs=1e-5)


INVALID_VALUES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.sampled_from([0.5, -1e300, 1e308, 1e-300]),
    st.text(max_size=5),
    st.just([1]),
    st.just(10**400),
)
BOUNDARY_TIMES = st.sampled_from(
    ["0001-01-01T00:00:00Z", "9999-12-31T23:59:59-10:00", "2026-03-14T09:30:00", "1970-01-01T00:00:00Z"]
)


@given(data=st.data())
def test_pages_render_after_invalid_message(biased_pump, healthy_status, data):
    harness, dashboard = create_dashboard()
    valid_payloads = {"status": build_status(healthy_status, 0), "event": biased_pump.get_events("raise")[-1]}
    valid_payloads |= {topic: biased_pump.get_last_json(topic) for topic in ("health", "fault/pressure")}
    for topic, payload in valid_payloads.items():
        harness.publish(f"steadfuse/pump/{topic}", payload)
    for topic, payload in valid_payloads.items():
        key = data.draw(st.sampled_from(list(payload)))
        with suppress(ValueError):
            harness.publish(
                f"steadfuse/pump/{topic}",
                payload
                | {key: data.draw(BOUNDARY_TIMES if key in ("time", "since", "shelved_until") else INVALID_VALUES)},
            )
    assert "pressure" in str(
        AssetView(dashboard, dashboard.assets["pump"], 300, has_action_access=True).render_page(harness.now_us).body
    )
    assert "pump" in str(fleet.render_fleet_page(dashboard, harness.now_us).body)
    assert b"steadfuse_asset_up" in generate_latest(PrometheusCollector(dashboard, 0, harness.now_us))


def test_alarm_ticks_are_stored_across_restart(healthy_status, tmp_path):
    raise_event = Event.create_for_asset(
        "pump", START_US + 1500 * PERIOD_US, "raise", "pressure: bias", "bias", "pressure"
    )

    async def record_ticks(ticks):
        harness, dashboard = create_dashboard()
        log_writer = event_log_writer.EventLogWriter(dashboard, EventLog(tmp_path / "logbook", 1e9))
        for tick in ticks:
            harness.publish("steadfuse/pump/status", build_status(healthy_status, tick, anomaly=tick))
            if tick == 1500:
                harness.publish("steadfuse/pump/event", raise_event.encode())
            if tick % 50 == 0:
                await log_writer.flush()
        columns = await log_writer.read_alarm_ticks("pump", raise_event)
        await log_writer.close()
        return columns["anomaly"], dashboard.assets["pump"].events

    assert asyncio.run(record_ticks(range(1650)))[0].tolist() == list(
        range(1500 - event_log_writer.PRE_ALARM_TICKS, 1650)
    )
    stored_values, events = asyncio.run(record_ticks(range(1700, 5000)))
    assert events == [raise_event]
    assert stored_values[~np.isnan(stored_values)].tolist() == [
        *range(1500 - event_log_writer.PRE_ALARM_TICKS, 1650),
        *range(1700, 1501 + event_log_writer.POST_ALARM_TICKS),
    ]


def test_event_log_evicts_oldest_chunks(tmp_path):
    event_log = EventLog(tmp_path / "logbook", max_bytes=10_000)
    rng = np.random.default_rng(0)
    for start_us in range(0, 3000, 300):
        event_log.write_records([], [TickChunk("pump", start_us, 1, ["x"], rng.random((300, 1)))])
    assert event_log.read_ticks("pump", 0, 3000)["time"].astype(int).tolist() == list(range(1800, 3000))
    event_log.close()
