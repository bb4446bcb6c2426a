"""`steadfuse simulate`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from steadfuse_services.cli.options import PATH_TYPE

if TYPE_CHECKING:
    from steadfuse.simulation.pump import WearKind

START_TIME_US = 1_767_225_600_000_000  # 2026-01-01, so that a seed always gives the same file


@click.command()
@click.option(
    "--out", "output_file", type=PATH_TYPE, metavar="FILE", required=True, help="The recording: .parquet or .csv."
)
@click.option(
    "--minutes", type=click.FloatRange(0.1, 600), default=20.0, metavar="N", show_default=True, help="The duration."
)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="The random seed.")
@click.option(
    "--wear", type=click.Choice(["friction", "erosion"]), help="Wear the pump out in the last 3 to 5 minutes."
)
def simulate(output_file: Path, minutes: float, seed: int, wear: "WearKind | None") -> None:
    """Write a recording of the demo's pump, with its true `load`. The pump is healthy unless --wear is given."""
    import numpy as np

    from steadfuse.files.writer import check_suffix, write_recording
    from steadfuse.simulation import pump

    check_suffix(output_file)
    write_recording(
        pump.simulate_recording(60 * minutes, START_TIME_US, np.random.default_rng(seed), wear), output_file
    )
