"""The models page: the running model, the stored versions, the gate's results and the operator's commands."""

import htpy as h

from steadfuse.formatting import format_duration, format_list
from steadfuse.lineage import Round
from steadfuse.messages.model_rollout import (
    ModelCatalogue,
    ModelVersion,
    NormalInterval,
    RetrainingAttempt,
    RolloutStatus,
)
from steadfuse.timestamps import to_datetime
from steadfuse.topics import Role
from steadfuse_services.dashboard.state import DashboardState
from steadfuse_services.dashboard.views.forms import render_action_form, render_button
from steadfuse_services.dashboard.views.page_layout import (
    PageContent,
    build_url,
    render_outage_banner,
    render_services,
    render_time,
)
from steadfuse_services.pages.parts import URGENCY_SYMBOLS, badge, table
from steadfuse_services.rollout.sensor_advice import format_sensor_advice

NO_TRAINER_TEXT = "No trainer has reported. With containers, the profile “retraining” starts one."
NEW_NORMAL_HELP = (
    "Retraining excludes data that the model classifies as an upset or a sensor fault. "
    "Mark an interval in which the plant had really changed, and the next round trains on it."
)


class ModelsView:
    def __init__(self, dashboard: DashboardState, has_action_access: bool) -> None:
        self.dashboard = dashboard
        self.models = dashboard.rollout_view
        self.has_action_access = has_action_access

    def render_page(self, now_us: int) -> PageContent:
        rollouts = self.models.get_statuses()
        catalogue = self.models.catalogue
        awaiting_approval = dict.fromkeys(
            rollout.candidate for rollout in rollouts.values() if rollout.candidate and rollout.phase == "waiting"
        )
        login = None if self.has_action_access else h.a(href=build_url("login", then="models"))["Log in to act"]
        alerts = [*map(self._render_approval_request, awaiting_approval)]
        if divergence := self.models.describe_divergence():
            alerts.append(h.li("#divergence.warn")[badge("shards", "warn"), h.span(".alert-text")[divergence]])
        body = h.fragment[
            render_outage_banner(self.dashboard, now_us),
            h.div("#title.title")[h.h1["Models"], login],
            h.ul("#alerts.alerts")[alerts],
            h.section("#running")[h.h2["Running"], self._render_running_models(rollouts)],
            self._render_catalogue(catalogue, now_us)
            if catalogue
            else h.section("#store")[h.h2["Retraining"], h.p[NO_TRAINER_TEXT]],
            render_services(self.dashboard, now_us),
        ]
        return PageContent(f"{URGENCY_SYMBOLS['warn']} Models" if alerts else "Models", body)

    def _render_form(self, *parts: h.Node, **hidden_fields: str) -> h.Node:
        return render_action_form(*parts, **hidden_fields) if self.has_action_access else None

    def _render_approval_request(self, model_id: str) -> h.Element:
        name = self.models.format_model(model_id)
        approve = render_button("approve", "Approve", f"Let {name} take over?")
        return h.li(".warn", id=f"waiting:{model_id}")[
            badge("approval", "warn"),
            h.span(".alert-text")[f"{name} has passed the gate and run well in shadow"],
            self._render_form(approve, render_button("reject", "Reject"), version=model_id),
        ]

    def _render_running_models(self, rollouts: dict[str, RolloutStatus]) -> h.Node:
        shards: dict[tuple[str, str | None, str], list[str]] = {}
        for name, rollout in rollouts.items():
            shards.setdefault((rollout.active, rollout.previous, self.models.describe_phase(rollout)), []).append(name)
        items = []
        for (active, previous, phase_text), names in shards.items():
            name = self.models.format_model(active)
            previous_name = previous and self.models.format_model(previous)
            rollback = render_button("rollback", "Roll back", f"Go back from {name} to {previous_name}?")
            items.append(
                h.li(".title")[
                    h.b[name],
                    h.span[f"on {format_list(names)}"] if len(shards) > 1 else None,
                    h.span(".faint")[phase_text],
                    h.div(".last")[self._render_form(rollback, version=active)] if previous else None,
                ]
            )
        return h.ul[items] if items else h.p["Fusion has not yet reported which model it runs."]

    def _render_catalogue(self, catalogue: ModelCatalogue, now_us: int) -> h.Node:
        state: h.Node = (
            ["The next round is at ", render_time(time), "."]
            if (time := catalogue.next_round)
            else "Rounds begin on request."
        )
        if self.dashboard.get_service_state(self.dashboard.get_service_name(Role.TRAINER), now_us) != "online":
            state = [badge("no trainer", "warn"), " The trainer is unreachable; this is its last report."]
        elif catalogue.training_since:
            state = [badge("training"), " since ", render_time(catalogue.training_since)]
        attempts = [
            self._render_attempt(attempt, attempt is catalogue.attempts[-1]) for attempt in catalogue.attempts[::-1]
        ]
        versions = map(self._render_version, catalogue.versions[::-1])
        return [
            h.section("#rounds")[
                h.h2["Retraining"],
                h.div(".title")[
                    h.span[state], h.div(".last")[self._render_form(render_button("retrain", "Retrain now"))]
                ],
                attempts,
            ],
            h.section("#versions")[h.h2["Versions"], h.ol(".rows")[versions]],
            h.section("#marks")[
                h.h2["The new normal"],
                h.p[NEW_NORMAL_HELP],
                h.ol(".rows")[map(self._render_normal_interval, catalogue.marks[::-1])],
                self._render_normal_interval_form(),
            ],
        ]

    def _render_version(self, version: ModelVersion) -> h.Element:
        active_flags = {rollout.active == version.id for rollout in self.models.get_statuses().values()}
        origin = f"from {self.models.format_model(version.parent)}" if version.parent else "the configured model"
        run_button = render_button(
            "approve",
            "Run everywhere" if True in active_flags else "Run",
            f"Try {version} in shadow, and let it take over?",
        )
        return h.li(".title", id=f"version:{version.id}")[
            h.b(title=f"SHA-256 {version.checksum}")[str(version)],
            render_time(version.made),
            h.span(".faint")[origin, self.models.describe_rejection(version.id, "; ")],
            h.div(".last")[
                badge("runs") if active_flags == {True} else self._render_form(run_button, version=version.id)
            ],
        ]

    def _render_attempt(self, attempt: RetrainingAttempt, is_newest: bool) -> h.Element:
        result = attempt.found
        outcome_badge = badge("passed", "good") if attempt.version else badge("refused" if result else "failed", "warn")
        summary: h.Node = [
            outcome_badge,
            " ",
            render_time(attempt.time),
            " ",
            attempt.text,
            " ",
            h.span(".faint")[f"({attempt.by})"],
        ]
        element_id = f"round:{attempt.time.timestamp()}"
        details = self._render_round(result, is_newest) if result else None
        if is_newest or not result:
            return h.div(".round", id=element_id)[summary, details]
        return h.details(".round", id=f"older-{element_id}")[h.summary[summary], details]

    def _render_round(self, result: Round, is_newest: bool) -> h.Node:
        rows = [
            [check.name, *check.formatted_values, badge("pass", "good") if check.has_passed else badge("fail", "bad")]
            for check in result.checks
        ]
        notes: list[h.Node] = [
            [f"Left out: {exclusion.summary}, longest from ", _render_interval(exclusion.start, exclusion.end), "."]
            for exclusion in result.omissions
        ]
        notes += result.sensor_notes
        data_usage = (
            f"used {format_duration(result.used_seconds)} of the {format_duration(result.seconds)} recorded from "
        )
        tuning_note = "The network was tuned too." if result.tuned else "The network stayed as it was."
        return [
            h.p[
                f"It began with {self.models.format_model(result.parent)}, and {data_usage}",
                _render_interval(result.start, result.end),
                ". ",
                tuning_note,
            ],
            h.ul[(h.li[note] for note in notes)] if notes else None,
            map(self._render_suspect_sensor, result.suspect_sensors) if is_newest else None,
            table(["At the gate", "Current", "Candidate", "At most", ""], rows) if rows else None,
        ]

    def _render_suspect_sensor(self, sensor: str) -> h.Element:
        """Offer to accept `sensor` only if there is one asset, because all assets share the model."""
        if len(self.dashboard.context.config.assets) > 1:
            return h.p[format_sensor_advice(sensor, "press “Replaced” for it on its asset's page")]
        confirmation = f"Retrain now, and accept the readings of {sensor} as correct? Its error becomes the new normal."
        accept = self._render_form(render_button("retrain", f"Accept {sensor}", confirmation), accept=sensor)
        return h.div(".title")[h.span[format_sensor_advice(sensor, "accept it")], h.div(".last")[accept]]

    def _render_normal_interval(self, interval: NormalInterval) -> h.Element:
        interval_fields = {
            "asset": interval.asset,
            "start": interval.start.isoformat(),
            "end": interval.end.isoformat(),
        }
        return h.li(".title", id=f"mark:{interval.made.timestamp()}")[
            h.b[interval.asset],
            h.span[render_time(interval.start), " to ", render_time(interval.end)],
            h.span(".faint")[interval.signature],
            h.div(".last")[self._render_form(render_button("unmark", "Withdraw"), **interval_fields)],
        ]

    def _render_normal_interval_form(self) -> h.Node:
        assets = (h.option(value=name)[name] for name in self.dashboard.context.config.recorded_assets)
        return self._render_form(
            h.label["Asset", h.select(name="asset")[assets]],
            h.label["From", h.input(name="start", type="datetime-local", required=True)],
            h.label["To", h.input(name="end", type="datetime-local", required=True)],
            h.label["Note for the log", h.input(name="note", maxlength=1000, autocomplete="off")],
            render_button(
                "mark", "Mark as normal", "Were the plant and all of its sensors healthy throughout that time?"
            ),
        )


def _render_interval(start_us: int, end_us: int) -> h.Node:
    return [render_time(to_datetime(start_us)), " to ", render_time(to_datetime(end_us))]
