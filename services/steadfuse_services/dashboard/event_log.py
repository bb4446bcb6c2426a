"""Persistent storage of events and of the ticks around each alarm, in one SQLite file that one thread uses."""

import json
import secrets
import shutil
import sqlite3
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
from pydantic import ValidationError

from steadfuse.errors import SteadfuseError
from steadfuse.messages.alarms import Event
from steadfuse.recording import Floats
from steadfuse.stored_formats import FIRST_FORMAT, check_format, quarantine_path
from steadfuse.timestamps import to_microseconds
from steadfuse.validation import format_first_error
from steadfuse_edge.result_columns import ResultColumns

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
EVENT_LOG_FORMAT = 1  # in SQLite's `user_version`, which is 0 until it is set
MAX_STORED_EVENTS = 1_000_000
MIN_FREE_BYTES = 128 * 1024  # below which SQLite may fail to create its index and write-ahead log
SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS secret (only INTEGER PRIMARY KEY, bytes BLOB);
    CREATE TABLE IF NOT EXISTS events (asset TEXT, id TEXT, time INTEGER, kind TEXT, event TEXT, UNIQUE (asset, id));
    CREATE INDEX IF NOT EXISTS events_by_time ON events (time, id);
    CREATE INDEX IF NOT EXISTS events_by_asset ON events (asset, time, id);
    CREATE TABLE IF NOT EXISTS pieces (
        asset TEXT, start INTEGER, period INTEGER, size INTEGER, names TEXT, rows BLOB, UNIQUE (asset, start)
    );
    CREATE INDEX IF NOT EXISTS pieces_by_size ON pieces (size);
"""


class TickChunk(NamedTuple):
    """A fixed interval of ticks, so that alarms that are close in time share their data."""

    asset: str
    start_us: int
    period_us: int
    column_names: list[str]
    rows: Floats


class LoggedEvent(NamedTuple):
    asset: str
    event: Event

    @property
    def sort_key(self) -> tuple[int, str]:
        """The key by which the log is ordered: the event's time in µs, and its id."""
        return to_microseconds(self.event.time), self.event.id


def _recover_from_corruption(
    method: Callable[Concatenate["EventLog", Parameters], Result],
) -> Callable[Concatenate["EventLog", Parameters], Result]:
    """Repeat a failed call of `method` on a new file, because SQLite detects a corrupt page only on reading it."""

    @wraps(method)
    def call_method(event_log: "EventLog", /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return method(event_log, *args, **kwargs)
        except sqlite3.DatabaseError as error:
            primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if primary_code not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            event_log._replace_file(error)
        return method(event_log, *args, **kwargs)

    return call_method


class EventLog:
    def __init__(self, path: Path, max_bytes: float) -> None:
        self.path = path
        self.max_bytes = max_bytes
        self.errors: deque[str] = deque(maxlen=100)  # messages about damaged data, which the caller reports
        self.secret = secrets.token_bytes(32)
        self._is_in_memory = False
        try:
            _recover_from_corruption(EventLog._open_file)(self)
        except (OSError, ValueError, sqlite3.Error) as error:
            if not path.parent.is_dir() or shutil.disk_usage(path.parent).free >= MIN_FREE_BYTES:
                raise SteadfuseError(f"cannot use the logbook {path}: {error}") from error
            self._open_memory()

    def _open_memory(self) -> None:
        """Use an in-memory database while the disk is full, because operators need the dashboard then."""
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.executescript(SCHEMA)
        self._is_in_memory = True

    def _switch_to_file(self) -> None:
        if shutil.disk_usage(self.path.parent).free < MIN_FREE_BYTES:
            raise sqlite3.OperationalError("the disk is full")
        self._open_file()
        self._is_in_memory = False

    def _open_file(self) -> None:
        self.path.touch(0o600)
        self._db = sqlite3.connect(self.path, check_same_thread=False)
        # SQLite would otherwise fail a whole query for one cell that is not UTF-8.
        self._db.text_factory = lambda cell: cell.decode(errors="replace")
        (stored_format,) = self._db.execute("PRAGMA user_version").fetchone()
        check_format(self.path, stored_format or FIRST_FORMAT, EVENT_LOG_FORMAT)
        self._db.executescript(SCHEMA)
        if not stored_format:
            self._db.execute(f"PRAGMA user_version = {EVENT_LOG_FORMAT}")
        with self._db as db:
            db.execute("INSERT OR IGNORE INTO secret VALUES (0, ?)", [self.secret])
        self.secret = self._db.execute("SELECT bytes FROM secret").fetchone()[0]

    def _replace_file(self, cause: sqlite3.DatabaseError) -> None:
        try:
            quarantined_path = quarantine_path(self.path)
            # The write-ahead log holds the newest events. It moves before the connection closes, which may delete it.
            for suffix in ("-wal", "-shm"):
                with suppress(FileNotFoundError):
                    Path(f"{self.path}{suffix}").rename(f"{quarantined_path}{suffix}")
            self._db.close()
            self.errors.append(
                f"{self.path} is damaged ({cause}); it is kept as {quarantined_path.name}, and a new one begins"
            )
            self._open_file()
        except OSError as error:
            raise sqlite3.OperationalError(f"{cause}, and it cannot be replaced: {error.strerror}") from error

    @_recover_from_corruption
    def write_records(self, events: Sequence[tuple[str, Event]], chunks: Sequence[TickChunk]) -> None:
        """Store `events` and `chunks`, ignoring duplicate events.

        The oldest records are deleted beyond `MAX_STORED_EVENTS` events or `max_bytes` of chunks.
        """
        if self._is_in_memory:
            self._switch_to_file()
        with self._db as db:
            event_rows = [
                (asset, event.id, to_microseconds(event.time), event.kind, event.model_dump_json())
                for asset, event in events
            ]
            db.executemany("INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?)", event_rows)
            db.execute("DELETE FROM events WHERE rowid <= (SELECT max(rowid) FROM events) - ?", [MAX_STORED_EVENTS])
            for chunk in chunks:
                self._merge_chunk(chunk)
            excess_bytes = db.execute("SELECT total(size) FROM pieces").fetchone()[0] - self.max_bytes if chunks else 0
            while excess_bytes > 0:
                row_id, size_bytes = db.execute("SELECT rowid, size FROM pieces ORDER BY rowid LIMIT 1").fetchone()
                db.execute("DELETE FROM pieces WHERE rowid = ?", [row_id])
                excess_bytes -= size_bytes

    def _merge_chunk(self, chunk: TickChunk) -> None:
        """Store `chunk`, filling its NaNs from the stored copy, which holds the ticks from before a restart."""
        rows = chunk.rows
        for stored in self._read_chunks(chunk.asset, chunk.start_us, chunk.start_us):
            if (stored.period_us, stored.column_names, stored.rows.shape) == (
                chunk.period_us,
                chunk.column_names,
                rows.shape,
            ):
                rows = np.where(np.isnan(rows), stored.rows, rows)
        compressed = zlib.compress(rows.T.astype("<f8").tobytes(), 1)
        self._db.execute(
            "INSERT OR REPLACE INTO pieces VALUES (?, ?, ?, ?, ?, ?)",
            [chunk.asset, chunk.start_us, chunk.period_us, len(compressed), json.dumps(chunk.column_names), compressed],
        )

    def _read_chunks(self, asset: str, first_start_us: int, last_start_us: int) -> list[TickChunk]:
        query = "SELECT start, period, names, rows FROM pieces WHERE asset = ? AND start BETWEEN ? AND ? ORDER BY start"
        chunks = []
        for start_us, period_us, names_json, compressed in self._db.execute(
            query, [asset, first_start_us, last_start_us]
        ):
            try:
                names = json.loads(names_json)
                rows = np.frombuffer(zlib.decompress(compressed), "<f8").reshape(len(names), -1).T
            except (ValueError, TypeError, zlib.error) as error:
                self.errors.append(f"skipped the ticks of {asset} from {start_us} µs in {self.path}: {error}")
            else:
                chunks.append(TickChunk(asset, start_us, period_us, names, rows))
        return chunks

    @_recover_from_corruption
    def read_ticks(self, asset: str, first_start_us: int, last_start_us: int) -> ResultColumns:
        """Return the chunks of `asset` that start from `first_start_us` to `last_start_us`, or {} if there are none.

        A column that a chunk lacks is filled with NaN.
        """
        chunks = self._read_chunks(asset, first_start_us, last_start_us)
        chunk_columns = [dict(zip(chunk.column_names, chunk.rows.T, strict=True)) for chunk in chunks]
        times = [chunk.start_us + chunk.period_us * np.arange(len(chunk.rows)) for chunk in chunks]
        columns = {
            name: np.concatenate(
                [
                    columns_by_name.get(name, chunk_times * np.nan)
                    for columns_by_name, chunk_times in zip(chunk_columns, times, strict=True)
                ]
            )
            for name in dict.fromkeys(name for columns_by_name in chunk_columns for name in columns_by_name)
        }
        return columns and {"time": np.concatenate(times).astype("datetime64[us]")} | columns

    @_recover_from_corruption
    def read_events(
        self, max_count: int, asset: str | None = None, kinds: Sequence[str] = (), before: tuple[int, str] | None = None
    ) -> list[LoggedEvent]:
        """Return up to `max_count` events, newest first, filtered by `asset` and `kinds` if those are given.

        For pagination, `before` is the `sort_key` of the last event that the previous call returned.
        """
        values_by_condition: dict[str, Sequence[object]] = {
            "asset = ?": [asset] if asset else [],
            f"kind IN ({','.join('?' * len(kinds))})": kinds,
            "(time, id) < (?, ?)": before or (),
        }
        conditions = {condition: values for condition, values in values_by_condition.items() if values}
        query = f"SELECT asset, event FROM events WHERE {' AND '.join(['1', *conditions])} ORDER BY time DESC, id DESC"
        # A LIMIT would count damaged rows too. An index gives the order, so SQLite reads only the consumed rows.
        with closing(self._db.execute(query, [value for values in conditions.values() for value in values])) as rows:
            readable = (LoggedEvent(name, event) for name, text in rows if (event := self._parse_event(name, text)))
            return list(islice(readable, max_count))

    @_recover_from_corruption
    def find_event(self, asset: str, event_id: str) -> Event | None:
        stored_row = self._db.execute(
            "SELECT event FROM events WHERE asset = ? AND id = ?", [asset, event_id]
        ).fetchone()
        return self._parse_event(asset, stored_row[0]) if stored_row else None

    def _parse_event(self, asset: str, text: str) -> Event | None:
        try:
            return Event.model_validate_json(text)
        except ValidationError as error:
            self.errors.append(f"skipped an event of {asset}, which stays in {self.path}: {format_first_error(error)}")
            return None

    def close(self) -> None:
        self._db.close()
