"""Feedforward that keeps the nominal set point response while the degraded gains are in use.

The degraded gains are lower because the estimate is less certain, but a sensor fault does not affect the set point. So
a model of the nominal loop tracks the set point, and the part of its output that the degraded gains omit is added. No
measurement enters the model, so stability is unaffected.
"""

import numpy as np

from steadfuse.recording import Bools, Floats
from steadfuse_edge.asset_state import State
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_edge.control.state_space import build_closed_loop, build_feedforward_input


class Feedforward:
    def __init__(self, parameters: ControllerParameters) -> None:
        nominal, degraded, _ = parameters.gains
        self.setpoint_gains = np.array([[gains.kp, gains.ki * parameters.period_s] for gains in (nominal, degraded)])
        if parameters.config.plant and parameters.config.feedforward:
            loop = build_closed_loop(parameters, nominal)
            self.a = loop.a
            self.b = build_feedforward_input(parameters)
            self.output_difference = loop.c[1] - build_closed_loop(parameters, degraded).c[1]
        else:
            self.a = np.zeros((0, 0))
            self.b = np.zeros(0)
            self.output_difference = np.zeros(0)
            self.setpoint_gains *= 0

    def create_state(self, setpoints: Floats) -> State:
        return {
            "model_state": np.zeros((len(setpoints), len(self.a))),
            "initial_setpoint": setpoints,
            "last_setpoint": setpoints + 0,
        }

    def step(self, state: State, setpoint: Floats, is_active: Bools) -> tuple[Floats, State]:
        """Return the term to add to this tick's move, and the next state.

        Where `is_active` is false, the loop is open, and the model is in steady state at `setpoint`.
        """
        model_state = state["model_state"] * is_active[:, None]
        initial_setpoint, last_setpoint = (
            np.where(is_active, state[name], setpoint) for name in ("initial_setpoint", "last_setpoint")
        )
        nominal_move, degraded_move = self.setpoint_gains @ [setpoint - last_setpoint, setpoint - initial_setpoint]
        next_state = {
            "model_state": model_state @ self.a.T + np.outer(nominal_move, self.b),
            "initial_setpoint": initial_setpoint,
            "last_setpoint": setpoint,
        }
        return model_state @ self.output_difference + nominal_move - degraded_move, next_state
