"""A PID in velocity form, with a set of gains for each mode.

Each tick's change is added to the last demand, so a change of gains and a restart are both bumpless.
"""

import numpy as np

from steadfuse.recording import Bools, Floats, Ints
from steadfuse_edge.asset_state import State
from steadfuse_edge.control.parameters import ControllerParameters


class Pid:
    def __init__(self, parameters: ControllerParameters) -> None:
        self.period_s = parameters.period_s
        self.output_range = parameters.config.output_range
        self.max_move = parameters.max_move
        self.derivative_decay = parameters.derivative_decay
        self.kp, self.ki, self.kd = np.array([(gains.kp, gains.ki, gains.kd) for gains in parameters.gains]).T
        # Anti-windup: demand beyond the limits decays with the integral time. The output then leaves a limit
        # exactly when the error changes sign, and noise cannot move it off the limit sooner.
        self.anti_windup_rate = self.ki * self.period_s / (self.kp + self.ki * self.period_s)

    def create_state(self, outputs: Floats) -> State:
        nans = np.full(len(outputs), np.nan)
        zeros = np.zeros(len(outputs))
        return {"output": outputs, "saturation_excess": zeros, "slope": zeros + 0, "error": nans, "measured": nans + 0}

    def step(
        self, state: State, setpoint: Floats, measured: Floats, mode: Ints, is_active: Bools, extra_move: Floats
    ) -> State:
        """Return the next `state`, with `extra_move` added to the PID's change.

        Where `is_active` is false, the output is held, and the other arrays are updated for a bumpless restart.
        """
        error = setpoint - measured
        raw_slope = np.nan_to_num(measured - state["measured"]) / self.period_s
        slope = self.derivative_decay * state["slope"] + (1 - self.derivative_decay) * raw_slope
        change = (
            self.kp[mode] * np.nan_to_num(error - state["error"])
            + self.ki[mode] * self.period_s * error
            - self.kd[mode] * (slope - state["slope"])
        )
        move = np.where(
            is_active, change + extra_move + (1 - self.anti_windup_rate[mode]) * state["saturation_excess"], 0
        )
        output = (state["output"] + move.clip(-self.max_move, self.max_move)).clip(*self.output_range)
        saturation_excess = state["output"] + move - output
        return {
            "output": output,
            "saturation_excess": saturation_excess,
            "slope": slope,
            "error": error,
            "measured": measured,
        }

    def recommend_output(self, state: State, mode: Ints) -> Floats:
        """Return the recommended manual-mode output, without the integral term, which winds up in open loop."""
        return (state["output"] + (self.kp + self.ki * self.period_s)[mode] * state["error"]).clip(*self.output_range)
