"""The assignment of assets to shards."""

from collections import Counter

import pytest

from steadfuse.config.root import Config
from steadfuse.sharding import get_shard

ASSETS = ["pump1", "pump2", "pump3", "pump4", "pump5"]


def test_shard_hash_is_stable():
    """Hosts that run different versions have to agree."""
    assert [[get_shard(asset, shards) for asset in ASSETS] for shards in (2, 3)] == [[0, 1, 1, 1, 1], [0, 1, 2, 1, 1]]


def test_shards_are_balanced_and_new_shard_moves_only_its_assets():
    fleet = [f"pump{number}" for number in range(2000)]
    for shards in range(1, 8):
        assert all(get_shard(asset, shards + 1) in (get_shard(asset, shards), shards) for asset in fleet)
        sizes = Counter(get_shard(asset, shards) for asset in fleet)
        assert [sizes[shard] for shard in range(shards)] == pytest.approx([2000 / shards] * shards, rel=0.2)


def test_empty_shard_has_no_process():
    assert [part.shard_assets for part in Config(assets=("pump",), shards=9).split_by_shard("fusion")] == [("pump",)]
