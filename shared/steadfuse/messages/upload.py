"""The payloads that upload recordings to the cloud tier."""

from typing import Annotated

from pydantic import Field

from steadfuse.messages.codec import MsgpackPayload

SerialNumber = Annotated[int, Field(ge=0, lt=1 << 62)]


class UploadBatch(MsgpackPayload):
    """A few seconds of samples and statuses, compressed. The batch is sent again until it is acknowledged."""

    serial: SerialNumber
    data: bytes


class UploadAck(MsgpackPayload):
    """Acknowledges that the batch with this `serial` is on the recorder's disk."""

    serial: SerialNumber
