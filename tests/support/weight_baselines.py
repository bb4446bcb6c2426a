"""Supports tests of the weight baselines that a running monitor holds in memory."""

from datetime import UTC, datetime

from steadfuse import topics
from tests.support.live_servers import wait_until


def delete_saved_baselines(redis_client, client, keys):
    """Delete each asset's key in `keys`, so that a later value can only come from its monitor's memory.

    A monitor saves only what has changed since its last save, which may be very recent, so this waits for a tick.
    """
    redis_client.delete(*keys.values())
    deletion_time = datetime.now(UTC)

    def has_ticked(asset):
        statuses = client.get_json_payloads(topics.STATUS.format_name(asset))
        return statuses and datetime.fromisoformat(statuses[-1]["time"]) > deletion_time

    wait_until(lambda: all(map(has_ticked, keys)), "a later tick")
