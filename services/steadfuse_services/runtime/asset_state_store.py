"""Holds the array state of all of a service's assets, and encodes arrays for Redis and for the next service."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from steadfuse.messages.samples import TickArrays
from steadfuse.recording import Floats
from steadfuse.timestamps import SECOND_US
from steadfuse.topics import NAME_ESCAPES, Message, Topic
from steadfuse_edge.asset_state import State, put_rows, take_rows
from steadfuse_services.runtime.service import ServiceContext

SAVE_INTERVAL_US = 10 * SECOND_US
MAX_ASSETS_PER_SAVE = 16  # a large fleet is saved a few at a time, so that no tick waits for it


class AssetStateStore:
    def __init__(self, context: ServiceContext, purpose: str, state: State) -> None:
        self.context = context
        self.state = state
        self.model_id = context.model.id
        self.rows = {asset: row for row, asset in enumerate(context.assets)}
        self.keys = {asset: build_redis_key(asset, purpose, self.model_id) for asset in self.rows}
        self._save_times_us: dict[str, int] = {}  # for the assets that have changed

    def take_state(self, assets: Sequence[str]) -> State:
        return take_rows(self.state, [self.rows[asset] for asset in assets])

    def put_state(self, assets: Sequence[str], part: State, now_us: int) -> None:
        put_rows(self.state, [self.rows[asset] for asset in assets], part)
        due_us = now_us + (SAVE_INTERVAL_US if self.context.model.description.period_us < SAVE_INTERVAL_US else 0)
        for asset in assets:
            self._save_times_us.setdefault(asset, due_us)

    def request_save(self, asset: str) -> None:
        self._save_times_us[asset] = 0

    def handle_clock_step(self, step_us: int) -> None:
        self._save_times_us = {asset: time_us and time_us + step_us for asset, time_us in self._save_times_us.items()}

    def collect_unsaved_state(self, now_us: int, is_forced: bool) -> dict[str, bytes]:
        due_assets = sorted(
            (asset for asset, time_us in self._save_times_us.items() if is_forced or time_us <= now_us),
            key=self._save_times_us.__getitem__,
        )
        due_assets = due_assets if is_forced else due_assets[:MAX_ASSETS_PER_SAVE]
        for asset in due_assets:
            del self._save_times_us[asset]
        return {self.keys[asset]: safetensors.save(self.take_state([asset])) for asset in due_assets}

    def decode_saved_states(self, saved_state: Mapping[str, bytes]) -> Iterator[tuple[str, State]]:
        """Yield each asset that has a usable state in `saved_state`, with that state. Report the unreadable ones."""
        for asset, key in self.keys.items():
            if key in saved_state:
                try:
                    state = {name: array.copy() for name, array in safetensors.load(saved_state[key]).items()}
                except SafetensorError:
                    state = {}
                if _get_layout(state) == _get_layout(self.state):
                    yield asset, state
                else:
                    self.context.report_unreadable_state(asset, key)

    def create_message(self, topic: Topic, assets: list[str], first_ticks: list[int], array: Floats) -> Message:
        arrays = TickArrays(model=self.model_id, assets=assets, first_ticks=first_ticks, data=array.tobytes())
        return topic.create_message(arrays, self.context.group_id)

    def decode_arrays(self, arrays: TickArrays, *shape: int) -> Floats:
        """Return the array (tick, asset, *shape) in `arrays`, a payload from the preceding service."""
        if arrays.model != self.model_id:
            raise ValueError(f"the payload is for model {arrays.model}, and this service runs {self.model_id}")
        asset_count = len(arrays.assets)
        if len(self.rows.keys() & arrays.assets) != asset_count or len(arrays.first_ticks) != asset_count:
            raise ValueError("the payload is for other assets")
        if not arrays.data or len(arrays.data) % (8 * asset_count * math.prod(shape)):
            raise ValueError(f"the payload's data has the wrong size, {len(arrays.data)} bytes")
        return np.frombuffer(arrays.data).reshape(-1, asset_count, *shape)


def build_redis_key(asset: str, *parts: str) -> str:
    return "/".join(["steadfuse", asset.translate(NAME_ESCAPES), *parts])


def _get_layout(state: State) -> dict[str, object]:
    return {name: (array.shape[1:], array.dtype) for name, array in state.items()}
