"""Store numbers with few digits in two bytes each. As doubles, they would take four times their file's size."""

from collections.abc import Iterator, MutableMapping

import numpy as np

from steadfuse.recording import Floats, Ints, Signal

_SCALES = (1, 10, 100, 1000)
_NAN_SENTINEL = -(2**15)
_CHUNK_LENGTH = 2**17
_PROBE_LENGTH = 64  # A scale is tried on this many values before the whole chunk.


class CompactArray:
    """A growable array of doubles with lossless compression."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._chunks: list[tuple[int, int | None]] = []  # each chunk's length, and its scale or None for doubles

    def extend(self, values: Floats) -> None:
        for start_index in range(0, len(values), _CHUNK_LENGTH):
            chunk, scale = _compress_chunk(values[start_index : start_index + _CHUNK_LENGTH])
            self._buffer += np.ascontiguousarray(chunk).data
            self._chunks.append((len(chunk), scale))

    def to_numpy(self) -> Floats:
        if not any(scale for _, scale in self._chunks):
            return np.frombuffer(self._buffer)
        values = np.empty(sum(length for length, _ in self._chunks))
        start_index = 0
        offset = 0
        for length, scale in self._chunks:
            chunk = np.frombuffer(self._buffer, np.int16 if scale else np.float64, length, offset)
            np.divide(chunk, scale or 1, out=values[start_index : start_index + length])
            if scale:
                values[start_index : start_index + length][chunk == _NAN_SENTINEL] = np.nan
            start_index = start_index + length
            offset = offset + chunk.nbytes
        return values


def _compress_chunk(values: Floats) -> tuple[Floats, int | None]:
    for scale in _SCALES:
        if (
            _quantise_exactly(values[:_PROBE_LENGTH], scale) is not None
            and (quantised := _quantise_exactly(values, scale)) is not None
        ):
            return quantised, scale
    return values.astype(np.float64, copy=False), None


def _quantise_exactly(values: Floats, scale: int) -> Ints | None:
    with np.errstate(all="ignore"):
        quantised = np.rint(values * scale).astype(np.int16)
        is_missing = np.isnan(values)
    if not (((quantised / scale == values) & (quantised != _NAN_SENTINEL)) | is_missing).all():
        return None
    quantised[is_missing] = _NAN_SENTINEL
    return quantised


class CompactRecording(MutableMapping[str, Signal]):
    """A recording that unpacks one signal at a time. A modified signal must be assigned again."""

    def __init__(self) -> None:
        self._signals: dict[str, tuple[Ints, CompactArray, str]] = {}

    def __setitem__(self, name: str, signal: Signal) -> None:
        self._signals[name] = signal.time, CompactArray(), signal.unit
        self._signals[name][1].extend(signal.value)

    def __getitem__(self, name: str) -> Signal:
        time, compact, unit = self._signals[name]
        return Signal(time, compact.to_numpy(), unit)

    def __delitem__(self, name: str) -> None:
        del self._signals[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._signals)

    def __len__(self) -> int:
        return len(self._signals)
