"""Times the reading of large recordings, each in a new process so that imports count. Needs Linux."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.features.resource_usage import measure_command

START_TIME = np.datetime64("2024-01-01", "s")
BATCH_ROW_COUNT = 200_000
INSPECT_SCRIPT = "from steadfuse_services.cli import main; main(['inspect', '--json', *sys.argv[1:]])"
READ_SCRIPT = "from steadfuse.files import read_recording; read_recording(sys.argv[1])"
rng = np.random.default_rng(0)


def generate_wide_rows(first_row: int) -> pa.Table:
    """Twelve sensors with two decimals, at ISO times."""
    columns = {f"sensor {number}": rng.normal(50, 5, BATCH_ROW_COUNT).round(2) for number in range(12)}
    return pa.table({"time": START_TIME + first_row + np.arange(BATCH_ROW_COUNT), **columns})


def generate_long_rows(first_row: int) -> pa.Table:
    """Ten tags with day-first dates, decimal commas, a quality column and text among the values."""
    rows = first_row + np.arange(BATCH_ROW_COUNT)
    seconds = pa.array(START_TIME + np.arange(rows[0] // 10, rows[-1] // 10 + 1))
    values = pc.replace_substring(pa.array(rng.normal(50, 5, len(rows)).round(2)).cast(pa.string()), ".", ",")
    return pa.table(
        {
            "tag": pa.array([f"TT{number}" for number in range(10)]).take(rows % 10),
            "time": pc.strftime(seconds, "%d/%m/%Y %H:%M:%S").take((rows - first_row) // 10),
            "value": pc.if_else(rows % 997 == 0, "unavailable", values),
            "quality": np.where(rows % 499 == 0, 0, 192),
        }
    )


def generate_digit_rows(first_row: int) -> pa.Table:
    """Thirty sensors of one digit each, at Unix times, which maximises the cells in a file."""
    columns = {f"sensor {number}": rng.integers(0, 10, BATCH_ROW_COUNT) for number in range(30)}
    return pa.table({"time": START_TIME.astype(int) + first_row + np.arange(BATCH_ROW_COUNT), **columns})


def generate_terse_rows(first_row: int) -> pa.Table:
    """Ten tags of one letter, with values of one digit, which maximises the rows in a long file."""
    rows = first_row + np.arange(BATCH_ROW_COUNT)
    tags = pa.array(list("abcdefghij")).take(rows % 10)
    return pa.table({"time": START_TIME.astype(int) + rows // 10, "tag": tags, "value": rng.integers(0, 10, len(rows))})


def write_csv(path: Path, generate_rows: Callable[[int], pa.Table], separator: str, size_bytes: int) -> None:
    with path.open("wb") as file:
        row = 0
        while file.tell() < size_bytes:
            options = pyarrow.csv.WriteOptions(include_header=not row, delimiter=separator, quoting_style="none")
            pyarrow.csv.write_csv(generate_rows(row), file, options)
            row += BATCH_ROW_COUNT


def write_parquet(path: Path, row_count: int) -> None:
    time = pa.array(START_TIME + np.arange(row_count) // 6 * np.timedelta64(1000, "us"), pa.timestamp("us", "UTC"))
    sensor = pa.DictionaryArray.from_arrays(
        np.arange(row_count, dtype=np.int32) % 6, [f"sensor {number}" for number in range(6)]
    )
    pq.write_table(pa.table({"time": time, "sensor": sensor, "value": rng.normal(size=row_count)}), path)


def measure_script(title: str, script: str, path: Path) -> None:
    seconds, cpu_seconds, peak_bytes = measure_command([sys.executable, "-c", f"import sys; {script}", path])
    click.echo(
        f"{title}, {path.stat().st_size / 1e6:.0f} MB: {seconds:.2f} s, "
        f"{cpu_seconds:.2f} s of CPU, {peak_bytes / 1e6:.0f} MB at the peak"
    )


@click.command()
@click.option("--megabytes", default=1000, show_default=True, help="Size of each CSV file.")
def main(megabytes: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "recording")
        for name, generate_rows, separator in (
            ("wide", generate_wide_rows, ","),
            ("long", generate_long_rows, ";"),
            ("digits", generate_digit_rows, ","),
            ("terse", generate_terse_rows, ","),
        ):
            write_csv(path, generate_rows, separator, megabytes * 10**6)
            measure_script(f"inspect, {name} CSV", INSPECT_SCRIPT, path)
        write_parquet(path, 6_000_000)
        for _ in range(3):
            measure_script("read_recording, long Parquet of 6 million rows", READ_SCRIPT, path)


if __name__ == "__main__":
    main()
