"""The list of model files that `train` prints."""

from click.testing import CliRunner

from released.support import DATA
from steadfuse_edge import Model
from steadfuse_services.cli import main


def test_train_lists_model_files_and_warns_of_raw_data(monkeypatch, tmp_path):
    monkeypatch.setattr("steadfuse_cloud.train.train", lambda *_, **__: (Model.load(DATA / "model"), None))
    monkeypatch.setattr("steadfuse_services.cli.output.training.show_training_summary", lambda *_: None)
    result = CliRunner().invoke(main, ["train", str(DATA / "filtered.parquet"), "--out", str(tmp_path / "model")])
    assert all(path.name in result.stdout for path in (tmp_path / "model").iterdir())
    assert "in archive.parquet, 1,933,200 raw samples of your data" in result.stdout
