"""Convert Arrow batches to whole numpy columns, with few copies."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from steadfuse.recording import Bools, Ints


def view_as_numpy(array: pa.Array, dtype: DTypeLike) -> NDArray[Any]:
    """Return a view of the fixed-width `array`, with undefined values at its nulls.

    Arrow's `to_numpy` would import pandas, which takes 0.3 s.
    """
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]


def to_bool_array(array: pa.Array) -> Bools:
    return view_as_numpy(array.cast(pa.uint8()), np.bool_)


def fill_nulls(array: pa.Array, dtype: DTypeLike, fill_value: float) -> NDArray[Any]:
    values = view_as_numpy(array, dtype)
    return np.where(to_bool_array(array.is_null()), fill_value, values) if array.null_count else values


def is_text(array: pa.Array) -> bool:
    data_type = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
    return pa.types.is_string(data_type) or pa.types.is_large_string(data_type) or pa.types.is_string_view(data_type)


def factorize_text(array: pa.Array) -> tuple[list[str], Ints]:
    """Return the distinct cells of `array` as text, and each row's index. The last text is empty, for nulls."""
    encoded = array.dictionary_encode()
    texts = [text or "" for text in encoded.dictionary.cast(pa.string()).to_pylist()]
    return [*texts, ""], fill_nulls(encoded.indices.cast(pa.int32()), np.int32, len(texts))


class GrowableArray:
    """An array that grows in place, so that a large file is never in memory twice."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self._buffer = bytearray()

    def extend(self, values: NDArray[Any]) -> None:
        self._buffer += np.ascontiguousarray(values, self._dtype).data

    def take_values(self) -> NDArray[Any]:
        """Return the values without a copy, and reset the array to empty."""
        values = np.frombuffer(self._buffer, self._dtype)
        self._buffer = bytearray()
        return values
