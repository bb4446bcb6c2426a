"""Detect a plant that does not track its set point."""

import numpy as np

from steadfuse.recording import Bools, Floats
from steadfuse_edge.asset_state import State
from steadfuse_edge.control.parameters import ControllerParameters

MIN_PROGRESS_FRACTION = 0.3  # of the error, which the plant must remove within `follow_time`


class TrackingMonitor:
    """Count the ticks without progress at which the error is out of tolerance or the output is saturated."""

    def __init__(self, parameters: ControllerParameters) -> None:
        self.tolerance = parameters.tolerance
        self.timeout_ticks = parameters.tracking_timeout_ticks
        self.output_range = parameters.config.output_range

    def create_state(self, asset_count: int) -> State:
        counters = {name: np.zeros(asset_count, np.int64) for name in ("stalled_ticks", "tracking_ticks")}
        return counters | {"stall_start_value": np.zeros(asset_count), "not_following": np.zeros(asset_count, bool)}

    def step(self, state: State, measured: Floats, error: Floats, output: Floats, is_active: Bools) -> State:
        is_out_of_tolerance = is_active & ((np.abs(error) > self.tolerance) | np.isin(output, self.output_range))
        progress = (measured - state["stall_start_value"]) * np.sign(error)
        has_progressed = progress > np.maximum(self.tolerance, MIN_PROGRESS_FRACTION * np.abs(error))
        stalled_ticks = is_out_of_tolerance * np.where(has_progressed, 1, state["stalled_ticks"] + 1)
        tracking_ticks = (is_active & (~is_out_of_tolerance | has_progressed)) * (state["tracking_ticks"] + 1)
        is_latched = state["not_following"] & (tracking_ticks < self.timeout_ticks)
        return {
            "stalled_ticks": stalled_ticks,
            "tracking_ticks": tracking_ticks,
            "stall_start_value": np.where(stalled_ticks == 1, measured, state["stall_start_value"]),
            "not_following": is_latched | (stalled_ticks > self.timeout_ticks),
        }
