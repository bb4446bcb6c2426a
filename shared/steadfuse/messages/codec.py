"""The payloads' base classes: msgpack for samples and traffic between services, JSON for the rest."""

from typing import Self

import msgpack
from pydantic import BaseModel, ConfigDict

from steadfuse.validation import StrictModel


class MsgpackPayload(StrictModel):
    def encode(self) -> bytes:
        return msgpack.packb(self.model_dump())

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        try:
            fields = msgpack.unpackb(payload)
        except (ValueError, TypeError) as error:
            raise ValueError("the payload is not msgpack") from error
        return cls.model_validate(fields)


class JsonPayload(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        return cls.model_validate_json(payload)
