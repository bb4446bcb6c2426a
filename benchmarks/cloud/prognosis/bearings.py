"""Fault classes on the Case Western Reserve University bearing data, through the command line.

The directory holds the MATLAB files 97, 105, 108, 118, 121, 130 and 133. Each name begins with the file's number.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from scipy.io import loadmat

IDLE_CLASSES = {97: "normal", 105: "inner race", 118: "ball", 130: "outer race"}
LOADED_CLASSES = {108: "inner race", 121: "ball", 133: "outer race"}
WINDOW_SAMPLES = 1024
TRAINING_FRACTION = 0.6


def read_recordings(
    directory: Path, classes: dict[int, str], start_fraction: float = 0, end_fraction: float = 1
) -> pd.DataFrame:
    """Return each file's samples from `start_fraction` to `end_fraction` of its length, with its class and sample rate.

    The files state no rate. The normal one is sampled four times as fast as the others, which would reveal its class.
    """
    parts = []
    for number, name in classes.items():
        (path,) = [*directory.glob(f"{number}_*.mat"), *directory.glob(f"{number}.mat")]
        variables = loadmat(path)
        part = pd.DataFrame({end: variables[f"X{number:03}_{end}_time"].ravel() for end in ("DE", "FE")})
        part = part[int(start_fraction * len(part)) : int(end_fraction * len(part))]
        parts.append(part.assign(unit=number, sample_rate=48_000 if number == 97 else 12_000, **{"class": name}))
    return pd.concat(parts, ignore_index=True)


def run_prognosis_command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "steadfuse_services", "prognosis", *map(str, arguments)], check=True)


def score_model(title: str, model_directory: Path, table_path: Path) -> str:
    result_path = model_directory.with_name("result.parquet")
    run_prognosis_command("predict", table_path, "--model", model_directory, "--out", result_path, "--explain", "none")
    windows = pd.read_parquet(result_path)
    true_classes = windows["unit"].map(IDLE_CLASSES | LOADED_CLASSES)
    is_class_correct = windows["class"] == true_classes
    is_detection_correct = (windows["fault"] > 0.5) == (true_classes != "normal")
    return f"| {title} | {len(windows)} | {is_class_correct.mean():.1%} | {is_detection_correct.mean():.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    with tempfile.TemporaryDirectory() as temporary_directory:
        training_path, test_path, loaded_path, model_directory = (
            Path(temporary_directory, name) for name in ("early", "late", "loaded", "model")
        )
        read_recordings(directory, IDLE_CLASSES, end_fraction=TRAINING_FRACTION).to_parquet(training_path)
        read_recordings(directory, IDLE_CLASSES, start_fraction=TRAINING_FRACTION).drop(columns="class").to_parquet(
            test_path
        )
        read_recordings(directory, LOADED_CLASSES).drop(columns="class").to_parquet(loaded_path)
        run_prognosis_command("train", training_path, "--window", WINDOW_SAMPLES, "--out", model_directory)
        rows = [
            score_model("0 hp, the later 40 % of each file", model_directory, test_path),
            score_model("3 hp", model_directory, loaded_path),
        ]
        run_prognosis_command(
            "train", training_path, "--window", WINDOW_SAMPLES, "--adapt", loaded_path, "--out", model_directory
        )
        rows.append(score_model("3 hp with --adapt", model_directory, loaded_path))
    print("| tested on | windows | classed right | detected right |", "| --- | --- | --- | --- |", *rows, sep="\n")


if __name__ == "__main__":
    main()
