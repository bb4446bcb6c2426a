"""HTML components: sections, tables, headline figures and check lists."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import htpy as h
import numpy as np
from numpy.typing import ArrayLike

Urgency = Literal["calm", "good", "stale", "warn", "bad"]
# Each urgency has its own symbol, so that colour is never the only indicator.
URGENCY_SYMBOLS: Mapping[Urgency, str] = {"calm": "", "good": "✓", "stale": "?", "warn": "▲", "bad": "■"}


class Check(NamedTuple):
    """The check `name`, whether it `passed`, and the measured result as the text `found`."""

    name: str
    passed: bool
    found: str = ""


def section(title: str, *parts: h.Node) -> h.Element:
    """Return a section of `parts` under `title`. Each string in `parts` becomes a paragraph."""
    return h.section[h.h2[title], render_paragraphs(parts)]


def render_paragraphs(parts: Iterable[h.Node]) -> list[h.Node]:
    return [h.p[part] if isinstance(part, str) else part for part in parts]


def grid(*parts: h.Node) -> h.Element:
    """Lay out `parts` side by side, wrapping on a narrow screen."""
    return h.div(".grid")[parts]


def badge(text: str, urgency: Urgency = "calm") -> h.Element:
    """Return `text` as a label with the colour and symbol of `urgency`."""
    return h.span(class_=["badge", urgency])[
        URGENCY_SYMBOLS[urgency] and h.span(aria_hidden="true")[URGENCY_SYMBOLS[urgency]], text
    ]


def bar(share: float, text: str | None = None) -> h.Element:
    """Return a bar for a table cell, filled to `share` (0 to 1). `text` replaces the percentage beside it."""
    share = share if math.isfinite(share) else 0
    return h.span(".bar")[text or f"{share:.0%}", h.meter(value=f"{share:.3f}", aria_hidden="true")]


def figures(values: Mapping[str, h.Node]) -> h.Element:
    """Return a row of headline figures. `values` maps each name to its value."""
    return h.dl(".figures")[[h.div[h.dt[name], h.dd[value]] for name, value in values.items()]]


def checks(*results: Check) -> h.Element:
    """Return `results` as a list with pass and fail badges."""
    return h.ul(".checks")[
        [
            h.li[badge("pass", "good") if has_passed else badge("fail", "bad"), h.span[name], h.span(".faint")[detail]]
            for name, has_passed, detail in results
        ]
    ]


def table(headings: Sequence[str], rows: Iterable[Sequence[h.Node]], *, text: Collection[int] = ()) -> h.Element:
    """Return a table of `rows` under `headings`.

    The first column is the row header. The others are right-aligned, except those whose index is in `text`.
    """
    css_classes = [None if index == 0 or index in text else "number" for index in range(len(headings))]
    head = h.tr[
        [h.th(scope="col", class_=css_class)[heading] for heading, css_class in zip(headings, css_classes, strict=True)]
    ]
    body = [
        h.tr[
            h.th(scope="row")[row_header],
            [h.td(class_=css_class)[cell] for cell, css_class in zip(cells, css_classes[1:], strict=True)],
        ]
        for row_header, *cells in rows
    ]
    return h.div(".scrolls", tabindex="0")[h.table[h.thead[head], h.tbody[body]]]


def heat_table(
    corner: str,
    rows: Sequence[str],
    columns: Sequence[str],
    values: ArrayLike,
    show: Callable[[float], str] = "{:.0%}".format,
) -> h.Element:
    """Return a table of the non-negative matrix `values`, with each cell tinted by its value.

    `rows` and `columns` are the headers, and `corner` is the heading above `rows`. `show` formats a value.
    """
    matrix = np.asarray(values, float)
    tints = np.nan_to_num(matrix / (np.nanmax(matrix, initial=0) or 1))

    def render_cell(value: float, tint: float) -> h.Node:
        return "–" if math.isnan(value) else h.span(".heat", style=f"--tint:{tint:.0%}")[show(value)]

    row_data = zip(rows, matrix.tolist(), tints.tolist(), strict=True)
    return table(
        [corner, *columns], [[name, *map(render_cell, row_values, tint)] for name, row_values, tint in row_data]
    )


def format_utc(time: np.datetime64) -> str:
    return f"{np.datetime_as_string(time, 's').replace('T', ' ')} UTC"
