"""The Python API of the edge: step a stream of one asset's samples, or replay a recording."""

from collections.abc import Callable, Mapping

import numpy as np

from steadfuse.errors import SteadfuseError
from steadfuse.recording import Recording, Signal, get_time_range
from steadfuse.timestamps import SECOND_US, to_tick
from steadfuse_edge.model import Model
from steadfuse_edge.pipeline import Pipeline
from steadfuse_edge.preprocess.frames import NO_SAMPLES
from steadfuse_edge.result_columns import ResultColumns

CHUNK_TICKS = 2048
MAX_TICKS_PER_CALL = 20_000_000  # The result of one call is held in memory.


class Stream:
    """Run `model` on one asset's samples, from the tick of the first sample onwards."""

    def __init__(self, model: Model) -> None:
        self.description = model.description
        self._pipeline = Pipeline(model)
        self._pending_samples = dict.fromkeys(model.description.sensor_names, NO_SAMPLES)
        self._last_times_us: dict[str, int] = {}
        self._next_tick: int | None = None

    def step(
        self, samples: Mapping[str, Signal], until: int, progress: Callable[[float], None] = lambda _: None
    ) -> ResultColumns:
        """Add `samples`, and return the rows of the new ticks up to `until`, or {} if there are none.

        `samples` maps sensor names to their new samples, and `until` is a time in µs since 1970. A sample later than
        `until` is queued for its own tick. A sample whose tick was already returned counts towards the next tick.
        `progress` is called with the completed fraction, up to 1.
        """
        self._queue_samples(samples)
        period_us = self.description.period_us
        if self._next_tick is None:
            if not self._last_times_us:
                return {}
            first_tick = to_tick(get_time_range(self._pending_samples)[0], period_us)
            if first_tick * period_us > until:
                return {}
            self._next_tick = first_tick
        ticks = range(self._next_tick, until // period_us + 1)
        if len(ticks) > MAX_TICKS_PER_CALL:
            raise SteadfuseError(
                f"the samples span {len(ticks):,} ticks of {period_us / SECOND_US:g} s;"
                f" the limit is {MAX_TICKS_PER_CALL:,} at once"
            )
        chunks = []
        for start in range(0, len(ticks), CHUNK_TICKS):
            chunks.append(self._process_ticks(ticks[start : start + CHUNK_TICKS]))
            progress(min((start + CHUNK_TICKS) / len(ticks), 1))
        return {name: np.concatenate([chunk[name][:, 0] for chunk in chunks]) for name in chunks[0]} if chunks else {}

    def _queue_samples(self, samples: Mapping[str, Signal]) -> None:
        """Validate all of `samples` before queueing any, so that an error leaves the stream unchanged."""
        signals = {}
        for name, signal in samples.items():
            if name not in self._pending_samples:
                raise SteadfuseError(f"the model has no sensor {name!r}; it has {', '.join(self._pending_samples)}")
            times_us = np.asarray(signal.time, np.int64)
            values = np.asarray(signal.value, float)
            if times_us.ndim != 1 or times_us.shape != values.shape:
                raise SteadfuseError(f"{name} needs one time for each value")
            if len(times_us) and (
                times_us[0] <= self._last_times_us.get(name, times_us[0] - 1) or (times_us[1:] <= times_us[:-1]).any()
            ):
                raise SteadfuseError(f"the times of {name} must be strictly increasing")
            signals[name] = Signal(times_us, values)
        for name, signal in signals.items():
            if len(signal.time):
                self._pending_samples[name] = self._pending_samples[name].concatenate(signal)
                self._last_times_us[name] = int(signal.time[-1])

    def _process_ticks(self, ticks: range) -> ResultColumns:
        period_us = self.description.period_us
        due_samples = {}
        for name, signal in self._pending_samples.items():
            due_samples[name], self._pending_samples[name] = signal.split_at(ticks[-1] * period_us)
        frames = self._pipeline.build_frames([due_samples], ticks.start, len(ticks))
        diagnosis = self._pipeline.diagnose_frames(frames)
        self._next_tick = ticks.stop
        return self._pipeline.compute_results(diagnosis, np.array(ticks)[:, None] * period_us)


def replay(model: Model, recording: Recording, progress: Callable[[float], None] = lambda _: None) -> ResultColumns:
    """Run `model` on `recording`, and return result columns with one row for each tick.

    Signals in `recording` that `model` has no sensor for are ignored. `progress` is called with the completed
    fraction, up to 1.
    """
    names = model.description.sensor_names
    period_us = model.description.period_us
    signals = {name: recording[name] for name in names if name in recording and len(recording[name].time)}
    if not signals:
        raise SteadfuseError(
            f"the recording has none of the model's sensors ({', '.join(names)}); it has {', '.join(recording)}"
        )
    return Stream(model).step(signals, to_tick(get_time_range(signals)[1], period_us) * period_us, progress)
