"""`steadfuse prognosis cycles`"""

import os
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import click

from steadfuse.errors import SteadfuseError
from steadfuse.files import ReadOptions
from steadfuse_services.cli.options import PATH_TYPE, add_reading_options

RESERVED_COLUMNS = ("unit", "cycle", "class")


@click.command()
@click.argument("units", metavar="UNIT...", type=PATH_TYPE, nargs=-1, required=True)
@click.option(
    "--config", "config_file", type=PATH_TYPE, metavar="FILE", required=True, help="The plant's config, as for `run`."
)
@click.option(
    "--out", "output_file", type=PATH_TYPE, metavar="FILE", required=True, help="The cycle table: .parquet or .csv."
)
@click.option(
    "--class-by-folder",
    "has_class_directories",
    is_flag=True,
    help="Use the name of each unit's parent directory as its fault class.",
)
@add_reading_options
def cycles(
    units: Sequence[Path], config_file: Path, output_file: Path, has_class_directories: bool, options: ReadOptions
) -> None:
    """Convert recordings to a table of cycles, counted as the live service counts them.

    Each UNIT is one run to failure of one machine: a recording, or a directory of recordings whose names sort by time.
    """
    import numpy as np

    from steadfuse.config.loader import load_config
    from steadfuse.files import read_recording, write_table
    from steadfuse.files.writer import check_output_path
    from steadfuse.formatting import format_count, format_list
    from steadfuse_edge.prognosis.cycle_aggregation import CycleAggregator
    from steadfuse_edge.prognosis.cycle_replay import CycleReplay
    from steadfuse_services.cli.output.progress import show_progress
    from steadfuse_services.runtime.error_log import ErrorLog
    from steadfuse_services.runtime.service import ServiceContext

    config = load_config(config_file)
    files_by_unit = {name: _list_unit_files(unit) for name, unit in _name_units(units).items()}
    check_output_path(output_file, chain(*files_by_unit.values()))
    if config.prognosis is None:
        raise SteadfuseError(f"{config_file} does not define a cycle: set `cycle` under [prognosis]")
    model = ServiceContext(config, ErrorLog()).model
    aggregator = CycleAggregator(config.prognosis, model.description)
    tables = []
    notes = list[str]()
    if reserved_names := [name for name in aggregator.channels if name.casefold() in RESERVED_COLUMNS]:
        raise SteadfuseError(f"a sensor is named {reserved_names[0]!r}, which is a reserved column of the cycle table")
    with show_progress("Replaying") as progress:
        for unit_index, (name, unit_files) in enumerate(files_by_unit.items()):
            cycle_replay = CycleReplay(model, aggregator)
            for file_number, file in enumerate(unit_files, start=1):
                recording = read_recording(file, options, on_note=notes.append)
                try:
                    cycle_replay.add_recording(recording)
                except SteadfuseError as error:
                    raise SteadfuseError(f"{file}: {error}") from error
                progress((unit_index + file_number / len(unit_files)) / len(files_by_unit))
            if not (unit_cycles := cycle_replay.finish_cycles()):
                raise SteadfuseError(f"{name} has no complete cycle: check `cycle` and `running` in {config_file}")
            tables.append(np.array([cycle.means for cycle in unit_cycles]))
            if missing_channels := np.compress(np.isnan(tables[-1]).all(axis=0), aggregator.channels).tolist():
                notes.append(f"{name} has no readings of {format_list(missing_channels)}")
    cycle_counts = [len(table) for table in tables]
    columns = {
        "unit": np.repeat(list(files_by_unit), cycle_counts),
        "cycle": np.concatenate([1 + np.arange(count) for count in cycle_counts]),
    }
    if has_class_directories:
        columns["class"] = np.repeat([unit.parent.name for unit in _name_units(units).values()], cycle_counts)
        if len(set(columns["class"])) == 1 < len(cycle_counts):
            only_class = columns["class"][0]
            notes.append(f"Every unit has the class {only_class}: pass each unit as an argument, as in lives/*/*")
    write_table(columns | dict(zip(aggregator.channels, np.concatenate(tables).T, strict=True)), output_file)
    median_length = format_count(int(np.median(cycle_counts)), "cycle")
    summary = f"{output_file} has {format_count(len(cycle_counts), 'unit')}, with a median of {median_length}"
    for line in (*dict.fromkeys(notes), summary):
        click.echo(line, err=True)


def _name_units(units: Sequence[Path]) -> dict[str, Path]:
    """Name each of `units` by its path relative to their common directory. Symbolic links are not resolved."""
    paths = [Path(os.path.normpath(unit.absolute())) for unit in units]
    common_directory = os.path.commonpath([path.parent for path in paths])
    return {path.relative_to(common_directory).as_posix(): path for path in paths}


def _list_unit_files(unit: Path) -> list[Path]:
    if not unit.exists():
        raise SteadfuseError(f"{unit} does not exist")
    if not unit.is_dir():
        return [unit]
    if not (files := [file for file in unit.iterdir() if file.is_file() and not file.name.startswith(".")]):
        raise SteadfuseError(f"{unit} holds no recording")
    # Numbers are zero-padded, so that day 10 sorts after day 9.
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))
