"""Time and memory of `train` and `replay` on simulated lines of several sizes: `python -m benchmarks.cloud.scaling`"""

import sys
import tempfile
from pathlib import Path

import click

from benchmarks.features.resource_usage import measure_command
from benchmarks.support.process_line import simulate_process_line
from steadfuse.files import write_recording


def measure_steadfuse(*arguments: object) -> str:
    cost = measure_command([sys.executable, "-m", "steadfuse_services", *arguments])
    return f"{cost.wall_time_s:.1f} s, {cost.cpu_time_s:.1f} s of CPU, {cost.peak_bytes / 1e6:,.0f} MB"


@click.command()
@click.argument("sizes", type=int, nargs=-1)
@click.option("--hours", default=6.0, help="The length of each recording, at one sample a second.")
@click.option("--minutes", default=4.0, help="The time limit for training each network.")
def main(sizes: tuple[int, ...], hours: float, minutes: float) -> None:
    print("| sensors | train | replay |\n| --- | --- | --- |")
    for sensor_count in sizes or (2, 3, 12, 50):
        with tempfile.TemporaryDirectory() as temporary_directory:
            training_path, replay_path, model_directory = (
                Path(temporary_directory, name) for name in ("healthy.parquet", "later.parquet", "model")
            )
            for seed, path in enumerate((training_path, replay_path)):
                write_recording(simulate_process_line(sensor_count, round(3600 * hours), seed), path)
            training_cost = measure_steadfuse("train", training_path, "--minutes", minutes, "--out", model_directory)
            replay_cost = measure_steadfuse(
                "replay", replay_path, "--model", model_directory, "--out", Path(temporary_directory, "result.parquet")
            )
            print(f"| {sensor_count} | {training_cost} | {replay_cost} |", flush=True)


if __name__ == "__main__":
    main()
