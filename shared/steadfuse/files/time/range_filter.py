"""Apply `--since` and `--until` to a recording."""

from collections.abc import MutableMapping
from datetime import UTC, datetime

import numpy as np

from steadfuse.errors import SteadfuseError
from steadfuse.files.options import ReadOptions
from steadfuse.files.time.date_parsing import format_iso_time
from steadfuse.files.time.timezones import parse_timezone, to_utc
from steadfuse.recording import Signal, get_time_range
from steadfuse.timestamps import to_microseconds


def apply_time_range(recording: MutableMapping[str, Signal], options: ReadOptions) -> None:
    """Trim `recording` in place to [`options.since`, `options.until`), so that one time splits a file in two."""
    if options.since is None and options.until is None:
        return
    start_us, end_us = get_time_range(recording)
    since_us = start_us if options.since is None else parse_time_option(options.since, options.timezone)
    until_us = end_us + 1 if options.until is None else parse_time_option(options.until, options.timezone)
    for name in list(recording):
        if len((part := recording.pop(name).slice_time(since_us - 1, until_us - 1)).time):
            recording[name] = part
    if not recording:
        raise SteadfuseError(
            f"--since and --until leave no reading of those "
            f"from {format_iso_time(start_us)}Z to {format_iso_time(end_us)}Z"
        )


def parse_time_option(text: str, zone: str | None) -> int:
    try:
        time = datetime.fromisoformat(text.strip().replace(" UTC", "Z"))
    except ValueError:
        raise SteadfuseError(f"{text!r} is not a time like 2026-03-14 or 2026-03-14T09:30") from None
    if time.tzinfo or zone is None:
        return to_microseconds(time.replace(tzinfo=time.tzinfo or UTC))
    return int(to_utc(np.array([to_microseconds(time.replace(tzinfo=UTC))]), parse_timezone(zone))[0])
