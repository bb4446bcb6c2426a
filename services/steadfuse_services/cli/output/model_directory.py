"""Lists the files of a model directory, and warns that its archive holds raw plant data."""

from pathlib import Path

import click
import pyarrow.parquet as pq

from steadfuse_edge.model_directory import ARCHIVE_FILE, FUSION_KIND, GRAPH_FILE, TABLES_FILE, WEIGHTS_FILE


def show_model_files(directory: Path, *, is_stderr: bool = False) -> None:
    sample_count = pq.read_metadata(directory / ARCHIVE_FILE).num_rows
    model_files = ", ".join((FUSION_KIND.description_file, GRAPH_FILE, TABLES_FILE, WEIGHTS_FILE))
    click.echo(
        f"{directory} holds the model ({model_files}) and, in {ARCHIVE_FILE}, {sample_count:,} raw samples of your "
        f"data with their timestamps. Only retraining reads {ARCHIVE_FILE}: omit it from any copy that you deploy to "
        "the edge or share.",
        err=is_stderr,
    )
