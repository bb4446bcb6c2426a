"""The dashboard's state, built from the MQTT messages that it receives."""

from collections import deque
from collections.abc import Callable

from steadfuse import topics
from steadfuse.enums import MODES
from steadfuse.formatting import format_duration
from steadfuse.messages.alarms import Event
from steadfuse.messages.lags import LagReport
from steadfuse.messages.samples import Status
from steadfuse.messages.simulation import InjectionRequest, WearRequest
from steadfuse.timestamps import MAX_TIME_US, SECOND_US, to_microseconds
from steadfuse.topics import Message, Role, Topic
from steadfuse_edge.monitor.alarm_text import AlarmTextFormatter
from steadfuse_services.dashboard.asset_summary import Alert, AssetSummary
from steadfuse_services.dashboard.peers import PeerService
from steadfuse_services.dashboard.peers import ServiceState as ServiceState
from steadfuse_services.dashboard.tick_buffer import TickLayout
from steadfuse_services.live.model_metadata import apply_model_metadata
from steadfuse_services.rollout.status_view import RolloutView
from steadfuse_services.runtime import service_metrics
from steadfuse_services.runtime.mqtt.subscriptions import get_filters
from steadfuse_services.runtime.service import Service, ServiceContext

STALE_MARGIN_US = 2 * SECOND_US  # added to a tick's period and diagnosis timeout before data is stale
MAX_UNSAVED_EVENTS = 100_000  # queued for the event log
MAX_EVENT_BYTES = 4000


class DashboardState(Service):
    role = Role.DASHBOARD

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        config = context.config
        self.description = context.model.description
        self.passwords = config.dashboard.read_passwords()
        self.model_id = context.model.id
        self.tick_layout = TickLayout(context.model, config.controller is not None)
        text_formatter = AlarmTextFormatter(context.model)
        self.assets = {name: AssetSummary(name, self.tick_layout, text_formatter) for name in context.assets}
        self._assets_by_group = {
            ServiceContext(shard_config, context.error_log).group_id: shard_config.shard_assets
            for shard_config in config.split_by_shard(Role.FUSION)
        }
        self.get_service_name = config.get_service_name
        self.name = config.get_service_name(self.role)
        required_roles = {Role.PREPROCESS, Role.FUSION, Role.MONITOR, self.role}
        if config.controller:
            required_roles.add(Role.CONTROLLER)
        if config.has_life_model:
            required_roles.add(Role.PROGNOSIS)
        self.peers: dict[str, PeerService] = {}
        for role in topics.SERVICE_ROLES:
            for shard_config in config.split_by_shard(role):
                group_id = ServiceContext(shard_config, context.error_log).group_id
                self.peers[shard_config.get_service_name(role)] = PeerService(
                    role, role in required_roles, group_id, shard_config.shard_assets
                )
        self.event_listeners: list[Callable[[str, Event], None]] = []  # called with asset name and event
        self.metrics_reporter = service_metrics.MetricsReporter(context, self.name)
        self.rollout_view = RolloutView(self.model_id, config.assets)
        self._status_times_us: dict[str, int] = {}
        self._waits_us: dict[str, int] = {}  # by asset, while its statuses wait for late data
        self.is_broker_connected = False
        self.is_bridge_up: bool | None = None  # None unless there is a bridge to the cloud's broker
        self.unsaved_events: deque[tuple[str, Event]] = deque(maxlen=MAX_UNSAVED_EVENTS)

    def get_filters(self, topic: Topic) -> list[str]:
        """Return the filters for `topic`. Unlike other services, the dashboard covers the assets of every shard."""
        if topic is topics.MODEL_METADATA:
            return [topic.format_name(group_id) for group_id in self._assets_by_group]
        filters = get_filters(topic, self.context)
        if topic is topics.GROUP_PRESENCE:  # RabbitMQ sends no retained message to the wildcard filter
            filters += [topic.format_name(name, peer.group_id) for name, peer in self.peers.items()]
        return filters

    def handle_message(self, message: Message, now_us: int) -> None:
        topic = message.topic
        payload = message.payload
        if topic in (topics.PRESENCE, topics.SERVICE_METRICS, topics.GROUP_PRESENCE, topics.HEARTBEAT):
            if peer := self.peers.get(message.names[0]):
                peer.handle_payload(payload, message.names[1] if message.names[1:] else None, now_us)
        elif topic in (topics.CATALOGUE, topics.ROLLOUT, topics.GROUP_ROLLOUT):
            self.rollout_view.handle_message(message)
        elif topic is topics.MODEL_METADATA:
            if running_model := apply_model_metadata(self.context, payload):
                text_formatter = AlarmTextFormatter(running_model)
                for name in self._assets_by_group.get(message.names[0], ()):
                    self.assets[name].text_formatter = text_formatter
        elif topic is topics.BRIDGE:
            self.is_bridge_up = payload.root == 1
        else:
            self._handle_asset_message(self.assets[message.names[0]], message, now_us)

    def _handle_asset_message(self, asset: AssetSummary, message: Message, now_us: int) -> None:
        topic = message.topic
        payload = message.payload
        if isinstance(payload, Status):
            time_us = _validate_status_time(payload)
            asset.tick_buffer.add_status(time_us, payload.columns)
            asset.status = payload.columns
            uses_host_time = self.context.clock.uses_host_time
            self._status_times_us[asset.name] = min(time_us, now_us) if uses_host_time else now_us
            self._update_status_time(asset, now_us)
            if uses_host_time:
                self.metrics_reporter.delays_us.append(now_us - time_us)
        elif isinstance(payload, LagReport):
            self._waits_us[asset.name] = payload.wait_us
            self._update_status_time(asset, now_us)
        elif topic is topics.LOOP and self.context.config.controller:
            asset.tick_buffer.add_loop(payload)
            asset.loop = payload
            asset.loop_time_us = min(to_microseconds(payload.time), now_us)
        elif topic is topics.HEALTH:
            asset.health = payload
        elif topic is topics.STORAGE:
            asset.storage[message.names[1]] = payload
        elif topic is topics.LIFE and self.context.config.has_life_model:
            asset.life = payload
        elif topic is topics.LIFE_TREND:
            asset.life_trend = payload
        elif isinstance(payload, WearRequest) and not message.is_retained:
            self.record_event(
                asset, Event.create_for_asset(asset.name, now_us, "operator", f"in the simulator: {payload}", "wear")
            )
        elif topic is topics.FAULT and payload.sensor in asset.sensor_names:
            asset.alarms[payload.sensor] = payload
        elif topic is topics.EVENT:
            if not 0 <= to_microseconds(payload.time) <= MAX_TIME_US or len(message.payload.encode()) > MAX_EVENT_BYTES:
                raise ValueError(f"an event must date from 1970 to 2200 and have at most {MAX_EVENT_BYTES} bytes")
            self.record_event(asset, payload)
        elif isinstance(payload, InjectionRequest) and not message.is_retained and payload.sensor in asset.sensor_names:
            duration = format_duration(payload.seconds)
            text = f"injected into the simulator: {payload.kind} on {payload.sensor}, for {duration}"
            self.record_event(
                asset, Event.create_for_asset(asset.name, now_us, "operator", text, "inject", payload.sensor)
            )

    def _update_status_time(self, asset: AssetSummary, now_us: int) -> None:
        """A status is not stale while `preprocess` waits for the data of the next one."""
        if (time_us := self._status_times_us.get(asset.name)) is not None:
            asset.status_time_us = min(time_us + self._waits_us.get(asset.name, 0), now_us)

    def step(self, now_us: int) -> list[Message]:
        """Handle the dashboard's own metrics directly, without publishing them."""
        for message in self.metrics_reporter.build_report(now_us):
            self.handle_message(message, now_us)
        return []

    def record_event(self, asset: AssetSummary, event: Event) -> None:
        asset.add_events([event])
        self.unsaved_events.append((asset.name, event))
        for listener in tuple(self.event_listeners):  # a listener may remove itself
            listener(asset.name, event)

    def get_stale_cutoff(self, now_us: int) -> int:
        """Return the time in µs before which received data counts as stale."""
        return now_us - self.description.period_us - self.context.diagnosis_timeout_us - STALE_MARGIN_US

    def get_alerts(self, asset: AssetSummary, now_us: int) -> list[Alert]:
        return asset.get_alerts(self.get_stale_cutoff(now_us), now_us)

    def is_life_current(self, asset: AssetSummary, now_us: int) -> bool:
        """Return whether the remaining life of `asset` is current. For an idle machine it is, whatever its age."""
        return (
            asset.life is not None
            and self.get_service_state(self.get_service_name(Role.PROGNOSIS, asset.name), now_us) == "online"
        )

    def get_service_state(self, name: str, now_us: int) -> ServiceState:
        peer = self.peers[name]
        if name == self.name:
            return "online" if self.is_broker_connected else "cut off"
        if not self.is_broker_connected:
            return "unknown"
        return peer.get_state(now_us)

    def list_expected_services(self) -> list[str]:
        """Return the names of the required services, and of any others that have been seen running."""
        return [name for name, peer in self.peers.items() if peer.is_expected]


def _validate_status_time(status: Status) -> int:
    """Return the time of `status` in µs. Raise ValueError if its time or its mode is invalid."""
    try:
        time_us = status.time_us
    except TypeError as error:
        raise ValueError("the status time is not ISO 8601 with a time zone") from error
    if not 0 <= time_us <= MAX_TIME_US or status.columns["mode"] not in MODES:
        raise ValueError("the status has a time outside 1970 to 2200, or an unknown mode")
    return time_us
