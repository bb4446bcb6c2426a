"""The sections of the `verify` report on the switching trials and fault trials."""

import htpy as h
import numpy as np

from steadfuse.enums import MODES
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.verification.criteria import format_seconds
from steadfuse_cloud.verification.linear.step_response import SETTLING_BAND, StepResponse
from steadfuse_cloud.verification.trials.fault_trials import (
    PUBLISHED_RECOVERY_TICKS,
    ExampleTrial,
    FaultTrialResults,
    ScenarioMetrics,
)
from steadfuse_cloud.verification.trials.loop_metrics import (
    MAX_EXCURSION_FRACTION,
    MAX_FINAL_ERROR_FRACTION,
    PUBLISHED_GAIN_CHANGE,
    PUBLISHED_WEIGHT_DEVIATION,
    LoopMetrics,
)
from steadfuse_cloud.verification.trials.success_rate import SIGNIFICANCE_LEVEL, SuccessRate
from steadfuse_cloud.verification.verify import Verification
from steadfuse_edge.control.controller_input import MIN_RECONSTRUCTED_WEIGHT
from steadfuse_services.pages import Level, Line, Span, chart, figures, grid, section, table

NO_FAULT_TRIALS_TEXT = "No fault trials were run: they need a model, and a healthy recording as --healthy FILE."

STEP_HEADINGS = ("rise time", "overshoot", f"settling to {SETTLING_BAND:.0%}")
MODE_CODE_LEGEND = ", ".join(f"{mode.code} {mode}" for mode in MODES)
SCENARIO_HEADINGS = (
    *("scenario", "trials", "tracking error", "on a Kalman filter", "ratio"),
    *("isolated", "recovery", "published", "from onset"),
)


def format_step_cells(step: StepResponse) -> list[str]:
    return [format_seconds(step.rise_time_s), f"{step.overshoot:.1%}", format_seconds(step.settling_time_s)]


def format_scenario_rows(results: FaultTrialResults, period_s: float) -> list[list[str]]:
    def format_row(name: str, metrics: ScenarioMetrics) -> list[str]:
        errors = (f"{metrics.error:.3g}", f"{metrics.kalman_error:.3g}", f"{metrics.error / metrics.kalman_error:.2f}")
        published = (
            format_seconds(PUBLISHED_RECOVERY_TICKS[name] * period_s) if name in PUBLISHED_RECOVERY_TICKS else "–"
        )
        times = (format_seconds(metrics.recovery_s), published, format_seconds(metrics.recovery_from_onset_s))
        return [name, str(metrics.trial_count), *errors, f"{metrics.isolated_fraction:.0%}", *times]

    return [format_row(name, metrics) for name, metrics in (results.scenarios | {"all": results.overall}).items()]


def render_trial_sections(verification: Verification) -> list[h.Element]:
    if verification.switching_trials is None:
        return []
    switching_section = section(
        "Switching trials",
        "The controller's own code runs on the plant model, with its limits and stiction and a drifting load. The "
        "modes are requested at random, faster than the dwell time allows; the estimate's gain changes by up to "
        f"{PUBLISHED_GAIN_CHANGE:.0%} with each; and the data is occasionally lost. A trial is bounded if the plant "
        f"never leaves the set point's range by more than {MAX_EXCURSION_FRACTION:.0%} of its width, and ends within "
        f"{MAX_FINAL_ERROR_FRACTION:.0%} of that width from the set point. A larger excursion that the fallback output "
        "causes is allowed.",
        "The range is {:.4g} to {:.4g}: that part of setpoint_range which the output can hold and, if there is a "
        "model, which its training data covered.".format(*verification.trial_setpoint_range),
        _render_trial_counts(verification.switching_trials),
    )
    return [
        switching_section,
        _render_fault_trials(verification.fault_trials, verification.parameters.period_s)
        if verification.fault_trials
        else section("Fault trials", NO_FAULT_TRIALS_TEXT),
    ]


def _render_trial_counts(loop_metrics: LoopMetrics) -> h.Element:
    counts = {
        "Trials": loop_metrics.trial_count,
        "Bounded": loop_metrics.trial_count - loop_metrics.unbounded_count,
        "Mode switches": loop_metrics.switch_count,
        "Dwell time violations": loop_metrics.dwell_violation_count,
        "Early switches on data loss": loop_metrics.data_loss_switch_count,
        "Trials with a fallback": loop_metrics.fallback_count,
    }
    return figures({name: f"{count:,}" for name, count in counts.items()})


def _render_fault_trials(results: FaultTrialResults, period_s: float) -> h.Element:
    step_rows = [
        [f"{name} the fault", str(count), *format_step_cells(step)]
        for name, (count, step) in results.step_responses.items()
    ]
    lines = [
        Line(name, period_s * np.arange(len(step.response)), step.response)
        for name, (_, step) in results.step_responses.items()
    ]
    median_deviation, max_deviation = results.weight_deviation
    return section(
        "Fault trials",
        f"On {results.rig_name}, through the same preprocessing, fusion, monitor and controller as the services run. "
        "One trial in eleven loses all sensors; the others have the published faults.",
        _render_trial_counts(results.loop_metrics),
        table(SCENARIO_HEADINGS, format_scenario_rows(results, period_s)),
        "The tracking error is the RMS distance, during the fault, from the same loop fed the true value. Recovery is "
        "the median time from isolation until the estimate's RMSE stays under 1.1 times that of the same run with the "
        "faulty sensors absent from the start.",
        f"A sensor's weight moved from its baseline by at most {median_deviation:.2f} in the median trial, and by "
        f"{max_deviation:.2f} in the worst; the published figure is {PUBLISHED_WEIGHT_DEVIATION}. A flagged sensor "
        "loses all its weight.",
        bool(step_rows) and table(["mean step of the set point", "steps", *STEP_HEADINGS], step_rows),
        bool(step_rows)
        and chart("The mean step, limits and noise included", *lines, Level("set point", 1), x="seconds"),
        _render_limits(results),
        h.h3["The median trial of each scenario"],
        grid(*(_render_example_trial(name, example, period_s) for name, example in results.examples.items())),
        h.h3["The worst trial"],
        _render_example_trial("plant", results.worst_example, period_s),
        _render_error_and_mode(results.worst_example, period_s),
    )


def _render_limits(results: FaultTrialResults) -> h.Element:
    def format_rate(rate: SuccessRate) -> str:
        return f"{rate.success_count} of {rate.trial_count}" if rate.trial_count else "–"

    overall = results.overall
    limit = f"{results.max_error:.3g}"
    rows = [
        [name, format_rate(scenario.isolation), format_rate(scenario.tracking)]
        for name, scenario in (results.scenarios | {"all": overall}).items()
    ]
    rows.append(["required", str(overall.isolation.required_count), str(overall.tracking.required_count)])
    return h.div[
        h.h3["Isolation and tracking against their limits"],
        table(["scenario", "significant faults isolated", f"tracking error within {limit}"], rows),
        h.p[
            f"Counts are of trials. A fault is significant if the reading's RMS error is over {limit} in the "
            f"controlled value's unit, and its sensor is the controlled one or has {MIN_RECONSTRUCTED_WEIGHT:.0%} or "
            "more of the estimate's usual weight. The required counts allow for chance: a loop that isolates in "
            f"{overall.isolation.min_fraction:.0%} and tracks in {overall.tracking.min_fraction:.0%} of such trials "
            f"misses each count with a probability of at most {SIGNIFICANCE_LEVEL:.0%}, except that one success is "
            f"always required. The worst trial's tracking error is {results.worst_error:.3g}."
        ],
    ]


def _render_error_and_mode(example: ExampleTrial, period_s: float) -> h.Element:
    trajectory = example.trajectory
    time_s = period_s * np.arange(1, len(example.ideal_value) + 1)
    return grid(
        chart("Estimate error", Line("error", time_s, trajectory.estimate - trajectory.value), x="seconds", height=160),
        chart("Mode", Line("mode", time_s, trajectory.mode, steps=True), x="seconds", y=MODE_CODE_LEGEND, height=160),
    )


def _render_example_trial(name: str, example: ExampleTrial, period_s: float) -> h.Element:
    time_s = period_s * np.arange(1, len(example.ideal_value) + 1)
    first_fault = example.faults[0]
    faults_text = ", ".join(dict.fromkeys(f"{fault.kind} on {fault.sensor}" for fault in example.faults))
    return chart(
        f"{name}: {faults_text if len(faults_text) < 60 else first_fault.kind}",
        Line("fed the true value", time_s, example.ideal_value, "faint"),
        Line("on a Kalman filter", time_s, example.kalman_value, "ink", dashed=True),
        Line("steadfuse", time_s, example.trajectory.value, "accent"),
        *(
            Span("", fault.start_us / SECOND_US, fault.end_us / SECOND_US)
            for fault in {fault.start_us: fault for fault in example.faults}.values()
        ),
        x="seconds",
    )
