"""The groups of fault codes that the detector treats alike."""

from typing import NamedTuple

import numpy as np

from steadfuse.enums import Fault
from steadfuse.recording import Bools, Ints

# `Fault.code` searches a list, which is too slow for each tick.
BIAS_CODE = Fault.BIAS.code
GAIN_CODE = Fault.GAIN.code
STUCK_CODE = Fault.STUCK.code
IMPULSE_CODE = Fault.IMPULSE.code
DROPOUT_CODE = Fault.DROPOUT.code
INVALID_CODE = Fault.INVALID.code
BIAS_OR_GAIN_CODES = (BIAS_CODE, GAIN_CODE)

(
    HEALTHY,
    BIAS_OR_GAIN,  # visible only against other sensors
    SELF_EVIDENT,  # visible in the sensor's own samples: stuck, impulse or noise
    MISSING,  # dropout or invalid
) = range(4)
# Indexed by fault code. Only a change of category affects the next tick's computation.
CATEGORY_BY_CODE = np.searchsorted([BIAS_CODE, STUCK_CODE, DROPOUT_CODE], range(len(Fault)), "right")


def is_signal_fault(fault: Ints) -> Bools:
    """Return where the codes in `fault` are flagged, but not as `dropout` or `invalid`."""
    return (fault > 0) & (fault < DROPOUT_CODE)


class FaultCategory(NamedTuple):
    """Arrays are (asset, sensor)."""

    is_flagged: Bools
    is_signal_fault: Bools
    is_bias_or_gain: Bools

    @classmethod
    def from_codes(cls, fault: Ints) -> "FaultCategory":
        return cls(fault > 0, is_signal_fault(fault), CATEGORY_BY_CODE[fault] == BIAS_OR_GAIN)
