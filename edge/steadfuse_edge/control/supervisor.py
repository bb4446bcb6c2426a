"""The PID's supervisor, which selects the gains and decides when the fallback output replaces the PID's."""

import numpy as np

from steadfuse.enums import FeedbackSource, Mode
from steadfuse.recording import Bools, Floats
from steadfuse_edge.asset_state import State
from steadfuse_edge.control.controller_input import ControllerInput
from steadfuse_edge.control.fallback_recovery import FallbackRecovery
from steadfuse_edge.control.feedforward import Feedforward
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_edge.control.pid import Pid
from steadfuse_edge.control.tracking_monitor import TrackingMonitor

OUT_OF_RANGE_TICKS = 5  # consecutive, so that one outlier does not end control


class ControlSupervisor:
    """The caller sets `setpoint`, `automatic` and `interlock` in the state, and reads `output`, `mode` and `basis`."""

    def __init__(self, parameters: ControllerParameters) -> None:
        self.config = parameters.config
        self.pid = Pid(parameters)
        self.tracking_monitor = TrackingMonitor(parameters)
        self.feedforward = Feedforward(parameters)
        self.fallback_recovery = FallbackRecovery(parameters)
        self.dwell_ticks = parameters.dwell_ticks
        self.fallback_move = parameters.fallback_move
        self.max_reconstructed_ticks = parameters.to_ticks(self.config.rebuilt_limit)

    def create_state(self, asset_count: int) -> State:
        config = self.config
        # The controller saves `reconstructed_ticks` and `out_of_range_ticks` (ticks out of range) under these names.
        initial_values = {
            "setpoint": config.setpoint,
            "automatic": config.start == "automatic",
            "interlock": False,
            "mode": Mode.SAFE.code,
            "ticks_in_mode": self.dwell_ticks,
            "basis": FeedbackSource.NO_DATA.code,
            "rebuilt_ticks": 0,
            "untrained_ticks": 0,
            "uncertain_hold_ticks": 0,
        }
        state = {name: np.full(asset_count, value) for name, value in initial_values.items()}
        state |= self.feedforward.create_state(np.full(asset_count, config.setpoint))
        state |= self.fallback_recovery.create_state(asset_count)
        state |= self.pid.create_state(np.full(asset_count, config.fallback))
        return state | self.tracking_monitor.create_state(asset_count)

    def step(self, state: State, inputs: ControllerInput) -> State:
        """Return the `state` after one tick of `inputs`."""
        next_state = self._select_feedback_source(state, inputs)
        requested_mode = np.where(next_state["basis"] > FeedbackSource.REBUILT.code, Mode.SAFE.code, inputs.mode)
        mode = np.where(
            inputs.is_data_lost | (state["ticks_in_mode"] >= self.dwell_ticks), requested_mode, state["mode"]
        )
        next_state |= {"mode": mode, "ticks_in_mode": np.where(mode == state["mode"], state["ticks_in_mode"] + 1, 1)}

        is_automatic = state["automatic"]
        is_usable = next_state["basis"] <= FeedbackSource.REBUILT.code
        is_active = is_automatic & is_usable & ~state["interlock"]
        feedforward_move, feedforward_state = self.feedforward.step(state, state["setpoint"], is_active)
        measured = np.where(is_usable, inputs.estimate, np.nan)
        feedforward_move = feedforward_move * (mode == Mode.DEGRADED.code)
        last_error = np.where(np.isnan(state["error"]), state["setpoint"] - measured, state["error"])
        recovery_move, recovery_state = self.fallback_recovery.step(state, self.pid.kp[mode] * last_error, is_active)
        pid_state = self.pid.step(state, state["setpoint"], measured, mode, is_active, feedforward_move + recovery_move)
        next_state |= feedforward_state | recovery_state | pid_state
        output = next_state["output"]
        fallback = self.config.fallback
        ramped_output = np.clip(fallback, output - self.fallback_move, output + self.fallback_move)
        automatic_output = np.where(state["interlock"], fallback, np.where(is_usable, output, ramped_output))
        position = np.where(np.isfinite(inputs.actuator_position), inputs.actuator_position, output)
        manual_output = position.clip(*self.config.output_range)
        next_state["output"] = np.where(is_automatic, automatic_output, manual_output)
        tracking_state = self.tracking_monitor.step(
            state, inputs.estimate, next_state["error"], next_state["output"], is_active
        )
        return state | next_state | tracking_state

    def recommend_output(self, state: State) -> Floats:
        """Return the output in automatic mode, and the output that the operator should set in manual mode."""
        can_control = (state["basis"] <= FeedbackSource.REBUILT.code) & ~state["interlock"]
        recommended = np.where(can_control, self.pid.recommend_output(state, state["mode"]), self.config.fallback)
        return np.where(state["automatic"], state["output"], recommended)

    def _select_feedback_source(self, state: State, inputs: ControllerInput) -> State:
        """Return the feedback source (`basis`) and its counters.

        Once control on a reconstructed reading has ended, it stays ended until the sensor is healthy. Otherwise the
        fallback would bring the plant back into range, and the loop would drive it out again.
        """
        has_estimate = np.isfinite(inputs.estimate)

        def count_ticks(name: str, condition: Bools) -> Floats:
            return np.where(has_estimate, condition * (state[name] + 1), state[name])

        reconstructed_ticks = count_ticks("rebuilt_ticks", inputs.is_reconstructed)
        has_ended = state["untrained_ticks"] >= OUT_OF_RANGE_TICKS
        out_of_range_ticks = count_ticks(
            "untrained_ticks", inputs.is_reconstructed & (inputs.is_out_of_range | has_ended)
        )
        # A sigma that fluctuates about its limit must not open and close the loop at every tick.
        uncertain_hold_ticks = np.where(
            has_estimate & inputs.is_uncertain, self.dwell_ticks, np.maximum(state["uncertain_hold_ticks"] - 1, 0)
        )
        conditions = {
            FeedbackSource.NO_DATA: ~has_estimate,
            FeedbackSource.OUT_OF_RANGE: out_of_range_ticks >= OUT_OF_RANGE_TICKS,
            FeedbackSource.TIMED_OUT: reconstructed_ticks > self.max_reconstructed_ticks,
            FeedbackSource.TOO_VAGUE: uncertain_hold_ticks > 0,
            FeedbackSource.REBUILT: inputs.is_reconstructed,
        }
        source_code = np.select(
            list(conditions.values()), [source.code for source in conditions], FeedbackSource.MEASURED.code
        )
        return {
            "basis": source_code,
            "rebuilt_ticks": reconstructed_ticks,
            "untrained_ticks": out_of_range_ticks,
            "uncertain_hold_ticks": uncertain_hold_ticks,
        }
