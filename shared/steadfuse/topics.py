"""The table of all topics, with their payloads, writers and readers. No other module defines a topic string."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, Protocol, Self
from urllib.parse import unquote

from steadfuse.messages import (
    alarms,
    control,
    lags,
    model_rollout,
    operator_state,
    prognosis,
    samples,
    service,
    simulation,
    upload,
)

NAME_ESCAPES = str.maketrans({char: f"%{ord(char):02X}" for char in "/+#%"})


class Role(StrEnum):
    """A publisher or subscriber: a service, or an external client."""

    SIMULATOR = auto()
    GATEWAY = auto()
    PREPROCESS = auto()
    FUSION = auto()
    MONITOR = auto()
    CONTROLLER = auto()
    DASHBOARD = auto()
    PROGNOSIS = auto()
    COURIER = auto()
    RECORDER = auto()
    TRAINER = auto()
    DEVICE = auto()
    OPERATOR = auto()
    VIEWER = auto()
    BRIDGE = auto()


class Payload(Protocol):
    def encode(self) -> bytes: ...

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        """Raise ValueError if `payload` is not a valid encoding of this type."""


@dataclass(frozen=True, eq=False)
class Topic:
    pattern: str  # A level in <angle brackets> is a placeholder for a name.
    payload_type: type[Payload]
    writers: tuple[Role, ...]
    readers: tuple[Role, ...]
    qos: Literal[0, 1] = 0
    is_retained: bool = False

    @cached_property
    def levels(self) -> list[str]:
        return self.pattern.split("/")

    @lru_cache(maxsize=65536)  # noqa: B019 - topics are constants
    def format_name(self, *names: str) -> str:
        """Return the topic string with its placeholders filled from `names`, in order. The rest become wildcards."""
        escaped_names = (name.translate(NAME_ESCAPES) for name in names)
        return "/".join(next(escaped_names, "+") if level.startswith("<") else level for level in self.levels)

    def get_filters(self, assets: Sequence[str], group: str) -> list[str]:
        """Return the filters with which a service receives this topic only for its `assets` or `group`."""
        if "<asset>" in self.levels:
            return [self.format_name(asset) for asset in assets]
        return [self.format_name(group) if "<group>" in self.levels else self.format_name()]

    def create_message(self, payload: Payload, *names: str) -> "Message":
        return Message(self, names, payload)


class Message(NamedTuple):
    topic: Topic
    names: tuple[str, ...]
    payload: Any
    is_retained: bool = False  # The broker stored the message, so it may be of any age.


CLOUD_ROLES = (Role.RECORDER, Role.TRAINER)
RETRAINING_ROLES = (Role.COURIER, *CLOUD_ROLES)  # These run only if retraining is configured.
SERVICE_ROLES = (
    Role.SIMULATOR,
    Role.GATEWAY,
    Role.PREPROCESS,
    Role.FUSION,
    Role.MONITOR,
    Role.CONTROLLER,
    Role.DASHBOARD,
    Role.PROGNOSIS,
    *RETRAINING_ROLES,
)
# Each asset has one instance of each sharded role, on its shard. The other services handle the whole fleet.
# The leased roles hold an asset's state, so a lease excludes a second instance.
LEASED_ROLES = (Role.PREPROCESS, Role.FUSION, Role.MONITOR, Role.CONTROLLER, Role.PROGNOSIS)
SHARDED_ROLES = (Role.SIMULATOR, Role.GATEWAY, *LEASED_ROLES)
# These execute operator actions, and replicate the resulting state.
EXECUTOR_ROLES = (Role.MONITOR, Role.CONTROLLER, Role.PROGNOSIS)
_DISPLAY_ROLES = (Role.VIEWER, Role.DASHBOARD)
_OPERATOR_ROLES = (Role.OPERATOR, Role.DASHBOARD)

SENSOR = Topic(
    "steadfuse/<asset>/sensor/<sensor>",
    samples.SampleBlock,
    (Role.DEVICE, Role.SIMULATOR, Role.GATEWAY),
    (Role.PREPROCESS, Role.COURIER),
)
PLAIN_READING = Topic("steadfuse/<asset>/in/<sensor>", samples.PlainReading, (Role.DEVICE,), (Role.GATEWAY,))
FRAMES = Topic("steadfuse/_frames/<group>", samples.TickArrays, (Role.PREPROCESS,), (Role.FUSION,))
DIAGNOSES = Topic("steadfuse/_verdicts/<group>", samples.TickArrays, (Role.FUSION,), (Role.MONITOR,))
LAG = Topic("steadfuse/<asset>/_lag", lags.LagReport, (Role.PREPROCESS,), (Role.MONITOR, Role.DASHBOARD))
STATUS = Topic(
    "steadfuse/<asset>/status",
    samples.Status,
    (Role.MONITOR,),
    (Role.CONTROLLER, Role.PROGNOSIS, Role.COURIER, *_DISPLAY_ROLES),
)
HEALTH = Topic("steadfuse/<asset>/health", alarms.Health, (Role.MONITOR,), _DISPLAY_ROLES, qos=1, is_retained=True)
FAULT = Topic(
    "steadfuse/<asset>/fault/<sensor>",
    alarms.Alarm,
    (Role.MONITOR,),
    (Role.FUSION, Role.COURIER, *_DISPLAY_ROLES),
    qos=1,
    is_retained=True,
)
EVENT = Topic(
    "steadfuse/<asset>/event",
    alarms.Event,
    (Role.MONITOR, Role.CONTROLLER, Role.GATEWAY, Role.PREPROCESS, Role.FUSION, Role.PROGNOSIS, Role.COURIER),
    _DISPLAY_ROLES,
    qos=1,
)
OPERATOR = Topic(
    "steadfuse/<asset>/operator", alarms.OperatorAction, (Role.OPERATOR,), (*EXECUTOR_ROLES, Role.SIMULATOR), qos=1
)
OPERATOR_BY_LOGIN = Topic(
    "steadfuse/<asset>/operator/<login>", alarms.OperatorAction, _OPERATOR_ROLES, OPERATOR.readers, qos=1
)
SETPOINT = Topic("steadfuse/<asset>/setpoint", control.Setpoint, (Role.OPERATOR,), (Role.CONTROLLER,), qos=1)
SETPOINT_BY_LOGIN = Topic(
    "steadfuse/<asset>/setpoint/<login>", control.Setpoint, (Role.OPERATOR,), SETPOINT.readers, qos=1
)
OPERATOR_STATE = Topic(
    "steadfuse/<asset>/_operator_state/<role>",
    operator_state.OperatorState,
    EXECUTOR_ROLES,
    EXECUTOR_ROLES,
    qos=1,
    is_retained=True,
)
STORAGE = Topic(
    "steadfuse/<asset>/storage/<role>",
    operator_state.StorageAlarm,
    EXECUTOR_ROLES,
    _DISPLAY_ROLES,
    qos=1,
    is_retained=True,
)
COMMAND = Topic(
    "steadfuse/<asset>/command", control.ActuatorCommand, (Role.CONTROLLER,), (Role.DEVICE, Role.SIMULATOR, Role.VIEWER)
)
LOOP = Topic("steadfuse/<asset>/loop", control.LoopStatus, (Role.CONTROLLER,), (Role.PROGNOSIS, *_DISPLAY_ROLES))
LIFE = Topic(
    "steadfuse/<asset>/life", prognosis.LifePrediction, (Role.PROGNOSIS,), _DISPLAY_ROLES, qos=1, is_retained=True
)
LIFE_TREND = Topic(
    "steadfuse/<asset>/life/trend", prognosis.LifeTrend, (Role.PROGNOSIS,), (Role.DASHBOARD,), is_retained=True
)
PRESENCE = Topic("steadfuse/_service/<name>", service.Presence, SERVICE_ROLES, _DISPLAY_ROLES, qos=1, is_retained=True)
INJECT = Topic(
    "steadfuse/<asset>/inject", simulation.InjectionRequest, _OPERATOR_ROLES, (Role.SIMULATOR, *_DISPLAY_ROLES), qos=1
)
WEAR = Topic(
    "steadfuse/<asset>/wear", simulation.WearRequest, _OPERATOR_ROLES, (Role.SIMULATOR, *_DISPLAY_ROLES), qos=1
)
TRUTH = Topic("steadfuse/<asset>/truth", simulation.GroundTruth, (Role.SIMULATOR,), (Role.VIEWER,))
SERVICE_METRICS = Topic("steadfuse/_vitals/<name>", service.ServiceMetrics, SERVICE_ROLES, _DISPLAY_ROLES)
# Deployments for different assets share service names. In these two topics, <group> distinguishes them.
GROUP_PRESENCE = Topic(
    "steadfuse/_presence/<name>/<group>", service.Presence, SERVICE_ROLES, _DISPLAY_ROLES, qos=1, is_retained=True
)
HEARTBEAT = Topic("steadfuse/_heartbeat/<name>/<group>", service.Heartbeat, SERVICE_ROLES, (Role.DASHBOARD,))
PROBE = Topic("steadfuse/_probe/<id>/<text>", service.NameProbePayload, SERVICE_ROLES, ())
LEASE = Topic("steadfuse/_claim/<role>/<id>", service.LeaseClaim, LEASED_ROLES, LEASED_ROLES, is_retained=True)
BRIDGE = Topic(
    "steadfuse/_bridge", service.BridgeState, (Role.BRIDGE,), (*EVENT.writers, *_DISPLAY_ROLES), qos=1, is_retained=True
)
UPLOAD_BATCH = Topic("steadfuse/_parcel/<name>", upload.UploadBatch, (Role.COURIER,), (Role.RECORDER,))
UPLOAD_ACK = Topic("steadfuse/_receipt/<courier>", upload.UploadAck, (Role.RECORDER,), (Role.COURIER,))
MODEL_COMMAND = Topic(
    "steadfuse/<asset>/model", model_rollout.ModelCommand, _OPERATOR_ROLES, (Role.FUSION, *CLOUD_ROLES), qos=1
)
CATALOGUE = Topic(
    "steadfuse/_models/<family>",
    model_rollout.ModelCatalogue,
    (Role.TRAINER,),
    (Role.FUSION, *_DISPLAY_ROLES),
    qos=1,
    is_retained=True,
)
CHUNK_REQUEST = Topic("steadfuse/_fetch/<name>", model_rollout.ChunkRequest, (Role.FUSION,), (Role.TRAINER,))
MODEL_CHUNK = Topic("steadfuse/_piece/<group>", model_rollout.ModelChunk, (Role.TRAINER,), (Role.FUSION,))
ROLLOUT = Topic(
    "steadfuse/_rollout/<name>",
    model_rollout.RolloutStatus,
    (Role.FUSION,),
    (Role.TRAINER, *_DISPLAY_ROLES),
    qos=1,
    is_retained=True,
)
GROUP_ROLLOUT = Topic(
    "steadfuse/_rollout/<name>/<group>",
    model_rollout.RolloutStatus,
    ROLLOUT.writers,
    ROLLOUT.readers,
    qos=1,
    is_retained=True,
)
MODEL_METADATA = Topic(
    "steadfuse/_brief/<group>",
    model_rollout.ModelMetadata,
    (Role.FUSION,),
    (Role.PREPROCESS, Role.MONITOR, Role.CONTROLLER, Role.DASHBOARD),
    qos=1,
    is_retained=True,
)
REBIRTH = Topic("spBv1.0/<group id>/NCMD/<node>", samples.RebirthRequest, (Role.GATEWAY,), (Role.DEVICE,))
DISCOVERY = Topic(
    "homeassistant/device/steadfuse/<id>/config",
    service.HomeAssistantDiscovery,
    (Role.MONITOR,),
    (Role.VIEWER,),
    1,
    is_retained=True,
)

TOPICS = tuple(definition for definition in globals().values() if isinstance(definition, Topic))


@lru_cache(maxsize=65536)
def match_topic(topic: str) -> tuple[Topic, tuple[str, ...]] | None:
    """Return the definition that the string `topic` matches and the names in it, or None."""
    levels = topic.split("/")
    for definition in TOPICS:
        pairs = list(zip(definition.levels, levels, strict=False))
        is_reserved = any(pattern == "<asset>" and level.startswith("_") for pattern, level in pairs)
        if (
            len(levels) == len(definition.levels)
            and not is_reserved
            and all(pattern == level or pattern[0] == "<" for pattern, level in pairs)
        ):
            return definition, tuple(unquote(level) for pattern, level in pairs if pattern[0] == "<")
    return None
