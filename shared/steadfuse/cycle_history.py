"""A machine's readings, cycle by cycle or sample by sample."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from steadfuse.recording import Floats


class CycleHistory(NamedTuple):
    """One unit's rows. Cycles rise strictly and may have gaps. NaN marks a missing reading."""

    cycles: Floats
    readings: Mapping[str, Floats]
    is_from_new: bool | None = None  # whether the unit starts new or overhauled; None infers it from the first cycle
    remaining_cycles: Floats | None = None  # cycles left after each row, where that is known
    has_failed: bool = True  # whether the history ends in failure; used in training without `remaining_cycles`
    labels: Sequence[str] | None = None  # each row's class; empty where it has none
    sample_rate_hz: float | None = None  # of vibration samples

    def to_matrix(self, names: Sequence[str]) -> Floats:
        """Return the readings of `names` with shape (row, name). An absent column or a non-finite reading is NaN."""
        matrix = np.full((len(self.cycles), len(names)), np.nan)
        for column, name in enumerate(names):
            matrix[:, column] = self.readings.get(name, np.nan)
        return np.where(np.isfinite(matrix), matrix, np.nan)


FleetHistories = Mapping[str, CycleHistory]  # by the unit's name
