"""`[[sources]]`: the topic of a sensor's readings, and their location in its payload."""

import zoneinfo
from typing import Annotated, Literal, Self

import jmespath
from jmespath.exceptions import JMESPathError
from pydantic import AfterValidator, Field, PositiveFloat, field_validator, model_validator

from steadfuse.topic_filters import check_filter, check_name
from steadfuse.validation import StrictModel

ASSET_PLACEHOLDER = "{asset}"
KEYS_BY_FORMAT = {
    "json": {"each", "value", "time", "timezone", "good", "rate", "hex", "words"},
    "senml": {"name"},
    "influx": {"name", "measurement", "tags", "good", "words"},
    "sparkplug": {"name", "words"},
    "binary": {"binary", "rate"},
}
NUMBER_TYPE_PATTERN = r"^(u?int(8|16|32|64)|float(32|64))(le)?$"  # big-endian, unless it ends in `le`


def _check_jmespath(expression: str) -> str:
    try:
        jmespath.compile(expression)
    except (JMESPathError, RecursionError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise ValueError(f'this is not JMESPath ({reason}). A key with odd characters goes in "quotes"') from None
    return expression


JmesPath = Annotated[str, Field(max_length=1000), AfterValidator(_check_jmespath)]


class SourceConfig(StrictModel):
    sensor: str
    topic: Annotated[str, AfterValidator(check_filter)]  # {asset} stands for each asset's name
    asset: str | None = None  # required if there are several assets and the topic has no placeholder
    format: Literal["json", "senml", "influx", "sparkplug", "binary"] = "json"

    each: JmesPath | None = None  # the records of a message, to which the other paths then apply
    value: JmesPath | None = None
    time: JmesPath | None = None
    timezone: str | None = None  # of times that state none
    good: JmesPath | None = None
    rate: PositiveFloat | JmesPath | None = None  # Hz, where the value is a list of samples
    hex: str | None = Field(default=None, pattern=NUMBER_TYPE_PATTERN)
    binary: str = Field(default="float32le", pattern=NUMBER_TYPE_PATTERN)

    name: str | None = None  # of the SenML record, Influx field or Sparkplug metric; by default the sensor's
    measurement: str | None = None
    tags: dict[str, str] = {}  # noqa: RUF012

    words: dict[str, float] = {}  # noqa: RUF012
    error_codes: tuple[float, ...] = ()  # before scaling
    scale: float | JmesPath = 1.0
    offset: float = 0.0
    valid_range: tuple[float, float] | None = None  # after scaling
    unit: str = ""  # for `record`

    @field_validator("sensor")
    @classmethod
    def _check_sensor_name(cls, sensor: str) -> str:
        check_name(sensor)
        return sensor

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, zone: str | None) -> str | None:
        try:
            return zone and zoneinfo.ZoneInfo(zone).key
        except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"{zone!r} is no zone like Europe/Rome or UTC") from None

    @model_validator(mode="after")
    def _check_format_keys(self) -> Self:
        format_keys = self.model_fields_set & set().union(*KEYS_BY_FORMAT.values())
        if unsupported_keys := format_keys - KEYS_BY_FORMAT[self.format]:
            raise ValueError(f"{min(unsupported_keys)} does not apply to the format {self.format}")
        if self.format != "json" and str in (type(self.scale), type(self.rate)):
            raise ValueError("only in JSON can scale and rate be paths")
        if self.valid_range and self.valid_range[0] >= self.valid_range[1]:
            raise ValueError("valid_range is [lowest, highest]")
        levels = self.topic.split("/")
        is_sparkplug_data = len(levels) > 3 and (levels[0], levels[2], len(levels)) in {
            ("spBv1.0", "NDATA", 4),
            ("spBv1.0", "DDATA", 5),
        }
        if self.format == "sparkplug" and not (is_sparkplug_data and not {"+", "#"} & set(levels)):
            raise ValueError("a Sparkplug topic is spBv1.0/GROUP/NDATA/NODE or spBv1.0/GROUP/DDATA/NODE/DEVICE")
        return self

    def bind_assets(self, assets: tuple[str, ...]) -> list[tuple[str, "SourceConfig"]]:
        """Return each of `assets` that this source feeds, with a copy of the source whose placeholders are filled."""
        if self.asset is not None and self.asset not in assets:
            raise ValueError(f"the source of {self.sensor} is for {self.asset!r}, which is not among the assets")
        if (
            self.asset is None
            and len(assets) > 1
            and ASSET_PLACEHOLDER not in "".join([self.topic, *self.tags.values()])
        ):
            raise ValueError(
                f"say whose {self.sensor} is on {self.topic}: give `asset`, or put {ASSET_PLACEHOLDER} in the topic"
            )
        return [(asset, self._bind_asset(asset)) for asset in assets if self.asset in (None, asset)]

    def _bind_asset(self, asset: str) -> "SourceConfig":
        if ASSET_PLACEHOLDER in self.topic and {"+", "#"} & set(asset):
            raise ValueError(f"the asset {asset!r} cannot stand for {ASSET_PLACEHOLDER} in a topic")
        tags = {key: value.replace(ASSET_PLACEHOLDER, asset) for key, value in self.tags.items()}
        return self.model_copy(update={"topic": self.topic.replace(ASSET_PLACEHOLDER, asset), "tags": tags})

    @property
    def sparkplug_node(self) -> tuple[str, str] | None:
        """The Sparkplug group and edge node."""
        levels = self.topic.split("/")
        return (levels[1], levels[3]) if self.format == "sparkplug" else None

    @property
    def topic_filter(self) -> str:
        """The filter to subscribe to. Sparkplug data can be decoded only with the node's other messages."""
        return "spBv1.0/{}/+/{}/#".format(*self.sparkplug_node) if self.sparkplug_node else self.topic
