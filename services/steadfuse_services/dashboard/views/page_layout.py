"""The document around every page, and the components that several pages share."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple
from urllib.parse import urlencode

import htpy as h

from steadfuse.enums import Mode
from steadfuse.formatting import format_quantity
from steadfuse.topics import RETRAINING_ROLES
from steadfuse_services.dashboard.asset_summary import Alert
from steadfuse_services.dashboard.state import DashboardState, ServiceState
from steadfuse_services.pages.charts import ChartElement
from steadfuse_services.pages.parts import URGENCY_SYMBOLS, Urgency, badge, section
from steadfuse_services.pages.report import render_head

MODE_URGENCIES: dict[str, Urgency] = {Mode.NOMINAL: "calm", Mode.DEGRADED: "warn", Mode.SAFE: "bad"}
SERVICE_URGENCIES: dict[ServiceState, Urgency] = {
    "online": "calm",
    "stopped": "warn",
    "offline": "bad",
    "silent": "bad",
    "cut off": "bad",
    "unknown": "stale",
}


class PageContent(NamedTuple):
    title: str
    body: h.Renderable
    charts: Sequence[ChartElement] = ()  # the live charts, in document order


def render_document(
    content: PageContent, page_version: str | None, user: str | None, has_login: bool, has_retraining: bool
) -> str:
    """Render the HTML document of `content`. With a `page_version`, the page subscribes to live updates."""
    account = (
        h.form(method="post", action="logout")[h.button[f"Log out {user}"]] if user else h.a(href="login")["Log in"]
    )
    page = h.html(lang="en")[
        render_head(content.title, h.link(rel="stylesheet", href="steadfuse.css"), h.link(rel="icon", href="icon.svg")),
        h.body(data_page_version=page_version)[
            h.header(".top")[
                h.a(".brand", href="./")["steadfuse"],
                h.nav[
                    h.a(href="fleet")["Fleet"],
                    h.a(href="events")["Events"],
                    h.a(href="models")["Models"] if has_retraining else None,
                    h.div(".account")[account] if has_login else None,
                ],
            ],
            h.div("#disconnected", role="alert", hidden=True),
            h.main[content.body],
            h.div("#reply", role="status"),
            h.footer["Times are in ", h.span("#zone")["UTC"], "."],
            h.script(src="steadfuse.js"),
        ],
    ]
    return str(page)


def render_login_page(is_refused: bool) -> PageContent:
    form = h.form(".login", method="post")[
        h.p(role="alert")[badge("The name or the password is wrong", "bad")] if is_refused else None,
        h.label[
            "Name", h.input(name="user", autocomplete="username", autocapitalize="none", required=True, autofocus=True)
        ],
        h.label["Password", h.input(name="password", type="password", autocomplete="current-password", required=True)],
        h.button["Log in"],
    ]
    return PageContent("Log in", section("Log in", form))


def build_url(page: str, **query: str | int) -> str:
    """Return a relative URL, so that the dashboard works under any path of a proxy."""
    query_string = urlencode({name: value for name, value in query.items() if value != ""})
    return f"{page}?{query_string}" if query_string else page


def render_time(time: datetime) -> h.Element:
    """Render `time` in UTC; `live.js` converts it to the browser's time zone."""
    return h.time(datetime=time.isoformat(timespec="milliseconds"))[f"{time:%Y-%m-%d %H:%M:%S %Z}"]


def render_mode_badge(mode: str) -> h.Element:
    return badge(mode, MODE_URGENCIES[mode])


def format_page_title(title: str, alerts: Sequence[Alert], outage: h.Node) -> str:
    """Prefix `title` with the symbol of the most urgent alert or outage, which then shows in the browser's tab."""
    urgency = alerts[0].urgency if alerts else "calm"
    return f"{URGENCY_SYMBOLS['bad' if outage and urgency in ('calm', 'warn') else urgency]} {title}".strip()


def render_outage_banner(dashboard: DashboardState, now_us: int) -> h.Node:
    """Render a banner for a broker or service outage that explains missing data, or None if there is none."""
    if not dashboard.is_broker_connected:
        return h.p(".outage", id="outage", role="alert")[
            badge("no broker", "bad"), " Trying to connect. Nothing below is current."
        ]
    required_services = [
        name for name in dashboard.list_expected_services() if dashboard.peers[name].role not in RETRAINING_ROLES
    ]
    outages = [
        f"{name} is {state}"
        for name in required_services
        if (state := dashboard.get_service_state(name, now_us)) != "online"
    ]
    if not outages:
        return None
    text = "; ".join(outages).replace("unknown", "not running")
    return h.p(".outage", id="outage")[badge("services", "bad"), " ", text, "."]


def render_services(dashboard: DashboardState, now_us: int) -> h.Element:
    items = []
    for name in dashboard.list_expected_services():
        state = dashboard.get_service_state(name, now_us)
        metrics = dashboard.peers[name].metrics
        details = []
        if metrics and state == "online":
            details += [] if metrics.delay is None else [f"delay {format_quantity(1000 * metrics.delay, 'ms')}"]
            details += [f"{kind} × {error_count:,}" for kind, error_count in metrics.troubles.items()]
        items.append(
            h.li[
                h.b[name], " ", badge(state, SERVICE_URGENCIES[state]), [h.div(".faint")[detail] for detail in details]
            ]
        )
    if dashboard.is_broker_connected and dashboard.is_bridge_up is not None:
        items.append(
            h.li[h.b["bridge to the cloud"], " ", badge("online") if dashboard.is_bridge_up else badge("down", "warn")]
        )
    items += [
        h.li[h.b[h.a(href="models")[subject]], " ", badge(state, "warn")]
        for subject, state in _list_model_notices(dashboard)
    ]
    return h.section("#services")[h.h2["Services"], h.ul(".services")[items]]


def _list_model_notices(dashboard: DashboardState) -> Iterator[tuple[str, str]]:
    """Yield a subject and its state for each item on the models page that needs an operator's attention."""
    models = dashboard.rollout_view
    if any(rollout.phase == "waiting" for rollout in models.get_statuses().values()):
        yield "a new model", "waits for approval"
    if models.describe_divergence():
        yield "the shards", "run different models"
    if models.catalogue and models.catalogue.attempts and not models.catalogue.attempts[-1].version:
        yield "the last retraining", "gave no model"
