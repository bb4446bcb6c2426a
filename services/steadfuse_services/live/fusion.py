"""The fusion service: diagnoses the frames from `preprocess`."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from steadfuse import topics
from steadfuse.recording import Floats
from steadfuse.topics import Message, Role
from steadfuse_edge.asset_state import State
from steadfuse_edge.fusion import diagnosis
from steadfuse_edge.fusion.detector_state import PERSISTENT_NAMES
from steadfuse_edge.fusion.diagnosis import Diagnosis
from steadfuse_edge.fusion.engine import FusionEngine
from steadfuse_edge.fusion.maintenance import SensorMaintenance
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import FRAME_COLUMN_COUNT
from steadfuse_edge.preprocess.tick_scheduler import to_tick_count
from steadfuse_edge.running_statistics import MAX_CHUNK_TICKS
from steadfuse_services.runtime.asset_state_store import AssetStateStore
from steadfuse_services.runtime.service import Service, ServiceContext

FrameBatch = dict[str, tuple[int, list[Floats]]]  # the first tick and the frames of each asset, of equal length


class FusionService(Service):
    role = Role.FUSION
    has_warmup = True

    def __init__(self, context: ServiceContext, retrained_model: Model | None = None) -> None:
        """A retrained model shares the frames, and the keys in Redis, of the configured one."""
        super().__init__(context)
        self.model = retrained_model or context.model
        self.engine = FusionEngine(self.model)
        asset_count = len(context.assets)
        self.bytes_per_tick = 8 * (
            self.engine.sensor_count * FRAME_COLUMN_COUNT + diagnosis.get_packed_width(self.engine.sensor_count)
        )  # of input and output
        self.state_store = AssetStateStore(
            context, "fusion", self.engine.create_state(asset_count) | {"next_tick": np.zeros(asset_count, np.int64)}
        )
        self._pending_frames: dict[str, deque[tuple[int, Floats]]] = defaultdict(deque)
        self._started_assets: set[str] = set()
        self.maintenance = SensorMaintenance(self.model)
        self._warmup_batch: FrameBatch = {
            asset: (0, [np.zeros((self.engine.sensor_count, FRAME_COLUMN_COUNT))]) for asset in context.assets[:1]
        }
        self.warm_up()  # the first call is slow

    def handle_message(self, message: Message, now_us: int) -> None:
        # A retained alarm describes the live plant, and does not apply to played data.
        if message.topic is topics.FAULT and (self.context.clock.keeps_state or not message.is_retained):
            self.maintenance.update_alarm(message.names[0], message.payload)
        if message.topic is not topics.FRAMES:
            return
        frames = self.state_store.decode_arrays(message.payload, self.engine.sensor_count, FRAME_COLUMN_COUNT)
        for asset, first_tick, asset_frames in zip(
            message.payload.assets, message.payload.first_ticks, frames.swapaxes(0, 1), strict=True
        ):
            self._pending_frames[asset].extend(enumerate(asset_frames, start=first_tick))

    def step(self, now_us: int) -> list[Message]:
        messages = []
        while self._pending_frames:
            batches_by_length: dict[int, FrameBatch] = defaultdict(dict)
            for asset, pending in list(self._pending_frames.items()):
                first_tick = pending[0][0]
                frames = list[Floats]()
                while pending and pending[0][0] == first_tick + len(frames) and len(frames) < MAX_CHUNK_TICKS:
                    frames.append(pending.popleft()[1])
                batches_by_length[len(frames)][asset] = first_tick, frames
                if not pending:
                    del self._pending_frames[asset]
            messages += [self._process_batch(batch, now_us) for batch in batches_by_length.values()]
        return messages

    def handle_clock_step(self, step_us: int, now_us: int) -> None:
        """Renumber the ticks as `preprocess` does, so that the detector's state carries over."""
        self.state_store.handle_clock_step(step_us)
        if self.context.clock.uses_host_time:
            self.state_store.state["next_tick"] += to_tick_count(step_us, self.model.description.period_us)

    def _process_batch(self, batch: FrameBatch, now_us: int) -> Message:
        assets = list(batch)
        state = self.state_store.take_state(assets)
        message, new_state = self._diagnose_batch(batch, state)
        self.state_store.put_state(assets, new_state, now_us)
        for row in np.flatnonzero(((new_state["fault"] > 0) != (state["fault"] > 0)).any(axis=1)):
            self.state_store.request_save(assets[row])
        self._started_assets.update(assets)
        first_tick, frames = batch[assets[0]]
        self._warmup_batch = {assets[0]: (first_tick + len(frames), frames[-1:])}
        return message

    def _diagnose_batch(self, batch: FrameBatch, state: State) -> tuple[Message, State]:
        assets = list(batch)
        first_ticks = [first_tick for first_tick, _ in batch.values()]
        frames = np.array([frames for _, frames in batch.values()]).swapaxes(0, 1)
        self.maintenance.clear_latched_faults(assets, state)
        if (skipped_counts := first_ticks - state["next_tick"]).any():
            self.engine.skip_ticks(state, skipped_counts)
        batch_diagnosis, new_state = self.engine.step(state, self.maintenance.adjust_frames(assets, frames))
        packed = diagnosis.pack_diagnosis(self.maintenance.adjust_diagnosis(assets, frames, batch_diagnosis))
        new_state["next_tick"] = np.add(first_ticks, len(frames))
        return self.state_store.create_message(topics.DIAGNOSES, assets, first_ticks, packed), new_state

    def warm_up(self) -> None:
        if self._warmup_batch:
            state = self.state_store.take_state(list(self._warmup_batch))
            message, _ = self._diagnose_batch(self._warmup_batch, state)
            message.payload.encode()

    def decode_diagnosis(self, message: Message) -> tuple[list[int], Diagnosis]:
        """Return the assets' rows and the diagnosis in `message`, which this service has built."""
        packed = self.state_store.decode_arrays(message.payload, diagnosis.get_packed_width(self.engine.sensor_count))
        rows = [self.state_store.rows[asset] for asset in message.payload.assets]
        return rows, diagnosis.unpack_diagnosis(packed, self.engine.sensor_count)

    def transform_diagnosis(self, message: Message, transform: Callable[[list[int], Diagnosis], Diagnosis]) -> Message:
        packed = diagnosis.pack_diagnosis(transform(*self.decode_diagnosis(message)))
        return self.state_store.create_message(
            topics.DIAGNOSES, message.payload.assets, message.payload.first_ticks, packed
        )

    def inherit_faults(self, other: "FusionService") -> None:
        """Copy the fault state of the assets that `other` has flagged, so that a change of model clears no flag."""
        state = self.state_store.state
        other_state = other.state_store.state
        is_flagged = other_state["fault"].any(axis=1)
        for name in ("fault", *PERSISTENT_NAMES):
            if state[name].shape == other_state[name].shape:
                state[name][is_flagged] = other_state[name][is_flagged]

    def request_save(self) -> None:
        for asset in self._started_assets:
            self.state_store.request_save(asset)

    def get_state_keys(self) -> Sequence[str]:
        return list(self.state_store.keys.values())

    def restore_state(self, saved_state: Mapping[str, bytes], now_us: int) -> None:
        for asset, state in self.state_store.decode_saved_states(saved_state):
            if asset not in self._started_assets:
                self.state_store.put_state([asset], state, now_us)

    def collect_unsaved_state(self, now_us: int, is_forced: bool) -> dict[str, bytes]:
        return self.state_store.collect_unsaved_state(now_us, is_forced)
