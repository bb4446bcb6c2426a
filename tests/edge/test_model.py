import json
from dataclasses import replace

import pytest

from steadfuse.config.sensors import SensorConfig
from steadfuse.errors import SteadfuseError
from steadfuse_edge import Model


@pytest.fixture
def directory(pump_model, tmp_path):
    pump_model.save(tmp_path / "model")
    return tmp_path / "model"


def test_load_returns_saved_model(pump_model, directory):
    loaded = Model.load(directory)
    assert (loaded.description, loaded.graph, loaded.id) == (pump_model.description, pump_model.graph, pump_model.id)
    assert (loaded.tables.coefficients == pump_model.tables.coefficients).all()


@pytest.mark.parametrize("name", ["model.json", "model.onnx", "tables.safetensors", "weights.safetensors"])
def test_load_names_truncated_or_missing_file(directory, name):
    (directory / name).write_bytes((directory / name).read_bytes()[:200])
    with pytest.raises(SteadfuseError, match=name):
        Model.load(directory)
    (directory / name).unlink()
    with pytest.raises(SteadfuseError, match=f"not a complete model.*{name}"):
        Model.load(directory)


def test_load_accepts_missing_archive_but_rejects_damaged_one(pump_model, directory):
    loaded = Model.load(directory)
    archive = directory / "archive.parquet"
    assert loaded.read_archive() == archive.read_bytes()
    archive.write_bytes(archive.read_bytes()[:-1])
    for read_archive in (loaded.read_archive, lambda: Model.load(directory)):
        with pytest.raises(SteadfuseError, match=r"archive\.parquet does not match its checksum"):
            read_archive()
    archive.unlink()
    assert Model.load(directory).id == pump_model.id
    with pytest.raises(SteadfuseError, match=r"has no archive\.parquet"):
        Model.load(directory).read_archive()


def replace_description(model, **changes):
    return replace(model, description=model.description.model_copy(update=changes))


def test_id_depends_on_every_part_but_not_on_config(pump_model):
    model = pump_model
    others = [
        replace(model, tables=replace(model.tables, sigma=2 * model.tables.sigma)),
        replace(model, mixture=replace(model.mixture, zero_levels=model.tables.tolerance)),
        replace(model, graph=model.graph + b" "),
        replace(model, weights=model.weights + b" "),
        replace_description(
            model, calibration=model.description.calibration.model_copy(update={"extended_on_delay_ticks": 1})
        ),
        replace_description(model, archive_checksum="another"),
    ]
    assert len({model.id, *(other.id for other in others)}) == 1 + len(others)
    assert model.apply_sensor_configs({"pressure": SensorConfig(silence=9)}).id == model.id


def test_load_rejects_file_of_another_model(pump_model, directory, tmp_path):
    replace(pump_model, tables=replace(pump_model.tables, sigma=2 * pump_model.tables.sigma)).save(tmp_path / "other")
    (tmp_path / "other/tables.safetensors").replace(directory / "tables.safetensors")
    with pytest.raises(SteadfuseError, match=r"tables\.safetensors does not match its checksum"):
        Model.load(directory)


def test_check_compatibility_rejects_different_frames_or_target(pump_model):
    first, *rest = pump_model.description.sensors
    pump_model.apply_sensor_configs({"pressure": SensorConfig(valid_range=(0, 9))}).check_compatibility(pump_model)
    for changes, expected_error in [
        ({"period_us": 7}, "their period"),
        ({"sensors": (*rest, first)}, "their sensors"),
        ({"sensors": (first.model_copy(update={"filters": ()}), *rest)}, "how they filter"),
        ({"target": None}, "what they estimate"),
    ]:
        with pytest.raises(SteadfuseError, match=f"cannot replace {pump_model.id}: they differ in {expected_error}"):
            replace_description(pump_model, **changes).check_compatibility(pump_model)


@pytest.mark.parametrize(
    ("edit", "expected_error"),
    [
        ({"format": 99, "new": 1}, "has format 99.*upgrade steadfuse"),
        ({"format": 1}, "has format 1.*train it again"),
        ({"period": 7}, "checksum"),
        ({"period": -7}, "damaged: period"),
    ],
)
def test_load_rejects_edited_description(directory, edit, expected_error):
    (directory / "model.json").write_text(json.dumps(json.loads((directory / "model.json").read_text()) | edit))
    with pytest.raises(SteadfuseError, match=expected_error):
        Model.load(directory)


def test_save_replaces_model_but_no_other_file(pump_model, directory):
    pump_model.save(directory)
    (directory / "notes.txt").write_text("mine")
    with pytest.raises(SteadfuseError, match=r"holds notes\.txt"):
        pump_model.save(directory)
    assert (directory / "notes.txt").read_text() == "mine"
    assert [path.name for path in directory.parent.iterdir()] == ["model"]
