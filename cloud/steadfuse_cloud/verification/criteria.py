"""Evaluates the pass criteria of a verified loop, and describes each result."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from steadfuse.enums import MODES
from steadfuse.formatting import format_quantity
from steadfuse_cloud.verification.linear.certificate import SwitchingAnalysis
from steadfuse_cloud.verification.linear.margins import MAX_PEAK_DB, MIN_GAIN_MARGIN_DB, MIN_PHASE_MARGIN_DEG
from steadfuse_cloud.verification.trials.fault_trials import FaultTrialResults
from steadfuse_cloud.verification.trials.loop_metrics import PUBLISHED_GAIN_CHANGE, LoopMetrics
from steadfuse_cloud.verification.trials.success_rate import SuccessRate
from steadfuse_cloud.verification.verify import SmallGainAnalysis, Verification
from steadfuse_edge.control.parameters import ControllerParameters


class CriterionResult(NamedTuple):
    name: str
    has_passed: bool
    detail: str


def evaluate_criteria(verification: Verification) -> list[CriterionResult]:
    """Return one result for each criterion. Figures in groups of three are for the nominal, degraded and safe modes."""
    unstable_modes = [
        f"{mode} has a pole at |z| = {margins.spectral_radius:.4g}"
        for mode, margins in zip(MODES, verification.margins, strict=True)
        if margins.spectral_radius >= 1
    ]
    if unstable_modes:
        return [CriterionResult("Every mode is stable", False, "; ".join(unstable_modes))]
    results = list(_check_linear_loop(verification))
    switching_detail = _describe_switching(verification.parameters, verification.switching)
    results.append(CriterionResult("Stable when switched", bool(verification.switching.certificate), switching_detail))
    if verification.small_gain:
        results.append(_check_small_gain(verification.small_gain))
    if verification.switching_trials:
        results.append(_check_loop_metrics("Switching trials", verification.switching_trials))
    if fault_trials := verification.fault_trials:
        results.append(_check_loop_metrics("Fault trials", fault_trials.loop_metrics))
        results += [_check_isolation(fault_trials), _check_tracking(fault_trials)]
    return results


def format_seconds(time_s: float) -> str:
    return format_quantity(time_s, "s", 3) if math.isfinite(time_s) else "never"


def _check_linear_loop(verification: Verification) -> Iterator[CriterionResult]:
    config = verification.parameters.config
    nominal_step = verification.step_responses[0]
    radii, gain_margins_db, phase_margins_deg, _, peaks_db, *_ = zip(*verification.margins, strict=True)

    def format_each(values: tuple[float, ...], template: str) -> str:
        return ", ".join(map(template.format, values))

    yield CriterionResult("Every mode is stable", True, f"poles within |z| = {format_each(radii, '{:.5g}')}")
    yield CriterionResult(
        f"Gain margin over {MIN_GAIN_MARGIN_DB:g} dB",
        min(gain_margins_db) > MIN_GAIN_MARGIN_DB,
        format_each(gain_margins_db, "{:.1f} dB"),
    )
    yield CriterionResult(
        f"Phase margin over {MIN_PHASE_MARGIN_DEG:g}°",
        min(phase_margins_deg) > MIN_PHASE_MARGIN_DEG,
        format_each(phase_margins_deg, "{:.0f}°"),
    )
    yield CriterionResult(
        f"No resonant peak over {MAX_PEAK_DB:g} dB", max(peaks_db) <= MAX_PEAK_DB, format_each(peaks_db, "{:z.2f} dB")
    )
    yield CriterionResult(
        f"Nominal overshoot within {100 * config.overshoot_limit:g}%",
        nominal_step.overshoot <= config.overshoot_limit + 1e-6,
        f"{nominal_step.overshoot:.1%}",
    )
    if config.settling_limit:
        yield CriterionResult(
            f"Nominal settles in under {format_seconds(config.settling_limit)}",
            nominal_step.settling_time_s < config.settling_limit,
            format_seconds(nominal_step.settling_time_s),
        )


def _describe_switching(parameters: ControllerParameters, switching: SwitchingAnalysis) -> str:
    dwell_text = format_seconds(parameters.dwell_ticks * parameters.period_s)
    if certificate := switching.certificate:
        if certificate.dwell_ticks == 1:
            return "a common Lyapunov function holds for any switching"
        return f"a certificate holds for the dwell time of {dwell_text}"
    text = f"no certificate at the dwell time of {dwell_text}"
    if cycle := switching.unstable_cycle:
        durations = " and ".join(
            f"{mode} for {format_seconds(ticks * parameters.period_s)}" for mode, ticks in cycle.mode_durations
        )
        text = f"unstable: with {durations} in turn, an oscillation grows {cycle.growth_factor:.3g} times in each cycle"
    if switching.required_dwell_ticks:
        text += f"; dwell = {switching.required_dwell_ticks * parameters.period_s:g} has a certificate"
    return text


def _check_small_gain(analysis: SmallGainAnalysis) -> CriterionResult:
    max_loop_gain = max(analysis.loop_gains.values(), default=math.inf)
    source = "measured" if analysis.measured_responses else f"taken as {PUBLISHED_GAIN_CHANGE}"
    detail = (
        f"{max_loop_gain:.2f}, with Δ {source}" if analysis.loop_gains else "the estimate is too uncertain for control"
    )
    return CriterionResult("Small gain: ‖Δ·T‖∞ under 1", max_loop_gain < 1, detail)


def _check_loop_metrics(name: str, metrics: LoopMetrics) -> CriterionResult:
    text = (
        f"{metrics.trial_count - metrics.unbounded_count} of {metrics.trial_count} bounded and back at the set point; "
        f"{metrics.dwell_violation_count} of {metrics.switch_count:,} switches broke the dwell time"
    )
    return CriterionResult(name, not metrics.unbounded_count and not metrics.dwell_violation_count, text)


def _check_isolation(faults: FaultTrialResults) -> CriterionResult:
    rate = faults.overall.isolation
    fault_text = f"a fault over {faults.max_error:.3g}"
    if not rate.trial_count:
        return CriterionResult(
            "Fault isolation", True, f"not tested: no trial had {fault_text} in a sensor that the loop uses"
        )
    text = f"{rate.success_count} of {rate.trial_count} trials with {fault_text} isolated it"
    return CriterionResult(
        "Fault isolation", rate.is_accepted, f"{text}; {_format_limit(rate, 'min_isolated_fraction')}"
    )


def _check_tracking(faults: FaultTrialResults) -> CriterionResult:
    rate = faults.overall.tracking
    text = f"{rate.success_count} of {rate.trial_count} trials within max_fault_error = {faults.max_error:.3g}"
    text += f", worst {faults.worst_error:.3g}"
    return CriterionResult(
        "Tracking during faults", rate.is_accepted, f"{text}; {_format_limit(rate, 'min_tracking_fraction')}"
    )


def _format_limit(rate: SuccessRate, config_key: str) -> str:
    text = f"{config_key} = {rate.min_fraction:g} requires {rate.required_count}"
    if rate.is_accepted and rate.is_below_min_fraction:
        text += " (the shortfall is within chance; more --trials would tell)"
    return text
