"""The import paths and calls that the released docs show."""

import inspect
import pkgutil

import msgpack
import numpy as np
import pandas as pd
import pytest

from released import adapters
from released.support import DATA

TRAIN_OPTIONS = "period reference estimate sensors controller preset precision minutes seed"
PROGNOSIS_OPTIONS = "settings cap horizon window healthy adapt minutes seed"


@pytest.mark.parametrize(
    ("path", "positional_names", "option_names"),
    [
        ("steadfuse.files:left_out", "recording", ""),
        ("steadfuse.files:ReadOptions", "", "timezone"),
        ("steadfuse.recording:Signal", "time value", ""),
        ("steadfuse_cloud.train:train", "recording", TRAIN_OPTIONS),
        ("steadfuse_cloud.retrain:retrain", "model recent", "accept controller minutes seed"),
        ("steadfuse_cloud.retrain:Recent", "recording", "normal"),
        ("steadfuse_cloud.evaluation.evaluate:evaluate", "model recording", ""),
        ("steadfuse_cloud.prognosis.train:train", "fleet", PROGNOSIS_OPTIONS),
        ("steadfuse_edge:Model.load", "folder", ""),
        ("steadfuse_edge:Model.save", "self folder", ""),
        ("steadfuse_edge:replay", "model recording", ""),
        ("steadfuse_edge:Stream", "model", ""),
    ],
)
def test_a_documented_call_takes_its_arguments_by_position_and_by_name(path, positional_names, option_names):
    signature = inspect.signature(pkgutil.resolve_name(path))
    names = positional_names.split()
    assert list(signature.bind(*names).arguments) == names
    signature.bind(**dict.fromkeys(names + option_names.split()))


def test_the_round_keeps_the_fields_that_retrain_prints():
    from steadfuse.lineage import Round

    expected = "parent start end seconds used_seconds omissions drifts acquitted checks tuned refusal"
    assert {*expected.split()} <= Round.model_fields.keys()


def test_a_mistake_raises_the_documented_error(tmp_path):
    from steadfuse.errors import SteadfuseError
    from steadfuse_edge import Model

    with pytest.raises(SteadfuseError):
        Model.load(str(tmp_path))


def test_a_stream_gives_the_rows_of_a_replay_and_both_can_be_written(tmp_path):
    from steadfuse.files import ReadOptions, left_out, read_recording, write_recording, write_table
    from steadfuse.recording import Signal
    from steadfuse_edge import Model, Stream, replay

    recording = read_recording([str(DATA / "filtered.parquet")], ReadOptions(timezone="Europe/Rome"))
    assert not left_out(recording)
    model = Model.load(str(DATA / "filtered"))
    result = replay(model, recording)
    samples = {name: Signal(list(signal.time), list(signal.value)) for name, signal in recording.items()}
    rows = Stream(model).step(samples, until=int(result["time"][-1].astype(np.int64)))
    assert rows["mode"].tolist() == result["mode"].tolist()
    assert rows["estimate"] == pytest.approx(result["estimate"], nan_ok=True)

    write_table(result, str(tmp_path / "result.parquet"))
    assert pd.read_parquet(tmp_path / "result.parquet").shape == pd.DataFrame(result).shape
    write_recording(recording, str(tmp_path / "copy.parquet"))
    assert list(pd.read_parquet(tmp_path / "copy.parquet")) == ["time", "sensor", "value", "unit", "valid"]


def test_a_predictor_gives_the_latest_life(tmp_path):
    from steadfuse.files.fleets import read_fleet
    from steadfuse_edge.prognosis.predictor import Predictor

    cycles = msgpack.unpackb((DATA / "redis/steadfuse/line%2F2.b/cycles/3.0").read_bytes())
    table = pd.DataFrame(np.frombuffer(cycles["means"]).reshape(33, 5), columns=cycles["channels"])
    table.assign(unit="pump7", cycle=cycles["numbers"]).to_csv(tmp_path / "now.csv", index=False)
    model = adapters.load_prognosis_model(DATA / "life")
    outlook = Predictor(model).latest(read_fleet(str(tmp_path / "now.csv"))["pump7"])
    assert (outlook.rul, outlook.rul_low, outlook.rul_high) == pytest.approx((58.889, 45.962, 60), abs=0.01)
    assert outlook.leading() == ["current", "vibration", "temperature"]


def test_a_report_is_written_as_the_docstring_of_pages_shows(tmp_path):
    from steadfuse_services.pages import Check, Level, Line, chart, checks, figures, section, table, write_report

    line = Line("nominal", np.array([1.0, 10.0]), np.array([3.0, -3.0]))
    write_report(
        tmp_path / "report.html",
        "Stability of the loop",
        "plant.toml",
        checks(Check("Gain margin over 6 dB", passed=True, found="14 dB")),
        figures({"Settling time": "1.4 s"}),
        section(
            "Margins",
            table(["mode", "phase margin"], [["nominal", "62°"]]),
            chart("Open loop", line, Level("0 dB", 0), x="Hz", y="dB", log_x=True),
        ),
    )
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("14 dB", "1.4 s", "62°", "Open loop"))
