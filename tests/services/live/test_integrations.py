"""The configurations for Home Assistant, Grafana and Telegraf match the published messages."""

import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from jinja2.sandbox import SandboxedEnvironment

from steadfuse.config.root import Config
from steadfuse.topic_filters import matches_filter
from steadfuse_services.live.home_assistant import _build_identifier, _format_field_expression
from tests.support.service_harness import START_US, PumpHarness, ServiceHarness

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def faulty_harness():
    harness = PumpHarness(home_assistant=True)
    harness.publish_messages(harness.services["monitor"].get_retained_messages())
    harness.run_pump(4)
    harness.run_pump(3, pressure=lambda values: None)
    return harness


def render_template(template, payload):
    return SandboxedEnvironment().from_string(template).render(value=payload, value_json=json.loads(payload))


def test_home_assistant_entities_show_fault(faulty_harness):
    last_payloads = dict(faulty_harness.published)
    device = json.loads(last_payloads["homeassistant/device/steadfuse/pump/config"])
    entities = {entity["name"]: entity for entity in device["components"].values()}
    button = entities.pop("Acknowledge alarms")
    states = {
        name: render_template(entity["value_template"], last_payloads[entity["state_topic"]])
        for name, entity in entities.items()
    }
    expected = {"Mode": "degraded", "pressure fault": "dropout", "pressure problem": "ON", "current problem": "OFF"}
    assert states.items() >= (expected | {"Unacknowledged alarm": "ON", "Plant upset": "OFF"}).items()
    assert float(states["pressure"]) == faulty_harness.get_last_json("status")["pressure.value"]
    faulty_harness.publish(button["command_topic"], button["payload_press"])
    faulty_harness.advance_time()
    assert faulty_harness.get_last_json("fault/pressure")["state"] == "acknowledged"


def test_home_assistant_discovery_is_off_by_default():
    assert ServiceHarness(["monitor"]).services["monitor"].get_retained_messages() == []


def test_home_assistant_escapes_names_and_keeps_ids_unique():
    names = ["a b", "a_b", "a/b", "'] }}{{ 7 * 7 }}", "\\", "Größe 🌡"]
    for name in names:
        assert render_template("{{ %s }}" % _format_field_expression(name), json.dumps({name: 1.5})) == "1.5"  # noqa: UP031
    assert len({re.fullmatch(r"[\w-]+", _build_identifier(name), re.A)[0] for name in names}) == len(names)


def test_grafana_panels_find_their_fields(faulty_harness):
    for panel in json.loads((ROOT / "deploy/grafana/steadfuse.json").read_text())["panels"]:
        topic_filter = panel["targets"][0]["topic"].replace("${asset}", "pump")
        fields = {"Time"}.union(
            *(json.loads(payload) for topic, payload in faulty_harness.published if matches_filter(topic_filter, topic))
        )
        pattern = panel["transformations"][0]["options"]["include"]["pattern"].removeprefix("/^(").removesuffix(")$/")
        for part in re.findall(r"(?:\(.*?\)|[^|])+", pattern):
            assert any(re.fullmatch(part, field) for field in fields), (panel["title"], part)


def test_telegraf_config_matches_sources():
    telegraf, plant = (tomllib.loads(path.read_text()) for path in sorted((ROOT / "deploy/telegraf").iterdir())[::-1])
    harness = ServiceHarness(["gateway"], sources=plant["sources"])
    topic = telegraf["outputs"]["mqtt"][0]["topic"]
    (request,) = telegraf["inputs"]["modbus"][0]["request"]
    current, temperature = (field["name"] for field in request["fields"])
    pressure = telegraf["inputs"]["opcua"][0]["nodes"][0]["name"]
    (tag,) = telegraf["global_tags"]
    for second, (amps, quality) in enumerate([(1250, "OK (0x0)"), (65535, "StatusBadSensorFailure (0x808C0000)")]):
        time = 1000 * START_US + second * 10**9
        harness.publish(topic, f"modbus,{tag}=pump,name=drive,slave_id=1 {current}={amps}i,{temperature}=-55i {time}\n")
        harness.publish(
            topic, f'opcua,{tag}=pump,id=ns\\=2;s\\=Pump7.Pressure Quality="{quality}",{pressure}=3.2 {time}'
        )
    harness.advance_time()
    values = [harness.get_samples(name)[1] for name in ("current", "temperature", "pressure")]
    np.testing.assert_allclose(values, [[12.5, np.nan], [-5.5, -5.5], [3.2, np.nan]])


@pytest.mark.parametrize("page", ["devices.md", "alarms.md", "your-own-sensors.md"])
def test_documented_configs_are_valid(page):
    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    assert [Config.model_validate(tomllib.loads(block)) for block in blocks]
