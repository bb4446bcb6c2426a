"""The phases of a model rollout, its events, and the table of transitions. This module does no I/O.

A fusion service runs one active model, and at most one secondary model, whose results are not published. The phase
tells what the secondary model is: there is none, or a candidate to replace the active model, or the fallback that ran
before it. `RolloutService` detects each event and performs its side effects.
"""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto


class Phase(StrEnum):
    """The values are published as `RolloutStatus.phase`."""

    STEADY = "steady"  # There is no secondary model.
    FETCHING = "fetching"  # The candidate is being downloaded, checked and loaded.
    SHADOW = "shadow"  # The candidate is warming up, and is compared with the active model.
    WAITING = "waiting"  # The candidate is warm, and needs an operator's approval.
    PROBATION = "probation"  # The active model is new, and is compared with the fallback.
    RETURNING = "returning"  # An operator has requested a rollback, and the fallback is catching up.

    @property
    def has_candidate(self) -> bool:
        return self in (Phase.FETCHING, Phase.SHADOW, Phase.WAITING)

    @property
    def has_fallback(self) -> bool:
        return self in (Phase.PROBATION, Phase.RETURNING)


class RolloutEvent(Enum):
    CANDIDATE_SELECTED = auto()  # A new or approved version replaces any secondary model.
    SECONDARY_LOADED = auto()  # The secondary model is ready to run.
    SECONDARY_FAILED = auto()  # The secondary model did not load, raised, fell behind, or mismatched as a candidate.
    APPROVAL_REQUIRED = auto()  # The candidate is warm, but may not be activated without approval.
    CANDIDATE_REJECTED = auto()  # An operator has rejected the candidate.
    CANDIDATE_ACTIVATED = auto()  # The candidate becomes the active model, and the active model the fallback.
    PROBATION_RESUMED = auto()  # A restart or another candidate had interrupted the active model's probation.
    PROBATION_PASSED = auto()  # The observation period is over. The configured model passes at once.
    ROLLBACK_REQUESTED = auto()  # An operator has requested a rollback.
    ROLLED_BACK = auto()  # The fallback becomes the active model.


TRANSITIONS: Mapping[Phase, Mapping[RolloutEvent, Phase]] = {
    Phase.STEADY: {
        RolloutEvent.CANDIDATE_SELECTED: Phase.FETCHING,
        RolloutEvent.PROBATION_RESUMED: Phase.PROBATION,
        RolloutEvent.ROLLBACK_REQUESTED: Phase.RETURNING,
    },
    Phase.FETCHING: {
        RolloutEvent.SECONDARY_LOADED: Phase.SHADOW,
        RolloutEvent.SECONDARY_FAILED: Phase.STEADY,
        RolloutEvent.CANDIDATE_REJECTED: Phase.STEADY,
        RolloutEvent.CANDIDATE_SELECTED: Phase.FETCHING,
        RolloutEvent.ROLLBACK_REQUESTED: Phase.RETURNING,
    },
    Phase.SHADOW: {
        RolloutEvent.CANDIDATE_ACTIVATED: Phase.PROBATION,
        RolloutEvent.APPROVAL_REQUIRED: Phase.WAITING,
        RolloutEvent.SECONDARY_FAILED: Phase.STEADY,
        RolloutEvent.CANDIDATE_REJECTED: Phase.STEADY,
        RolloutEvent.CANDIDATE_SELECTED: Phase.FETCHING,
        RolloutEvent.ROLLBACK_REQUESTED: Phase.RETURNING,
    },
    Phase.WAITING: {
        RolloutEvent.CANDIDATE_ACTIVATED: Phase.PROBATION,
        RolloutEvent.SECONDARY_FAILED: Phase.STEADY,
        RolloutEvent.CANDIDATE_REJECTED: Phase.STEADY,
        RolloutEvent.CANDIDATE_SELECTED: Phase.FETCHING,
        RolloutEvent.ROLLBACK_REQUESTED: Phase.RETURNING,
    },
    Phase.PROBATION: {
        RolloutEvent.SECONDARY_LOADED: Phase.PROBATION,
        RolloutEvent.PROBATION_PASSED: Phase.STEADY,
        RolloutEvent.ROLLED_BACK: Phase.STEADY,
        RolloutEvent.SECONDARY_FAILED: Phase.STEADY,
        RolloutEvent.CANDIDATE_SELECTED: Phase.FETCHING,
        RolloutEvent.ROLLBACK_REQUESTED: Phase.RETURNING,
    },
    Phase.RETURNING: {
        RolloutEvent.SECONDARY_LOADED: Phase.RETURNING,
        RolloutEvent.ROLLED_BACK: Phase.STEADY,
        RolloutEvent.SECONDARY_FAILED: Phase.STEADY,
        RolloutEvent.ROLLBACK_REQUESTED: Phase.RETURNING,
    },
}


class InvalidTransitionError(RuntimeError):
    """An event occurred in a phase that does not allow it, which is a bug in the caller."""


def is_event_allowed(phase: Phase, event: RolloutEvent) -> bool:
    return event in TRANSITIONS[phase]


def get_next_phase(phase: Phase, event: RolloutEvent) -> Phase:
    """Return the phase that follows `event` in `phase`, or raise InvalidTransitionError."""
    if not is_event_allowed(phase, event):
        raise InvalidTransitionError(f"rollout event {event.name} is not allowed in phase {phase.name}")
    return TRANSITIONS[phase][event]


def select_comparison_event(
    phase: Phase, *, has_mismatch: bool, is_complete: bool, is_approved: bool
) -> RolloutEvent | None:
    """Return the event, if any, that follows from comparing both models up to the same tick in `phase`.

    `has_mismatch` means that the newer model has exceeded a mismatch limit. `is_complete` means that the comparison
    has lasted for the candidate's warm-up, or for the observation period. `is_approved` means that the candidate has
    an operator's approval, or needs none.
    """
    if phase is Phase.RETURNING:
        return RolloutEvent.ROLLED_BACK
    if has_mismatch:
        return RolloutEvent.ROLLED_BACK if phase is Phase.PROBATION else RolloutEvent.SECONDARY_FAILED
    if not is_complete:
        return None
    if phase is Phase.PROBATION:
        return RolloutEvent.PROBATION_PASSED
    if is_approved:
        return RolloutEvent.CANDIDATE_ACTIVATED
    return RolloutEvent.APPROVAL_REQUIRED if phase is Phase.SHADOW else None
