"""A service's state in Redis, read and written on a thread of its own so that no tick waits for it."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from steadfuse.config.servers import RedisConfig
from steadfuse_services.runtime.error_log import ErrorLog

CHECK_INTERVAL_S = 0.5
TIMEOUT_S = 2
# The version of every record under steadfuse/. A Redis without this key holds version 1.
FORMAT_KEY = "steadfuse/_format"
FORMAT_VERSION = b"1"


class FormatError(redis.RedisError):
    """The records have a version that this release does not read."""


class RedisStore:
    def __init__(self, server: RedisConfig, keys: Sequence[str], error_log: ErrorLog) -> None:
        self.server = server
        self.keys = keys
        self.error_log = error_log
        options: dict[str, Any] = {"ssl_ca_certs": server.ca_file} if server.is_encrypted else {}
        self._redis = redis.Redis.from_url(
            server.url or "",
            username=server.username,
            password=server.get_password(),
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
            **options,
        )
        self.initial_state: Future[dict[str, bytes]] = Future()
        self.error: str | None = None  # of the last synchronisation
        self._latest_records: dict[str, bytes] = {}
        self._written_records: dict[str, bytes] = {}
        self._server_run_id: object = None
        self._next_check_s = 0.0
        self._wake_event = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run_worker, daemon=True)
        self._thread.start()

    def save(self, state: Mapping[str, bytes]) -> None:
        """Queue `state` for writing. Call this often, even with no state: the thread runs only after a call."""
        if state or time.monotonic() >= self._next_check_s:
            self._latest_records.update(state)
            self._next_check_s = time.monotonic() + CHECK_INTERVAL_S
            self._wake_event.set()

    def is_pending(self, keys: Iterable[str]) -> bool:
        """Return whether a write of any of `keys` has neither succeeded nor failed yet."""
        return self.error is None and any(
            self._written_records.get(key) is not self._latest_records.get(key) for key in keys
        )

    def close(self) -> None:
        self._is_closing = True
        self._wake_event.set()
        if self.initial_state.done():  # until then, nothing is saved
            self._thread.join(2 * TIMEOUT_S)

    def _run_worker(self) -> None:
        while True:
            is_last_iteration = self._is_closing
            self._wake_event.clear()
            try:
                self._synchronize_records()
                self.error = None
            except redis.RedisError as error:
                self.error = f"cannot use Redis at {self.server.url}: {error}"
                self.error_log.record_error("Redis failure", f"{self.error}; state waits for it")
                self._server_run_id = None
            if is_last_iteration:
                return
            self._wake_event.wait(None if self.initial_state.done() else CHECK_INTERVAL_S)

    def _synchronize_records(self) -> None:
        if not self.initial_state.done():
            values: Any = self._redis.mget([FORMAT_KEY, *self.keys])
            if (version := values.pop(0)) not in (None, FORMAT_VERSION):
                raise FormatError(f"{FORMAT_KEY} is {version!r}, and this release reads {FORMAT_VERSION!r}")
            stored_records = {key: value for key, value in zip(self.keys, values, strict=True) if value is not None}
            self._latest_records = stored_records | {FORMAT_KEY: FORMAT_VERSION}
            self.initial_state.set_result(stored_records)
        # A Redis that has restarted may have lost anything, and the client reconnects to it silently.
        # A running Redis loses keys by FLUSHALL or eviction.
        run_id = self._redis.info("server")["run_id"]
        if run_id != self._server_run_id or self._redis.exists(*self._written_records) != len(self._written_records):
            self._server_run_id = run_id
            self._written_records = {}
        changed_records = {
            key: value
            for key, value in self._latest_records.copy().items()
            if self._written_records.get(key) is not value
        }
        if changed_records:
            self._redis.mset(changed_records)
            self._written_records.update(changed_records)
