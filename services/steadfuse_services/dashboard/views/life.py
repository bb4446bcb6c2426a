"""The section on an asset's remaining life: its value, its trend and each channel's contribution."""

import htpy as h
import numpy as np

from steadfuse.formatting import format_count, format_duration
from steadfuse.messages.prognosis import UNUSABLE_CYCLE_REASON, LifePrediction, LifeTrend
from steadfuse_services.dashboard.views.forms import ActionForms
from steadfuse_services.dashboard.views.page_layout import render_time
from steadfuse_services.pages.charts import Band, ChartElement, Level, Line, chart
from steadfuse_services.pages.parts import badge, figures

MAX_SHOWN_CHANNELS = 8  # further channels are collapsed
CAP_FRACTION = 0.95  # of the cap; the model does not distinguish longer lives
MIN_BAR_SCALE = 0.2  # of the cap, so that a healthy machine's bars stay short


def render_trend_chart(life: LifePrediction, trend: LifeTrend) -> ChartElement:
    times, rul, low, high = (
        np.array([(point.time, point.rul, point.rul_low, point.rul_high) for point in trend.points]).reshape(-1, 4).T
    )
    times = times.astype("datetime64[us]")
    return chart(
        "Trend",
        Band("interval", times, low, high),
        Line("remaining life", times, rul, "accent"),
        Level("due", life.horizon),
        y="cycles",
        y_range=(0, 1.05 * life.cap),
        height=180,
    )


def render_life_section(
    life: LifePrediction, chart_element: ChartElement, forms: ActionForms, is_current: bool
) -> h.Element:
    since = ["the overhaul of ", render_time(life.overhauled)] if life.overhauled else "it was first seen"
    title = h.div(".title")[
        h.h2["Remaining life"],
        badge("wearing out", "warn") if life.due else None,
        None if is_current else badge("stale", "stale"),
        h.span(".faint")[format_count(life.cycle, "cycle"), " since ", since],
        h.div(".last")[forms.render_overhaul()],
    ]
    unusable_note = None
    if life.unusable_cycles:
        unusable_note = h.p[
            badge("not assessed", "stale"),
            f" The last {format_count(life.unusable_cycles, 'cycle')} had {UNUSABLE_CYCLE_REASON}.",
        ]
    return h.section(id="life", class_={"outdated": not is_current})[
        title,
        unusable_note,
        h.div(".grid")[
            h.div[_render_figures(life), chart_element.render_placeholder("chart:life")], _render_contributions(life)
        ],
    ]


def _render_figures(life: LifePrediction) -> h.Node:
    if life.rul is None:
        return None if life.cycle else h.p["The first prediction comes when a cycle has ended."]
    is_near_cap = life.rul >= CAP_FRACTION * life.cap
    suffix = h.span(".faint")[" or more"] if is_near_cap else None
    values: dict[str, h.Node] = {
        "Cycles left": [f"{life.rul:.0f}", suffix],
        f"{life.coverage:.0%} interval": f"{life.rul_low:.0f} to {life.rul_high:.0f}"
        + "+" * (life.rul_high == life.cap),
    }
    if life.cycle_seconds:
        values["Running time left"] = [format_duration(round(life.rul) * life.cycle_seconds), suffix]
    if life.fault_class and not is_near_cap:  # Before any sign of wear, the class is unreliable.
        values["Class"] = [life.fault_class, h.span(".faint")[f" {life.class_probability or 0:.0%}"]]
    return figures(values)


def _render_contributions(life: LifePrediction) -> h.Node:
    if life.rul is None:
        return None
    # Only a long list is sorted, so that the rows of a short one keep their order.
    shap = life.shap
    names = sorted(shap, key=lambda name: -abs(shap[name])) if len(shap) > MAX_SHOWN_CHANNELS else list(shap)
    scale = max([MIN_BAR_SCALE * life.cap, *map(abs, shap.values())])
    reconstructed_names = f", {life.rebuilt_channels}, "
    rows = [_render_contribution(name, shap[name], scale, f", {name}, " in reconstructed_names) for name in names]
    hidden_rows = rows[MAX_SHOWN_CHANNELS:]
    return h.div(".shares")[
        h.h3["Contribution of each channel ", h.span(".faint")["SHAP values, in cycles"]],
        _render_total("With no degradation", life.base),
        rows[:MAX_SHOWN_CHANNELS],
        h.details[h.summary[f"{len(hidden_rows)} more"], hidden_rows] if hidden_rows else None,
        _render_total("Remaining life", life.rul),
    ]


def _render_contribution(name: str, value: float, scale: float, is_reconstructed: bool) -> h.Element:
    width = 50 * abs(value) / scale
    bar = h.svg(viewBox="0 0 100 10", preserveAspectRatio="none", aria_hidden="true")[
        h.rect(x=f"{50 - width * (value < 0):.1f}", y=1, width=f"{width:.1f}", height=8),
        h.rect(".axis", x="49.8", width="0.4", height=10),
    ]
    reconstructed_badge = badge("reconstructed") if is_reconstructed else None
    return h.div(".share")[h.span[h.b[name], " ", reconstructed_badge], bar, h.span[f"{value:+z.1f}".replace("-", "−")]]


def _render_total(label: str, value: float | None) -> h.Element:
    return h.div(".share.faint")[h.span[label], h.span[f"{value:.1f}"]]
