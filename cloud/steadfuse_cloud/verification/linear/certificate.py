"""Proves that the linear loop is stable under switching between its gain sets, or finds a counterexample.

A solver only proposes the Lyapunov matrices. The proof is `compute_min_decrease`, which uses only eigenvalues.
"""

import itertools
import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import cvxpy
import numpy as np
import scipy.linalg

from steadfuse.enums import MODES, Mode
from steadfuse.recording import Floats
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_edge.control.state_space import build_closed_loop, build_feedforward_input, compute_spectral_radius

MAX_LMI_STATES = 30  # the solver's work grows with their sixth power
MAX_DWELL_TICKS = 4096


class StabilityCertificate(NamedTuple):
    """`V = xᵀ P x` decreases on every tick within a mode and, across a switch, over `dwell_ticks` ticks."""

    dwell_ticks: int  # 1 for a common function, which allows any switching
    lyapunov_matrices: list[Floats]  # P, for each mode
    min_decrease: float  # the smallest fraction by which V decreases
    method: str


class SwitchingCycle(NamedTuple):
    """A periodic switching sequence: each mode, and the ticks for which it is held."""

    mode_durations: list[tuple[Mode, int]]
    growth_factor: float  # the factor by which the state grows in each cycle


class SwitchingAnalysis(NamedTuple):
    loop_matrices: list[Floats]  # A, for each mode
    certificate: StabilityCertificate | None  # at the configured dwell time
    unstable_cycle: SwitchingCycle | None = None  # a growing cycle that respects the dwell time
    required_dwell_ticks: int | None = None  # a dwell time with a certificate, if the configured one has none


def analyse_switching(parameters: ControllerParameters) -> SwitchingAnalysis:
    """Find a certificate for the configured dwell time, or else a counterexample and a sufficient dwell time."""
    loops = [build_closed_loop(parameters, gains).a for gains in parameters.gains]
    dwell_ticks = parameters.dwell_ticks
    if max(map(compute_spectral_radius, loops)) >= 1:
        return SwitchingAnalysis(loops, None)
    certificate = (
        _certify_by_lmi(loops, 1)
        or _certify_by_riccati(loops, build_feedforward_input(parameters))
        or _certify_dwell(loops, dwell_ticks)
    )
    if certificate:
        return SwitchingAnalysis(loops, certificate)
    # Double the dwell time until it has a certificate, and then bisect to within 5 %.
    failed_ticks = dwell_ticks
    certified_ticks = 2 * dwell_ticks
    while certified_ticks <= MAX_DWELL_TICKS and not _certify_dwell(loops, certified_ticks):
        failed_ticks = certified_ticks
        certified_ticks *= 2
    while certified_ticks <= MAX_DWELL_TICKS and certified_ticks - failed_ticks > max(certified_ticks // 20, 1):
        middle_ticks = (failed_ticks + certified_ticks) // 2
        if _certify_dwell(loops, middle_ticks):
            certified_ticks = middle_ticks
        else:
            failed_ticks = middle_ticks
    cycle = find_worst_cycle(loops, dwell_ticks, failed_ticks)
    return SwitchingAnalysis(
        loops,
        certificate=None,
        unstable_cycle=cycle if cycle.growth_factor > 1 else None,
        required_dwell_ticks=certified_ticks if certified_ticks <= MAX_DWELL_TICKS else None,
    )


def compute_min_decrease(loops: Sequence[Floats], lyapunov_matrices: Sequence[Floats], dwell_ticks: int) -> float:
    """Return the smallest fraction by which V decreases, minus the rounding error. A positive result is a proof."""
    scales = np.abs(np.diag(lyapunov_matrices[0])) ** -0.5
    try:
        roots = [np.linalg.cholesky(scales[:, None] * p * scales).T for p in lyapunov_matrices]
    except np.linalg.LinAlgError:  # not positive definite
        return -math.inf
    ratios = []
    for i, j in itertools.product(range(len(loops)), repeat=2):
        transition = np.linalg.matrix_power(loops[i] * scales / scales[:, None], 1 if i == j else dwell_ticks)
        # In these coordinates V is the squared norm, both before and after the transition.
        normalised_transition = roots[j] @ transition @ np.linalg.inv(roots[i])
        ratios.append(np.linalg.eigvalsh(normalised_transition.T @ normalised_transition)[-1])
    rounding_error = np.finfo(float).eps * len(scales) * max(map(np.linalg.cond, roots))
    return float(1 - max(ratios) - rounding_error)


def find_worst_cycle(loops: Sequence[Floats], min_ticks: int, max_ticks: int) -> SwitchingCycle:
    """Return the fastest-growing cycle between two modes, each held for `min_ticks` to twice `max_ticks`."""
    duration_count = 40 if len(loops[0]) <= MAX_LMI_STATES else 8
    durations_ticks = np.unique(np.linspace(min_ticks, 2 * max_ticks, duration_count).round().astype(int)).tolist()
    powers = [{ticks: np.linalg.matrix_power(loop, ticks) for ticks in durations_ticks} for loop in loops]
    cycles = (
        SwitchingCycle(
            [(MODES[i], first), (MODES[j], second)], compute_spectral_radius(powers[j][second] @ powers[i][first])
        )
        for i, j in itertools.combinations(range(len(loops)), 2)
        for first, second in itertools.product(durations_ticks, repeat=2)
    )
    return max(cycles, key=lambda cycle: cycle.growth_factor)


def _build_lmi_terms(loops: Sequence[Floats], lyapunov_matrices: Sequence[Any], dwell_ticks: int) -> list[Any]:
    """Return the terms that must be positive definite, by Geromel and Colaneri's conditions for discrete time.

    Modes that share one Lyapunov matrix need no term for a switch between them.
    """
    modes = list(zip(loops, lyapunov_matrices, strict=True))
    terms = [*{id(p): p for p in lyapunov_matrices}.values(), *(p - a.T @ p @ a for a, p in modes)]
    for (a, p), (_, next_p) in itertools.permutations(modes, 2):
        if p is not next_p:
            transition = np.linalg.matrix_power(a, dwell_ticks)
            terms.append(p - transition.T @ next_p @ transition)
    return terms


def _validate_certificate(
    loops: Sequence[Floats], matrices: list[Floats], dwell_ticks: int, method: str
) -> StabilityCertificate | None:
    min_decrease = compute_min_decrease(loops, matrices, dwell_ticks) if np.isfinite(matrices).all() else -math.inf
    return StabilityCertificate(dwell_ticks, matrices, min_decrease, method) if min_decrease > 0 else None


def _certify_dwell(loops: Sequence[Floats], dwell_ticks: int) -> StabilityCertificate | None:
    matrices = [scipy.linalg.solve_discrete_lyapunov(a.T, np.eye(len(a))) for a in loops]
    certificate = _certify_by_lmi(loops, dwell_ticks)
    return certificate or _validate_certificate(loops, matrices, dwell_ticks, "each mode's Lyapunov equation")


def _certify_by_lmi(loops: Sequence[Floats], dwell_ticks: int) -> StabilityCertificate | None:
    if (state_count := len(loops[0])) > MAX_LMI_STATES:
        return None
    identity = np.eye(state_count)
    # The solver gets coordinates in which the solution is near the identity, for any units and time scale.
    _, (scales, _) = scipy.linalg.matrix_balance(np.abs(loops).sum(axis=0), permute=False, separate=True)
    balanced_loops = [a * scales / scales[:, None] for a in loops]
    initial_guess = np.mean([scipy.linalg.solve_discrete_lyapunov(a.T, identity) for a in balanced_loops], axis=0)
    variables = [cvxpy.Variable((state_count, state_count), symmetric=True) for _ in loops]
    if dwell_ticks == 1:
        variables = variables[:1] * len(loops)
    with suppress(np.linalg.LinAlgError, cvxpy.SolverError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `_validate_certificate` rejects an inaccurate solution
        transform = np.linalg.cholesky(initial_guess).T / scales
        margin = cvxpy.Variable()
        terms = _build_lmi_terms([transform @ a @ np.linalg.inv(transform) for a in loops], variables, dwell_ticks)
        constraints = [term >> margin * identity for term in terms]
        normalisation = sum(cvxpy.trace(variable) for variable in variables) == state_count
        cvxpy.Problem(cvxpy.Maximize(margin), [*constraints, normalisation]).solve(cvxpy.CLARABEL)
        if margin.value is not None and margin.value > 0:
            matrices = [transform.T @ variable.value @ transform for variable in variables]
            return _validate_certificate(loops, matrices, dwell_ticks, "an LMI")
    return None


def _certify_by_riccati(loops: Sequence[Floats], input_vector: Floats) -> StabilityCertificate | None:
    """Find a common Lyapunov function for `loops` with a delay too long for the LMI solver.

    Each mode is a bounded perturbation of a central one. The bounded-real LMI of that system has a solution wherever
    its Riccati equation has.
    """
    feedbacks = np.array([input_vector @ (a - loops[0]) for a in loops]) / (input_vector @ input_vector)
    # Requiring slightly more than stability makes the decrease of V larger than the rounding error.
    decay_rate = 1 - 0.02 * (1 - max(map(compute_spectral_radius, loops)))
    for fraction in (0.5, 0.4, 0.6):
        central_feedback = fraction * feedbacks[-1]
        perturbations = feedbacks - central_feedback
        a = (loops[0] + np.outer(input_vector, central_feedback)) / decay_rate
        perturbation_bound = (
            perturbations.T @ perturbations * np.diag(perturbations @ np.linalg.pinv(perturbations)).max()
        )
        # Every state needs a small weight, scaled by how far a perturbation can move it.
        state_ranges = np.abs(np.linalg.solve(np.eye(len(a)) - a, input_vector))
        state_ranges += np.sqrt(
            np.abs(np.diag(scipy.linalg.solve_discrete_lyapunov(a, np.outer(input_vector, input_vector))))
        )
        weight = perturbation_bound + np.diag(1e-3 / len(a) / state_ranges**2)
        with suppress(np.linalg.LinAlgError, ValueError):
            common_matrix = scipy.linalg.solve_discrete_are(a, input_vector[:, None] / decay_rate, weight, -np.eye(1))
            if certificate := _validate_certificate(
                loops, [common_matrix] * len(loops), 1, "the Riccati equation of the bounded-real LMI"
            ):
                return certificate
    return None
