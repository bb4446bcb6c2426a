"""Downloads a model over the broker in chunks, and repeats a request after a lost message or an outage."""

from steadfuse.errors import SteadfuseError
from steadfuse.messages.model_rollout import ChunkRequest, ModelChunk, ModelVersion
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.model_directory import compute_checksum

CHUNK_BYTES = 128 << 10
RETRY_TIMEOUT_US = 5 * SECOND_US


class ModelDownload:
    def __init__(self, version: ModelVersion, group_id: str) -> None:
        self.version = version
        self.group_id = group_id
        self.is_complete = False
        self._received = bytearray()
        self._last_request_us = 0

    def create_request(self, now_us: int) -> ChunkRequest | None:
        if self.is_complete or abs(now_us - self._last_request_us) < RETRY_TIMEOUT_US:
            return None
        self._last_request_us = now_us
        return ChunkRequest(group=self.group_id, version=self.version.id, offset=len(self._received))

    def add_chunk(self, chunk: ModelChunk) -> None:
        if not self.is_complete and (chunk.version, chunk.offset) == (self.version.id, len(self._received)):
            self._received += chunk.data
            self.is_complete = not chunk.data or len(self._received) >= self.version.size
            self._last_request_us = 0

    def get_verified_bundle(self) -> bytes:
        bundle = bytes(self._received)
        expected_size = self.version.size
        if len(bundle) < expected_size:
            raise SteadfuseError(f"the download is truncated: {len(bundle):,} of {expected_size:,} bytes arrived")
        if compute_checksum(bundle) != self.version.checksum:
            raise SteadfuseError("the download does not match the checksum that the trainer announced")
        return bundle
