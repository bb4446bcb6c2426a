"""Causal running statistics over ticks (axis 0). Each continues from `start`, the result of the previous call."""

from functools import lru_cache

import numpy as np

from steadfuse.recording import Bools, Floats, Ints

MAX_CHUNK_TICKS = 128  # The cost of `compute_ewma` grows with the square of this.


@lru_cache(maxsize=4 * MAX_CHUNK_TICKS)
def _compute_ewma_weights(tick_count: int, time_constants: tuple[float, ...]) -> tuple[Floats, Floats]:
    """Return the weight of each input, and of the initial value, in the means at `tick_count` ticks."""
    decay = np.exp(-1 / np.array(time_constants))[None, :, None]
    age_ticks = (np.arange(tick_count)[:, None] - np.arange(tick_count))[:, None, :]
    input_weights = np.where(age_ticks >= 0, (1 - decay) * decay ** np.abs(age_ticks), 0).reshape(-1, tick_count)
    start_weights = decay ** np.arange(1, tick_count + 1)[:, None, None]
    return _flush_to_zero(input_weights), _flush_to_zero(start_weights)


def _flush_to_zero(weights: Floats) -> Floats:
    """Return `weights` as float32 without subnormal numbers, which are slow to multiply."""
    return np.where(weights > 1e-12, weights, 0).astype(np.float32)


def compute_ewma(x: Floats, start: Floats, time_constants: tuple[float, ...]) -> tuple[Floats, Floats]:
    """Return the exponentially weighted means of `x` (tick, asset, …) for each of `time_constants`, in ticks.

    The means are (tick, time constant, asset, …). The second result is the next call's `start`, which is (asset, time
    constant, …).
    """
    if len(x) > MAX_CHUNK_TICKS:
        chunks = []
        for first_tick in range(0, len(x), MAX_CHUNK_TICKS):
            chunk, start = compute_ewma(x[first_tick : first_tick + MAX_CHUNK_TICKS], start, time_constants)
            chunks.append(chunk)
        return np.concatenate(chunks), start
    input_weights, start_weights = _compute_ewma_weights(len(x), time_constants)
    means = np.dot(input_weights, x.reshape(len(x), -1)).reshape(len(x), len(time_constants), -1)
    means += start_weights * start.swapaxes(0, 1).reshape(len(time_constants), -1)
    means = means.reshape(len(x), len(time_constants), *x.shape[1:])
    return means, means[-1].swapaxes(0, 1)


def _build_tick_numbers(template: Bools) -> Ints:
    return np.arange(1, len(template) + 1).reshape(-1, *[1] * (template.ndim - 1))


def forward_fill(x: Floats, is_fresh: Bools, start: Floats) -> Floats:
    """Return `x` (tick, …, column) where `is_fresh` (tick, …) is true, and elsewhere the last fresh row."""
    if is_fresh.all():
        return x
    if len(x) == 1:
        return np.where(is_fresh[..., None], x, start)
    source_rows = np.maximum.accumulate(is_fresh * _build_tick_numbers(is_fresh)).reshape(len(x), -1)
    rows = np.concatenate([start[None], x]).reshape(len(x) + 1, source_rows.shape[1], -1)
    return rows[source_rows, np.arange(source_rows.shape[1])].reshape(x.shape)


def count_run_lengths(condition: Bools, start: Ints) -> Ints:
    """Return, at each tick, the number of consecutive ticks for which `condition` has been true."""
    ticks = _build_tick_numbers(condition)
    return ticks - np.maximum.accumulate(np.where(condition, -start, ticks))


def compute_cusum(x: Floats, start: Floats) -> Floats:
    """Return Page's CUSUM: the running sum of `x`, which never falls below 0."""
    total = start + x.cumsum(axis=0)
    return total - np.minimum.accumulate(np.minimum(total, 0))


def shift_one_tick(x: Floats, start: Floats) -> Floats:
    """Return the value of `x` at each previous tick, with `start` first."""
    return np.concatenate([start[None], x[:-1]])
