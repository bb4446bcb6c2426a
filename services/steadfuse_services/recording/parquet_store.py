"""The recordings as Parquet: `<asset>/<day>/samples/<HHMM>.parquet`, and the same under `ticks`. Days are UTC."""

import fcntl
import hashlib
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from steadfuse.atomic_write import write_file_atomically
from steadfuse.config.root import Config
from steadfuse.files.long_format import build_long_table
from steadfuse.files.writer import UTC_TIMESTAMP_TYPE
from steadfuse.recording import Ints
from steadfuse.stored_formats import FIRST_FORMAT, check_format, quarantine_path
from steadfuse.timestamps import SECOND_US, to_datetime, to_microseconds
from steadfuse_edge.model import ModelDescription
from steadfuse_services.recording.batch_codec import BatchContents, PackedTicks
from steadfuse_services.storage.state_paths import get_state_path

SAMPLES_KIND = "samples"
TICKS_KIND = "ticks"
DAY_US = 86400 * SECOND_US
SLOT_LENGTHS_US = tuple(60 * minutes * SECOND_US for minutes in (1, 2, 5, 10, 30, 60, 240, 1440))
# A file is rewritten whenever its time slot gets new rows. These limit the memory per file and the work per fleet.
MAX_FILE_ROWS = 1_000_000
MAX_OPEN_ROWS = 8_000_000
MAX_DIRECTORY_NAME_LENGTH = 120  # characters
RECORDING_FORMAT = 1
FORMAT_METADATA_KEY = b"steadfuse.format"
# With the `valid` column present, `read_recording` treats no value as an error code.
SAMPLES_SCHEMA = pa.schema(
    {"time": UTC_TIMESTAMP_TYPE, "sensor": pa.string(), "value": pa.float64(), "valid": pa.bool_()}
)
READ_ERRORS = (pa.ArrowException, OSError, ValueError)


def choose_slot_length(description: ModelDescription, asset_count: int) -> int:
    samples_per_us = sum(1 / sensor.interval_us for sensor in description.sensors)
    return max(
        (
            slot_us
            for slot_us in SLOT_LENGTHS_US
            if slot_us * samples_per_us <= min(MAX_FILE_ROWS, MAX_OPEN_ROWS / asset_count)
        ),
        default=SLOT_LENGTHS_US[0],
    )


class ParquetStore:
    def __init__(self, config: Config) -> None:
        self.root = get_state_path(config, "recordings")
        self.inbox_directory = get_state_path(config, "inbox")
        # Temporary files are outside `recordings`, so that a reader of that directory never finds a partial file.
        self.temporary_directory = get_state_path(config, "drafts")
        self.read_errors: dict[Path, str] = {}  # These files were skipped, since the trainer may not quarantine them.

    def get_asset_directory(self, asset: str) -> Path:
        name = quote(asset, safe="").replace(".", "%2E")
        if len(name) > MAX_DIRECTORY_NAME_LENGTH:
            name = f"{name[:MAX_DIRECTORY_NAME_LENGTH]}-{hashlib.sha256(asset.encode()).hexdigest()[:12]}"
        return self.root / name

    def read_time_ranges(self, asset: str, kind: str) -> dict[Path, tuple[int, int]]:
        """Return the first and last time of each readable file of `asset` and `kind`."""
        time_ranges = {}
        for path in sorted(self.get_asset_directory(asset).glob(f"????-??-??/{kind}/*.parquet")):
            try:
                footer = pq.read_metadata(path)
                _check_schema(path, footer.schema.to_arrow_schema())
                statistics = [footer.row_group(group).column(0).statistics for group in range(footer.num_row_groups)]
                time_ranges[path] = (
                    min(entry.min_raw for entry in statistics),
                    max(entry.max_raw for entry in statistics),
                )
            except (*READ_ERRORS, AttributeError) as error:  # `statistics` is None where the footer has none
                self._record_read_error(path, error)
        return time_ranges

    def read_table(self, path: Path) -> pa.Table | None:
        """Return None for a file that cannot be read, and add it to `read_errors`."""
        try:
            return _read_table(path)
        except READ_ERRORS as error:
            self._record_read_error(path, error)
            return None

    def _record_read_error(self, path: Path, error: Exception) -> None:
        self.read_errors[path] = f"the recording {path} cannot be read, and is skipped: {error}"

    def write_batches(self, batches: Iterable[BatchContents], slot_us: int) -> list[Path]:
        """Merge `batches` into the files, idempotently. Return the new paths of files that had to be quarantined."""
        self.inbox_directory.mkdir(parents=True, exist_ok=True)
        with (self.inbox_directory / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # A second recorder would overwrite the new rows.
            shutil.rmtree(self.temporary_directory, ignore_errors=True)
            return self._merge_batches(batches, slot_us)

    def _merge_batches(self, batches: Iterable[BatchContents], slot_us: int) -> list[Path]:
        tables: dict[tuple[str, str], list[pa.Table]] = defaultdict(list)
        for contents in batches:
            for asset, sensors in contents.samples.items():
                signals = {sensor: samples.to_signal() for sensor, samples in sensors.items()}
                tables[asset, SAMPLES_KIND].append(build_long_table(signals, SAMPLES_SCHEMA))
            for asset, ticks in contents.ticks.items():
                tables[asset, TICKS_KIND].append(_build_ticks_table(ticks))
        quarantined_paths = []
        for (asset, kind), parts in tables.items():
            for start_us, table in _split_by_slot(concatenate_tables(parts), slot_us):
                path = (
                    self.get_asset_directory(asset)
                    / f"{to_datetime(start_us):%Y-%m-%d}"
                    / kind
                    / f"{to_datetime(start_us):%H%M}.parquet"
                )
                try:
                    table = concatenate_tables([_read_table(path), table]) if path.exists() else table
                except READ_ERRORS:
                    quarantined_paths.append(quarantine_path(path))
                with write_file_atomically(path, self.temporary_directory) as temporary_path:
                    _write_table(_sort_and_deduplicate(table), temporary_path)
        return quarantined_paths

    def delete_expired(self, now_us: int, retention_days: int, max_bytes: float) -> int:
        """Delete days older than `retention_days`, and then the oldest files until the rest fit in `max_bytes`.

        Age counts from an asset's newest day, so an idle plant keeps its history. Return the number of files that
        were deleted for `max_bytes`.
        """
        for asset_directory in self.root.glob("*"):
            day_directories = sorted(asset_directory.glob("????-??-??"))
            for day_directory in day_directories:
                newest_us = min(_parse_date_us(day_directories[-1].name), now_us)
                if _parse_date_us(day_directory.name) < newest_us - retention_days * DAY_US:
                    shutil.rmtree(day_directory)
        files = sorted(self.root.glob("*/????-??-??/*/*"), key=lambda path: (path.parents[1].name, path.name))
        sizes = np.array([path.stat().st_size for path in files], np.int64)
        deleted_count = int((sizes[::-1].cumsum() > max_bytes).sum())
        for path in files[:deleted_count]:
            path.unlink()
            if not any(path.parents[1].glob("*/*")):
                shutil.rmtree(path.parents[1])
        return deleted_count


def concatenate_tables(tables: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="default")


def get_times_us(table: pa.Table) -> Ints:
    return table["time"].cast(pa.int64()).to_numpy()


def _parse_date_us(text: str) -> int:
    return to_microseconds(datetime.fromisoformat(text).replace(tzinfo=UTC))


def _build_ticks_table(ticks: PackedTicks) -> pa.Table:
    columns = {name: pa.array(cells, pa.string()) for name, cells in ticks.text_columns.items()}
    columns |= {name: pa.array(cells, pa.float64()) for name, cells in ticks.numeric_columns.items()}
    return pa.table({"time": pa.array(ticks.times_us, UTC_TIMESTAMP_TYPE)} | dict(sorted(columns.items())))


def _split_by_slot(table: pa.Table, slot_us: int) -> Iterator[tuple[int, pa.Table]]:
    starts_us = get_times_us(table) // slot_us * slot_us
    for start_us in np.unique(starts_us).tolist():
        yield start_us, table.filter(starts_us == start_us)


def _sort_and_deduplicate(table: pa.Table) -> pa.Table:
    """Sort by sensor and time. Of two rows with the same time, keep the earlier one, as `preprocess` does."""
    time_us = get_times_us(table)
    sensor_indices = np.zeros(len(table), np.int32)
    if "sensor" in table.column_names:
        sensor_indices = pc.dictionary_encode(table["sensor"].combine_chunks()).indices.to_numpy()
    order = np.lexsort((time_us, sensor_indices))
    is_first = (np.diff(time_us[order], prepend=-1) != 0) | (np.diff(sensor_indices[order], prepend=-1) != 0)
    return table.take(order[is_first])


def _check_schema(path: Path, schema: pa.Schema) -> None:
    check_format(path, int((schema.metadata or {}).get(FORMAT_METADATA_KEY, FIRST_FORMAT)), RECORDING_FORMAT)
    if schema.names[:1] != ["time"]:
        raise ValueError("the file's first column is not `time`")


def _read_table(path: Path) -> pa.Table:
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        _check_schema(path, file.schema_arrow)
        return file.read()


def _write_table(table: pa.Table, path: Path) -> None:
    dictionary_columns = [name for name in table.column_names if name != "time"]
    pq.write_table(
        table.replace_schema_metadata({FORMAT_METADATA_KEY: str(RECORDING_FORMAT)}),
        path,
        compression="zstd",
        use_dictionary=dictionary_columns,
        column_encoding={"time": "DELTA_BINARY_PACKED"},
        write_page_checksum=True,
    )
