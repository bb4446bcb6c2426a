"""The error that one faulty sensor adds to the remaining life, with and without channel validation.

DATA is a directory with NASA's C-MAPSS files, such as train_FD001.txt, gzipped or not.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.cloud.prognosis.ablations import CAP_CYCLES, SENSOR_COLUMNS, SETTING_COLUMNS, read_engine_table
from steadfuse.cycle_history import CycleHistory
from steadfuse_cloud.prognosis.train import train
from steadfuse_cloud.prognosis.trainer import select_hyperparameters
from steadfuse_edge.prognosis.model import PrognosisModel
from steadfuse_edge.prognosis.predictor import Predictor

INFORMATIVE_SENSORS = [f"s{n}" for n in (2, 3, 4, 7, 8, 9, 11, 12, 13, 14, 15, 17, 20, 21)]
ONSET_RANGE = 0.3, 0.8  # fractions of the history
DRIFT_RANGE = 1, 4  # at the last cycle, in the sensor's standard deviations within an operating condition
HELD_OUT_STRIDE = 4  # one training engine in this many is held out
TRUNCATION_COUNT = 4  # the number of cycles at which each held-out engine is truncated


def build_history(rows: pd.DataFrame) -> CycleHistory:
    return CycleHistory(
        rows["cycle"].to_numpy(float), {name: rows[name].to_numpy(float) for name in SETTING_COLUMNS + SENSOR_COLUMNS}
    )


def inject_fault(
    history: CycleHistory, sensor: str, fault: str, sigma: float, rng: np.random.Generator
) -> CycleHistory:
    values = history.readings[sensor].copy()
    onset = int(len(values) * rng.uniform(*ONSET_RANGE))
    if fault == "stuck":
        values[onset:] = values[onset]
    else:
        values[onset:] += np.linspace(0, rng.choice([-1, 1]) * rng.uniform(*DRIFT_RANGE) * sigma, len(values) - onset)
    return history._replace(readings={**history.readings, sensor: values})


def predict_last_life(predictor: Predictor, history: CycleHistory) -> tuple[float, set[str]]:
    """Return the remaining life at the last cycle of `history`, and the channels that are reconstructed there."""
    rows, window, is_reconstructed = predictor.model.window_builder.build_windows(history, is_last_only=True)
    reconstructed_channels = set(np.compress(is_reconstructed[0], predictor.model.description.channels))
    return predictor.predict_windows(rows, window).rul.item(), reconstructed_channels


def run_trials(
    model: PrognosisModel, cases: list[tuple[CycleHistory, float]], sensor_sigmas: pd.Series, seed: int
) -> pd.DataFrame:
    raw = Predictor(model.disable_validation())
    validated = Predictor(model)
    rng = np.random.default_rng(seed)
    rows = []
    for history, life in cases:
        healthy_life, _ = predict_last_life(raw, history)
        faults = [("none", "")] + [(fault, sensor) for fault in ("drift", "stuck") for sensor in INFORMATIVE_SENSORS]
        for fault, sensor in faults:
            faulty_history = inject_fault(history, sensor, fault, sensor_sigmas[sensor], rng) if sensor else history
            validated_life, reconstructed_channels = predict_last_life(validated, faulty_history)
            row = {"fault": fault, "sensor": sensor, "true": min(life, CAP_CYCLES), "healthy": healthy_life}
            row |= {"raw": predict_last_life(raw, faulty_history)[0], "validated": validated_life}
            rows.append(
                row
                | {"isolated": sensor in reconstructed_channels, "false flag": bool(reconstructed_channels - {sensor})}
            )
    return pd.DataFrame(rows)


def summarise_trials(trials: pd.DataFrame) -> pd.Series:
    """Return the RMSEs and isolation rates of `trials`.

    "fraction" is the part of the fault's added RMSE that remains after validation. A "shift" is the RMS difference from
    the prediction on healthy, unvalidated readings.
    """

    def compute_rmse(column: str, reference_column: str) -> float:
        return np.sqrt(np.mean((trials[column] - trials[reference_column]) ** 2))

    healthy, raw, validated = (compute_rmse(column, "true") for column in ("healthy", "raw", "validated"))
    return pd.Series(
        {"healthy": healthy, "raw": raw, "validated": validated}
        | {"fraction": (validated - healthy) / (raw - healthy) if raw != healthy else np.nan}
        | {"raw shift": compute_rmse("raw", "healthy"), "validated shift": compute_rmse("validated", "healthy")}
        | {"isolated": trials["isolated"].mean(), "false flag": trials["false flag"].mean()}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("fleet", choices=["FD001", "FD002", "FD003", "FD004"])
    parser.add_argument("--test", action="store_true", help="score the test engines, not held-out training engines")
    parser.add_argument("--model", type=Path, help="the model directory; an existing model is reused")
    parser.add_argument("--steps", type=int, help="for a quicker training than the default")
    parser.add_argument("--seed", type=int, default=0, help="of the faults")
    args = parser.parse_args()
    engines = read_engine_table(args.data, "train", args.fleet)
    rng = np.random.default_rng(0)
    sensor_sigmas = engines.groupby(engines["setting1"].round().abs())[list(SENSOR_COLUMNS)].std().mean()
    if args.test:
        lives = read_engine_table(args.data, "RUL", args.fleet, ["life"])["life"]
        units = read_engine_table(args.data, "test", args.fleet).groupby("unit")
        cases = [(build_history(rows), life) for (_, rows), life in zip(units, lives, strict=True)]
    else:
        is_held_out = engines["unit"] % HELD_OUT_STRIDE == 0
        cases = []
        for _, rows in engines[is_held_out].groupby("unit"):
            cases += [
                (build_history(rows[:-life]), life)
                for life in rng.integers(6, min(150, len(rows) - 30), TRUNCATION_COUNT)
            ]
        engines = engines[~is_held_out]

    if args.model and args.model.exists():
        model = PrognosisModel.load(args.model)
    else:
        fleet = {str(unit): build_history(rows) for unit, rows in engines.groupby("unit")}
        hyperparameters = select_hyperparameters(is_vibration=False, is_adapting=False)
        model, _ = train(
            fleet,
            settings=SETTING_COLUMNS,
            cap=CAP_CYCLES,
            hyperparameters=hyperparameters._replace(step_count=args.steps or hyperparameters.step_count),
        )
        if args.model:
            model.save(args.model)
    trials = run_trials(model, cases, sensor_sigmas, args.seed)
    for keys in (["fault", "sensor"], ["fault"]):
        print(trials.groupby(keys, sort=False).apply(summarise_trials, include_groups=False).round(2).to_string(), "\n")


if __name__ == "__main__":
    main()
