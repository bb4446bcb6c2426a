"""`steadfuse record`"""

import time
from pathlib import Path

import click

from steadfuse.errors import SteadfuseError
from steadfuse_services.cli.options import PATH_TYPE, add_broker_options, load_client_config

SENSOR_REPORT_DELAY_S = 15


@click.command()
@add_broker_options
@click.option(
    "--out",
    "output_file",
    type=PATH_TYPE,
    metavar="FILE",
    required=True,
    help="The recording: .csv, .csv.gz or .parquet.",
)
@click.option(
    "--minutes", type=click.FloatRange(0, 1e6, min_open=True), metavar="N", help="How long to record [until Ctrl-C]."
)
def record(
    config_file: Path | None, broker: str | None, asset: str | None, output_file: Path, minutes: float | None
) -> None:
    """Record the live sensor readings during healthy operation, as training data."""
    from steadfuse_services.clients.client_runner import iterate_client
    from steadfuse_services.clients.csv_recorder import CsvRecorder
    from steadfuse_services.runtime.error_log import ErrorLog, configure_logging, log
    from steadfuse_services.runtime.service import ServiceContext

    configure_logging("record")
    context = ServiceContext(load_client_config(config_file, broker, asset), ErrorLog())
    is_plain_csv = output_file.name.lower().endswith(".csv")
    if not is_plain_csv:
        from steadfuse.files.writer import check_suffix

        check_suffix(output_file)
    csv_path = output_file if is_plain_csv else output_file.with_name(f"{output_file.name}.partial.csv")
    if existing_path := next((path for path in (output_file, csv_path) if path.exists()), None):
        raise SteadfuseError(
            f"{existing_path} exists already, and a recording is never overwritten; choose another --out"
        )
    recorder = None
    start_s = time.monotonic()
    has_logged_sensors = False
    try:
        output_file.parent.mkdir(parents=True, exist_ok=True)
        with csv_path.open("x", encoding="utf-8", newline="") as file:
            recorder = CsvRecorder(context, file)
            log.info("recording %s to %s; press Ctrl-C to stop", context.assets[0], csv_path)
            for _ in iterate_client(recorder, minutes and 60 * minutes):
                if not has_logged_sensors and time.monotonic() - start_s > SENSOR_REPORT_DELAY_S:
                    has_logged_sensors = True
                    log.info("sensors received so far: %s", ", ".join(recorder.sample_counts) or "none")
    except OSError as error:
        raise SteadfuseError(f"cannot write {csv_path}: {error.strerror}") from error
    finally:
        if not (recorder and recorder.sample_counts):
            csv_path.unlink(missing_ok=True)
    if not recorder.sample_counts:
        raise SteadfuseError(f"no reading was received on {', '.join(recorder.get_external_filters()[:6])}")
    if not is_plain_csv:
        from steadfuse.files import read_recording, write_recording

        write_recording(read_recording(csv_path), output_file)
        csv_path.unlink()
    for name in dict.fromkeys([*recorder.sample_counts, *(source.sensor for source in context.config.sources)]):
        click.echo(f"{name}: {recorder.sample_counts[name]:,} readings", err=True)
