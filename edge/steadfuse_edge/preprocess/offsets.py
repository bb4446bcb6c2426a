"""Estimate the offset of a device's clock from the arrival times of its blocks.

A block's lead is the time of its last sample minus its arrival time. No sample arrives before it is taken, so the
maximum lead is a lower bound on the offset, and a positive lead proves a fast clock. A negative lead proves nothing: it
is a slow clock or a slow link. The offset therefore falls only by drift, or where the device's timestamps jump.
"""

from typing import NamedTuple

from steadfuse.recording import Signal
from steadfuse.timestamps import SECOND_US

MIN_TOLERANCE_US = 5000
MAX_TOLERANCE_US = SECOND_US
MAX_DRIFT = 2e-3  # a clock that drifts faster is followed in jumps
MIN_WINDOW_US = 5 * SECOND_US
MIN_WINDOW_BLOCK_COUNT = 3
REGULAR_HOLD_BLOCK_COUNT = 3
BLOCK_COUNT_AFTER_STEP = 3  # blocks that were in transit during a step of the host's clock carry the old time


def get_tolerance_us(period_us: int) -> int:
    """Return the lead up to which a clock counts as correct, for ticks of `period_us`."""
    return min(max(period_us // 4, MIN_TOLERANCE_US), MAX_TOLERANCE_US)


class Candidate(NamedTuple):
    """A new offset that one block suggests, and that a later block has to confirm."""

    offset_us: int
    lead_us: int
    arrival_us: int


class OffsetEstimator:
    """One sensor's clock offset. If `counts_from_arrival`, a slow clock or link is subtracted as well as a fast one."""

    def __init__(self, period_us: int, counts_from_arrival: bool = False) -> None:
        self.offset_us = 0
        self.counts_from_arrival = counts_from_arrival
        self._tolerance_us = get_tolerance_us(period_us)
        self._last_time_us = 0
        self._advance_us = 0  # between the ends of the last two blocks
        self._lead_us: int | None = None
        self._is_regular = False
        self._regular_until_us = 0  # arrival time up to which outliers do not make a regular sensor irregular
        self._candidate: Candidate | None = None
        self._step_us = 0
        self._offset_before_step_us = 0
        self._step_block_count = 0  # blocks that may still show that the device's clock stepped with the host's
        self._target_us = 0  # towards which `offset_us` slews
        self._window_start_us = 0
        self._window_block_count = 0
        self._window_max_lead_us = 0

    def correct_signal(self, signal: Signal, now_us: int) -> Signal | None:
        """Return `signal`, which arrived at `now_us`, on the host's clock. Return None if its time is an outlier."""
        offset_us = self.update_offset(signal.time.item(0), signal.time.item(-1), now_us)
        if offset_us is None:
            return None
        return Signal(signal.time - offset_us, signal.value, signal.unit) if offset_us else signal

    def update_offset(self, first_us: int, last_us: int, now_us: int) -> int | None:
        """Return the offset to subtract from the block `first_us` to `last_us`, or None if its time is an outlier."""
        lead_us = last_us - now_us
        previous_lead_us = self._lead_us
        gap_us = first_us - self._last_time_us
        advance_us = last_us - self._last_time_us
        jump_us = advance_us - self._advance_us
        was_regular = self._is_regular
        self._is_regular = advance_us > 0 and abs(jump_us) <= self._tolerance_us
        if self._is_regular:
            self._regular_until_us = now_us + REGULAR_HOLD_BLOCK_COUNT * advance_us
        self._last_time_us = last_us
        self._advance_us = advance_us
        self._lead_us = lead_us
        if previous_lead_us is None:
            previous_lead_us = lead_us
            if self.counts_from_arrival:
                self._adopt_offset(lead_us)
        elif self._step_block_count:
            self._resolve_step(lead_us, previous_lead_us)
        residual_us = lead_us - self.offset_us
        if residual_us > self._tolerance_us:
            return self._handle_early_block(lead_us, now_us, advance_us, was_regular)
        if not (self.offset_us or self.counts_from_arrival):
            self._candidate = None
            return 0
        self._follow_drift(lead_us, now_us, gap_us, advance_us)
        if residual_us >= -self._tolerance_us:
            self._candidate = None
            return self.offset_us
        # A link that slows down lowers the lead too, but leaves the timestamps contiguous.
        shift_us = jump_us if was_regular else residual_us
        is_set_back = (was_regular or gap_us <= 0) and shift_us < -self._tolerance_us
        is_set_back &= lead_us - previous_lead_us <= shift_us // 2
        return self._handle_late_block(lead_us, now_us, shift_us if is_set_back else 0)

    def handle_clock_step(self, step_us: int) -> None:
        """Compensate a step of the host's clock, until the next blocks show whether the device's stepped too."""
        if self._lead_us is None:
            return
        if not self._step_block_count:
            self._step_us = 0
            self._offset_before_step_us = self.offset_us
        self._step_us += step_us
        self._step_block_count = BLOCK_COUNT_AFTER_STEP
        self._lead_us -= step_us
        self._regular_until_us += step_us
        offset_us = self._offset_before_step_us - self._step_us
        self._adopt_offset(offset_us if self.counts_from_arrival or abs(offset_us) > self._tolerance_us else 0)

    def _resolve_step(self, lead_us: int, previous_lead_us: int) -> None:
        self._step_block_count -= 1
        change_us = lead_us - previous_lead_us
        if abs(change_us - self._step_us) < abs(change_us):
            self._adopt_offset(self._offset_before_step_us)
            self._step_block_count = 0
        elif self._is_plausible(lead_us) and abs(lead_us) < abs(lead_us - self.offset_us):
            self._adopt_offset(0)  # the step has corrected the host's clock

    def _handle_early_block(self, lead_us: int, now_us: int, advance_us: int, was_regular: bool) -> int | None:
        candidate = self._candidate
        if self._is_regular:
            self._adopt_lead(lead_us)
        elif candidate and candidate.offset_us > self.offset_us and advance_us > 0:
            self._adopt_lead(min(lead_us, candidate.lead_us))
        residual_us = lead_us - self.offset_us
        if residual_us <= self._tolerance_us:
            return self.offset_us
        is_first_outlier = candidate is None
        self._candidate = Candidate(lead_us, lead_us, now_us)
        if residual_us <= 2 * self._tolerance_us:
            return self.offset_us
        # A regular sensor can lose one block. Any other may be silent for long, so its block is dated at its arrival.
        return None if (was_regular and is_first_outlier) or now_us < self._regular_until_us else lead_us

    def _handle_late_block(self, lead_us: int, now_us: int, shift_us: int) -> int | None:
        """`shift_us` is how far the device's timestamps have just jumped back, or 0."""
        candidate = self._candidate
        if candidate and abs(lead_us - candidate.lead_us) > (self.offset_us - candidate.offset_us) // 2:
            candidate = None
        if candidate is None:
            offset_us = self.offset_us + shift_us
            if self.counts_from_arrival or self.offset_us < 0:
                candidate = Candidate(offset_us, lead_us, now_us) if shift_us else None
            elif shift_us or (not self._is_regular and lead_us <= self._tolerance_us):
                is_corrected = not shift_us or offset_us <= self._tolerance_us
                candidate = Candidate(0 if is_corrected else offset_us, lead_us, now_us)
        self._candidate = candidate
        if candidate is None:
            return self.offset_us
        # A live device keeps its lead as time passes. The lead of a backlog rises.
        elapsed_us = now_us - candidate.arrival_us
        lead_change_us = abs(lead_us - candidate.lead_us)
        if elapsed_us >= 2 * self._tolerance_us and lead_change_us <= elapsed_us // 2:
            self._adopt_offset(candidate.offset_us)
            return self.offset_us
        if candidate.offset_us == 0 and self._is_plausible(lead_us):
            return 0
        return None if lead_change_us <= self._tolerance_us else self.offset_us

    def _follow_drift(self, lead_us: int, now_us: int, gap_us: int, advance_us: int) -> None:
        """Slew `offset_us` towards the maximum lead of the last window, by less than a sample interval per block."""
        if self._window_block_count >= MIN_WINDOW_BLOCK_COUNT and now_us - self._window_start_us >= MIN_WINDOW_US:
            max_lead_us = self._window_max_lead_us
            error_us = abs(max_lead_us - self.offset_us)
            if error_us > 2 * self._tolerance_us + MAX_DRIFT * MIN_WINDOW_US:
                if self.counts_from_arrival:
                    self._adopt_offset(max_lead_us)
            elif error_us > self._tolerance_us // 5:
                self._target_us = max(max_lead_us, 0) if self.offset_us > 0 else max_lead_us
            self._window_block_count = 0
        if not self._window_block_count:
            self._window_start_us = now_us
            self._window_max_lead_us = lead_us
        self._window_block_count += 1
        self._window_max_lead_us = max(self._window_max_lead_us, lead_us)
        if self._target_us != self.offset_us and gap_us > 0:
            max_slew_us = min(gap_us // 4, int(MAX_DRIFT * advance_us))
            self.offset_us += min(max(self._target_us - self.offset_us, -max_slew_us), max_slew_us)

    def _is_plausible(self, lead_us: int) -> bool:
        """Return whether a correct clock on a fast link gives `lead_us`."""
        return not self.counts_from_arrival and -4 * self._tolerance_us <= lead_us <= self._tolerance_us

    def _adopt_lead(self, lead_us: int) -> None:
        is_corrected = lead_us <= self._tolerance_us and abs(lead_us) < abs(lead_us - self.offset_us)
        self._adopt_offset(0 if is_corrected and not self.counts_from_arrival else lead_us)

    def _adopt_offset(self, offset_us: int) -> None:
        self.offset_us = offset_us
        self._target_us = offset_us
        self._candidate = None
        self._window_block_count = 0
