"""The terminal summary of `replay`."""

from collections.abc import Iterator

import numpy as np

from steadfuse.enums import FAULTS
from steadfuse.recording import Recording
from steadfuse_edge.model import ModelDescription
from steadfuse_edge.monitor.fault_episodes import get_fault_codes
from steadfuse_edge.result_columns import ResultColumns


def summarise_replay(result: ResultColumns, description: ModelDescription, recording: Recording) -> Iterator[str]:
    tick_count = len(result["time"])
    yield f"{tick_count:,} ticks; a process upset was detected in {np.mean(result['anomaly'] >= 1):.1%} of them."
    for sensor_index, name in enumerate(description.sensor_names):
        fault_codes = get_fault_codes(result, description, sensor_index)
        if name not in recording:
            yield f"{name} is not in the file, so it counts as a dropout."
        elif fault_codes.any():
            tick_counts = np.bincount(fault_codes)
            counts_text = ", ".join(
                f"{FAULTS[code]} {tick_counts[code]:,}" for code in np.flatnonzero(tick_counts) if code
            )
            first_time_text = np.datetime_as_string(result["time"][(fault_codes > 0).argmax()], "s", timezone="UTC")
            yield f"{name} was flagged, first at {first_time_text}. Ticks: {counts_text}."
