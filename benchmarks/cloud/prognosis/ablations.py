"""Ablations of the prognosis network, on NASA's C-MAPSS engines.

The directory holds train_FD001.txt, test_FD001.txt and RUL_FD001.txt, gzipped or not, and the same for other fleets.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from steadfuse.files.fleets import read_fleet
from steadfuse_cloud.prognosis.batch_generator import AugmentationSettings
from steadfuse_cloud.prognosis.train import train_ensemble
from steadfuse_cloud.prognosis.trainer import PrognosisHyperparameters
from steadfuse_cloud.prognosis.training_data import prepare_life_data
from steadfuse_edge.prognosis.cycle_windows import Windows
from steadfuse_edge.prognosis.model import PrognosisArchitecture

CAP_CYCLES = 125
SETTING_COLUMNS = ("setting1", "setting2", "setting3")
SENSOR_COLUMNS = tuple(f"s{number}" for number in range(1, 22))
COLUMNS = ["unit", "cycle", *SETTING_COLUMNS, *SENSOR_COLUMNS]
VARIANTS = {
    "The whole network": {},
    "No attention across channels": {"architecture": PrognosisArchitecture(has_channel_attention=False)},
    "No CNN": {"architecture": PrognosisArchitecture(has_cnn=False)},
    "No BiLSTM": {"architecture": PrognosisArchitecture(has_bilstm=False)},
    "No self-attention": {"architecture": PrognosisArchitecture(has_self_attention=False)},
    "No varied windows": {
        "augmentation": AugmentationSettings(log_speed_sigma=0, late_start_fraction=0, baseline_noise=0, noise_scale=0)
    },
    "Symmetric loss": {"overestimate_weight": 1},
    "An overestimate weighs 4": {"overestimate_weight": 4},
}


def read_engine_table(directory: Path, split: str, fleet: str, names: list[str] = COLUMNS) -> pd.DataFrame:
    return pd.read_csv(next(directory.glob(f"{split}_{fleet}.txt*")), sep=r"\s+", names=names)


def format_error_cells(errors: np.ndarray) -> str:
    return f"{np.sqrt(np.mean(errors**2)):.2f} | {np.mean(errors > 0):.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--fleet", default="FD001")
    parser.add_argument("--members", type=int, default=3)
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()
    training_fleet, test_fleet = (
        read_fleet(read_engine_table(args.directory, split, args.fleet)) for split in ("train", "test")
    )
    true_lives = read_engine_table(args.directory, "RUL", args.fleet, ["rul"])["rul"].clip(upper=CAP_CYCLES).to_numpy()
    print("| variant | held-out RMSE | overestimates | test RMSE | overestimates |\n|" + " --- |" * 5)
    for name, overrides in VARIANTS.items():
        hyperparameters = PrognosisHyperparameters(member_count=args.members, step_count=args.steps, **overrides)
        rng = np.random.default_rng(0)
        data = prepare_life_data(
            training_fleet,
            {},
            SETTING_COLUMNS,
            CAP_CYCLES,
            None,
            hyperparameters.member_count,
            hyperparameters.augmentation,
            rng,
        )
        ensemble, cross_validation = train_ensemble(data, hyperparameters, np.inf, rng, lambda fraction: None)
        held_out_errors = (
            CAP_CYCLES
            * (cross_validation.heads.life[:, 0].clip(max=1) - cross_validation.targets.life)[
                cross_validation.targets.life < 1
            ]
        )
        last_windows = (
            data.window_builder.build_windows(history, is_last_only=True)[1] for history in test_fleet.values()
        )
        heads = ensemble.predict_heads(Windows(*map(np.concatenate, zip(*last_windows, strict=True))))
        lives = CAP_CYCLES * heads.life[:, 0].clip(max=1)
        print(
            f"| {name} | {format_error_cells(held_out_errors)} | {format_error_cells(lives - true_lives)} |", flush=True
        )


if __name__ == "__main__":
    main()
