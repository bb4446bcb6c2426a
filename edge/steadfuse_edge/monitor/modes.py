"""The mode state machine: severity thresholds with hysteresis, a rate limit and a dwell time."""

from collections.abc import Mapping
from typing import NamedTuple

from steadfuse.enums import Mode

DWELL_TICKS = 5  # 0.5 s at the published period of 100 ms
MAX_SEVERITY_STEP = 0.2  # in one tick; 2 per second at that period
# The severity limit of each mode, by the current mode. The differences give the hysteresis.
SEVERITY_LIMITS: Mapping[Mode, Mapping[Mode, float]] = {
    Mode.NOMINAL: {Mode.NOMINAL: 0.35, Mode.DEGRADED: 0.75},
    Mode.DEGRADED: {Mode.NOMINAL: 0.30, Mode.DEGRADED: 0.75},
    Mode.SAFE: {Mode.NOMINAL: 0.30, Mode.DEGRADED: 0.70},
}


class ModeState(NamedTuple):
    mode: Mode = Mode.NOMINAL
    severity: float = 0.0
    ticks_in_mode: int = DWELL_TICKS

    def step(self, raw_severity: float, is_data_lost: bool) -> "ModeState":
        """Return the next state, given this tick's `raw_severity`. `is_data_lost` bypasses rate limit and dwell."""
        if is_data_lost:
            mode = Mode.SAFE
            severity = 1.0
        else:
            severity = min(max(raw_severity, self.severity - MAX_SEVERITY_STEP), self.severity + MAX_SEVERITY_STEP)
            mode = self.mode
            if self.ticks_in_mode >= DWELL_TICKS:
                limits = SEVERITY_LIMITS[mode].items()
                mode = next((candidate for candidate, limit in limits if severity < limit), Mode.SAFE)
        return ModeState(mode, severity, self.ticks_in_mode + 1 if mode is self.mode else 1)
