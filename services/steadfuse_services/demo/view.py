"""The demo's terminal view: events scroll above a live table. If the output is redirected, only events print."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from steadfuse import topics
from steadfuse_services.demo.tour import DEMO_ASSET, DemoTour

EVENT_STYLES = {
    "inject": "cyan",
    "raise": "bold red",
    "clear": "green",
    "upset": "bold yellow",
    "wear": "cyan",
    "life": "bold magenta",
}
MODE_STYLES = {"nominal": "green", "degraded": "bold yellow", "safe": "bold red"}


@contextmanager
def open_terminal_view(tour: DemoTour, log_file: Path) -> Iterator[Callable[[], None]]:
    console = Console(highlight=False, markup=False)
    broker = tour.context.config.broker
    host, port = broker.address
    console.print(f"A simulated pump is on the broker at {broker.url}. Ctrl-C stops it.")
    console.print(f"Open the dashboard: {tour.context.config.dashboard.url}", style="bold")
    console.print(
        f"Follow its alarms:  mosquitto_sub -h {host} -p {port} -v -t '{topics.FAULT.format_name(DEMO_ASSET)}'",
        soft_wrap=True,
    )
    console.print(f"The services' log:  {log_file}\n", soft_wrap=True)

    def print_pending_lines() -> None:
        while tour.pending_lines:
            kind, line = tour.pending_lines.pop(0)
            console.print(line, style=EVENT_STYLES.get(kind), soft_wrap=True)

    with Live(console=console, get_renderable=lambda: _build_status_table(tour), refresh_per_second=5, transient=True):
        yield print_pending_lines


def _build_status_table(tour: DemoTour) -> RenderableType:
    status = tour.status
    if not status:
        return Text("Starting the services…")
    estimate_text = f"{_format_number(status['estimate'])} ± {_format_number(status['sigma'])}"
    load_text = f"load {estimate_text} (true {_format_number(tour.true_load)})"
    title = Text.assemble(
        "\n",
        load_text,
        "   mode ",
        (status["mode"], MODE_STYLES[status["mode"]]),
        f"   severity {status['severity']:.2f}",
    )
    table = Table(title=title, title_justify="left", title_style="none", box=box.SIMPLE_HEAD, min_width=72)
    table.caption_justify = "left"
    table.caption_style = "none"
    caption_lines = []
    if loop := tour.loop:
        control_mode = "interlocked" if loop.interlock else loop.station
        caption_lines.append(
            f"set point {loop.setpoint:.2f}   drive {loop.output:.2f}   {control_mode}, basis {loop.basis}"
        )
    if (life := tour.life) and life.rul is not None:
        interval_text = f"{life.rul_low:.0f} to {life.rul_high:.0f}"
        caption_lines.append(f"cycle {life.cycle}   remaining life {life.rul:.0f} ({interval_text})")
    table.caption = "\n".join(caption_lines)
    for heading in ("sensor", "reading", "validated", "unit", "flag", "weight"):
        table.add_column(heading, justify="right" if heading in ("reading", "validated") else "left", min_width=7)
    for sensor in tour.context.model.description.sensors:
        reading, value, fault, weight = (
            status[f"{sensor.name}.{field}"] for field in ("reading", "value", "fault", "weight")
        )
        weight_bar = f"{weight:4.0%} {'█' * round(12 * weight):<12}"
        table.add_row(
            sensor.name,
            _format_number(reading),
            _format_number(value),
            sensor.unit,
            fault,
            weight_bar,
            style=None if fault == "ok" else "red",
        )
    return table


def _format_number(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}"
