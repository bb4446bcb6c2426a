import pytest

from steadfuse.messages.operator_state import OperatorState
from steadfuse_services.runtime.actions.replica_trust import SESSION_LOST, STATE_LOST, STORES_LOST, Location, Replicas


@pytest.mark.parametrize(
    ("locations", "flags", "is_session_present", "expected_doubt"),
    [
        ("", {}, False, None),  # the first start
        ("", {}, True, STATE_LOST),
        ("BROKER FILE", {}, True, None),
        ("BROKER REDIS", {}, True, None),
        ("BROKER", {}, True, STORES_LOST),
        ("BROKER FILE", {"is_complete": False}, True, STORES_LOST),
        ("BROKER FILE REDIS", {}, False, SESSION_LOST),
        ("FILE REDIS", {}, True, SESSION_LOST),
        ("FILE REDIS", {"is_stopped": True}, False, None),
        ("REDIS", {"is_stopped": True}, False, SESSION_LOST),
    ],
)
def test_doubt_for_each_combination_of_replicas(locations, flags, is_session_present, expected_doubt):
    state = OperatorState(settings={}, receipts=[], **flags)
    replicas = Replicas({Location[name]: state for name in locations.split()})
    assert replicas.get_doubt(is_session_present, has_redis=True) == expected_doubt


def test_unreadable_state_is_not_a_first_start():
    assert Replicas(has_unreadable=True).get_doubt(is_session_present=False, has_redis=True) == STATE_LOST
