"""The payloads that describe the services: presence, leases, metrics and discovery."""

from typing import Any, Literal, Self

from pydantic import Field, RootModel

from steadfuse.messages.codec import JsonPayload, MsgpackPayload


class HomeAssistantDiscovery(JsonPayload):
    """With `home_assistant = true` in the config: the asset as a device in Home Assistant."""

    device: dict[str, Any]
    origin: dict[str, str]
    availability: list[dict[str, str]]
    components: dict[str, dict[str, Any]]


class BridgeState(RootModel[Literal[0, 1]]):
    """1 while the edge broker's bridge to the cloud is up, and 0 while it is down. The broker itself writes it."""

    def encode(self) -> bytes:
        return b"%d" % self.root

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        return cls.model_validate(int(payload))


class Presence(RootModel[Literal["online", "stopped", "offline"]]):
    """Bare text: `online` once subscribed and warmed up, `stopped` after a clean exit, `offline` after any other."""

    def encode(self) -> bytes:
        return self.root.encode()

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        return cls.model_validate(payload.decode())


class LeaseClaim(MsgpackPayload):
    """A service's lease on its assets, which excludes a second instance. It is cleared when the process ends."""

    holder: str = Field(max_length=300)
    assets: list[str]
    held: bool  # false while the service waits to acquire the lease


class ServiceMetrics(JsonPayload):
    """A service's delay from a tick's time to its own output, in seconds, and its counts since it started."""

    delay: float | None  # the median since its last report
    worst_delay: float | None
    sent: int
    cpu_seconds: float
    memory: int  # bytes
    troubles: dict[str, int] = Field(max_length=100)  # error counts by kind


class Heartbeat(MsgpackPayload):
    """A process's metrics, with the assets that it serves. A dashboard ignores those that have none of its assets."""

    assets: list[str]
    vitals: ServiceMetrics


class NameProbePayload(MsgpackPayload):
    """Empty. A service sends it to itself at start-up, to check that the broker preserves the characters in names."""
