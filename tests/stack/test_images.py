"""The contents of the built images."""

from tests.support.containers import IMAGE_PREFIX, run_command


def test_edge_image_contains_demo_models_but_no_training_data(demo):
    paths = run_command(
        "docker", "run", "--rm", "--entrypoint", "find", f"{IMAGE_PREFIX}-edge", "/opt", "/plant"
    ).splitlines()
    assert "/plant/model/model.onnx" in paths
    assert not [path for path in paths if path.endswith("/archive.parquet")]
