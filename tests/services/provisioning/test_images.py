"""The Dockerfiles' `find` commands, run on a directory instead of an image."""

import re
import shutil
import subprocess
from pathlib import Path

from steadfuse_edge import Model
from steadfuse_edge.prognosis.model import PrognosisModel
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY

ROOT = Path(__file__).parents[3]


def run_find_command(dockerfile, root_directory):
    (command,) = re.findall(r"^RUN (find .*)", dockerfile.read_text().replace("\\\n", ""), re.M)
    subprocess.run(command.replace(" /", " ./"), shell=True, check=True, cwd=root_directory)


def test_plant_image_contains_models_but_no_data(tmp_path, pump_model):
    site = shutil.copytree(DEMO_MODEL_DIRECTORY.parent, tmp_path / "site")
    for name in ("export.csv", "broker-password"):
        (site / name).touch()
    run_find_command(ROOT / "deploy/kubernetes/Dockerfile", tmp_path)
    assert {path.suffix for path in site.rglob("*") if path.is_file()} == {".toml", ".json", ".onnx", ".safetensors"}
    assert Model.load(site / "model").id == pump_model.id
    assert PrognosisModel.load(site / "life").id == PrognosisModel.load(DEMO_MODEL_DIRECTORY.with_name("life")).id


def test_edge_image_copies_project_after_archives_are_deleted(tmp_path):
    for name in ("project/lib/demo/model", "source/services/steadfuse_services/demo/model"):
        shutil.copytree(DEMO_MODEL_DIRECTORY, tmp_path / name)
    run_find_command(ROOT / "Dockerfile", tmp_path)
    assert not any(tmp_path.rglob("*.parquet"))
    (stage,) = re.findall(r" AS edge\n(.*?)\nFROM", (ROOT / "Dockerfile").read_text(), re.S)
    assert set(re.findall(r"^COPY (\S+)", stage, re.M)) == {"--from=libraries", "--from=edge-project"}
