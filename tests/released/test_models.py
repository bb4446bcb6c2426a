"""The released models open with their ids, and give the results that they gave."""

import csv

import msgpack
import numpy as np
import pytest
from pytest import approx
from safetensors.numpy import load_file

from released import adapters
from released.support import DATA, MODEL_ID, RETRAINED_ID, assert_fields
from steadfuse.files import read_recording
from steadfuse_edge import Model, replay

RETRAINED = f"state/store/{MODEL_ID}/{RETRAINED_ID}"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def predict_last_row(model_name, columns, directory):
    """Return the last row that `steadfuse prognosis predict` writes for a table with `columns`."""
    with (directory / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    arguments = [directory / "in.csv", "--model", DATA / model_name, "--out", directory / "out.csv"]
    adapters.run_command("prognosis", "predict", *arguments)
    return list(csv.DictReader((directory / "out.csv").read_text().splitlines()))[-1]


@pytest.mark.parametrize(
    ("name", "load_model", "expected_id"),
    [
        ("model", Model.load, "f8131c4ab1a7"),
        ("filtered", Model.load, "0ce869f96ce7"),
        (RETRAINED, Model.load, "2b9ca53deb99"),
        ("life", adapters.load_prognosis_model, "2595d1ab9d3f"),
        ("vibration", adapters.load_prognosis_model, "83f4453beb76"),
    ],
)
def test_a_model_keeps_its_id_and_its_bytes_when_it_is_loaded_and_saved(name, load_model, expected_id, tmp_path):
    model = load_model(DATA / name)
    model.save(tmp_path / "copy")
    assert model.id == load_model(tmp_path / "copy").id == expected_id
    assert read_files(tmp_path / "copy") == read_files(DATA / name)


def test_the_pump_model_isolates_and_reconstructs_a_biased_sensor():
    result = replay(Model.load(DATA / "model"), read_recording([DATA / "biased.parquet"]))
    expected = {
        "estimate": approx(0.11136, abs=1e-3),
        "sigma": approx(0.02193, rel=0.01),
        "anomaly": approx(0.1153, rel=0.01),
        "mode": "degraded",
        "vibration.value": approx(0.61644, rel=1e-3),
        "vibration.weight": approx(0.7764, rel=0.01),
        "pressure.reading": approx(5.8028),
        "pressure.value": approx(5.0633, abs=2e-3),
        "pressure.fault": "bias",
        "current.fault": "ok",
    }
    assert_fields({name: column[-1] for name, column in result.items()}, **expected)


def test_every_stored_filter_step_gives_its_output():
    result = replay(Model.load(DATA / "filtered"), read_recording([DATA / "filtered.parquet"]))
    readings = [result[f"{name}.reading"][-1] for name in ("flow", "level", "hum", "shake")]
    assert readings == approx([9.111664, 0.914052, 1.160391, 1.842307], rel=1e-5)
    assert result["estimate"][-1] == approx(9.1122, abs=1e-3)


def test_the_life_model_predicts_explains_and_reconstructs(tmp_path):
    cycles = msgpack.unpackb((DATA / "redis/steadfuse/line%2F2.b/cycles/3.0").read_bytes())
    means = np.frombuffer(cycles["means"]).reshape(33, 5).T.tolist()
    columns = {"unit": ["pump"] * 33, "cycle": cycles["numbers"]} | dict(zip(cycles["channels"], means, strict=True))
    columns["current"][-1] = ""
    row = predict_last_row("life", columns, tmp_path)
    numbers = [float(row[name]) for name in ("rul", "rul_low", "rul_high", "base", "vibration.shap", "class.erosion")]
    assert numbers == approx([58.947, 46.054, 60, 60, -0.734, 0.660], abs=0.01)
    assert row["rebuilt"] == "pressure, current"


def test_the_vibration_model_classifies_a_tone(tmp_path):
    phases = 2 * np.pi * np.arange(1024) / 8000
    chirp = np.sin(phases**2 * 5000)
    columns = {"unit": ["a"] * 1024, "sample rate": [8000] * 1024, "shake": np.sin(2000 * phases) + 0.4 * chirp}
    row = predict_last_row("vibration", columns | {"other": 1.4 * chirp}, tmp_path)
    probabilities = [float(row[f"class.{name}"]) for name in ("ball", "normal", "race")]
    assert probabilities == approx([0.9176, 0.0039, 0.0785], abs=1e-3)


@pytest.mark.parametrize("name", ["model", "filtered"])
def test_the_weights_load_for_retraining_and_explaining(name):
    arrays = adapters.load_network_weights(Model.load(DATA / name))
    expected_arrays = load_file(DATA / name / "weights.safetensors").values()
    assert sorted(array.tobytes() for array in arrays) == sorted(array.tobytes() for array in expected_arrays)


def test_the_archive_opens_for_retraining():
    segments = adapters.read_archive_segments(Model.load(DATA / "model"))
    assert [segment["is_held_out"] for segment in segments] == [False] * 9 + [True] * 2
    assert_fields(segments[0], ticks=range(17672256001, 17672257077), generation=0, is_marked=False)
    assert {name: (signal.time[0], signal.value[0]) for name, signal in segments[0]["signals"].items()} == {
        "vibration": (1767225600001000, 0.6),
        "temperature": (1767225601000000, 58.2),
        "pressure": (1767225600010000, 4.942),
        "current": (1767225600002000, 14.8),
        "load": (1767225600100000, 0.0),
    }


def test_the_first_models_scores_still_set_every_limit_of_the_gate():
    model = Model.load(DATA / RETRAINED)
    assert model.description.lineage.generation == 1
    limits = adapters.compute_gate_limits(model, current_score=1000.0, worst_sensor_index=2)
    assert limits == approx([1.1 * 4.705275, 1.25 * 0.04347294, 1.1 * 0.02051239, 1, 5, 1.15 * 22.729167 + 2])
