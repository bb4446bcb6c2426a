"""Recovery from the fallback output, for an integrating plant such as a tank.

The integral term of such a loop is slow, and would take very long to regain the steady-state output. So that output is
stored while the loop is open, and restored gradually. On any other plant, the integral term does this within the
plant's time scale.
"""

import numpy as np

from steadfuse.recording import Bools, Floats
from steadfuse_edge.asset_state import State
from steadfuse_edge.control.parameters import ControllerParameters

RECOVERY_SPEED_FACTOR = 3  # the recovery's rate, in multiples of the plant's
RECOVERY_TIME_SCALES = 5  # the recovery's duration, in time scales of the plant


class FallbackRecovery:
    def __init__(self, parameters: ControllerParameters) -> None:
        is_integrating = parameters.config.plant and parameters.config.plant.integrating
        self.duration_ticks = (
            parameters.to_ticks(RECOVERY_TIME_SCALES * parameters.time_scale_s) if is_integrating else 0
        )
        self.rate_per_tick = RECOVERY_SPEED_FACTOR * parameters.period_s / parameters.time_scale_s

    def create_state(self, asset_count: int) -> State:
        return {"steady_output": np.full(asset_count, np.nan), "recovery_ticks": np.zeros(asset_count, int)}

    def step(self, state: State, proportional: Floats, is_active: Bools) -> tuple[Floats | float, State]:
        """Return the term to add to this tick's move, and the next state.

        After manual mode the term is 0, so that the operator's output is kept.
        """
        if not self.duration_ticks:
            return 0, {}
        steady_output = state["output"] + state["saturation_excess"] - proportional
        is_recovering = (state["recovery_ticks"] > 0) & np.isfinite(state["steady_output"])
        stored_output = np.where(
            is_active & ~is_recovering, steady_output, np.where(state["automatic"], state["steady_output"], np.nan)
        )
        next_state = {
            "steady_output": stored_output,
            "recovery_ticks": np.where(is_active, is_recovering * (state["recovery_ticks"] - 1), self.duration_ticks),
        }
        return self.rate_per_tick * np.nan_to_num(stored_output - steady_output), next_state
