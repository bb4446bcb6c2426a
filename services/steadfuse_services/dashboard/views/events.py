"""The page of the event log, and the page of the data around one alarm."""

from collections.abc import Sequence
from functools import lru_cache

import htpy as h
import numpy as np
from markupsafe import Markup

from steadfuse.messages.alarms import Event
from steadfuse.timestamps import to_microseconds
from steadfuse_edge.result_columns import ResultColumns
from steadfuse_services.dashboard.event_log import LoggedEvent
from steadfuse_services.dashboard.event_log_writer import is_alarm
from steadfuse_services.dashboard.state import DashboardState
from steadfuse_services.dashboard.views.page_layout import PageContent, build_url, render_time
from steadfuse_services.pages.charts import Span
from steadfuse_services.pages.parts import badge, grid, section
from steadfuse_services.pages.trends import TrendCharts

EVENTS_PER_PAGE = 100
KINDS_BY_FILTER = {
    "": (),
    "alarms": ("raise", "clear", "upset", "settled"),
    "life": ("life",),
    "actions": ("operator",),
    "control": ("mode", "control"),
    "storage": ("storage",),
}


@lru_cache(maxsize=1024)
def render_event(asset: str, event: Event, *, has_asset_link: bool = False) -> Markup:
    """Render a past event without colour, which is reserved for what needs attention now."""
    return Markup(
        h.li(id=f"event:{asset}:{event.id}")[
            render_time(event.time),
            h.span[badge(event.kind)],
            h.span[
                [h.a(href=build_url("asset", name=asset))[asset], " · "] if has_asset_link else None,
                h.b[event.text] if is_alarm(event) else event.text,
                f" — {event.evidence}" if event.evidence else None,
                [" ", h.a(href=build_url("alarm", asset=asset, id=event.id))["Show data"]] if is_alarm(event) else None,
            ],
        ]
    )


def render_events_page(
    dashboard: DashboardState, events: Sequence[LoggedEvent], asset: str, kind_filter: str
) -> PageContent:
    asset_options = [
        h.option(value=name, selected=name == asset)[name or "every asset"] for name in ("", *dashboard.assets)
    ]
    kind_options = [
        h.option(value=name, selected=name == kind_filter)[name or "everything"] for name in KINDS_BY_FILTER
    ]
    older_link = None
    if len(events) == EVENTS_PER_PAGE:
        before_us, event_id = events[-1].sort_key
        older_link = h.p[
            h.a(href=build_url("events", asset=asset, show=kind_filter, before=before_us, id=event_id))["Older events"]
        ]
    body = h.fragment[
        h.h1["Events"],
        h.section[
            h.form(".filter")[
                h.label["Asset", h.select(name="asset")[asset_options]],
                h.label["Show", h.select(name="show")[kind_options]],
                h.button["Apply"],
                h.a(href=build_url("events.csv", asset=asset, show=kind_filter))["Export as CSV"],
            ],
            h.ol(".events")[(render_event(*logged, has_asset_link=True) for logged in events)]
            if events
            else h.p["There are no events."],
            older_link,
        ],
    ]
    return PageContent("Events", body)


def render_alarm_page(dashboard: DashboardState, asset: str, event: Event, columns: ResultColumns) -> PageContent:
    data: h.Node = "No data is stored for this event: the dashboard was not running, or newer alarms replaced it."
    if columns:
        # The model may have changed since the alarm, and may have other sensors now.
        all_columns = dict.fromkeys(dashboard.tick_layout.column_names, np.full(len(columns["time"]), np.nan)) | columns
        raise_time = np.datetime64(to_microseconds(event.time), "us")
        charts = TrendCharts(dashboard.context.model, all_columns, Span("", raise_time, raise_time, "ink")).render_all(
            first_sensor=event.sensor
        )
        download_link = h.a(href=build_url("alarm.csv", asset=asset, id=event.id))["Export as CSV"]
        data = [h.p["The vertical line marks the alarm. ", download_link], grid(*charts)]
    body = h.fragment[
        h.h1[event.text],
        h.p[
            h.a(href=build_url("asset", name=asset))[asset],
            ", ",
            render_time(event.time),
            f" — {event.evidence}" if event.evidence else None,
        ],
        section("Around the alarm", data),
    ]
    return PageContent(event.text, body)
