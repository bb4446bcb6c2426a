"""The controller service: one command for each loop and tick, whether or not a status has arrived."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import ValidationError

from steadfuse import topics
from steadfuse.errors import SteadfuseError
from steadfuse.messages.alarms import OperatorAction
from steadfuse.messages.samples import Status
from steadfuse.stored_names import map_stored_names
from steadfuse.timestamps import SECOND_US
from steadfuse.topics import Message, Role
from steadfuse.validation import StrictModel
from steadfuse_edge.asset_state import put_rows, take_rows
from steadfuse_edge.control.controller_input import ControllerInputReader
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_edge.control.state_space import check_stability
from steadfuse_edge.control.supervisor import ControlSupervisor
from steadfuse_services.live.loop_publisher import COMMAND_VALID_TICKS, LoopPublisher
from steadfuse_services.live.loop_settings import OPERATOR_FIELDS, LoopSettingsManager
from steadfuse_services.live.model_metadata import apply_model_metadata
from steadfuse_services.runtime.asset_state_store import build_redis_key
from steadfuse_services.runtime.service import ConnectionOptions, Service, ServiceContext

SAVE_INTERVAL_US = SECOND_US
PUBLISHED_STATE_KEYS = ("automatic", "interlock", "mode", "basis", "setpoint", "output", "not_following")


class ControllerSnapshot(StrictModel):
    """The state of one loop in Redis. It does not depend on the model."""

    time_us: int  # when the controller last listened for operator actions
    retained_setpoint: float | None
    setpoint: float
    is_automatic: bool
    is_interlocked: bool
    output: float
    reconstructed_ticks: int
    out_of_range_ticks: int
    has_tracking_error: bool

    model_config = map_stored_names(
        time_us="time",
        is_automatic="automatic",
        is_interlocked="interlock",
        reconstructed_ticks="rebuilt_ticks",
        out_of_range_ticks="untrained_ticks",
        has_tracking_error="not_following",
    )


SUPERVISOR_FIELDS = ("output", "rebuilt_ticks", "untrained_ticks", "not_following")


class ControllerService(Service):
    role = Role.CONTROLLER

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        if (config := context.config.controller) is None:
            raise SteadfuseError("the config has no [controller]")
        if not context.clock.allows_control:
            raise SteadfuseError("a controller cannot run on `--clock data`: old samples would move a real actuator")
        self.config = config
        self.period_us = context.model.description.period_us
        self.input_reader = ControllerInputReader(context.model, config)
        parameters = ControllerParameters(config, self.period_us / SECOND_US)
        self.supervisor = ControlSupervisor(parameters)
        self.connection_options = ConnectionOptions(message_ttl_s=COMMAND_VALID_TICKS * parameters.period_s)
        if config.plant:
            check_stability(parameters)
        self.state = self.supervisor.create_state(len(context.assets))
        self.publishers = {
            asset: LoopPublisher(
                asset, row, self.period_us, context.diagnosis_timeout_us, self.input_reader.no_data_row, config.delay
            )
            for row, asset in enumerate(context.assets)
        }
        self.settings = LoopSettingsManager(context, config, self.state, self.publishers)
        self.actions = self.settings.actions
        self._next_save_us = 0

    def handle_message(self, message: Message, now_us: int) -> None:
        payload = message.payload
        if message.topic is topics.MODEL_METADATA:  # a retrained model has another trained range
            if model := apply_model_metadata(self.context, payload):
                self.input_reader = ControllerInputReader(model, self.config)
            return
        loop = self.publishers[message.names[0]]
        if isinstance(payload, Status):
            try:
                loop.update_status(self.input_reader.extract_row(payload.columns), payload.time_us, now_us)
            except (KeyError, TypeError, OverflowError) as error:
                raise ValueError(f"the payload is not a status from this model: {error}") from error
        elif isinstance(payload, OperatorAction):
            self.settings.actions.receive(message, now_us)
        else:
            self.settings.receive_setpoint(message, now_us)

    def handle_clock_step(self, step_us: int, now_us: int) -> None:
        self.settings.handle_clock_step(step_us)
        for loop in self.publishers.values():
            loop.handle_clock_step(step_us)

    def step(self, now_us: int) -> list[Message]:
        self.settings.update_synchronization(now_us)
        messages = []
        running_loops = []
        for loop in [loop for loop in self.publishers.values() if loop.get_due_time(now_us) <= now_us]:
            if hold_reason := self.settings.get_hold_reason(loop.asset):
                messages += self._hold_loop(loop, hold_reason, now_us)
            else:
                self.settings.resume_loop(loop.asset, now_us)
                running_loops.append(loop)
        messages += self._run_loops(running_loops, now_us) if running_loops else []
        return messages + self.settings.take_events()

    def _hold_loop(self, loop: LoopPublisher, reason: str, now_us: int) -> list[Message]:
        """Publish `loop` as in manual for `reason`, without a command and without changing its state."""
        text = f"{reason}, so no command is sent meanwhile"
        values = self.settings.get_state_values(loop.asset, PUBLISHED_STATE_KEYS)
        values |= {"automatic": False, "manual_reason": text}
        messages = loop.build_messages(values, self.config.fallback, now_us)
        if self.settings.is_hold_silent(now_us):
            return []
        # While the broker itself is unreachable, the event could not be delivered until the hold is over.
        if self.is_connected:
            self.settings.report_hold(loop.asset, text, now_us)
        return messages

    def _run_loops(self, due_loops: Sequence[LoopPublisher], now_us: int) -> list[Message]:
        # A status that is merely late leaves the output unchanged, except under an interlock.
        stepped_loops = [
            loop
            for loop in due_loops
            if loop.has_new_status or loop.is_status_stale(now_us) or self.state["interlock"][loop.row]
        ]
        if stepped_loops:
            rows = [loop.row for loop in stepped_loops]
            no_data_row = self.input_reader.no_data_row
            status_rows = [no_data_row if loop.is_status_stale(now_us) else loop.status_row for loop in stepped_loops]
            inputs = self.input_reader.read_rows(np.array(status_rows))
            put_rows(self.state, rows, self.supervisor.step(take_rows(self.state, rows), inputs))
        recommended_outputs = self.supervisor.recommend_output(self.state)
        messages = []
        for loop in due_loops:
            self.settings.report_hold_end(loop.asset, now_us)
            values = self.settings.get_state_values(loop.asset, PUBLISHED_STATE_KEYS)
            values["manual_reason"] = self.settings.manual_reasons[loop.asset]
            messages += loop.build_messages(values, recommended_outputs.item(loop.row), now_us)
        return messages

    def get_wake_time(self, now_us: int) -> int:
        return min(loop.get_due_time(now_us) for loop in self.publishers.values())

    def get_state_keys(self) -> Sequence[str]:
        return [build_redis_key(asset, "loop") for asset in self.publishers]

    def restore_state(self, saved_state: Mapping[str, bytes], now_us: int) -> None:
        for asset, key in zip(self.publishers, self.get_state_keys(), strict=True):
            if key not in saved_state:
                continue
            try:
                snapshot = ControllerSnapshot.model_validate_json(saved_state[key])
            except ValidationError:
                self.context.report_unreadable_state(asset, key)
                continue
            stored_values = snapshot.model_dump()  # The stored keys are also the keys of the supervisor's state.
            settings = {key: value for key, value in stored_values.items() if key in OPERATOR_FIELDS}
            self.settings.actions.import_settings(asset, settings, now_us)
            if self.settings.retained_setpoints[asset] is None:
                self.settings.retained_setpoints[asset] = snapshot.retained_setpoint
            values = {key: stored_values[key] for key in SUPERVISOR_FIELDS}
            values["output"] = np.clip(snapshot.output, *self.config.output_range)
            self.settings.restore_loop(asset, snapshot.time_us, values)

    def collect_unsaved_state(self, now_us: int, is_forced: bool) -> dict[str, bytes]:
        is_due = not 0 < self._next_save_us - now_us <= SAVE_INTERVAL_US
        if not (is_forced or is_due or self.settings.has_unsaved_changes):
            return {}
        self._next_save_us = now_us + SAVE_INTERVAL_US
        self.settings.has_unsaved_changes = False
        return {
            key: self._create_snapshot(asset).model_dump_json().encode()
            for asset, key in zip(self.publishers, self.get_state_keys(), strict=True)
        }

    def _create_snapshot(self, asset: str) -> ControllerSnapshot:
        return ControllerSnapshot(
            time_us=self.settings.get_last_listened_us(asset),
            retained_setpoint=self.settings.retained_setpoints[asset],
            **self.settings.get_state_values(asset, OPERATOR_FIELDS + SUPERVISOR_FIELDS),
        )
