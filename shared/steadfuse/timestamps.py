"""Timestamps as microseconds since 1970 (UTC), and their conversion to ticks and datetimes."""

from datetime import UTC, datetime, timedelta

SECOND_US = 1_000_000  # Every time is in whole µs since 1970, UTC.

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MAX_TIME_US = 7_258_118_400 * SECOND_US  # the year 2200


def to_tick(time_us: int, period_us: int) -> int:
    """Return the index of the first tick that may use a sample from `time_us`."""
    return -(-time_us // period_us)


def to_datetime(time_us: int) -> datetime:
    return EPOCH + timedelta(microseconds=time_us)


def to_microseconds(time: datetime) -> int:
    return (time - EPOCH) // timedelta(microseconds=1)
