"""The prognosis service: aggregates statuses into cycles, and predicts the remaining life after each."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from steadfuse import topics
from steadfuse.errors import SteadfuseError
from steadfuse.formatting import format_count, format_list
from steadfuse.messages.alarms import Event
from steadfuse.messages.control import LoopStatus
from steadfuse.messages.prognosis import SHAP_SUFFIX, LifePrediction, LifeTrend
from steadfuse.messages.samples import Status
from steadfuse.timestamps import MAX_TIME_US, SECOND_US, to_datetime, to_microseconds
from steadfuse.topics import Message, Role
from steadfuse_edge.preprocess.tick_scheduler import NEVER_US
from steadfuse_edge.prognosis.cycle_aggregation import CycleAggregator, PartialCycle
from steadfuse_edge.prognosis.cycle_store import CycleStore, CycleStoreSnapshot, PartialCycleSnapshot
from steadfuse_edge.prognosis.model import PrognosisModel
from steadfuse_edge.prognosis.predictor import Prediction, Predictor
from steadfuse_services.runtime.actions.action_processor import ActionProcessor, ActionRequest, Settings
from steadfuse_services.runtime.asset_state_store import SAVE_INTERVAL_US, build_redis_key
from steadfuse_services.runtime.retained_commands import refuse_retained
from steadfuse_services.runtime.service import Service, ServiceContext

# The thresholds that set and clear `due`, on the probability that the remaining life is below the horizon.
DUE_PROBABILITY = 0.5
DUE_CLEAR_PROBABILITY = 0.1
OUTPUT_HOLD_TICKS = 10  # the controller's last output is used for this long after its last message
OVERHAUL_SETTING = "overhauled_us"  # the name of the service's only operator setting


class AssetLifeState:
    """The cycles and the latest prediction of one asset."""

    def __init__(self, asset: str, cycle_definition: str, cycle_store: CycleStore, partial_cycle: PartialCycle) -> None:
        self.asset = asset
        self.cycle_store = cycle_store
        self.partial_cycle = partial_cycle
        # Cycles with another definition are another history, so the keys include it.
        self.cycles_key = build_redis_key(asset, "cycles", cycle_definition)
        self.partial_cycle_key = build_redis_key(asset, "underway", cycle_definition)
        self.loop: LoopStatus | None = None
        self.retained_messages: list[Message] = []
        self.has_changed = False  # whether the cycles have changed since they were saved
        self.last_save_us = 0


class PrognosisService(Service):
    role = Role.PROGNOSIS

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        if (config := context.config.prognosis) is None or config.model is None:
            raise SteadfuseError("no life model is given: set `model` under [prognosis] in the config")
        if config.output and context.config.controller is None:
            raise SteadfuseError("prognosis.output needs a [controller]; or else make the output one of the sensors")
        model = PrognosisModel.load(config.model)
        self.aggregator = CycleAggregator(config, context.model.description)
        self.description = model.description
        self.predictor = Predictor(model)
        if (life := self.description.life_spec) is None or (interval := self.description.interval) is None:
            raise SteadfuseError(f"the model in {config.model} classes vibration windows, and predicts no life")
        if missing_columns := [name for name in self.description.columns if name not in self.aggregator.channels]:
            raise SteadfuseError(
                f"the life model in {config.model} needs {format_list(missing_columns)}, and the cycles have only "
                f"{format_list(self.aggregator.channels)}: train it on a table from `steadfuse prognosis cycles`"
            )
        self.window_spec = life
        self.coverage = interval.coverage
        self.cycle_duration_s = (
            self.aggregator.cycle_ticks and self.aggregator.cycle_ticks * self.aggregator.period_us / SECOND_US
        )
        self.units = {
            asset: AssetLifeState(
                asset, str(config.cycle), CycleStore(self.aggregator.channels, life), self.aggregator.create_state()
            )
            for asset in context.assets
        }
        # A life predicted without the history would be too long, and would replace the retained one.
        self._is_history_restored = context.config.redis.url is None or not context.clock.keeps_state
        self._units_to_publish = dict(self.units)
        self._events: list[Message] = []
        self.actions: ActionProcessor = ActionProcessor(context, self, {"overhaul"})

    def handle_message(self, message: Message, now_us: int) -> None:
        unit = self.units[message.names[0]]
        payload = message.payload
        if isinstance(payload, Status):
            self._handle_status(unit, payload)
        elif isinstance(payload, LoopStatus):
            unit.loop = payload
        else:
            self.actions.receive(
                message, now_us if self.context.clock.uses_host_time else unit.partial_cycle.last_running_us
            )

    def execute_action(self, request: ActionRequest, time_us: int) -> Collection[str]:
        refuse_retained(request.is_retained, "action")
        unit = self.units[request.asset]
        text = f"the life starts afresh, after {format_count(unit.cycle_store.cycle_count, 'cycle')}"
        self._events.append(
            topics.EVENT.create_message(Event.create_for_asset(unit.asset, time_us, "life", text, "new"), unit.asset)
        )
        self._apply_overhaul(unit, time_us)
        return (OVERHAUL_SETTING,)

    def get_settings(self, asset: str) -> Settings:
        return {OVERHAUL_SETTING: self.units[asset].cycle_store.overhaul_us}

    def apply_settings(self, asset: str, settings: Settings, time_us: int) -> None:
        """Repeat an overhaul that the cycles in Redis do not reflect."""
        unit = self.units[asset]
        overhauled_us = settings.get(OVERHAUL_SETTING)
        if isinstance(overhauled_us, int) and overhauled_us > (unit.cycle_store.overhaul_us or 0):
            self._apply_overhaul(unit, overhauled_us)

    def _handle_status(self, unit: AssetLifeState, status: Status) -> None:
        try:
            if not 0 <= (time_us := status.time_us) <= MAX_TIME_US:
                raise ValueError("the status's time is not between 1970 and 2200")
            output = math.nan
            if (
                unit.loop
                and abs(time_us - to_microseconds(unit.loop.time)) <= OUTPUT_HOLD_TICKS * self.aggregator.period_us
            ):
                output = unit.loop.output
            cycles = self.aggregator.step(unit.partial_cycle, np.array([time_us]), status.columns, output)
        except (KeyError, TypeError) as error:
            raise ValueError(f"the payload is no status of this model's sensors: {error}") from error
        for cycle in cycles:
            unit.cycle_store.add_cycle(cycle)
            self._units_to_publish[unit.asset] = unit
            unit.has_changed = True

    def _apply_overhaul(self, unit: AssetLifeState, time_us: int) -> None:
        unit.cycle_store = CycleStore(self.aggregator.channels, self.window_spec, time_us)
        unit.partial_cycle = self.aggregator.create_state()
        self._units_to_publish[unit.asset] = unit
        unit.has_changed = True

    def step(self, now_us: int) -> list[Message]:
        """Predict for one asset in each step, since a whole fleet may end its cycles at the same tick."""
        messages = []
        if self.get_wake_time(now_us) <= now_us:
            unit = self._units_to_publish.pop(next(iter(self._units_to_publish)))
            messages = self._build_prediction_messages(unit, now_us)
            unit.retained_messages = messages
        events = self._events
        self._events = []
        return messages + self.actions.take_events() + events

    def get_wake_time(self, now_us: int) -> int:
        return now_us if self._units_to_publish and self._is_history_restored else NEVER_US

    def _build_prediction_messages(self, unit: AssetLifeState, now_us: int) -> list[Message]:
        cycle_store = unit.cycle_store
        prediction = self.predictor.latest(cycle_store.to_history()) if cycle_store.cycle_count else None
        was_due = cycle_store.is_due
        cycle_store.is_due = prediction is not None and prediction.fault >= (
            DUE_CLEAR_PROBABILITY if was_due else DUE_PROBABILITY
        )
        life = LifePrediction(
            time=to_datetime(cycle_store.last_cycle_us or cycle_store.overhaul_us or now_us),
            cycle=cycle_store.cycle_count,
            overhauled=None if cycle_store.overhaul_us is None else to_datetime(cycle_store.overhaul_us),
            cap=self.window_spec.cap_cycles,
            horizon=self.window_spec.horizon_cycles,
            cycle_seconds=self.cycle_duration_s,
            coverage=self.coverage,
            due=cycle_store.is_due,
            unusable_cycles=cycle_store.cycle_count - int(prediction.cycle if prediction else 0),
            **self._get_prediction_fields(prediction) if prediction else {},
        )
        if prediction and not life.unusable_cycles:
            cycle_store.record_prediction(prediction.rul, prediction.rul_low, prediction.rul_high)
        unit.has_changed = True
        if life.due and not was_due:
            event = Event.create_for_asset(unit.asset, cycle_store.last_cycle_us, "life", life.warning_text, "due")
            self._events.append(topics.EVENT.create_message(event, unit.asset))
        trend = LifeTrend(points=cycle_store.trend)
        return [topics.LIFE_TREND.create_message(trend, unit.asset), topics.LIFE.create_message(life, unit.asset)]

    def _get_prediction_fields(self, prediction: Prediction) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "rul": prediction.rul,
            "rul_low": prediction.rul_low,
            "rul_high": prediction.rul_high,
            "fault_probability": prediction.fault,
            "leading_channels": ", ".join(prediction.leading()),
            "rebuilt_channels": ", ".join(prediction.rebuilt),
            "base": prediction.base,
        }
        if (name := prediction.fault_class) is not None:
            code = self.description.classes.index(name)
            fields |= {"fault_class": name, "fault_class_code": code, "class_probability": prediction.class_probability}
        return fields | {name + SHAP_SUFFIX: value for name, value in prediction.shap.items()}

    def get_retained_messages(self) -> list[Message]:
        return [message for unit in self.units.values() for message in unit.retained_messages]

    def get_state_keys(self) -> Sequence[str]:
        return [key for unit in self.units.values() for key in (unit.cycles_key, unit.partial_cycle_key)]

    def restore_state(self, saved_state: Mapping[str, bytes], now_us: int) -> None:
        self._is_history_restored = True
        for unit in self.units.values():
            is_untouched = not unit.partial_cycle.last_running_us and unit.cycle_store.overhaul_us is None
            for key in saved_state.keys() & {unit.cycles_key, unit.partial_cycle_key}:
                try:
                    if key == unit.cycles_key:
                        unit.cycle_store.restore_snapshot(CycleStoreSnapshot.decode(saved_state[key]))
                    elif is_untouched:
                        unit.partial_cycle = PartialCycleSnapshot.decode(saved_state[key]).to_partial_cycle(
                            self.aggregator.channels
                        )
                except ValueError:
                    self.context.report_unreadable_state(unit.asset, key)

    def collect_unsaved_state(self, now_us: int, is_forced: bool) -> dict[str, bytes]:
        state = {}
        for unit in self.units.values():
            if unit.has_changed:
                state[unit.cycles_key] = unit.cycle_store.create_snapshot().encode()
            if unit.has_changed or is_forced or abs(now_us - unit.last_save_us) > SAVE_INTERVAL_US:
                state[unit.partial_cycle_key] = PartialCycleSnapshot.from_partial_cycle(
                    unit.partial_cycle, self.aggregator.channels
                ).encode()
                unit.has_changed = False
                unit.last_save_us = now_us
        return state
