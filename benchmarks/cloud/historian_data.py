"""Trains on downsampled history, and evaluates the live stream.

python -m benchmarks.cloud.historian_data [MINUTES] [HISTORY]…
"""

import sys

import numpy as np

from steadfuse.recording import Recording
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.train import train
from steadfuse_edge import Model, replay
from tests.support import historian

FAULT_DURATION_S = 900
FAULT_STARTS_S = (2000, 4500, 7000)


def compute_flags(model: Model, recording: Recording) -> np.ndarray:
    result = replay(model, recording)
    return np.array([result[f"{name}.fault_code"] > 0 for name in historian.SENSORS])


def describe_detections(model: Model, live: Recording, kind: str) -> str:
    """Count the detections of a bias of half the amplitude, or of a stuck value, on each sensor at three times."""
    detections = []
    for sensor_index, (name, (time, value, _)) in enumerate(live.items()):
        for start in FAULT_STARTS_S:
            faulty_value = value.copy()
            fault_rows = slice(start, start + FAULT_DURATION_S)
            faulty_value[fault_rows] = (
                value[start] if kind == "stuck" else value[fault_rows] + historian.SENSORS[name][1] / 2
            )
            flags = compute_flags(model, live | {name: live[name]._replace(value=faulty_value)})[sensor_index]
            first, last = ((time[[start, fault_rows.stop]] - time[0]) // model.description.period_us).tolist()
            detections.append(flags[first + 1 : last].any() and not flags[first - 1])
    return f"{sum(detections)} of {len(detections)}"


def main(minutes: float, histories: list[str]) -> None:
    print("| History | Period | Falsely flagged | The same, live on change | Biases found | Freezes found |")
    print("| --- | --- | --- | --- | --- | --- |")
    for history in histories or historian.COMPRESSION_CASES:
        live_transform, storage_transform = historian.COMPRESSION_CASES[history]
        export = historian.transform_recording(
            storage_transform, historian.transform_recording(live_transform, historian.simulate_plant(40_000, seed=0))
        )
        model = train(export, minutes=minutes).model
        live = historian.transform_recording(live_transform, historian.simulate_plant(10_000, seed=1))
        on_change = historian.transform_recording(historian.compress_deadband, live)
        cells = [
            f"{model.description.period_us / SECOND_US:g} s",
            f"{compute_flags(model, live).mean():.1%}",
            f"{compute_flags(model, on_change).mean():.1%}" if storage_transform is historian.compress_deadband else "",
            *(describe_detections(model, live, kind) for kind in ("bias", "stuck")),
        ]
        print(f"| {history} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 1.0, sys.argv[2:])
