"""The forms for operator actions. `live.js` posts each form, with the pressed button, to `/act`."""

from typing import get_args

import htpy as h

from steadfuse.config.controller import ControllerConfig
from steadfuse.enums import AlarmState, AutoManualMode
from steadfuse.messages.control import LoopStatus
from steadfuse.simulation.fault_scenarios import SCENARIOS
from steadfuse.simulation.pump import WEAR_DURATION_S, WearKind
from steadfuse_services.dashboard.asset_summary import AssetSummary
from steadfuse_services.dashboard.views.page_layout import build_url

SHELVING_DURATIONS_S = {"1 h": 3600, "8 h": 8 * 3600, "1 day": 86400, "7 days": 7 * 86400}


class ActionForms:
    def __init__(self, asset: AssetSummary, has_action_access: bool) -> None:
        self.asset = asset
        self.has_action_access = has_action_access

    def render_acknowledge(self, sensor: str | None) -> h.Node:
        """Render the button that acknowledges the alarm of `sensor` or, if that is None, all alarms of the asset."""
        label = f"Acknowledge {sensor or 'all'}"
        text = "Acknowledge" if sensor else "Acknowledge all"
        return self._render_form(h.button(name="action", value="acknowledge", aria_label=label)[text], sensor=sensor)

    def render_maintenance(self, sensor: str, state: AlarmState) -> h.Node:
        buttons: list[h.Node]
        if state in (AlarmState.OUT_OF_SERVICE, AlarmState.LEARNING):
            buttons = [render_button("in_service", "Back in service")]
        else:
            duration_select = h.select(name="seconds", aria_label="Shelve for")[
                (h.option(value=duration_s)[text] for text, duration_s in SHELVING_DURATIONS_S.items())
            ]
            buttons = [
                render_button("unshelve", "Unshelve")
                if state is AlarmState.SHELVED
                else h.span[render_button("shelve", "Shelve for"), " ", duration_select],
                render_button("out_of_service", "Out of service", f"Stop using {sensor} of {self.asset.name}?"),
            ]
        replaced_button = render_button(
            "replaced", "Replaced", f"Learn the offset of a new {sensor} on {self.asset.name}?"
        )
        note = h.label(".wide")["Note for the log", h.input(name="note", maxlength=1000, autocomplete="off")]
        # Pressing Enter in the note triggers the first button, so that button is disabled.
        return self._render_form(h.button(disabled=True, hidden=True), note, buttons, replaced_button, sensor=sensor)

    def render_loop(self, loop: LoopStatus, config: ControllerConfig, unit: str) -> h.Node:
        name = self.asset.name
        setpoint = _render_number_input("value", config.setpoint_range, is_required=True)
        if loop.station is AutoManualMode.AUTOMATIC:
            mode_controls: h.Node = render_button("manual", "Manual", f"Stop commanding {name}?")
        else:
            mode_controls = [
                h.button(disabled=True, hidden=True),
                h.label["Actuator now at", _render_number_input("output", config.output_range, is_required=False)],
                render_button("automatic", "Automatic", f"Let the controller move the actuator of {name}?"),
            ]
        if loop.interlock:
            interlock_button = render_button("release", "Release", f"Release the interlock of {name}?")
        else:
            interlock_button = render_button("interlock", "Interlock", f"Send {name} to its fallback output?")
        return [
            self._render_form(
                h.label[f"New set point{f' ({unit})' if unit else ''}", setpoint], render_button("setpoint", "Set")
            ),
            self._render_form(mode_controls, interlock_button) if self.has_action_access else None,
        ]

    def render_injection(self) -> h.Node:
        return self._render_form(
            h.label[
                "Sensor", h.select(name="sensor")[(h.option(value=name)[name] for name in self.asset.sensor_names)]
            ],
            h.label["Fault", h.select(name="kind")[(h.option[kind] for kind in SCENARIOS)]],
            h.label["Seconds", h.input(name="seconds", type="number", min=1, max=86400, value=25, required=True)],
            render_button("inject", "Inject"),
        )

    def render_wear(self) -> h.Node:
        duration_input = h.input(name="seconds", type="number", min=1, max=86400, value=WEAR_DURATION_S, required=True)
        kind_select = h.select(name="kind")[(h.option[kind] for kind in get_args(WearKind))]
        fields = h.label["Wear", kind_select], h.label["Within (s)", duration_input], render_button("wear", "Wear out")
        return self._render_form(*fields)

    def render_overhaul(self) -> h.Node:
        confirmation = f"Is {self.asset.name} as good as new? Its wear history will be deleted."
        return self._render_form(render_button("overhaul", "Overhauled", confirmation))

    def _render_form(self, *parts: h.Node, sensor: str | None = None) -> h.Node:
        if not self.has_action_access:
            return h.a(href=build_url("login", then=build_url("asset", name=self.asset.name)))["Log in to act"]
        return render_action_form(*parts, asset=self.asset.name, sensor=sensor)


def render_action_form(*parts: h.Node, **hidden_fields: str | None) -> h.Element:
    return h.form(".action")[
        (h.input(type="hidden", name=name, value=value) for name, value in hidden_fields.items() if value), parts
    ]


def render_button(action: str, text: str, confirmation: str | None = None) -> h.Element:
    return h.button(name="action", value=action, data_confirm=confirmation)[text]


def _render_number_input(name: str, limits: tuple[float, float], is_required: bool) -> h.VoidElement:
    low, high = limits
    return h.input(
        name=name,
        type="number",
        step="any",
        min=repr(low),
        max=repr(high),
        placeholder=f"{low:g} to {high:g}",
        required=is_required,
    )
