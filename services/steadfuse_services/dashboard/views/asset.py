"""The page of one asset: its alerts, its sensors, its control loop and its trends."""

import htpy as h

from steadfuse import formatting
from steadfuse.enums import AlarmState, AutoManualMode, Fault
from steadfuse.messages.control import LoopStatus
from steadfuse.timestamps import SECOND_US, to_datetime
from steadfuse.topics import Role
from steadfuse_services.dashboard.asset_summary import (
    ACTIVE_STATES,
    SUPPRESSED_LABELS,
    UNACKNOWLEDGED_PRIORITY,
    Alert,
    AssetSummary,
)
from steadfuse_services.dashboard.state import DashboardState
from steadfuse_services.dashboard.tick_buffer import BUFFER_TICKS, MIN_CHART_TICKS
from steadfuse_services.dashboard.views import life
from steadfuse_services.dashboard.views.events import render_event
from steadfuse_services.dashboard.views.forms import ActionForms
from steadfuse_services.dashboard.views.page_layout import (
    PageContent,
    build_url,
    format_page_title,
    render_mode_badge,
    render_outage_banner,
    render_services,
    render_time,
)
from steadfuse_services.pages.parts import badge, bar, figures
from steadfuse_services.pages.trends import TrendCharts

WINDOW_CHOICES_TICKS = (MIN_CHART_TICKS, 900, BUFFER_TICKS)


class AssetView:
    def __init__(
        self, dashboard: DashboardState, asset: AssetSummary, window_ticks: int, has_action_access: bool
    ) -> None:
        self.dashboard = dashboard
        self.asset = asset
        self.window_ticks = window_ticks
        self.forms = ActionForms(asset, has_action_access)

    def render_page(self, now_us: int) -> PageContent:
        dashboard = self.dashboard
        asset = self.asset
        alerts = dashboard.get_alerts(asset, now_us)
        is_fresh = asset.status_time_us >= dashboard.get_stale_cutoff(now_us)
        unacknowledged_count = sum(alarm.needs_acknowledgement for alarm in asset.alarms.values())
        healthy_item = h.li[
            badge("healthy", "calm"),
            h.span["No alarm. The sensors agree, and the process is within its training range."],
        ]
        charts = (
            TrendCharts(dashboard.context.model, asset.tick_buffer.get_recent_columns(self.window_ticks)).render_all()
            if asset.status
            else []
        )
        simulator_name = dashboard.get_service_name(Role.SIMULATOR, asset.name)
        is_simulated = dashboard.get_service_state(simulator_name, now_us) == "online"
        life_section = None
        life_charts = []
        if asset.life:
            life_charts = [life.render_trend_chart(asset.life, asset.life_trend)]
            life_section = life.render_life_section(
                asset.life, life_charts[0], self.forms, dashboard.is_life_current(asset, now_us)
            )
        simulator_sections = []
        if is_simulated:
            simulator_sections.append(h.section("#inject")[h.h2["Inject a fault"], self.forms.render_injection()])
            if life_section:
                simulator_sections.append(h.section("#wear")[h.h2["Wear it out"], self.forms.render_wear()])
        body = h.fragment[
            banner := render_outage_banner(dashboard, now_us),
            h.div("#title.title")[
                h.h1[asset.name],
                render_mode_badge(asset.status["mode"]) if is_fresh else None,
                h.span(".faint")[
                    "as of ", render_time(to_datetime(asset.tick_buffer.newest_tick * dashboard.description.period_us))
                ]
                if asset.status
                else None,
                h.div(".last")[self.forms.render_acknowledge(None)] if unacknowledged_count > 1 else None,
            ],
            h.ul("#alerts.alerts")[None if alerts else healthy_item, map(self._render_alert, alerts)],
            h.div(id="columns", class_=["columns", {"outdated": not is_fresh}])[
                h.div(".side")[
                    h.section("#sensors")[h.h2["Sensors"], self._render_sensors()],
                    self._render_loop(asset.loop, dashboard.get_stale_cutoff(now_us)) if asset.loop else None,
                    simulator_sections,
                ],
                h.section("#trends")[
                    h.div(".title")[self._render_figures(), self._render_window_links()],
                    h.div(".grid")[(chart.render_placeholder(f"chart:{index}") for index, chart in enumerate(charts))],
                ],
            ],
            life_section,
            h.section("#events")[
                h.div(".title")[
                    h.h2["Events"], h.a(href=build_url("events", asset=asset.name))["All events, and export"]
                ],
                h.ol(".events")[(render_event(asset.name, event) for event in asset.events)],
            ],
            render_services(dashboard, now_us),
        ]
        return PageContent(format_page_title(asset.name, alerts, banner), body, [*charts, *life_charts])

    def _render_alert(self, alert: Alert) -> h.Element:
        alarm = alert.alarm
        details = list[h.Node]()
        if alarm and alarm.shelved_until:
            details = [h.span(".faint")["until ", render_time(alarm.shelved_until)]]
        elif alarm and alarm.since:
            details = [h.span(".faint")["since ", render_time(alarm.since)]]
        if alarm and (alarm.needs_acknowledgement or alarm.state is AlarmState.NORMAL):
            details.append(self.forms.render_acknowledge(alarm.sensor))
        elif alarm and alarm.state is AlarmState.ACKNOWLEDGED:
            details.append(badge("acknowledged"))
        is_muted = alert.priority < UNACKNOWLEDGED_PRIORITY
        return h.li(
            id=f"alarm:{alarm.sensor}" if alarm else f"alert:{alert.label}",
            class_=[alert.urgency, {"muted": is_muted}],
        )[badge(alert.label, alert.urgency), h.span(".alert-text")[alert.text], h.div(".alert-details")[details]]

    def _render_figures(self) -> h.Element:
        status = self.asset.status
        target = self.dashboard.description.target
        values = dict[str, h.Node]()
        if target:
            sigma = status.get("sigma")
            uncertainty = (
                None
                if sigma is None
                else h.span(".faint")[f" ± {formatting.format_reading(2 * sigma, '', target.scale)}"]
            )
            values[f"Estimate of {target.name}"] = [
                formatting.format_reading(status.get("estimate"), target.unit, target.scale),
                uncertainty,
            ]
        return figures(
            values
            | {name.title(): formatting.format_reading(status.get(name), "", 1) for name in ("severity", "anomaly")}
        )

    def _render_window_links(self) -> h.Element:
        period_s = self.dashboard.description.period_us / SECOND_US
        return h.nav(".windows", aria_label="Time shown")[
            (
                h.a(
                    href=build_url("asset", name=self.asset.name, ticks=window_ticks),
                    aria_current="true" if window_ticks == self.window_ticks else None,
                )[formatting.format_duration(window_ticks * period_s)]
                for window_ticks in WINDOW_CHOICES_TICKS
            )
        ]

    def _render_sensors(self) -> h.Node:
        headings = h.div(".sensor.faint", aria_hidden="true")[
            h.span, h.span["reading"], h.span["validated"], h.span["weight"]
        ]
        return [headings, map(self._render_sensor, range(len(self.asset.sensor_names)))]

    def _render_sensor(self, index: int) -> h.Element:
        asset = self.asset
        name = self.asset.sensor_names[index]
        alarm = asset.alarms.get(name)
        status = asset.status
        state_badge: h.Node
        if alarm and alarm.state in SUPPRESSED_LABELS:
            state_badge = badge(SUPPRESSED_LABELS[alarm.state])
        elif alarm and alarm.state in ACTIVE_STATES:
            state_badge = badge(alarm.fault, "warn")
        else:
            state_badge = badge("suspect") if status.get(f"{name}.fault", Fault.OK) != Fault.OK else None
        reading, value = (
            asset.text_formatter.format_sensor_reading(index, status.get(f"{name}.{suffix}"))
            for suffix in ("reading", "value")
        )
        return h.details(id=f"sensor:{name}")[
            h.summary(".sensor")[
                h.span[h.b[name], " ", state_badge],
                h.span[reading],
                h.span[value],
                bar(status.get(f"{name}.weight") or 0),
            ],
            self.forms.render_maintenance(name, alarm.state if alarm else AlarmState.NORMAL),
        ]

    def _render_loop(self, loop: LoopStatus, stale_cutoff_us: int) -> h.Element:
        target = self.dashboard.description.target
        controller = self.dashboard.context.config.controller
        assert target and controller
        low, high = controller.output_range
        values = {
            "Set point": formatting.format_reading(loop.setpoint, target.unit, target.scale),
            "Output": formatting.format_reading(loop.output, "", (high - low) / 4),
        }
        if loop.station is AutoManualMode.MANUAL:
            values["Recommended output"] = formatting.format_reading(loop.advice, "", (high - low) / 4)
        is_current = self.asset.loop_time_us >= stale_cutoff_us
        return h.section("#loop")[
            h.div(".title")[
                h.h2["Control"],
                badge(loop.station) if is_current else badge("stale", "stale"),
                h.span(".faint")[f"feedback: {loop.basis.replace('_', ' ')}"] if is_current else None,
            ],
            figures(values),
            self.forms.render_loop(loop, controller, target.unit),
        ]
