"""The terminal output of `verify`."""

import math

import click

from steadfuse_cloud.verification.criteria import CriterionResult, format_seconds
from steadfuse_cloud.verification.linear.plant_identification import StepFit
from steadfuse_cloud.verification.trials.fault_trials import FaultTrialResults
from steadfuse_cloud.verification.verify import Verification
from steadfuse_services.reports.verify import format_proposed_settings
from steadfuse_services.reports.verify_trials import NO_FAULT_TRIALS_TEXT


def show_verification(verification: Verification, checks: list[CriterionResult], fit: StepFit | None) -> None:
    if settings := format_proposed_settings(verification, fit):
        click.echo(f"For the config:\n\n{settings}\n")
    name_width = max(len(check.name) for check in checks)
    for name, has_passed, detail in checks:
        click.echo(
            f"{'pass' if has_passed else click.style('FAIL', fg='red', bold=True)}  {name:<{name_width}}  {detail}"
        )
    if verification.fault_trials:
        click.echo(f"\n{summarise_fault_trials(verification.fault_trials)}")
    elif verification.switching_trials:
        click.echo(f"\n{NO_FAULT_TRIALS_TEXT}")


def summarise_fault_trials(results: FaultTrialResults) -> str:
    overall = results.overall
    recovery_text = "The median trial never recovered."
    if math.isfinite(overall.recovery_s):
        recovery_text = (
            f"The median recovery took {format_seconds(overall.recovery_s)} from isolation, "
            f"and {format_seconds(overall.recovery_from_onset_s)} from onset."
        )
    return (
        f"During faults the plant stayed within {overall.error:.2g} (RMS) of a loop that is fed the true value, "
        f"against {overall.kalman_error:.2g} on a Kalman filter.\n"
        f"Counting faults of any size, all were isolated in {overall.isolated_fraction:.0%} of the trials. "
        f"{recovery_text}"
    )
