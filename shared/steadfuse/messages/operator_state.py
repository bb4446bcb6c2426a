"""The payloads that make operator actions durable."""

from typing import Literal

from pydantic import AwareDatetime, Field, JsonValue, computed_field

from steadfuse.messages.codec import JsonPayload
from steadfuse.validation import StrictModel

MAX_RECEIPT_COUNT = 32  # for each asset and service


class StoredSetting(StrictModel):
    """One operator setting. Of two replicas, the one with the higher `revision` wins."""

    value: JsonValue
    revision: int = Field(ge=0)


class ActionReceipt(StrictModel):
    """The outcome of one action, from which its event is rebuilt if the broker delivers the action again."""

    key: str = Field(max_length=32)
    time_us: int = Field(ge=0)
    refusal: str | None = None


class OperatorState(JsonPayload):
    """What operators have set for one asset in one service. The service reads it back when it starts.

    `is_complete` is false while the service has yet to read Redis. `is_stopped` is true after a clean exit.
    """

    version: Literal[1] = 1
    is_complete: bool = True
    is_stopped: bool = False
    settings: dict[str, StoredSetting]
    receipts: list[ActionReceipt] = Field(max_length=MAX_RECEIPT_COUNT)


class StorageAlarm(JsonPayload):
    """Whether a service can save its state. While `state` is `failing`, `text` names the store and the error."""

    time: AwareDatetime
    state: Literal["ok", "failing"]
    text: str = Field(default="", max_length=1000)

    @computed_field
    def state_code(self) -> int:
        return int(self.state == "failing")
