"""Aggregates ticks into cycles, in the same way for a replayed recording and for live statuses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steadfuse.config.prognosis import PrognosisConfig
from steadfuse.enums import Fault
from steadfuse.errors import SteadfuseError
from steadfuse.formatting import format_duration, format_list
from steadfuse.recording import Floats, Ints
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.model import ModelDescription

DEFAULT_MIN_RUN_TICKS = 10
MIN_VALID_FRACTION = 0.5  # the fraction of a cycle's ticks at which a channel needs a value
MAX_SUMMABLE_READING = 1e100  # sums of smaller readings do not overflow a float


class Cycle(NamedTuple):
    end_us: int  # the time of the cycle's last tick
    means: Floats  # (channel); NaN for a channel with too few values


@dataclass
class PartialCycle:
    """The running totals of the cycle in progress."""

    sums: Floats
    counts: Ints
    tick_count: int = 0  # the ticks at which the machine was running
    last_running_us: int = 0  # the time of the last such tick

    def add_ticks(self, times_us: Ints, values: Floats) -> None:
        if len(times_us):
            self.sums = self.sums + np.nansum(values, 0)
            self.counts = self.counts + np.isfinite(values).sum(0)
            self.tick_count += len(times_us)
            self.last_running_us = int(times_us[-1])

    def close_cycle(self) -> Cycle:
        """Return the cycle so far, and reset the totals."""
        is_valid = self.counts >= MIN_VALID_FRACTION * self.tick_count
        means = np.where(is_valid, self.sums / np.maximum(self.counts, 1), np.nan)
        self.sums = 0 * self.sums
        self.counts = 0 * self.counts
        self.tick_count = 0
        return Cycle(self.last_running_us, means)


class CycleAggregator:
    """Divides running time into the cycles that `config` defines: fixed durations, or runs between stops."""

    def __init__(self, config: PrognosisConfig, description: ModelDescription) -> None:
        self.config = config
        self.sensor_names = description.sensor_names
        self.period_us = description.period_us
        self.channels = [*self.sensor_names, config.output] if config.output else self.sensor_names
        if config.output in self.sensor_names:
            raise SteadfuseError(f"prognosis.output: {config.output!r} is one of the model's sensors, so leave it out")
        if config.running and config.running.sensor not in self.sensor_names:
            raise SteadfuseError(
                f"prognosis.running: {config.running.sensor!r} is none of {format_list(self.sensor_names)}"
            )
        self.cycle_ticks = None if config.cycle == "run" else round(config.cycle * SECOND_US / self.period_us)
        if self.cycle_ticks == 0:
            raise SteadfuseError(
                f"prognosis.cycle is shorter than the model's tick of {format_duration(self.period_us / SECOND_US)}"
            )
        self.min_run_ticks = (
            max(round(config.shortest * SECOND_US / self.period_us), 1) if config.shortest else DEFAULT_MIN_RUN_TICKS
        )
        self.columns = [f"{name}.{part}" for part in ("value", "reading", "fault_code") for name in self.sensor_names]

    def create_state(self) -> PartialCycle:
        return PartialCycle(np.zeros(len(self.channels)), np.zeros(len(self.channels), np.int64))

    def step(self, partial_cycle: PartialCycle, times_us: Ints, columns: Mapping[str, Any], output: Any) -> list[Cycle]:
        """Add the ticks at `times_us` to `partial_cycle`, and return the cycles that they complete.

        `columns` are the result columns of those ticks, and `output` is the controller output during each of them.
        """
        table = np.array([columns[name] for name in self.columns], float)
        table = table.reshape(3, len(self.sensor_names), len(times_us))
        fused, readings, fault_codes = np.where(np.abs(table) < MAX_SUMMABLE_READING, table, np.nan).swapaxes(1, 2)
        if running := self.config.running:
            is_running = fused[:, self.sensor_names.index(running.sensor)] > running.above
        else:
            is_running = np.isfinite(readings).any(axis=1)
        # Fusion models only the healthy machine, so it diagnoses early wear as a bias or a gain error, and its
        # reconstruction would remove the wear. The life model validates those readings itself.
        values = np.where((fault_codes == Fault.BIAS.code) | (fault_codes == Fault.GAIN.code), readings, fused)
        if self.config.output:
            values = np.column_stack([values, np.broadcast_to(output, len(times_us))])
        running_us = times_us[is_running]
        values = values[is_running]

        if self.cycle_ticks:
            boundaries = np.arange(self.cycle_ticks - partial_cycle.tick_count, len(running_us) + 1, self.cycle_ticks)
        else:
            # Dropouts and missing ticks count as a stop, because switching a machine off may switch off its sensors.
            next_tick_us = times_us[-1] + self.period_us
            stops_us = np.diff(running_us, prepend=partial_cycle.last_running_us, append=next_tick_us) - self.period_us
            boundaries = np.flatnonzero(stops_us >= self.min_run_ticks * self.period_us)
        cycles = []
        for start, end in zip([0, *boundaries], boundaries, strict=False):
            partial_cycle.add_ticks(running_us[start:end], values[start:end])
            if partial_cycle.tick_count >= (self.cycle_ticks or self.min_run_ticks):
                cycles.append(partial_cycle.close_cycle())
            elif partial_cycle.tick_count:
                partial_cycle.close_cycle()  # a run shorter than `min_run_ticks` is discarded
        remainder = slice(boundaries[-1] if len(boundaries) else 0, None)
        partial_cycle.add_ticks(running_us[remainder], values[remainder])
        return cycles
