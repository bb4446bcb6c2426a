"""Remaining life and its interval on a fleet without labels, on the training engines of NASA's C-MAPSS fleets."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.cloud.prognosis.ablations import CAP_CYCLES, SETTING_COLUMNS, read_engine_table
from steadfuse.files.fleets import read_fleet
from steadfuse_cloud.prognosis.train import train
from steadfuse_cloud.prognosis.validation_metrics import LifeResults
from steadfuse_edge.prognosis.predictor import Predictor

# An engine is truncated, and scored, only where its remaining life is in this range.
MIN_REMAINING_CYCLES = 6
MAX_REMAINING_CYCLES = 145
SCORING_INTERVAL_CYCLES = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("labelled", metavar="FD00x")
    parser.add_argument("other", metavar="FD00y", help="training sees these engines only up to a random cycle")
    args = parser.parse_args()
    rng = np.random.default_rng(1)
    source, target = (read_engine_table(args.directory, "train", fleet) for fleet in (args.labelled, args.other))
    truncated = pd.concat(
        rows[: -rng.integers(MIN_REMAINING_CYCLES, min(MAX_REMAINING_CYCLES, len(rows) - 30))]
        for _, rows in target.groupby("unit")
    )
    model, _ = train(read_fleet(source), settings=SETTING_COLUMNS, cap=CAP_CYCLES, adapt=read_fleet(truncated))
    interval = model.description.interval
    unwidened_description = model.description.model_copy(
        update={"interval": interval.model_copy(update={"width_factor": 1})}
    )
    predictors = [Predictor(model), Predictor(replace(model, description=unwidened_description))]
    predictor_results = [[], []]
    for unit, history in enumerate(read_fleet(target).values()):
        rows, windows, _ = model.window_builder.build_windows(history)
        remaining_cycles = history.cycles[-1] - history.cycles[rows]
        indexes = np.flatnonzero(
            (remaining_cycles >= MIN_REMAINING_CYCLES)
            & (remaining_cycles <= MAX_REMAINING_CYCLES)
            & (remaining_cycles % SCORING_INTERVAL_CYCLES == unit % SCORING_INTERVAL_CYCLES)
        )
        for predictor, results in zip(predictors, predictor_results, strict=True):
            trajectory = predictor.predict_windows(rows[indexes], windows.select_windows(indexes))
            results.append(
                [np.full(len(indexes), unit), remaining_cycles[indexes].clip(max=CAP_CYCLES), *trajectory[1:4]]
            )
    widened, unwidened = (LifeResults(*np.hstack(results)) for results in predictor_results)
    print("| fleets | RMSE | stretch | inside the interval | its width | inside, without the stretch |")
    print(
        f"| {args.labelled} to {args.other} | {widened.rmse:.1f} | {interval.width_factor:.2f} "
        f"| {widened.coverage:.0%} | {widened.mean_interval_width:.0f} | {unwidened.coverage:.0%} |"
    )


if __name__ == "__main__":
    main()
