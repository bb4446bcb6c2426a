"""Sensor readings in memory."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

# numpy's stubs lose the element type in reductions and indexing, so only the alias documents it.
Floats: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[Any]
Bools: TypeAlias = Any


class Signal(NamedTuple):
    """One sensor's samples.

    `time` is in µs since 1970 and strictly increasing. In `value`, NaN marks a reading that arrived but is invalid.
    `unit` is the unit of `value`, or empty.
    """

    time: Ints
    value: Floats
    unit: str = ""

    def slice_time(self, after_us: int, until_us: int) -> "Signal":
        """Return the samples later than `after_us`, up to and including `until_us`."""
        start_index, end_index = np.searchsorted(self.time, [after_us, until_us], side="right")
        return Signal(self.time[start_index:end_index], self.value[start_index:end_index], self.unit)

    def split_at(self, until_us: int) -> tuple["Signal", "Signal"]:
        """Return the samples up to and including `until_us`, and the rest."""
        split_index = self.time.searchsorted(until_us, "right")
        return Signal(self.time[:split_index], self.value[:split_index], self.unit), Signal(
            self.time[split_index:], self.value[split_index:], self.unit
        )

    def concatenate(self, later: "Signal") -> "Signal":
        if not len(self.time):
            return later
        return Signal(np.concatenate([self.time, later.time]), np.concatenate([self.value, later.value]), self.unit)


Recording = dict[str, Signal]


def get_time_range(recording: Mapping[str, Signal]) -> tuple[int, int]:
    """Return the times of the first and the last sample of `recording`, in µs."""
    times = [signal.time for signal in recording.values() if len(signal.time)]
    return int(min(time[0] for time in times)), int(max(time[-1] for time in times))
