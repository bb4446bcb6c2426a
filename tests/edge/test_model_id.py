"""A stored model's id does not depend on the schema of the release that reads it."""

import shutil

import pytest

from released.support import DATA
from steadfuse.config.sensors import SensorConfig
from steadfuse_edge import model as fusion_module
from steadfuse_edge.prognosis import model as prognosis_module
from steadfuse_services.storage.model_files import ModelFiles

MODELS = [
    (fusion_module, fusion_module.Model, "model", "f8131c4ab1a7"),
    (prognosis_module, prognosis_module.PrognosisModel, "life", "2595d1ab9d3f"),
]


def add_defaulted_field(module, monkeypatch):
    class_name = "ModelDescription" if module is fusion_module else "PrognosisDescription"

    class LaterDescription(getattr(module, class_name)):
        added_field: int = 7

    monkeypatch.setattr(module, class_name, LaterDescription)


@pytest.mark.parametrize(("module", "model_class", "name", "expected_id"), MODELS, ids=["fusion", "prognosis"])
def test_id_ignores_new_defaulted_field(module, model_class, name, expected_id, monkeypatch, tmp_path):
    add_defaulted_field(module, monkeypatch)
    model = model_class.load(DATA / name)
    assert (model.description.added_field, model.id) == (7, expected_id)
    model.save(tmp_path / name)
    assert model_class.load(tmp_path / name).id == expected_id


@pytest.mark.parametrize(("module", "model_class", "name", "expected_id"), MODELS, ids=["fusion", "prognosis"])
def test_id_ignores_line_endings(module, model_class, name, expected_id, tmp_path):
    (path,) = shutil.copytree(DATA / name, tmp_path / name).glob("*.json")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert model_class.load(tmp_path / name).id == expected_id


def test_configured_model_keeps_id_on_edge_of_later_release(monkeypatch, tmp_path):
    model = fusion_module.Model.load(DATA / "model").apply_sensor_configs({"pressure": SensorConfig(silence=9)})
    store = ModelFiles(tmp_path / "store")
    edge = ModelFiles(tmp_path / "edge")
    model.save(store.get_path(model.id))
    add_defaulted_field(fusion_module, monkeypatch)
    edge.install_bundle(model.id, store.pack_bundle(model.id), model.check_compatibility)
    assert fusion_module.Model.load(edge.get_path(model.id)).id == "f8131c4ab1a7"
    assert not (edge.get_path(model.id) / "archive.parquet").exists()
