"""Assign assets to shards."""

import hashlib
from functools import lru_cache

MAX_SHARDS = 256


@lru_cache(maxsize=65536)
def get_shard(asset: str, shard_count: int) -> int:
    """Return the shard of `asset` by rendezvous hashing, so that assets move only to a newly added shard."""
    return max(range(shard_count), key=lambda shard: hashlib.sha256(f"{shard}/{asset}".encode()).digest())
