"""The root model of the config file."""

from pathlib import Path
from typing import Any, Literal, Self

from platformdirs import user_state_path
from pydantic import Field, field_validator, model_validator

from steadfuse.config.access import AccessConfig
from steadfuse.config.controller import ControllerConfig
from steadfuse.config.dashboard import DashboardConfig
from steadfuse.config.prognosis import PrognosisConfig
from steadfuse.config.retraining import RetrainingConfig
from steadfuse.config.sensors import SensorConfig
from steadfuse.config.servers import BrokerConfig, ConfigPath, RedisConfig
from steadfuse.config.sources import SourceConfig
from steadfuse.sharding import MAX_SHARDS, get_shard
from steadfuse.topic_filters import check_name
from steadfuse.topics import SHARDED_ROLES
from steadfuse.validation import StrictModel


class Config(StrictModel):
    model: ConfigPath | None = None
    assets: tuple[str, ...] = ()
    instance: str | None = Field(default=None, pattern=r"^[\w.-]{1,40}$")  # distinguishes these services from others
    shards: int = Field(default=1, ge=1, le=MAX_SHARDS, strict=True)  # over which the assets are split
    shard: int | None = Field(default=None, ge=0, strict=True)  # the shard that runs here; None: all
    clock: Literal["wall", "data"] = "wall"
    lateness: float | None = Field(default=None, gt=0)  # seconds; by default one period, and at most 2
    state: ConfigPath | None = None  # the directory for all persistent state
    home_assistant: bool = False  # whether to publish discovery messages for each asset
    broker: BrokerConfig = BrokerConfig()
    redis: RedisConfig = RedisConfig()
    dashboard: DashboardConfig = DashboardConfig()
    access: AccessConfig = AccessConfig()
    sensors: dict[str, SensorConfig] = {}  # noqa: RUF012
    sources: tuple[SourceConfig, ...] = ()
    controller: ControllerConfig | None = None
    prognosis: PrognosisConfig | None = None
    retraining: RetrainingConfig | None = None

    def merge_site_config(self, site: "Config") -> "Config":
        """Return a copy with the state directory and dashboard address of `site`, and its servers where none is set."""
        update: dict[str, Any] = {
            name: getattr(site, name) for name in ("broker", "redis") if not getattr(self, name).url
        }
        # The site's setting applies only on its own broker, whose access lists stop others from announcing a model.
        update["retraining"] = self.retraining or (None if self.broker.url else site.retraining)
        dashboard_update = self.dashboard.model_dump(exclude_unset=True, exclude={"host", "port"})
        dashboard_update["users"] = site.dashboard.users | self.dashboard.users
        return self.model_copy(
            update=update | {"state": site.state, "dashboard": site.dashboard.model_copy(update=dashboard_update)}
        )

    @property
    def state_directory(self) -> Path:
        return self.state or user_state_path("steadfuse")

    @property
    def recorded_assets(self) -> tuple[str, ...]:
        """The assets whose data goes to the cloud tier."""
        return (self.retraining and self.retraining.assets) or self.assets

    @property
    def has_life_model(self) -> bool:
        return bool(self.prognosis and self.prognosis.model)

    @property
    def shard_assets(self) -> tuple[str, ...]:
        """The assets of this shard."""
        return tuple(asset for asset in self.assets if self.shard in (None, get_shard(asset, self.shards)))

    @property
    def shard_recorded_assets(self) -> tuple[str, ...]:
        shard_assets = {*self.shard_assets}
        return tuple(asset for asset in self.recorded_assets if asset in shard_assets)

    def split_by_shard(self, role: str) -> list["Config"]:
        """Return the config for each process of the service `role`. A shard without assets gets no process."""
        if role not in SHARDED_ROLES:
            return [self]
        shards = sorted({get_shard(asset, self.shards) for asset in self.shard_assets})
        return [self.model_copy(update={"shard": shard}) for shard in shards]

    def get_service_name(self, role: str, asset: str | None = None) -> str:
        """Return the name in the presence topic of `role`: on the shard of `asset` if given, and else on this shard."""
        shard = get_shard(asset, self.shards) if asset and role in SHARDED_ROLES else self.shard
        parts = role, self.instance, shard if self.shards > 1 else None
        return "-".join(str(part) for part in parts if part is not None)

    @model_validator(mode="after")
    def _check_shard_index(self) -> Self:
        if self.shard is not None and self.shard >= self.shards:
            raise ValueError(
                f"there is no shard {self.shard}: shards are numbered from 0, and `shards` is {self.shards}"
            )
        return self

    @model_validator(mode="after")
    def _check_recorded_assets(self) -> Self:
        if self.assets and (unknown := {*self.recorded_assets} - {*self.assets}):
            raise ValueError(f"retraining.assets: {min(unknown)!r} is not among the config's assets")
        return self

    @field_validator("assets")
    @classmethod
    def _check_asset_names(cls, assets: tuple[str, ...]) -> tuple[str, ...]:
        for asset in assets:
            check_name(asset)
            if asset.startswith("_"):
                raise ValueError(f"asset names that start with _ are reserved: {asset}")
        return tuple(dict.fromkeys(assets))
