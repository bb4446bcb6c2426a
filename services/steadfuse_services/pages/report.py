"""Writes a report as one HTML file, with its styles and scripts inlined."""

from importlib.metadata import version
from pathlib import Path

import htpy as h
from markupsafe import Markup

from steadfuse.atomic_write import write_file_atomically
from steadfuse_services.pages.parts import render_paragraphs

STATIC_DIRECTORY = Path(__file__).with_name("static")
STYLE_FILES = ("uplot/uPlot.min.css", "look.css")
SCRIPT_FILES = ("uplot/uPlot.iife.min.js", "charts.js")
CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def write_report(path: Path, title: str, subtitle: str, *parts: h.Node) -> None:
    """Write a report of `parts` under `title` and `subtitle` to `path`, atomically."""
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(render_report(title, subtitle, *parts), encoding="utf-8", errors="replace")


def render_report(title: str, subtitle: str, *parts: h.Node) -> str:
    """Return the report's HTML. Its times are in UTC, like those of result files."""
    page = h.html(lang="en", data_zone="UTC")[
        render_head(
            title,
            h.meta(http_equiv="Content-Security-Policy", content=CONTENT_SECURITY_POLICY),
            [h.style[_read_static_file(name)] for name in STYLE_FILES],
        ),
        h.body[
            h.header(".top")[h.span(".brand")["steadfuse"]],
            h.main[h.h1[title], h.p(".faint")[subtitle], render_paragraphs(parts)],
            h.footer[f"steadfuse {version('steadfuse')}. Drag across a chart to zoom in; double-click to zoom out."],
            h.comment((STATIC_DIRECTORY / "uplot/LICENSE").read_text().replace("The MIT", "uPlot: the MIT")),
            [h.script[_read_static_file(name)] for name in SCRIPT_FILES],
        ],
    ]
    return str(page)


def render_head(title: str, *extra_elements: h.Node) -> h.Element:
    viewport = h.meta(name="viewport", content="width=device-width, initial-scale=1")
    return h.head[h.meta(charset="utf-8"), viewport, h.title[f"{title} · steadfuse"], extra_elements]


def _read_static_file(name: str) -> Markup:
    return Markup((STATIC_DIRECTORY / name).read_text(encoding="utf-8"))
