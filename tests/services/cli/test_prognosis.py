"""`prognosis train` and `prognosis predict`, their reports, and the SHAP values of a trained model."""

import itertools
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from steadfuse.errors import SteadfuseError
from steadfuse_edge.prognosis.fleet_prediction import collect_warnings, predict_fleet
from steadfuse_edge.prognosis.model import PrognosisModel
from steadfuse_edge.prognosis.predictor import Predictor
from steadfuse_services.cli import main
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from tests.support.synthetic_fleets import CHANNELS, MARKUP_NAME, simulate_bearings, simulate_machines, table_to_fleet

pytestmark = pytest.mark.slow

CAP_CYCLES = 50
UNSEEN_MACHINES = simulate_machines(12, seed=1)
WORN_MACHINES = UNSEEN_MACHINES[
    UNSEEN_MACHINES.groupby("unit").cumcount(ascending=False) >= 8
]  # each has 8 cycles left


def run_prognosis(*arguments, expected_exit_code=0):
    result = CliRunner().invoke(main, ["prognosis", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    return result.output


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    work_directory = tmp_path_factory.mktemp("prognosis")
    simulate_machines(30).to_csv(work_directory / "runs.csv", index=False)
    WORN_MACHINES.drop(columns="class").to_csv(work_directory / "current.csv", index=False, sep=";", decimal=",")
    arguments = (
        "--cap",
        CAP_CYCLES,
        "--settings",
        "load",
        "--networks",
        2,
        "--steps",
        130,
        "--report",
        work_directory / "training.html",
    )
    run_prognosis("train", work_directory / "runs.csv", *arguments, "--out", work_directory / "model")
    arguments = (
        "--model",
        work_directory / "model",
        "--out",
        work_directory / "result.csv",
        "--report",
        work_directory / "prediction.html",
    )
    run_prognosis("predict", work_directory / "current.csv", *arguments)
    return work_directory


@pytest.fixture(scope="module")
def predictor(work_directory):
    return Predictor(PrognosisModel.load(work_directory / "model"))


@pytest.fixture(scope="module")
def result(work_directory):
    return pd.read_csv(work_directory / "result.csv")


def test_predict_gives_life_and_class_of_unseen_machines(result):
    assert (result[["unit", "cycle"]].to_numpy() == WORN_MACHINES[["unit", "cycle"]].to_numpy()).all()
    true_rul = (result.groupby("unit").cumcount(ascending=False) + 8).clip(upper=CAP_CYCLES)
    assert np.sqrt(np.mean((result["rul"] - true_rul) ** 2)) < 5
    assert true_rul.between(result["rul_low"], result["rul_high"]).mean() > 0.85
    assert (result["rul_high"] - result["rul_low"]).mean() < 20
    last_rows = result.groupby("unit").tail(1)
    assert last_rows["class"].tolist() == ["leak", "friction"] * 6
    assert (last_rows["fault"] > 0.5).mean() > 0.8
    assert (result["fault"][true_rul > 30] < 0.5).all()


def test_predict_row_is_causal_and_matches_predictor(predictor, result):
    prediction = predictor.latest(table_to_fleet(WORN_MACHINES.query("unit == 1 and cycle <= 60"))["1"])
    row = result.query("unit == 1 and cycle == 60").iloc[0]
    assert prediction[1:5] == pytest.approx(row[["rul", "rul_low", "rul_high", "fault"]].tolist(), abs=1e-3)


def test_shap_values_sum_to_prediction_minus_base(result):
    last_rows = result.dropna(subset="base")
    assert len(last_rows) == 12
    np.testing.assert_allclose(
        last_rows.filter(like=".shap").sum(axis=1), last_rows["rul"] - last_rows["base"], atol=1e-3
    )
    assert last_rows["heat.shap"].mean() < -5 * last_rows["hum.shap"].abs().mean()


def test_shap_values_equal_exact_shapley_values(predictor):
    history = table_to_fleet(WORN_MACHINES)["1"]
    rows, window, *_ = predictor.model.window_builder.build_windows(history, is_last_only=True)
    reference = predictor.model.window_builder.build_reference(window)
    expected_values = np.zeros(4)
    for permutation in itertools.permutations(range(4)):
        readings = reference.copy()
        for channel in permutation:
            expected_values[channel] -= (
                predictor.predict_windows(rows, window._replace(readings=readings)).rul.item() / 24
            )
            readings[:, channel] = window.readings[:, channel]
            expected_values[channel] += (
                predictor.predict_windows(rows, window._replace(readings=readings)).rul.item() / 24
            )
    assert predictor.latest(history).shap == pytest.approx(dict(zip(CHANNELS, expected_values, strict=True)), abs=1e-3)


@pytest.mark.parametrize("is_raw", [True, False], ids=["raw", "reconstructed as stuck"])
def test_shap_value_of_constant_channel_is_zero(predictor, is_raw):
    history = table_to_fleet(WORN_MACHINES.query("unit == 1 and load == 20").assign(hum=20.1))["1"]
    prediction = (Predictor(predictor.model.disable_validation()) if is_raw else predictor).latest(history)
    assert prediction.shap["hum"] == 0
    assert prediction.base + sum(prediction.shap.values()) == pytest.approx(prediction.rul, abs=1e-3)
    assert prediction.shap["heat"] < -1
    assert predictor.model.description.constant_columns == ("volts",)


@pytest.mark.parametrize(
    "modify_table",
    [
        lambda table: table.assign(heat=table["heat"].where(table["cycle"] < 30)),
        lambda table: table[table["cycle"] % 3 != 2],
        lambda table: table.groupby("unit").tail(15),
        lambda table: table[~table.groupby("unit").cumcount(ascending=False).between(2, 35)],
    ],
    ids=["a lost sensor", "lost cycles", "first seen worn", "a long gap"],
)
def test_predictor_detects_wear_in_incomplete_history(predictor, modify_table):
    remaining_lives = [
        predictor.latest(history).rul for history in table_to_fleet(modify_table(WORN_MACHINES)).values()
    ]
    assert np.mean(remaining_lives) == pytest.approx(8, abs=8)


def test_predict_fleet_gives_nan_for_unknown_operating_condition(predictor):
    table = WORN_MACHINES.query("unit <= 2")
    result = pd.DataFrame(
        predict_fleet(predictor.model, table_to_fleet(table.assign(load=table["load"] * table["unit"] ** 3)))
    )
    assert result["rul"].isna().tolist() == (table["unit"] == 2).tolist()
    with pytest.raises(SteadfuseError, match="settings unlike any in training; for other settings"):
        predict_fleet(predictor.model, table_to_fleet(table.assign(load=500)))


@pytest.mark.parametrize(
    "readings",
    [dict.fromkeys(CHANNELS[:3], np.nan), dict.fromkeys(CHANNELS[:3], 20.5), dict.fromkeys(CHANNELS, 0.0)],
    ids=["lost", "stuck", "zeros"],
)
def test_predict_fleet_gives_nan_when_most_sensors_fail(predictor, readings):
    table = WORN_MACHINES.query("unit == 1 and load == 20").copy()
    table.loc[table.index[-20:], list(readings)] = list(readings.values())
    result = predict_fleet(predictor.model, fleet := table_to_fleet(table))
    assert np.isnan(result["rul"][-12:]).all() and not np.isnan(result["rul"][:-20]).any()
    assert "any life shown is from before it: 1." in " ".join(
        collect_warnings(predictor.model.description, fleet, result)
    )


def test_invalid_arguments_exit_with_cause_and_write_nothing(work_directory, tmp_path):
    WORN_MACHINES.drop(columns="heat").to_parquet(tmp_path / "few.parquet")
    shutil.copytree(DEMO_MODEL_DIRECTORY, tmp_path / "fusion")
    input_file = work_directory / "current.csv"
    model_directory = work_directory / "model"
    output_file = tmp_path / "out.csv"
    assert "needs heat" in run_prognosis(
        "predict", tmp_path / "few.parquet", "--model", model_directory, "--out", output_file, expected_exit_code=1
    )
    assert "overwrite" in run_prognosis(
        "predict", input_file, "--model", model_directory, "--out", input_file, expected_exit_code=1
    )
    assert "a model from `train`" in run_prognosis(
        "predict", input_file, "--model", DEMO_MODEL_DIRECTORY, "--out", output_file, expected_exit_code=1
    )
    assert "a model from `train`" in run_prognosis(
        "train", input_file, "--out", tmp_path / "fusion", expected_exit_code=1
    )
    assert not output_file.exists()


def test_predictor_imports_no_training_library(work_directory):
    code = f"""
import sys
from steadfuse_edge.prognosis import model, predictor
predictor.Predictor(model.PrognosisModel.load({str(work_directory / "model")!r}))
assert not {{"torch", "captum", "scipy", "pandas", "pyarrow"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_reports_draw_charts_and_escape_names(work_directory, page):
    for name, chart_count in (("training.html", 2), ("prediction.html", 6)):
        page.goto((work_directory / name).as_uri())
        expect(page.locator("canvas")).to_have_count(chart_count)
        expect(page.get_by_role("rowheader", name=MARKUP_NAME).first).to_be_visible()
        expect(page.locator("img")).to_have_count(0)


def test_vibration_is_classified_at_any_sample_rate(tmp_path):
    training_file, target_file, model_directory, output_file = (
        tmp_path / name for name in ("early.parquet", "late.parquet", "model", "out.parquet")
    )
    simulate_bearings({"normal": 32_000, "ball": 8000, "race": 8000}).to_parquet(training_file)
    simulate_bearings({"normal": 8000, "ball": 32_000, "race": 16_000}, seed=1).drop(columns="class").to_parquet(
        target_file
    )
    arguments = (
        "--window",
        512,
        "--networks",
        2,
        "--steps",
        25,
        "--adapt",
        target_file,
        "--report",
        tmp_path / "training.html",
    )
    assert "100.0%" in run_prognosis("train", training_file, *arguments, "--out", model_directory)
    run_prognosis(
        "predict",
        target_file,
        "--model",
        model_directory,
        "--out",
        output_file,
        "--report",
        tmp_path / "prediction.html",
    )
    result = pd.read_parquet(output_file)
    assert "rul" not in result
    assert result["class"].tolist() == result["unit"].tolist() == ["ball"] * 23 + ["normal"] * 23 + ["race"] * 23
    assert ((result["fault"] > 0.5) == (result["unit"] != "normal")).all()
    assert result["cycle"][23] == 512
    ball_row = result.iloc[22]
    assert ball_row["base"] + ball_row["shake.shap"] + ball_row["other.shap"] == pytest.approx(
        ball_row["class.ball"], abs=1e-4
    )
    assert ball_row["shake.shap"] > 0.5
