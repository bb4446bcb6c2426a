"""The fleet page, which lists every asset with those that need attention first."""

from functools import lru_cache

import htpy as h
from markupsafe import Markup

from steadfuse.formatting import format_count
from steadfuse_services.dashboard.asset_summary import RETURNED_PRIORITY, UNACKNOWLEDGED_PRIORITY, Alert
from steadfuse_services.dashboard.state import DashboardState
from steadfuse_services.dashboard.views.page_layout import (
    PageContent,
    build_url,
    format_page_title,
    render_mode_badge,
    render_outage_banner,
    render_services,
)
from steadfuse_services.pages.parts import badge

MAX_ALERTS_PER_ROW = 3


def render_fleet_page(dashboard: DashboardState, now_us: int) -> PageContent:
    alerts_by_asset = {name: dashboard.get_alerts(asset, now_us) for name, asset in dashboard.assets.items()}
    # The list is sorted by priority alone, so that a row does not move while an operator is about to click it.
    alerting = sorted(
        (name for name in alerts_by_asset if alerts_by_asset[name]), key=lambda name: -alerts_by_asset[name][0].priority
    )
    urgent = [name for name in alerting if alerts_by_asset[name][0].priority > RETURNED_PRIORITY]
    healthy = [name for name in alerts_by_asset if not alerts_by_asset[name]]
    asset_count_text = format_count(len(alerts_by_asset), "asset")
    if urgent:
        headline = f"{len(urgent)} of {asset_count_text} need{'s' * (len(urgent) == 1)} attention"
    elif alerting:
        headline = "No asset needs attention"
    else:
        headline = "The asset is healthy" if len(alerts_by_asset) == 1 else f"All {asset_count_text} are healthy"
    stale_cutoff_us = dashboard.get_stale_cutoff(now_us)
    rows = []
    for name in alerting:
        asset = dashboard.assets[name]
        mode = asset.status["mode"] if asset.status_time_us >= stale_cutoff_us else None
        rows.append(_render_row(name, mode, tuple(alerts_by_asset[name])))
    body = h.fragment[
        banner := render_outage_banner(dashboard, now_us),
        h.h1("#headline")[headline],
        h.section("#alerting")[h.ol(".fleet")[rows]] if rows else None,
        h.section("#healthy")[h.h2[f"Healthy ({len(healthy)})"], h.ul(".tiles")[map(_render_tile, healthy)]]
        if healthy
        else None,
        render_services(dashboard, now_us),
    ]
    return PageContent(format_page_title(headline, alerts_by_asset[alerting[0]] if alerting else [], banner), body)


@lru_cache(maxsize=4096)
def _render_tile(name: str) -> Markup:
    return Markup(h.li(id=f"asset:{name}")[h.a(href=build_url("asset", name=name))[name]])


@lru_cache(maxsize=1024)
def _render_row(name: str, mode: str | None, alerts: tuple[Alert, ...]) -> Markup:
    lines = [
        h.div[
            badge(alert.label, alert.urgency),
            " ",
            alert.text,
            h.b[" · unacknowledged"] if alert.alarm and alert.priority == UNACKNOWLEDGED_PRIORITY else None,
        ]
        for alert in alerts[:MAX_ALERTS_PER_ROW]
    ]
    overflow_note = (
        h.div(".faint")[f"and {len(alerts) - MAX_ALERTS_PER_ROW} more"] if len(alerts) > MAX_ALERTS_PER_ROW else None
    )
    return Markup(
        h.li(id=f"asset:{name}", class_=alerts[0].urgency)[
            h.a(href=build_url("asset", name=name))[name],
            h.span[render_mode_badge(mode) if mode else None],
            h.div[lines, overflow_note],
        ]
    )
