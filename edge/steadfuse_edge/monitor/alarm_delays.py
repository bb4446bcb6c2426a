"""Alarm on-delays and off-delays, and the debouncer that applies them."""

from typing import Generic, NamedTuple, TypeVar

from steadfuse.timestamps import SECOND_US

T = TypeVar("T")


class AlarmDelays(NamedTuple):
    on_ticks: int
    extended_on_ticks: int  # replaces `on_ticks` for a fault that is not conclusive
    off_ticks: int
    learning_ticks: int  # for learning the offset of a replacement sensor

    @classmethod
    def from_period(cls, period_us: int, alarm_ticks: int) -> "AlarmDelays":
        """Return the delays at `period_us`, with the model's calibrated `alarm_ticks` as the extended on-delay.

        At 100 ms, the on-delay is 1.5 s and the off-delay 6 s. A slow plant gets fewer ticks, so that no delay lasts
        for days.
        """
        on_ticks = min(max(900 * SECOND_US // period_us, 3), 15)
        return cls(
            on_ticks=on_ticks,
            extended_on_ticks=max(alarm_ticks, on_ticks),
            off_ticks=min(max(1800 * SECOND_US // period_us, 3), 60),
            learning_ticks=min(max(6 * 3600 * SECOND_US // period_us, 24), 200),
        )


class Debouncer(Generic[T]):
    """Hold `value` until a different input has repeated on consecutive ticks."""

    def __init__(self, initial_value: T) -> None:
        self.value = initial_value
        self._last_input = initial_value
        self.repeat_count = 0

    def update_value(self, input_value: T, delay_ticks: int) -> bool:
        """Adopt `input_value` once it has lasted `delay_ticks`, and return whether `value` changed."""
        self.repeat_count = self.repeat_count + 1 if input_value == self._last_input else 1
        self._last_input = input_value
        if input_value == self.value or self.repeat_count < delay_ticks:
            return False
        self.value = input_value
        return True
