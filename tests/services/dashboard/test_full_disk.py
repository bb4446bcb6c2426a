"""The event log on a full disk."""

import sqlite3

import pytest

from steadfuse.messages.alarms import Event
from steadfuse_services.dashboard.event_log import EventLog


def test_event_log_opens_on_full_disk_and_writes_once_space_is_freed(small_disk):
    old_event, new_event = (Event.create_for_asset("pump", time_us, "mode", "the mode is safe") for time_us in (1, 2))
    event_log = EventLog(small_disk / "logbook.sqlite", 1e6)
    event_log.write_records([("pump", old_event)], [])
    event_log.close()
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(1 << 20))

    event_log = EventLog(small_disk / "logbook.sqlite", 1e6)
    assert event_log.read_events(10) == []
    with pytest.raises(sqlite3.Error, match="full"):
        event_log.write_records([("pump", new_event)], [])
    (small_disk / "filler").unlink()
    event_log.write_records([("pump", new_event)], [])
    assert [logged.event for logged in event_log.read_events(10)] == [new_event, old_event]
