"""The rollout's transition table, and the choice of an event from a shadow comparison."""

from itertools import product
from typing import get_args

import pytest

from steadfuse.messages.model_rollout import RolloutPhase
from steadfuse_services.rollout.state_machine import (
    InvalidTransitionError,
    Phase,
    RolloutEvent,
    get_next_phase,
    is_event_allowed,
    select_comparison_event,
)

# Each row holds an event, the phases that allow it, and the next phase.
EXPECTED_ROWS = [
    (RolloutEvent.CANDIDATE_SELECTED, "steady fetching shadow waiting probation", "fetching"),
    (RolloutEvent.SECONDARY_LOADED, "fetching", "shadow"),
    (RolloutEvent.SECONDARY_LOADED, "probation", "probation"),
    (RolloutEvent.SECONDARY_LOADED, "returning", "returning"),
    (RolloutEvent.SECONDARY_FAILED, "fetching shadow waiting probation returning", "steady"),
    (RolloutEvent.APPROVAL_REQUIRED, "shadow", "waiting"),
    (RolloutEvent.CANDIDATE_REJECTED, "fetching shadow waiting", "steady"),
    (RolloutEvent.CANDIDATE_ACTIVATED, "shadow waiting", "probation"),
    (RolloutEvent.PROBATION_RESUMED, "steady", "probation"),
    (RolloutEvent.PROBATION_PASSED, "probation", "steady"),
    (RolloutEvent.ROLLBACK_REQUESTED, "steady fetching shadow waiting probation returning", "returning"),
    (RolloutEvent.ROLLED_BACK, "probation returning", "steady"),
]
EXPECTED_TRANSITIONS = {
    (Phase(source), event): Phase(target) for event, sources, target in EXPECTED_ROWS for source in sources.split()
}


@pytest.mark.parametrize(("phase", "event"), EXPECTED_TRANSITIONS)
def test_allowed_event_gives_next_phase(phase, event):
    assert is_event_allowed(phase, event)
    assert get_next_phase(phase, event) is EXPECTED_TRANSITIONS[phase, event]


@pytest.mark.parametrize(
    ("phase", "event"), [pair for pair in product(Phase, RolloutEvent) if pair not in EXPECTED_TRANSITIONS]
)
def test_other_event_is_refused(phase, event):
    assert not is_event_allowed(phase, event)
    with pytest.raises(InvalidTransitionError, match=f"{event.name} is not allowed in phase {phase.name}"):
        get_next_phase(phase, event)


def test_phase_values_match_published_phases():
    assert {phase.value for phase in Phase} == set(get_args(RolloutPhase))


@pytest.mark.parametrize("phase", Phase)
def test_phase_has_candidate_or_fallback_unless_steady(phase):
    assert phase.has_candidate + phase.has_fallback == (phase is not Phase.STEADY)


ANY = (False, True)


@pytest.mark.parametrize(
    ("phase", "mismatch_values", "complete_values", "approved_values", "expected"),
    [
        (Phase.SHADOW, [True], ANY, ANY, RolloutEvent.SECONDARY_FAILED),
        (Phase.SHADOW, [False], [False], ANY, None),
        (Phase.SHADOW, [False], [True], [False], RolloutEvent.APPROVAL_REQUIRED),
        (Phase.SHADOW, [False], [True], [True], RolloutEvent.CANDIDATE_ACTIVATED),
        (Phase.WAITING, [True], ANY, ANY, RolloutEvent.SECONDARY_FAILED),
        (Phase.WAITING, [False], [False], ANY, None),
        (Phase.WAITING, [False], [True], [False], None),
        (Phase.WAITING, [False], [True], [True], RolloutEvent.CANDIDATE_ACTIVATED),
        (Phase.PROBATION, [True], ANY, ANY, RolloutEvent.ROLLED_BACK),
        (Phase.PROBATION, [False], [False], ANY, None),
        (Phase.PROBATION, [False], [True], ANY, RolloutEvent.PROBATION_PASSED),
        (Phase.RETURNING, ANY, ANY, ANY, RolloutEvent.ROLLED_BACK),
    ],
)
def test_comparison_selects_allowed_event(phase, mismatch_values, complete_values, approved_values, expected):
    assert expected is None or is_event_allowed(phase, expected)
    for has_mismatch, is_complete, is_approved in product(mismatch_values, complete_values, approved_values):
        event = select_comparison_event(
            phase, has_mismatch=has_mismatch, is_complete=is_complete, is_approved=is_approved
        )
        assert event is expected
