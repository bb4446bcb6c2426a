"""Chart elements. Each holds its data as JSON, which `static/charts.js` draws with uPlot."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import htpy as h
import numpy as np
from numpy.typing import ArrayLike
from pydantic_core import to_json

from steadfuse.recording import Floats

# Lines without a tone cycle through neutral colours and dash patterns. `warn` and `bad` mark abnormal conditions.
Tone = Literal["ink", "faint", "accent", "warn", "bad"]
MAX_POINTS = 4000  # per series
MAX_HEAT_MAP_CELLS = 600  # per row
SIGNIFICANT_DIGITS = 6


class Line(NamedTuple):
    """A line through (`x`, `y`), with `label` in the legend and `tone` as its colour.

    `x` must increase, and is a time axis if it is a datetime64. NaN in `y` leaves a gap. `dashed` draws dashes, and
    `steps` holds each value until the next.
    """

    label: str
    x: ArrayLike
    y: ArrayLike
    tone: Tone | None = None
    dashed: bool = False
    steps: bool = False


class Dots(NamedTuple):
    """Points at (`x`, `y`), in any order, with `label` in the legend and `tone` as their colour."""

    label: str
    x: ArrayLike
    y: ArrayLike
    tone: Tone | None = None


class Band(NamedTuple):
    """The area between `low` and `high` along `x`, named `label` and filled in `tone`."""

    label: str
    x: ArrayLike
    low: ArrayLike
    high: ArrayLike
    tone: Tone = "accent"


class Level(NamedTuple):
    """A horizontal threshold line at `y`, named `label` and drawn in `tone`."""

    label: str
    y: float
    tone: Tone = "faint"


class Span(NamedTuple):
    """The x interval from `start` to `end`, named `label` and shaded in `tone`. A zero length draws a line."""

    label: str
    start: Any
    end: Any
    tone: Tone = "warn"


ChartMark = Line | Dots | Band | Level | Span


class ChartElement(h.Element):
    """A figure that holds its chart's data and options in `spec`."""

    def __init__(self, title: str, unit: str, **spec: Any) -> None:
        self.caption = h.figcaption[title, " ", h.span(".faint")[unit]]
        self.spec = spec
        super().__init__("figure", children=[self.caption, self._render_data_element])

    def _render_data_element(self) -> h.Element:
        return h.div(".chart", data_chart=to_json(self.spec, inf_nan_mode="null").decode())

    def render_placeholder(self, element_id: str) -> h.Element:
        """Return the figure without its data, which the dashboard pushes to the element `element_id`."""
        return h.figure(id=element_id)[self.caption, h.div(".chart")]


def chart(
    title: str,
    *marks: ChartMark,
    x: str = "",
    y: str = "",
    log_x: bool = False,
    log_y: bool = False,
    y_range: tuple[float, float] | None = None,
    least_span: float = 0,
    height: int = 220,
) -> ChartElement:
    """Return a chart of `marks` under `title`, `height` pixels high.

    `x` and `y` are the units of the axes, and `log_x` and `log_y` make them logarithmic. `y_range` fixes the y axis.
    Otherwise it covers at least `least_span`, so that noise alone does not fill the chart. A long line is downsampled
    with its peaks preserved.
    """
    data_marks = [mark for mark in marks if isinstance(mark, Line | Dots | Band)]
    series = [entry for mark in data_marks for entry in _build_series(mark)]
    spans = [
        mark._replace(start=_to_axis_values(mark.start).item(), end=_to_axis_values(mark.end).item())
        for mark in marks
        if isinstance(mark, Span)
    ]
    return ChartElement(
        title,
        y,
        series=series,
        levels=[mark._asdict() for mark in marks if isinstance(mark, Level)],
        spans=[span._asdict() for span in spans],
        time=any(_is_time(mark.x) for mark in data_marks),
        x=x,
        logX=log_x,
        logY=log_y,
        range=y_range,
        leastSpan=least_span,
        height=height,
    )


def heat_map(
    title: str, rows: Sequence[str], at: ArrayLike, values: ArrayLike, *, x: str = "", unit: str = ""
) -> ChartElement:
    """Return a heat map of `values` under `title`.

    `values` is non-negative, in `unit`, with the shape (row, position). `rows` names the rows, `at` gives the
    positions, and `x` is their unit. Where positions are merged, the maximum is shown.
    """
    positions = _to_axis_values(at)
    matrix = np.asarray(values, float)
    starts = np.arange(0, len(positions), _compute_stride(len(positions), MAX_HEAT_MAP_CELLS))
    matrix = np.fmax.reduceat(matrix, starts, axis=1)
    max_value = float(np.nanmax(matrix, initial=0)) or 1
    series = [
        {"label": row, "x": positions[starts].tolist(), "y": round_for_json(row_values)}
        for row, row_values in zip(rows, matrix, strict=True)
    ]
    height = 50 + len(rows) * (26 if len(rows) <= 12 else 16)
    return ChartElement(
        title,
        f"full colour: {max_value:.2g} {unit}",
        series=series,
        heat=max_value,
        time=_is_time(at),
        x=x,
        height=height,
    )


def round_for_json(values: Floats) -> list[Any]:
    """Round `values` to a millionth of their range or magnitude, whichever is finer, to shorten the JSON."""
    finite = values[np.isfinite(values)]
    if not finite.any():
        return values.tolist()
    scale = min(np.ptp(finite) or np.inf, np.abs(finite[finite != 0]).min() * 1000, np.abs(finite).max())
    return values.astype(float).round(min(SIGNIFICANT_DIGITS - 1 - int(np.floor(np.log10(scale))), 22)).tolist()


def _build_series(mark: Line | Dots | Band) -> list[dict[str, Any]]:
    x = _to_axis_values(mark.x)
    common_fields = {"label": mark.label, "tone": mark.tone}
    if isinstance(mark, Band):
        starts = np.arange(0, len(x), _compute_stride(len(x), MAX_POINTS))
        edges = (("low", np.fmin, mark.low), ("high", np.fmax, mark.high))
        return [
            common_fields
            | {
                "edge": edge,
                "x": x[starts].tolist(),
                "y": round_for_json(extremum.reduceat(np.asarray(y, float), starts)),
            }
            for edge, extremum, y in edges
        ]
    y = np.asarray(mark.y, float)
    if isinstance(mark, Dots):
        indices = np.flatnonzero(np.isfinite(x))
        indices = indices[np.argsort(x[indices])][:: _compute_stride(len(indices), MAX_POINTS)]
        x = x[indices]
        # uPlot holds one y for each x of a series, so equal x values are separated by an invisible offset.
        duplicate_ranks = np.arange(len(x)) - np.searchsorted(x, x)
        return [
            common_fields
            | {
                "dots": True,
                "x": (x + duplicate_ranks * 1e-12 * (np.abs(x) + 1e-6)).tolist(),
                "y": round_for_json(y[indices]),
            }
        ]
    x, y = _downsample_line(x, y)
    return [common_fields | {"dashed": mark.dashed, "steps": mark.steps, "x": x.tolist(), "y": round_for_json(y)}]


def _downsample_line(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Reduce a long line to the minimum and maximum of each bin, in the order of the bin's trend."""
    if len(x) <= MAX_POINTS:
        return x, y
    bin_size = _compute_stride(len(x), MAX_POINTS // 2)
    starts = np.arange(0, len(x) - 1, bin_size)
    ends = np.append(starts[1:], len(x)) - 1
    low = np.fmin.reduceat(y, starts)
    high = np.fmax.reduceat(y, starts)
    is_falling = y[starts] > y[ends]
    pairs = np.stack([np.where(is_falling, high, low), np.where(is_falling, low, high)], axis=1)
    return np.stack([x[starts], x[ends]], axis=1).ravel(), pairs.ravel()


def _compute_stride(count: int, max_count: int) -> int:
    return max(-(-count // max_count), 1)


def _is_time(x: ArrayLike) -> bool:
    return np.asarray(x).dtype.kind == "M"


def _to_axis_values(x: ArrayLike) -> Floats:
    """Convert `x` to floats. Times become seconds since 1970."""
    values = np.asarray(x)
    return values.astype("datetime64[us]").astype(np.int64) / 1e6 if _is_time(values) else values.astype(float)
