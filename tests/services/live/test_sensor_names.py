"""Sensor names with special characters, as historians have them, are escaped in topics, CSV and reports."""

import csv
import json
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pytest
from click.testing import CliRunner

from steadfuse import topics
from steadfuse.files import read_recording, write_recording
from steadfuse.simulation import pump
from steadfuse_edge.gateway.timestamps import split_into_blocks
from steadfuse_services.cli import main
from tests.support.service_harness import START_US, ServiceHarness

NAMES = ["=cmd|' /c calc'!A1", 'Tank #2 / "inlet", +5%2F', "Größe 温度 [°C]", "<script>alert(1)</script>"]


@pytest.fixture(scope="module")
def plant_directory(pump_model, tmp_path_factory):
    """A directory with a model and a recording, in which the last sensor is lost halfway."""
    directory = tmp_path_factory.mktemp("names")
    description = pump_model.description
    sensors = tuple(
        sensor.model_copy(update={"name": name}) for sensor, name in zip(description.sensors, NAMES, strict=True)
    )
    replace(pump_model, description=description.model_copy(update={"sensors": sensors})).save(directory / "model")
    healthy = pump.simulate_recording(12, START_US, np.random.default_rng(3))
    recording = {new: healthy[old] for old, new in zip(description.sensor_names, NAMES, strict=True)}
    recording[NAMES[-1]] = recording[NAMES[-1]].split_at(START_US + 6_000_000)[0]
    write_recording(recording, directory / "pump.csv")
    return directory


def test_special_names_are_escaped_in_topics(plant_directory):
    harness = ServiceHarness(model=plant_directory / "model", clock="data")
    recording = read_recording(plant_directory / "pump.csv")
    for tick in range(120):
        for name, signal in recording.items():
            time, value, _ = signal.slice_time(
                START_US + tick * pump.PUMP_PERIOD_US, START_US + (tick + 1) * pump.PUMP_PERIOD_US
            )
            harness.publish_messages(
                topics.SENSOR.create_message(block, "pump", name)
                for block in split_into_blocks(time.tolist(), value.tolist())
            )
        harness.advance_time()
    alarms = {topic: json.loads(payload) for topic, payload in harness.published if "/fault/" in topic}
    assert (
        [unquote(topic.split("/", 3)[3]) for topic in alarms] == [alarm["sensor"] for alarm in alarms.values()] == NAMES
    )
    assert all(topic.count("/") == 3 and not {"+", "#"} & set(topic) for topic in alarms)
    assert harness.get_last_json("health")["faulty_sensors"] == NAMES[-1]
    harness.publish(topics.PLAIN_READING.format_name("pump", NAMES[1]), "1")
    harness.publish("steadfuse/pump/operator", {"action": "out_of_service", "sensor": NAMES[1]})
    harness.advance_time()
    assert harness.get_samples(NAMES[1])[1][-1] == 1
    assert harness.get_last_json("health")["out_of_service_sensors"] == NAMES[1]


def test_special_names_are_escaped_in_csv_and_report(plant_directory):
    arguments = ["replay", "pump.csv", "--model", "model", "--out", "result.csv", "--report", "report.html"]
    result = CliRunner().invoke(
        main,
        [
            str(plant_directory / argument) if "." in argument or argument == "model" else argument
            for argument in arguments
        ],
    )
    assert result.exit_code == 0, result.output
    header = next(csv.reader((plant_directory / "result.csv").read_text().splitlines()))
    assert [cell for cell in header if cell.endswith(".value")] == [
        f"'{NAMES[0]}.value",
        *(f"{name}.value" for name in NAMES[1:]),
    ]
    report = (plant_directory / "report.html").read_text()
    assert NAMES[2] in report
    assert NAMES[3] not in report
