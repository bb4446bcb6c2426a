"""`[access]`: the users of the broker that the containers or `steadfuse run` start."""

from collections import Counter
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from steadfuse import topic_filters, topics
from steadfuse.validation import StrictModel

HostName = Annotated[str, Field(pattern=r"^[A-Za-z0-9:][A-Za-z0-9.:-]{0,252}$")]
UserName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]


def _check_external_topic(pattern: str) -> str:
    first_level = topic_filters.check_filter(pattern).partition("/")[0]
    if first_level in ("+", "#", topics.SENSOR.levels[0]) or first_level.startswith("$"):
        raise ValueError(f"{pattern} would let the device write topics that are not its own")
    if pattern != pattern.strip():
        raise ValueError(f"an access list cannot hold the spaces around {pattern!r}")
    return pattern


class DeviceAccess(StrictModel):
    assets: tuple[str, ...] = ()  # The device may publish these assets' readings, and read their commands.
    topics: tuple[Annotated[str, AfterValidator(_check_external_topic)], ...] = ()  # It may also publish on these.


class AccessConfig(StrictModel):
    hosts: tuple[HostName, ...] = ()  # the host names by which devices reach the broker
    devices: dict[UserName, DeviceAccess] = {}  # noqa: RUF012
    viewers: tuple[UserName, ...] = ()  # besides `viewer`
    operators: tuple[UserName, ...] = ()  # besides `operator`

    @model_validator(mode="after")
    def _check_unique_users(self) -> Self:
        name, count = Counter([*map(str, topics.Role), *self.devices, *self.viewers, *self.operators]).most_common(1)[0]
        if count > 1:
            raise ValueError(f"there is another user named {name!r}")
        return self
