"""Decides whether the replicas that a service finds at start-up hold every operator action."""

from dataclasses import dataclass, field
from enum import Enum, auto

from steadfuse.messages.operator_state import OperatorState

SESSION_LOST = "the broker has lost the session in which operator actions wait"
STORES_LOST = "neither Redis nor the state directory confirms the operator state"
STATE_LOST = "the operator state is missing or unreadable"


class Location(Enum):
    BROKER = auto()
    FILE = auto()
    REDIS = auto()


@dataclass
class Replicas:
    """What was found for one asset. A broker or a Redis may have restarted from an old snapshot, so one is no proof."""

    found: dict[Location, OperatorState] = field(default_factory=dict)
    has_unreadable: bool = False

    def is_confirmed(self, is_session_present: bool, has_redis: bool) -> bool:
        """Return whether the `found` replicas prove that no action is missing."""
        complete = {location: state for location, state in self.found.items() if state.is_complete}
        if is_session_present and Location.BROKER in complete and len(complete) >= 2:
            return True
        # After a clean stop, a broker that keeps nothing across a reboot is no failure.
        local = (Location.FILE, Location.REDIS) if has_redis else (Location.FILE,)
        return all(location in complete and complete[location].is_stopped for location in local)

    def get_doubt(self, is_session_present: bool, has_redis: bool) -> str | None:
        """Return why an action may be missing, once every location has been read. A first start leaves no doubt."""
        if self.is_confirmed(is_session_present, has_redis):
            return None
        if not self.found:
            return STATE_LOST if is_session_present or self.has_unreadable else None
        return STORES_LOST if is_session_present and Location.BROKER in self.found else SESSION_LOST
