"""Trend charts of result columns, shared by the reports and the dashboard's event and live pages."""

from typing import Any

import numpy as np

from steadfuse.enums import FAULTS, Mode
from steadfuse.recording import Bools
from steadfuse_edge.model import Model
from steadfuse_edge.monitor.fault_episodes import find_dominant_fault, find_intervals
from steadfuse_edge.monitor.modes import SEVERITY_LIMITS
from steadfuse_edge.preprocess.frames import LEVEL
from steadfuse_edge.result_columns import ResultColumns
from steadfuse_services.pages.charts import Band, ChartElement, ChartMark, Level, Line, Span, Tone, chart, heat_map

MAX_LINES = 6  # per chart; more lines cannot be distinguished
MIN_SPAN_FRACTION = 1 / 1000  # of a chart's width; intervals closer than this are merged
CHART_HEIGHT = 170
MODE_TONES: dict[Mode, Tone] = {Mode.DEGRADED: "warn", Mode.SAFE: "bad"}


class TrendCharts:
    def __init__(self, model: Model, columns: ResultColumns, *marks: Span) -> None:
        """Chart the `columns` that `model` produced. `marks` are drawn on every chart."""
        self.marks = marks
        self.description = model.description
        self.columns = columns
        self.time = columns["time"]
        self.scales = model.tables.scale[:, LEVEL].tolist()

    def render_all(self, first_sensor: str | None = None) -> list[ChartElement]:
        """Return every chart. If `first_sensor` is given, its chart and then the other sensors' come first."""
        names = self.description.sensor_names
        sensor_charts = [
            self.render_sensor(index)
            for index in sorted(range(len(names)), key=lambda index: names[index] != first_sensor)
        ]
        plant_charts = [
            chart
            for chart in (self.render_estimate(), self.render_command(), self.render_severity())
            if chart is not None
        ]
        return [
            *(sensor_charts + plant_charts if first_sensor else plant_charts + sensor_charts),
            self.render_weights(),
            self.render_anomaly(),
        ]

    def render_sensor(self, index: int) -> ChartElement:
        sensor = self.description.sensors[index]
        codes = self.columns[f"{sensor.name}.fault_code"].clip(max=len(FAULTS) - 1)
        reconstructed = np.where(codes > 0, self.columns[f"{sensor.name}.value"], np.nan)
        return self._render_chart(
            sensor.name,
            self._build_line("reading", f"{sensor.name}.reading", "ink"),
            Line("reconstructed", self.time, reconstructed, "accent", dashed=True),
            *(
                self._build_span(find_dominant_fault(codes[first_row : last_row + 1]), first_row, last_row, "warn")
                for first_row, last_row in self._find_merged_intervals(codes > 0)
            ),
            y=sensor.unit,
            least_span=2 * self.scales[index],
        )

    def render_estimate(self) -> ChartElement | None:
        if (target := self.description.target) is None:
            return None
        estimate = self.columns["estimate"]
        half_width = 2 * self.columns["sigma"]
        marks: list[Line | Band] = [
            Band("± 2σ", self.time, estimate - half_width, estimate + half_width),
            self._build_line("estimate", "estimate", "accent"),
        ]
        if "setpoint" in self.columns:
            marks.append(Line("set point", self.time, self.columns["setpoint"], "ink", dashed=True))
        return self._render_chart(
            f"Estimate of {target.name}", *marks, y=f"{target.unit} ± 2σ".strip(), least_span=2 * target.scale
        )

    def render_command(self) -> ChartElement | None:
        if "output" not in self.columns:
            return None
        return self._render_chart("Command", self._build_line("output", "output", "ink"), y="in the actuator's unit")

    def render_weights(self) -> ChartElement:
        names = self.description.sensor_names
        if len(names) > MAX_LINES:
            return heat_map("Weights", names, self.time, [self.columns[f"{name}.weight"] for name in names])
        lines = [self._build_line(name, f"{name}.weight") for name in names]
        return self._render_chart("Weights", *lines, y="fraction of the fusion weight", y_range=(0, 1))

    def render_severity(self) -> ChartElement:
        degraded_limit, safe_limit = SEVERITY_LIMITS[Mode.NOMINAL].values()
        mode_spans = [
            self._build_span(mode, *rows, tone)
            for mode, tone in MODE_TONES.items()
            for rows in self._find_merged_intervals(self.columns["mode_code"] == mode.code)
        ]
        return self._render_chart(
            "Severity and mode",
            self._build_line("severity", "severity", "ink"),
            Level(f"degraded from {degraded_limit}", degraded_limit),
            Level(f"safe from {safe_limit}", safe_limit),
            *sorted(mode_spans, key=lambda span: span.start),
            y="0 to 1",
            y_range=(0, 1.05),
        )

    def render_anomaly(self) -> ChartElement:
        return self._render_chart(
            "Anomaly score",
            self._build_line("anomaly", "anomaly", "ink"),
            Level("upset from 1", 1),
            *(
                self._build_span("upset", *rows, "warn")
                for rows in self._find_merged_intervals(self.columns["anomaly"] >= 1)
            ),
            y="of the process",
        )

    def _render_chart(self, title: str, *marks: ChartMark, **axis_options: Any) -> ChartElement:
        return chart(title, *marks, *self.marks, height=CHART_HEIGHT, **axis_options)

    def _build_line(self, label: str, column: str, tone: Tone | None = None) -> Line:
        return Line(label, self.time, self.columns[column], tone)

    def _find_merged_intervals(self, mask: Bools) -> list[tuple[int, int]]:
        return find_intervals(mask, max(int(len(mask) * MIN_SPAN_FRACTION), 1))

    def _build_span(self, label: str, first_row: int, last_row: int, tone: Tone) -> Span:
        return Span(label, self.time[first_row], self.time[min(last_row + 1, len(self.time) - 1)], tone)
