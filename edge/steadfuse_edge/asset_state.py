"""The state that a stage keeps between ticks: named arrays, with one row for each asset."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

State = dict[str, NDArray[Any]]


def take_rows(state: State, rows: Sequence[int]) -> State:
    """Return a copy of the `rows` of each array in `state`."""
    return {name: array.take(rows, axis=0) for name, array in state.items()}


def put_rows(state: State, rows: Sequence[int], row_state: State) -> None:
    """Write `row_state` into the `rows` of `state`, in place."""
    for name, array in row_state.items():
        state[name][rows] = array
