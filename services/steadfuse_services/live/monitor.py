"""The monitor service: turns diagnoses into statuses and alarms, and reports a dropout if a diagnosis times out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product, repeat
from typing import NamedTuple

import numpy as np

from steadfuse import topics
from steadfuse.messages.lags import REPORT_TTL_US, LagReport
from steadfuse.messages.model_rollout import ModelMetadata
from steadfuse.messages.samples import Status
from steadfuse.recording import Ints
from steadfuse.timestamps import to_tick
from steadfuse.topics import Message, Role
from steadfuse_edge.fusion.diagnosis import Diagnosis, create_dropout_diagnosis, get_packed_width, unpack_diagnosis
from steadfuse_edge.monitor.severity import SeverityEstimate, SeverityEstimator
from steadfuse_edge.preprocess.tick_scheduler import MAX_CATCH_UP_TICKS, NEVER_US, to_tick_count
from steadfuse_edge.result_columns import build_result_columns
from steadfuse_services.live.alarm_publisher import AlarmPublisher, PendingTick
from steadfuse_services.live.model_metadata import apply_model_metadata
from steadfuse_services.runtime.asset_state_store import AssetStateStore
from steadfuse_services.runtime.service import Service, ServiceContext

# The controller waits for statuses, while milliseconds do not matter to an alarm. Alarms are therefore updated once
# every asset has its status, or this long after their tick, and only a few assets in each step.
MAX_ALARM_DEFERRAL_US = 60_000
MAX_ALARM_UPDATES_PER_STEP = 16


class LagWait(NamedTuple):
    """How much longer than usual `preprocess` may hold an asset's ticks."""

    duration_us: int
    expiry_us: int


class MonitorService(Service):
    role = Role.MONITOR
    has_warmup = True

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        self.description = context.model.description
        self.period_us = self.description.period_us
        self.sensor_count = len(self.description.sensors)
        self.severity_estimator = SeverityEstimator(self.description.calibration)
        self.active_model_id = context.model.id  # the model that fusion runs
        version_state = {"version": np.full(len(context.assets), self.numeric_model_id)}
        self.state_store = AssetStateStore(
            context, "baselines", self.severity_estimator.create_state(len(context.assets)) | version_state
        )
        self.alarms = AlarmPublisher(context, self.state_store.request_save)
        self.actions = self.alarms.actions
        self.timeout_us = context.diagnosis_timeout_us
        self._next_ticks: dict[str, int] = {}
        self._lag_waits: dict[str, LagWait] = {}  # of the assets whose data is late
        self._clock_step_end_us = 0  # until then, diagnoses from before a step of the clock may be in transit
        self._timed_out_assets: set[str] = set()  # whose last status was published without a diagnosis
        self._outbox: list[Message] = []

    @property
    def numeric_model_id(self) -> int:
        """The active model's id, as it is stored in the state's arrays."""
        return int(self.active_model_id, 16)

    def handle_message(self, message: Message, now_us: int) -> None:
        if message.topic is topics.LAG:
            self._receive_lag_report(message.names[0], message.payload, now_us)
            return
        if message.topic is topics.MODEL_METADATA:
            self._switch_model(message.payload)
            return
        if message.topic is not topics.DIAGNOSES:
            if not self.context.clock.uses_host_time and message.names[0] in self._next_ticks:
                now_us = (self._next_ticks[message.names[0]] - 1) * self.period_us
            self.alarms.receive_action(message, now_us)
            return
        packed = self.state_store.decode_arrays(message.payload, get_packed_width(self.sensor_count))
        assets = message.payload.assets
        first_ticks = message.payload.first_ticks
        if now_us < self._clock_step_end_us and min(first_ticks) * self.period_us > now_us + self.period_us:
            return
        if self._timed_out_assets:
            self._end_timeouts(dict(zip(assets, first_ticks, strict=True)), now_us)
        rows_by_late_count: dict[int, list[int]] = defaultdict(list)
        for row, (asset, first_tick) in enumerate(zip(assets, first_ticks, strict=True)):
            late_count = (
                max(self._next_ticks.get(asset, first_tick) - first_tick, 0) if self.context.clock.has_timers else 0
            )
            if late_count:
                self.context.error_log.record_error(
                    "late verdict", f"a diagnosis of {asset} arrived after its tick had timed out"
                )
            if late_count < len(packed):
                rows_by_late_count[late_count].append(row)
        for late_count, rows in rows_by_late_count.items():
            diagnosis = unpack_diagnosis(packed[late_count:, rows], self.sensor_count)
            self._queue_statuses(
                [assets[row] for row in rows], [first_ticks[row] + late_count for row in rows], diagnosis, now_us
            )

    def _receive_lag_report(self, asset: str, report: LagReport, now_us: int) -> None:
        self._lag_waits[asset] = LagWait(report.wait_us, now_us + REPORT_TTL_US)
        self.alarms.set_lags(asset, report.lags_us)

    def handle_clock_step(self, step_us: int, now_us: int) -> None:
        self.state_store.handle_clock_step(step_us)
        if not self.context.clock.uses_host_time:
            return
        self.alarms.handle_clock_step(step_us, now_us)
        tick_count = to_tick_count(step_us, self.period_us)
        self._next_ticks = {asset: tick + tick_count for asset, tick in self._next_ticks.items()}
        self._lag_waits = {
            asset: LagWait(wait.duration_us, now_us + REPORT_TTL_US) for asset, wait in self._lag_waits.items()
        }
        self._clock_step_end_us = now_us + self.timeout_us

    def _switch_model(self, metadata: ModelMetadata) -> None:
        """Switch to the model in `metadata`. Alarms and modes carry over, but the weights' baselines are reset."""
        if (model := apply_model_metadata(self.context, metadata)) is None:
            return
        self.alarms.switch_model(model, metadata.version)
        self.description = model.description
        self.active_model_id = metadata.version
        self.severity_estimator = SeverityEstimator(self.description.calibration)
        state = self.state_store.state
        is_stale = self.state_store.state["version"] != self.numeric_model_id
        for name, initial_values in self.severity_estimator.create_state(int(is_stale.sum())).items():
            if name in ("baseline", "variance", "smoothed"):
                state[name][is_stale] = initial_values
        state["version"][:] = self.numeric_model_id

    def step(self, now_us: int) -> list[Message]:
        if self._get_next_deadline_us(now_us) <= now_us:
            self._handle_timeouts(now_us)
        excess_count = len(self.alarms.pending_ticks) - len(self.context.assets)  # beyond one tick of the fleet
        is_deferred = self._outbox or self._get_alarm_due_time() > now_us
        self.alarms.process_ticks(max(excess_count, 0 if is_deferred else MAX_ALARM_UPDATES_PER_STEP))
        messages = self._outbox
        self._outbox = []
        return messages + self.alarms.take_messages()

    def get_wake_time(self, now_us: int) -> int:
        return min(self._get_alarm_due_time(), self._get_next_deadline_us(now_us))

    def _get_alarm_due_time(self) -> int:
        if not self.alarms.pending_ticks:
            return NEVER_US
        time_us = self.alarms.pending_ticks[0].time_us
        has_all_statuses = (
            not self.context.clock.has_timers or min(self._next_ticks.values()) * self.period_us > time_us
        )
        return 0 if has_all_statuses else time_us + MAX_ALARM_DEFERRAL_US

    def _get_next_deadline_us(self, now_us: int) -> int:
        if not self.context.clock.has_timers:
            return NEVER_US
        ticks = self._next_ticks.values()
        # Ticks far ahead mean that the clock was set back.
        if len(ticks) < len(self.context.assets) or max(ticks) > now_us // self.period_us + MAX_CATCH_UP_TICKS:
            return now_us
        if not self._lag_waits:
            return min(ticks) * self.period_us + self.timeout_us
        deadlines_us = (tick * self.period_us + self._get_timeout_us(asset) for asset, tick in self._next_ticks.items())
        return min(*deadlines_us, *(wait.expiry_us for wait in self._lag_waits.values()))

    def _get_timeout_us(self, asset: str) -> int:
        return self.timeout_us + (self._lag_waits[asset].duration_us if asset in self._lag_waits else 0)

    def _handle_timeouts(self, now_us: int) -> None:
        for asset in [asset for asset, wait in self._lag_waits.items() if wait.expiry_us <= now_us]:
            del self._lag_waits[asset]
            self.alarms.set_lags(asset, {})
        timed_out_assets = []
        for asset in self.context.assets:
            timeout_us = self._get_timeout_us(asset)
            overdue_tick = (now_us - timeout_us) // self.period_us
            tick = self._next_ticks.setdefault(asset, to_tick(now_us, self.period_us))
            if abs(tick - now_us // self.period_us) > MAX_CATCH_UP_TICKS + timeout_us // self.period_us:
                tick = overdue_tick
                self._next_ticks[asset] = tick
            if tick <= overdue_tick:
                timed_out_assets.append(asset)
        if timed_out_assets:
            self._queue_dropout_statuses(timed_out_assets, now_us)

    def _end_timeouts(self, first_ticks: Mapping[str, int], now_us: int) -> None:
        """Queue dropout statuses for the last ticks before `first_ticks`, whose timeout had not yet expired."""
        resumed_assets = [asset for asset in first_ticks if asset in self._timed_out_assets]
        max_gap_ticks = self.timeout_us // self.period_us + 1
        while assets_with_gap := [
            asset for asset in resumed_assets if 0 < first_ticks[asset] - self._next_ticks[asset] <= max_gap_ticks
        ]:
            self._queue_dropout_statuses(assets_with_gap, now_us)
        self._timed_out_assets.difference_update(resumed_assets)

    def _queue_dropout_statuses(self, assets: list[str], now_us: int) -> None:
        self._timed_out_assets.update(assets)
        self._queue_statuses(
            assets,
            [self._next_ticks[asset] for asset in assets],
            create_dropout_diagnosis(1, len(assets), self.sensor_count),
            now_us,
        )

    def _queue_statuses(self, assets: list[str], first_ticks: list[int], diagnosis: Diagnosis, now_us: int) -> None:
        severity, new_state = self.severity_estimator.step(self.state_store.take_state(assets), diagnosis)
        self.state_store.put_state(assets, new_state, now_us)
        tick_count = len(diagnosis.fault)
        self._next_ticks.update(
            (asset, first_tick + tick_count) for asset, first_tick in zip(assets, first_ticks, strict=True)
        )
        times_us = (np.arange(tick_count)[:, None] + first_ticks) * self.period_us
        self._outbox += map(
            topics.STATUS.create_message, self._build_statuses(times_us, diagnosis, severity), assets * tick_count
        )
        indices = product(range(tick_count), range(len(assets)))
        times_and_modes = times_us.ravel().tolist(), severity.mode.ravel().tolist()
        self.alarms.pending_ticks.extend(
            map(PendingTick, assets * tick_count, *times_and_modes, repeat(diagnosis), indices)
        )

    def _build_statuses(self, times_us: Ints, diagnosis: Diagnosis, severity: SeverityEstimate) -> list[Status]:
        columns = build_result_columns(self.description, times_us, diagnosis, severity)
        columns["time"] = np.datetime_as_string(columns["time"], timezone="UTC")
        rows = zip(*(column.ravel().tolist() for column in columns.values()), strict=True)
        return [Status(dict(zip(columns, row, strict=True))) for row in rows]

    def warm_up(self) -> None:
        if assets := self.context.assets[:1]:
            diagnosis = unpack_diagnosis(np.zeros((1, 1, get_packed_width(self.sensor_count))), self.sensor_count)
            severity, _ = self.severity_estimator.step(self.state_store.take_state(assets), diagnosis)
            self._build_statuses(np.zeros((1, 1), int), diagnosis, severity)[0].encode()

    def get_retained_messages(self) -> list[Message]:
        return self.alarms.get_retained_messages()

    def get_state_keys(self) -> Sequence[str]:
        return [*self.state_store.keys.values(), *self.alarms.keys.values()]

    def restore_state(self, saved_state: Mapping[str, bytes], now_us: int) -> None:
        for asset, state in self.state_store.decode_saved_states(saved_state):
            is_running = self.alarms.annunciators[asset].health is not None
            if not is_running:
                self.state_store.put_state([asset], state, now_us)
            elif state["version"][0] == self.numeric_model_id:
                self.state_store.put_state([asset], {name: state[name] for name in ("baseline", "variance")}, now_us)
        self.alarms.restore_state(saved_state, now_us)

    def collect_unsaved_state(self, now_us: int, is_forced: bool) -> dict[str, bytes]:
        return self.state_store.collect_unsaved_state(now_us, is_forced) | self.alarms.collect_unsaved_state()
