"""Tests retraining on a small plant. The demo's network is reused, since its inputs are independent of units."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.support.process_line import simulate_process_line
from benchmarks.support.regimes import add_drift
from steadfuse.config.controller import ControllerConfig
from steadfuse.enums import Fault
from steadfuse.errors import SteadfuseError
from steadfuse.files import write_recording
from steadfuse.lineage import Round
from steadfuse.recording import Signal, get_time_range
from steadfuse.simulation.fault_injection import FaultInjection, StuckFault, inject_faults
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.fitting.training_data import prepare_training_data
from steadfuse_cloud.retrain import Recent, retrain
from steadfuse_cloud.retraining.archive import attach_archive, read_archive_segments, sample_initial_archive
from steadfuse_cloud.retraining.concatenation import SegmentConcatenation
from steadfuse_cloud.retraining.drift import estimate_drifts
from steadfuse_cloud.retraining.false_flag_review import find_false_flags
from steadfuse_cloud.retraining.gate import compute_reconstruction_errors
from steadfuse_cloud.retraining.recent import split_into_segments
from steadfuse_cloud.retraining.screening import screen_segments
from steadfuse_cloud.retraining.segments import count_ticks
from steadfuse_cloud.training.control_loss import ControlLoss
from steadfuse_cloud.training.trainer import HYPERPARAMETER_PRESETS
from steadfuse_edge import Model, replay
from steadfuse_services.cli import main
from tests.support.historian import compress_deadband

pytestmark = pytest.mark.slow

DURATION_S = 3000
HEAVY_LOAD = (1.5, 2.5)


@pytest.fixture(scope="module", autouse=True)
def short_validation():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(HYPERPARAMETER_PRESETS, "default", HYPERPARAMETER_PRESETS["default"]._replace(stream_count=4))
        patch.setattr("steadfuse_cloud.retraining.candidates.SHORT_CALIBRATION_TICKS", 1)
        patch.setattr("steadfuse_cloud.retraining.gate.TRIALS_PER_KIND", 2)
        patch.setattr("steadfuse_cloud.retraining.gate.MISS_TOLERANCE", (1, 13))  # This allows one missed trial.
        yield


@pytest.fixture(scope="module")
def base_model(pump_model):
    return build_line_model(pump_model)


def build_line_model(pump_model, estimate=None):
    data = prepare_training_data(simulate_process_line(4, 2 * DURATION_S, seed=0), None, None, estimate, {})
    # The network has not seen a slow sensor follow a fast step, and would flag a gain, an impulse or noise.
    calibration = pump_model.description.calibration.model_copy(update={"thresholds": (5, 12, 2.5, 30, 30)})
    changes = {"sensors": data.sensors, "target": data.target, "period_us": data.period_us, "calibration": calibration}
    model = replace(pump_model, description=pump_model.description.model_copy(update=changes))
    return attach_archive(replace(model, tables=data.tables, mixture=data.mixture), sample_initial_archive(data))


def refit_model(model, recording, is_new_normal=False, **options):
    return retrain(
        model, [Recent(recording, [get_time_range(recording)] if is_new_normal else [])], minutes=0, **options
    )


def compute_flagged_fraction(model, recording, name):
    return (replay(model, recording)[f"{name}.fault_code"][300:] > 0).mean()


def compute_errors(model, recording):
    return compute_reconstruction_errors(
        model, SegmentConcatenation(split_into_segments(Recent(recording), model), model)
    )


def add_offset(recording, size):
    return add_drift(recording, "s1", size, size)


def get_level_sigma(model):
    return model.tables.scale[1, 0]


@pytest.fixture(scope="module")
def test_recording():
    return simulate_process_line(4, 1000, seed=9)


def test_retrain_learns_new_normal_and_keeps_old_regime(base_model, test_recording):
    heavy = simulate_process_line(4, DURATION_S, seed=1, load_range=HEAVY_LOAD)
    model, report = refit_model(base_model, heavy, is_new_normal=True)
    assert not report.refusal
    later = simulate_process_line(4, 1000, seed=2, load_range=HEAVY_LOAD)
    assert compute_errors(model, later).mean() < compute_errors(base_model, later).mean() / 2
    assert compute_errors(model, test_recording).mean() < 1.1 * compute_errors(base_model, test_recording).mean()
    assert replay(base_model, later)["anomaly"].min() >= 1 > replay(model, later)["anomaly"][100:].max()
    model.check_compatibility(base_model)
    assert count_ticks(read_archive_segments(model)) > count_ticks(read_archive_segments(base_model))

    # Retraining on the old regime alone does not forget the new one.
    third_model, report = refit_model(model, simulate_process_line(4, DURATION_S, seed=3))
    assert {check.data for check in report.checks} == {"recent", "earlier", "original"}
    assert compute_errors(third_model, later).mean() < 1.1 * compute_errors(model, later).mean()
    assert third_model.description.lineage.ancestors == (base_model.id, model.id)


def test_fine_tuning_keeps_int8_and_uses_control_loss(pump_model, test_recording, monkeypatch):
    """The gate is patched to pass, since the result of so short a calibration is random."""
    monkeypatch.setattr("steadfuse_cloud.retrain.has_false_flags", lambda checks: True)
    monkeypatch.setattr("steadfuse_cloud.retrain.format_rejection_reason", lambda checks: None)
    monkeypatch.setattr("steadfuse_cloud.retraining.candidates.TUNING_TOKEN_COUNT", 6000)
    monkeypatch.setattr("steadfuse_cloud.retraining.candidates.CALIBRATION_TICKS", 1)
    costs = []
    compute_cost = ControlLoss.__call__
    monkeypatch.setattr(ControlLoss, "__call__", lambda *arguments: costs.append(compute_cost(*arguments)) or costs[-1])
    old_model = build_line_model(pump_model, estimate="s1")
    old_model = replace(old_model, description=old_model.description.model_copy(update={"precision": "int8"}))
    loop_config = {"setpoint": 30, "setpoint_range": [0, 100], "output_range": [0, 1], "fallback": 0}
    controller = ControllerConfig.model_validate(loop_config | {"gains": {"nominal": {"kp": 0.01, "ki": 0.002}}})

    model, report = retrain(
        old_model, [Recent(simulate_process_line(4, 1500, seed=1))], controller=controller, minutes=10
    )
    assert report.tuned and model.weights != old_model.weights and costs[0].requires_grad and costs[0].sum() > 0
    assert model.description.precision == "int8" and b"MatMulNBits" in model.graph
    assert np.nanmedian(
        np.abs(replay(model, test_recording)["estimate"] - test_recording["s1"].value)
    ) < 0.1 * get_level_sigma(old_model)


def test_retrain_rejects_undeclared_process_anomaly(base_model):
    model, report = refit_model(base_model, simulate_process_line(4, DURATION_S, seed=1, load_range=HEAVY_LOAD))
    assert model is None
    assert "fit to learn from, since the plant was upset for" in report.refusal


@pytest.mark.parametrize("is_new_normal", [False, True])
def test_retrain_does_not_learn_sensor_bias(base_model, test_recording, is_new_normal):
    recent = simulate_process_line(4, DURATION_S, seed=1)
    size = 0.5 * get_level_sigma(base_model)
    time, value, _ = recent["s1"]
    recent["s1"] = Signal(time, value + size * (np.arange(DURATION_S) > 0.55 * DURATION_S))
    model, report = refit_model(base_model, recent, is_new_normal)
    assert [entry.sensor for entry in (report.drifts if is_new_normal else report.omissions)][:1] == ["s1"]
    assert not report.refusal
    assert compute_flagged_fraction(model, add_offset(test_recording, size), "s1") > 0.95
    assert (compute_errors(model, test_recording) < 1.05 * compute_errors(base_model, test_recording)).all()


def test_retrain_excludes_bias_that_precedes_new_normal(base_model):
    usual = simulate_process_line(4, 1000, seed=1)
    heavy = simulate_process_line(4, DURATION_S, seed=2, load_range=HEAVY_LOAD)
    later = {name: signal._replace(time=signal.time + 1000 * SECOND_US) for name, signal in heavy.items()}
    recent = add_offset(
        {name: usual[name].concatenate(later[name]) for name in usual}, 0.5 * get_level_sigma(base_model)
    )
    model, report = retrain(base_model, [Recent(recent, [get_time_range(later)])], minutes=0)
    assert model is None
    assert report.omissions[0].sensor == "s1"
    assert report.omissions[0].seconds > DURATION_S


def test_screening_excludes_ticks_before_flag(base_model):
    concatenation = SegmentConcatenation(
        split_into_segments(Recent(simulate_process_line(4, 1000, seed=1)), base_model), base_model
    )
    fault = np.zeros((1000, 4), int)
    fault[500:600, 1] = Fault.BIAS.code
    segments, (exclusion,) = screen_segments(concatenation, fault, np.zeros(1000, bool))
    assert [(segment.ticks.start - concatenation.source_ticks[0], len(segment.ticks)) for segment in segments] == [
        (0, 400),
        (600, 400),
    ]
    assert exclusion.summary == "s1 was flagged for bias for 100 s"


@pytest.mark.parametrize(("flagged_rows", "suspects"), [(slice(0, 700), []), (slice(700, 1000), ["s1"])])
def test_suspect_sensors_omit_recovered_sensor(base_model, flagged_rows, suspects):
    concatenation = SegmentConcatenation(
        split_into_segments(Recent(simulate_process_line(4, 1000, seed=1)), base_model), base_model
    )
    fault = np.zeros((1000, 4), int)
    fault[flagged_rows, 1] = Fault.GAIN.code
    _, exclusions = screen_segments(concatenation, fault, np.zeros(1000, bool))
    assert (
        Round(parent="", start=0, end=0, seconds=1000, used_seconds=0, omissions=exclusions).suspect_sensors == suspects
    )


def simulate_season(mean_temperature, seed):
    """`s0` is the weather. It affects the others, which also measure the load and so predict it only roughly."""
    rng = np.random.default_rng(seed)
    time = np.arange(DURATION_S) * SECOND_US
    weather = mean_temperature + rng.standard_normal(DURATION_S)
    load = 2 * rng.standard_normal(DURATION_S)
    others = [load + weight * weather + 0.2 * rng.standard_normal(DURATION_S) for weight in (0.3, 0, -0.3)]
    return {f"s{index}": Signal(time, value) for index, value in enumerate([weather, *others])}


def test_false_flag_review_clears_new_season_but_not_bias(base_model):
    data = prepare_training_data(simulate_season(0, seed=0), None, None, None, {})
    model = replace(base_model, tables=data.tables)

    def compute_cleared_fraction(recording):
        concatenation = SegmentConcatenation(split_into_segments(Recent(recording), model), model)
        return find_false_flags(concatenation, np.tile([Fault.BIAS.code, 0, 0, 0], (DURATION_S, 1)), model.tables)[
            :, 0
        ].mean()

    assert compute_cleared_fraction(simulate_season(3, seed=1)) == 1
    assert compute_cleared_fraction(add_drift(simulate_season(0, seed=1), "s0", 3, 3)) == 0
    assert compute_cleared_fraction(add_drift(simulate_season(3, seed=1), "s0", 1.5, 1.5)) == 0


def test_split_into_segments_resamples_compressed_export(base_model):
    recording = simulate_process_line(4, DURATION_S, seed=1)
    compressed = compress_deadband(recording["s1"], 0.3 * get_level_sigma(base_model))
    (run,) = split_into_segments(Recent(recording | {"s1": compressed}), base_model)
    assert len(compressed.time) < DURATION_S / 2 < len(run.signals["s1"].time)


def test_retrain_excludes_stuck_sensor_in_new_normal(base_model):
    recent = simulate_process_line(4, DURATION_S, seed=1)
    time = recent["s2"].time
    recent["s2"] = inject_faults(
        "s2", recent["s2"], [FaultInjection("s2", Fault.STUCK, time[1000], time[1400], StuckFault())]
    )
    model, report = refit_model(base_model, recent, is_new_normal=True)
    assert (report.omissions[0].sensor, report.omissions[0].cause) == ("s2", "stuck")
    assert np.array_equal(model.tables.scale, base_model.tables.scale)


def test_slow_drift_is_reported_within_five_retraining_runs(base_model, test_recording):
    model = base_model
    step = 0.04 * get_level_sigma(base_model)
    drifting_sensors = set()
    assert compute_flagged_fraction(base_model, add_offset(test_recording, step), "s1") == 0
    for run_index in range(5):
        new_model, report = refit_model(
            model,
            add_drift(
                simulate_process_line(4, 2000, seed=run_index + 1), "s1", run_index * step, (run_index + 1) * step
            ),
        )
        model = new_model or model
        drifting_sensors = drifting_sensors | {drift.sensor for drift in report.drifts}
    assert model.description.lineage.generation >= 2
    assert drifting_sensors == {"s1"}
    assert compute_flagged_fraction(model, add_offset(test_recording, 5 * step), "s1") > 0.9
    assert compute_flagged_fraction(model, test_recording, "s1") == 0


def test_estimate_drifts_measures_slow_sensor_in_long_recording(base_model, monkeypatch):
    monkeypatch.setattr("steadfuse_cloud.retraining.drift.MAX_WINDOWS", 1)
    monkeypatch.setattr("steadfuse_cloud.retraining.drift.MAX_WINDOW_ROWS", 300)
    recording = add_offset(simulate_process_line(4, DURATION_S, seed=1), 0.2 * get_level_sigma(base_model))
    recording["s1"] = Signal(recording["s1"].time[3::10], recording["s1"].value[3::10])
    report = estimate_drifts(
        SegmentConcatenation(split_into_segments(Recent(recording), base_model), base_model), base_model.tables
    )
    assert {sensor: drift.latest_offset for sensor, drift in report.items()} == {1: pytest.approx(0.2, abs=0.03)}


def test_retrain_adopts_offset_of_accepted_sensor(base_model, test_recording):
    size = 2 * get_level_sigma(base_model)
    model, report = refit_model(
        base_model, add_offset(simulate_process_line(4, DURATION_S, seed=1), size), accept=["s1"]
    )
    assert [(drift.sensor, drift.accepted) for drift in report.drifts] == [("s1", True)]
    assert report.drifts[0].offset == pytest.approx(size, rel=0.03)
    assert compute_flagged_fraction(model, add_offset(test_recording, size), "s1") == 0
    assert compute_flagged_fraction(model, test_recording, "s1") > 0.95


def test_gate_rejects_worse_candidate_with_its_metrics(base_model):
    """Relations that have changed at the old loads cannot be learned together with the old relations."""
    recent = simulate_process_line(4, DURATION_S, seed=1)
    for (name, signal), gain in zip(recent.items(), (0.5, 1.5, 0.7, 1.3), strict=True):
        recent[name] = Signal(signal.time, signal.value.mean() + gain * (signal.value - signal.value.mean()))
    model, report = refit_model(base_model, recent, is_new_normal=True)
    failed_check = next(check for check in report.checks if check.data == "original" and not check.has_passed)
    assert model is None
    assert (
        "{} now, {} for the candidate, and at most {} allowed".format(*failed_check.formatted_values) in report.refusal
    )


def test_gate_limits_use_metrics_of_first_model(base_model):
    lineage = base_model.description.lineage.model_copy(
        update={"first_model_metrics": {"Error of the rebuilt readings": 0.1}}
    )
    strict_model = replace(base_model, description=base_model.description.model_copy(update={"lineage": lineage}))
    assert "at most 0.11 % allowed" in refit_model(strict_model, simulate_process_line(4, 1500, seed=1)).round.refusal


def test_archive_is_bounded_and_keeps_rare_state(base_model, monkeypatch):
    monkeypatch.setattr("steadfuse_cloud.retraining.archive.MAX_ARCHIVE_TICKS", 6000)
    recording = simulate_process_line(4, 30_000, seed=0)
    rare = simulate_process_line(4, 300, seed=1, load_range=HEAVY_LOAD)
    for name, signal in recording.items():
        signal.value[13_300:13_600] = rare[name].value
    segments = read_archive_segments(
        attach_archive(base_model, sample_initial_archive(prepare_training_data(recording, None, None, None, {})))
    )
    assert count_ticks(segments) <= 6000
    assert {segment.is_held_out for segment in segments} == {False, True}
    assert max(segment.signals["s1"].value.max() for segment in segments) == rare["s1"].value.max()


@pytest.mark.parametrize(
    ("recording", "options", "expected_message"),
    [
        (simulate_process_line(4, 500, seed=1), {}, "covers 8.33 min, and retraining needs 16.7 min"),
        (simulate_process_line(3, DURATION_S, seed=1), {}, "has no sensor 's3'"),
        (
            {
                name: Signal(signal.time, signal.value * np.nan)
                for name, signal in simulate_process_line(4, 50, seed=1).items()
            },
            {},
            "no valid reading",
        ),
        (simulate_process_line(4, DURATION_S, seed=1), {"accept": ["s9"]}, "no sensor 's9' to accept"),
    ],
)
def test_retrain_raises_on_unusable_data(base_model, recording, options, expected_message):
    with pytest.raises(SteadfuseError, match=expected_message):
        refit_model(base_model, recording, **options)


def test_rejection_reason_names_sensor_with_dropout(base_model):
    recent = simulate_process_line(4, DURATION_S, seed=1)
    recent["s3"] = recent["s3"].slice_time(0, recent["s3"].time[0] + 200 * SECOND_US)
    assert "s3 was flagged for dropout" in refit_model(base_model, recent).round.refusal


@pytest.fixture
def run_retrain(base_model, tmp_path, monkeypatch):
    """Return a function that runs `steadfuse retrain` in a directory with a model and two recordings."""
    monkeypatch.chdir(tmp_path)
    base_model.save("model")
    write_recording(simulate_process_line(4, 1500, seed=1), tmp_path / "healthy.csv")
    write_recording(simulate_process_line(4, 1500, seed=1, load_range=HEAVY_LOAD), tmp_path / "heavy.csv")
    return lambda options: CliRunner().invoke(main, ["retrain", "--model", "model", "--minutes", "0", *options.split()])


def test_retrain_command_writes_no_model_if_rejected(run_retrain, tmp_path):
    rejected = run_retrain("heavy.csv --out new --report refused.html")
    assert rejected.exit_code == 1
    assert "mark that with --normal 2026-01-05T00:00:00Z.." in rejected.stdout
    assert "No model was written" in (tmp_path / "refused.html").read_text()
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--out model", "would replace the current model"),
        ("--out new --normal yesterday", "takes FROM..TO"),
        ("--out new --normal 2026-02-01..2026-01-01", "does not end after it begins"),
        ("--out new --normal 2030-01-01..", "lies outside the recording"),
    ],
)
def test_retrain_command_rejects_invalid_options(run_retrain, options, expected_message):
    assert expected_message in run_retrain(f"healthy.csv {options}").stderr


def test_retrain_command_writes_model_that_passes(run_retrain, base_model, tmp_path):
    passed = run_retrain("healthy.csv --out new --json --report passed.html")
    assert passed.exit_code == 0, passed.output
    new_model = Model.load("new")
    assert Round.model_validate(json.loads(passed.stdout)) == new_model.description.lineage.round
    assert new_model.id in (tmp_path / "passed.html").read_text()
    assert new_model.id != base_model.id
    assert "raw samples of your data" in passed.stderr
