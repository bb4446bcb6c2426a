"""The payloads that distribute models from the cloud tier and report their rollout."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, ConfigDict, Field, model_validator

from steadfuse.formatting import format_list
from steadfuse.lineage import Round
from steadfuse.messages.codec import JsonPayload, MsgpackPayload

MAX_MODEL_BYTES = 256 << 20
ModelId = Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")]
ModelAction = Literal["retrain", "mark", "unmark", "approve", "reject", "rollback"]
RolloutPhase = Literal["steady", "fetching", "shadow", "waiting", "probation", "returning"]


class ModelCommand(JsonPayload):
    """An operator's model command. `approve`, `reject` and `rollback` apply to all assets of this asset's shard.

    They name a `version` by its id: the one to run, the one not to run, and the one to leave. `mark` declares this
    asset's data from `start` to `end` the new normal, and `unmark` withdraws the marks that overlap that time.
    `retrain` may `accept` a list of sensors whose readings have shifted for a legitimate reason.
    """

    model_config = ConfigDict(extra="forbid")

    action: ModelAction
    version: ModelId | None = None
    start: AwareDatetime | None = None
    end: AwareDatetime | None = None
    accept: tuple[str, ...] = Field(default=(), max_length=100)
    by: str | None = Field(default=None, max_length=100)
    note: str | None = Field(default=None, max_length=1000)

    @property
    def is_for_trainer(self) -> bool:
        return self.action in ("retrain", "mark", "unmark")

    @property
    def author_note(self) -> str:
        return ", ".join(f"{key}: {value}" for key, value in (("by", self.by), ("note", self.note)) if value)

    def __str__(self) -> str:
        interval = f"from {self.start.isoformat()} to {self.end.isoformat()}" if self.start and self.end else None
        words = self.action, self.version, interval, f"and accept {format_list(self.accept)}" if self.accept else None
        return ", ".join(filter(None, [" ".join(filter(None, words)), self.author_note]))

    @model_validator(mode="after")
    def _check_action_fields(self) -> Self:
        if not self.is_for_trainer and self.version is None:
            raise ValueError(f"{self.action} needs a version")
        if self.accept and self.action != "retrain":
            raise ValueError("only retrain accepts a sensor")
        if self.action in ("mark", "unmark"):
            if not (self.start and self.end and self.start < self.end):
                raise ValueError(f"{self.action} needs a start, and an end after it")
            if self.start.year < 1971 or self.end.year >= 2200:
                raise ValueError("start and end must lie between 1971 and 2200")
        return self


class ModelVersion(JsonPayload):
    number: int
    id: ModelId
    parent: ModelId | None
    made: AwareDatetime  # the start of its retraining run
    size: int = Field(gt=0, le=MAX_MODEL_BYTES)  # in bytes, as transferred
    checksum: str  # the SHA-256 of those bytes

    def __str__(self) -> str:
        return f"version {self.number} ({self.id})"


class RetrainingAttempt(JsonPayload):
    """One retraining run."""

    time: AwareDatetime
    by: str
    text: str
    version: ModelId | None  # None unless the candidate passed the gate
    found: Round | None  # None if the run failed before the gate


class NormalInterval(JsonPayload):
    asset: str
    start: AwareDatetime
    end: AwareDatetime
    made: AwareDatetime
    signature: str

    def has_overlap(self, asset: str, start: datetime, end: datetime) -> bool:
        return asset == self.asset and start < self.end and self.start < end


class ModelCatalogue(JsonPayload):
    """The model store of the configured model, whose id is `<family>`. The last of `versions` is the one to deploy."""

    versions: tuple[ModelVersion, ...] = Field(min_length=1)
    attempts: tuple[RetrainingAttempt, ...] = ()
    marks: tuple[NormalInterval, ...] = ()
    recorded: tuple[str, ...] = ()  # the assets
    training_since: AwareDatetime | None = None
    next_round: AwareDatetime | None = None

    def find_version(self, model: str | None) -> ModelVersion | None:
        return next((version for version in self.versions if version.id == model), None)


class RolloutStatus(JsonPayload):
    """The model that a fusion service runs, and the rollout's `phase`. `declined` maps each declined id to a reason."""

    time: AwareDatetime
    family: ModelId
    assets: tuple[str, ...] = Field(min_length=1)
    active: ModelId
    previous: ModelId | None  # the target of a rollback
    candidate: ModelId | None
    phase: RolloutPhase
    declined: dict[ModelId, str]


class ModelMetadata(MsgpackPayload):
    """The description and tables of the model that fusion runs, for the other services."""

    family: ModelId
    version: ModelId
    description: str  # JSON
    tables: bytes  # safetensors


class ChunkRequest(MsgpackPayload):
    """A request for a model's bytes, starting at `offset`."""

    group: str = Field(pattern=r"^[0-9a-f]{8}$")
    version: ModelId
    offset: int = Field(ge=0, le=MAX_MODEL_BYTES)


class ModelChunk(MsgpackPayload):
    """The response to a fetch request. `data` is empty at the end of the model."""

    version: ModelId
    offset: int
    data: bytes
