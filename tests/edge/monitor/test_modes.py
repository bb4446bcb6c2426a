from itertools import groupby, pairwise

from hypothesis import given
from hypothesis import strategies as st

from steadfuse.enums import Mode
from steadfuse_edge.monitor.modes import ModeState


def run_mode_states(severities, data_loss_ticks=()):
    states = [ModeState()]
    for tick, severity in enumerate(severities):
        states.append(states[-1].step(severity, tick in data_loss_ticks))
    return states[1:]


def test_mode_thresholds_have_hysteresis():
    levels = [0.34, 0.35, 0.30, 0.29, 0.74, 0.75, 0.70, 0.69]
    modes = [state.mode for state in run_mode_states([level for level in levels for _ in range(10)])[9::10]]
    assert modes == ["nominal", "degraded", "degraded", "nominal", "degraded", "safe", "safe", "degraded"]


@given(st.lists(st.floats(0, 1), min_size=20, max_size=200))
def test_severity_is_rate_limited_and_modes_last_dwell_time(severities):
    states = run_mode_states(severities)
    assert all(abs(before.severity - after.severity) <= 0.2 + 1e-9 for before, after in pairwise(states))
    run_lengths = [len(list(ticks)) for _, ticks in groupby(state.mode for state in states)]
    assert min(run_lengths[1:-1], default=5) >= 5


def test_data_loss_bypasses_dwell_time():
    assert [state.mode for state in run_mode_states([0.5] * 3, data_loss_ticks={2})] == [
        Mode.NOMINAL,
        Mode.DEGRADED,
        Mode.SAFE,
    ]
