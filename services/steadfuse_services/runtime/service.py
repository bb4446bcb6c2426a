"""The interface between the runner and a service."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from steadfuse.config.root import Config
from steadfuse.errors import SteadfuseError
from steadfuse.timestamps import SECOND_US
from steadfuse.topics import Message, Role
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.tick_scheduler import NEVER_US
from steadfuse_services.runtime.clock_policy import ClockPolicy, get_clock_policy
from steadfuse_services.runtime.error_log import ErrorLog

if TYPE_CHECKING:
    from steadfuse_services.runtime.actions.action_processor import ActionProcessor


@dataclass(frozen=True)
class ServiceContext:
    config: Config
    error_log: ErrorLog
    unreadable_keys: dict[str, str] = field(default_factory=dict)  # the asset of each Redis key to copy aside

    def report_unreadable_state(self, asset: str, key: str) -> None:
        """Record that the state of `asset` under `key` in Redis cannot be used."""
        self.unreadable_keys[key] = asset

    @cached_property
    def model(self) -> Model:
        """The model, with the config's settings for its sensors."""
        if self.config.model is None:
            raise SteadfuseError("no model is given: use --model, or `model` in the config")
        return Model.load(self.config.model).apply_sensor_configs(self.config.sensors)

    @cached_property
    def assets(self) -> tuple[str, ...]:
        """The assets of this shard, which may have none."""
        if not self.config.assets:
            raise SteadfuseError("no asset is given: use --asset, or `assets` in the config")
        return self.config.shard_assets

    @cached_property
    def group_id(self) -> str:
        """Distinguishes this set of services from others on the same broker."""
        return hashlib.sha256(repr(sorted(self.assets)).encode()).hexdigest()[:8]

    @property
    def lateness_us(self) -> int:
        lateness_s = self.config.lateness
        return (
            min(self.model.description.period_us, 2 * SECOND_US)
            if lateness_s is None
            else round(lateness_s * SECOND_US)
        )

    @property
    def diagnosis_timeout_us(self) -> int:
        """How long after a tick's time its diagnosis may still arrive."""
        return self.lateness_us + min(max(3 * self.model.description.period_us, SECOND_US // 4), 2 * SECOND_US)

    @cached_property
    def clock(self) -> ClockPolicy:
        return get_clock_policy(self.config)


@dataclass(frozen=True)
class ConnectionOptions:
    """What a service requires of its broker connection, beyond its rows in the topic table."""

    # If samples arrive faster than the service reads them, unsubscribe from whole assets. Set this where a sample that
    # has waited for a period is useless.
    has_admission_control: bool = False
    # The age after which a QoS 0 message of the service must be dropped rather than delivered.
    message_ttl_s: float = math.inf


class Service:
    """Times are µs since 1970. Every method has a default, so a service overrides only those that it needs."""

    role: ClassVar[Role]
    connection_options = ConnectionOptions()
    has_warmup = False
    has_backlog = False  # set before each step: whether received messages are waiting to be delivered
    is_connected = True  # set before each step: whether the broker is connected
    actions: "ActionProcessor | None" = None  # in the services that execute operator actions

    def __init__(self, context: ServiceContext) -> None:
        self.context = context

    def handle_message(self, message: Message, now_us: int) -> None:
        """Process `message`. Raise ValueError, with the reason, to refuse it."""

    def get_external_filters(self) -> Sequence[str]:
        """Return filters for topics that are not in the topic table, such as a device's own."""
        return ()

    def handle_external_message(self, topic: str, payload: bytes, is_retained: bool, now_us: int) -> None:
        """Process a message that matches `get_external_filters`."""

    def step(self, now_us: int) -> list[Message]:
        """Return the messages to publish. Called after each batch of input, and at the time from `get_wake_time`."""
        return []

    def get_wake_time(self, now_us: int) -> int:
        return NEVER_US

    def handle_clock_step(self, step_us: int, now_us: int) -> None:
        """Called when the host's clock has been set by `step_us`, before any other call with the new time."""

    def warm_up(self) -> None:
        """Compute one asset's tick without changing any state. Called just before each tick if `has_warmup`."""

    def get_retained_messages(self) -> list[Message]:
        """Return the messages to publish on each connection, since the broker may have lost its retained ones."""
        return []

    def shut_down(self, now_us: int) -> None:
        """Called after the last step, once a shutdown has been requested."""

    def get_state_keys(self) -> Sequence[str]:
        """Return the keys of the service's state in Redis."""
        return ()

    def restore_state(self, saved_state: Mapping[str, bytes], now_us: int) -> None:
        """Called once: before the first message or, if Redis is unreachable at the start, when it answers."""

    def collect_unsaved_state(self, now_us: int, is_forced: bool) -> dict[str, bytes]:
        """Return the state that is due to be saved, or all if `is_forced`. Never called before `restore_state`."""
        return {}
