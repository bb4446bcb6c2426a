"""The report of `verify`: the loop's margins, switching stability and small-gain test."""

import json
from pathlib import Path

import htpy as h
import numpy as np

from steadfuse.enums import MODES
from steadfuse_cloud.verification.criteria import CriterionResult, format_seconds
from steadfuse_cloud.verification.linear.margins import to_decibels
from steadfuse_cloud.verification.linear.plant_identification import StepFit
from steadfuse_cloud.verification.trials.loop_metrics import PUBLISHED_GAIN_CHANGE
from steadfuse_cloud.verification.verify import SmallGainAnalysis, Verification
from steadfuse_services import pages
from steadfuse_services.pages import Level, Line, chart, grid, section, table
from steadfuse_services.reports.verify_trials import STEP_HEADINGS, format_step_cells, render_trial_sections

MAX_SHOWN_STATES = 40
ASSUMPTIONS = (
    "The plant is the linear model above, and each command takes effect after the stated delay.",
    "The output stays within its range and rate limits, and the actuator does not stick. The trials cover those.",
    "An error in the estimate is a bounded input, which then gives a bounded response. The part that depends on the "
    "process value is covered by the small-gain test, which holds for each mode separately.",
    "While there is no usable estimate, the loop is open and the output ramps to the fallback, which has to be safe.",
)
DWELL_ASSUMPTION = "Each mode is held for the dwell time. Lost data may cut one short, and that switch is not covered."


def format_proposed_settings(verification: Verification, fit: StepFit | None) -> str:
    """Format the plant model of `fit` and any proposed gains as TOML."""
    tables = []
    if fit:
        lines = [f"{key} = {json.dumps(value)}" for key, value in fit.plant.model_dump(exclude_defaults=True).items()]
        tables.append([f"[controller.plant]  # explains {fit.explained_variance:.1%} of the recorded step", *lines])
    if verification.has_proposed_gains and (gain_sets := verification.parameters.config.gains):
        tables.append(["[controller.gains]"])
        for mode, gains in gain_sets.model_dump(exclude_defaults=True).items():
            tables[-1].append(f"{mode} = {{ {', '.join(f'{key} = {value:g}' for key, value in gains.items())} }}")
    return "\n\n".join("\n".join(lines) for lines in tables)


def write_verification_report(
    path: Path, name: str, verification: Verification, checks: list[CriterionResult], fit: StepFit | None
) -> None:
    failed_count = sum(not check.has_passed for check in checks)
    pages.write_report(
        path,
        f"The loop fails {failed_count} of {len(checks)} checks"
        if failed_count
        else f"The loop passes all {len(checks)} checks",
        f"{name}, at a period of {format_seconds(verification.parameters.period_s)}. "
        "Groups of three values are for the nominal, degraded and safe modes.",
        pages.checks(*(pages.Check(*check) for check in checks)),
        _render_plant_and_gains(verification, fit),
        _render_margins(verification),
        verification.small_gain and _render_switching_stability(verification),
        verification.small_gain and _render_small_gain(verification.small_gain),
        render_trial_sections(verification),
        "This is soft real time, not a safety instrumented system. Protect the plant by other means as well.",
    )


def _render_plant_and_gains(verification: Verification, fit: StepFit | None) -> h.Element:
    parameters = verification.parameters
    plant = verification.parameters.plant
    settings = format_proposed_settings(verification, fit)
    plant_figures = {
        "Gain": f"{plant.gain:g}" + " a second" * plant.integrating,
        "Lag": " and ".join(format_seconds(lag) for lag in (plant.lag, plant.second_lag) if lag),
        "Dead time": format_seconds(plant.dead_time),
        "Transport delay": format_seconds(parameters.delay_s),
        "Dwell time": format_seconds(parameters.dwell_ticks * parameters.period_s),
    }
    rows = [
        [mode, *(f"{value:g}" for _, value in gains), *format_step_cells(step)]
        for mode, gains, step in zip(MODES, parameters.gains, verification.step_responses, strict=True)
    ]
    shown_ticks = min(
        1.5 * max(step.settling_time_s for step in verification.step_responses) / parameters.period_s,
        parameters.to_ticks(20 * parameters.time_scale_s),
    )
    responses = [step.response[: int(shown_ticks) + 2] for step in verification.step_responses]
    lines = [
        Line(mode, parameters.period_s * np.arange(len(response)), response)
        for mode, response in zip(MODES, responses, strict=True)
    ]
    return section(
        "The plant and the gains",
        pages.figures(plant_figures | ({"Stiction": f"{plant.stiction:g}"} if plant.stiction else {})),
        fit and _render_step_fit(fit),
        table(["mode", "kp", "ki", "kd", *STEP_HEADINGS], rows),
        chart("Response to a small set point step, by feedback alone", *lines, Level("set point", 1), x="seconds"),
        settings and h.div[h.p["For the config:"], h.pre[settings]],
    )


def _render_step_fit(fit: StepFit) -> h.Element:
    output_name, value_name = fit.column_names
    recorded_line = Line("recorded", fit.time_s, fit.value, "faint")
    fitted_line = Line("model", fit.time_s, fit.fitted, "accent")
    return grid(
        chart(f"The recorded step: {output_name}", Line(output_name, fit.time_s, fit.output, steps=True), x="seconds"),
        chart(f"The response: {value_name}", recorded_line, fitted_line, x="seconds"),
    )


def _render_margins(verification: Verification) -> h.Element:
    margins_by_mode = dict(zip(MODES, verification.margins, strict=True))
    open_loops = np.array([margins.open_loop for margins in verification.margins])
    phases = np.degrees(np.unwrap(np.angle(1j * open_loops))) - 90
    is_shown = (
        (np.abs(open_loops).min(axis=0) < 100) & (np.abs(open_loops).max(axis=0) > 0.003) & (phases.max(axis=0) > -400)
    )

    def render_bode_chart(title: str, unit: str, values: np.ndarray, level: Level) -> h.Element:
        lines = (Line(mode, verification.omega[is_shown], y[is_shown]) for mode, y in zip(MODES, values, strict=True))
        return chart(title, *lines, level, x="radians a second", y=unit, log_x=True)

    rows = [
        [
            mode,
            f"{margins.gain_margin_db:.1f} dB",
            f"{margins.phase_margin_deg:.1f}°",
            format_seconds(margins.delay_margin_s),
            f"{margins.peak_db:z.2f} dB",
            f"{margins.spectral_radius:.5g}",
        ]
        for mode, margins in margins_by_mode.items()
    ]
    return section(
        "Margins",
        "These are for the sampled loop, including its zero-order hold, the dead time and the transport delay.",
        table(["mode", "gain margin", "phase margin", "delay margin", "peak of |T|", "largest pole"], rows),
        grid(
            render_bode_chart("Open loop: gain", "dB", to_decibels(open_loops), Level("0 dB", 0)),
            render_bode_chart("Open loop: phase", "degrees", phases, Level("−180°", -180)),
            render_bode_chart(
                "Closed loop T: gain", "dB", to_decibels(open_loops / (1 + open_loops)), Level("−3 dB", -3)
            ),
            render_bode_chart("Sensitivity: gain", "dB", to_decibels(1 / (1 + open_loops)), Level("0 dB", 0)),
        ),
    )


def _render_switching_stability(verification: Verification) -> h.Element:
    loop_matrices, certificate, cycle, _ = verification.switching
    if certificate is None:
        return section(
            "Switching between the modes",
            "Each mode is stable alone, but no certificate was found for switching between them at this dwell time. "
            "Lengthen the dwell time, or bring the modes' gains closer together.",
            cycle and _render_unstable_cycle(verification),
        )
    if certificate.dwell_ticks == 1:
        claim = "One function V = xᵀPx falls on every tick in every mode: P ≻ 0 and AᵢᵀPAᵢ ≺ P."
        condition_text = "however fast the modes are switched"
    else:
        claim = (
            "Each mode has a function V = xᵀPᵢx that falls on every tick, and is lower after a switch than it was "
            "a dwell time before: Pᵢ ≻ 0, AᵢᵀPᵢAᵢ ≺ Pᵢ and (Aᵢᵈ)ᵀPⱼAᵢᵈ ≺ Pᵢ, "
            f"with d = {certificate.dwell_ticks} ticks."
        )
        condition_text = "under any switching that keeps the dwell time"
    matrices_json = json.dumps(
        {
            "A": [matrix.tolist() for matrix in loop_matrices],
            "P": [matrix.tolist() for matrix in certificate.lyapunov_matrices],
        }
    )
    return section(
        "Switching between the modes",
        f"{claim} So the loop is exponentially stable {condition_text}.",
        f"The solution comes from {certificate.method}, and was checked by eigenvalues: V falls by at least "
        f"{100 * certificate.min_decrease:.2g} % each time. The {len(loop_matrices[0])} states are the plant's lags, "
        "the delayed commands, the last estimate and, with derivative action, its slope. The proof assumes that:",
        h.ul[[h.li[text] for text in (*ASSUMPTIONS, *[DWELL_ASSUMPTION] * (certificate.dwell_ticks > 1))]],
        len(loop_matrices[0]) <= MAX_SHOWN_STATES
        and h.details[h.summary["The matrices of each mode, as JSON"], h.code[matrices_json]],
    )


def _render_unstable_cycle(verification: Verification) -> h.Element:
    loop_matrices, _, cycle, _ = verification.switching
    assert cycle
    state = np.eye(len(loop_matrices[0]))[0]
    values = []
    for mode, tick_count in cycle.mode_durations * int(np.clip(np.log(30) / np.log(cycle.growth_factor), 3, 30)):
        for _ in range(tick_count):
            values.append((state := loop_matrices[mode.code] @ state)[0])
    mode_names = " and ".join(mode for mode, _ in cycle.mode_durations)
    line = Line("plant", verification.parameters.period_s * np.arange(len(values)), values, "bad")
    return chart(f"Response to a small disturbance, alternating between {mode_names}", line, x="seconds")


def _render_small_gain(analysis: SmallGainAnalysis) -> h.Element:
    introduction = (
        "Excluding a sensor changes the estimate's response to the plant. With Δ as that response's relative error "
        "from the true value and T as the closed loop, a mode stays stable while ‖Δ·T‖∞ is under 1."
    )
    if analysis.measured_responses is None:
        loop_gain = analysis.loop_gains[()]
        assumption_text = f"Δ was not measured. At the published {PUBLISHED_GAIN_CHANGE}, ‖Δ·T‖∞ is {loop_gain:.2f}."
        return section("Small gain", introduction, assumption_text)
    rows = [
        [
            " and ".join(excluded_sensors) or "none",
            f"{analysis.gain_changes[excluded_sensors]:.3f}" if excluded_sensors else "–",
            f"{gain:.2f}",
        ]
        for excluded_sensors, gain in analysis.loop_gains.items()
    ]
    unusable_text = "; ".join(
        " and ".join(excluded_sensors) or "any" for excluded_sensors in analysis.measured_responses.unusable_sensor_sets
    )
    omega = analysis.measured_responses.omega
    return section(
        "Small gain",
        f"{introduction} Δ was measured with sine waves of {omega[0]:.2g} to {omega[-1]:.2g} radians a second. "
        "The gain change is relative to the response with all sensors, at its largest within the loop's bandwidth; "
        f"the published one is under {PUBLISHED_GAIN_CHANGE}.",
        table(["excluded sensors", "gain change", "‖Δ·T‖∞"], rows),
        unusable_text
        and f"The estimate is too uncertain for feedback, and the loop is opened, without: {unusable_text}.",
    )
