"""Runs the secondary model on the frames that the active model has diagnosed, while no new frames are pending."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from steadfuse.topics import Message
from steadfuse_edge.rollout.shadow_comparison import WARMUP_TICKS, ShadowComparison
from steadfuse_services.live.fusion import FusionService

# Both limits count the bytes of frames and diagnoses.
MAX_WARMUP_BYTES = 16 << 20
MAX_BACKLOG_BYTES = 64 << 20


class FusionStep(NamedTuple):
    """The inputs and outputs of one step of the active model."""

    frames: list[Message]
    diagnoses: list[Message]


class StepQueue:
    def __init__(self, steps: Iterable[FusionStep] = ()) -> None:
        self._steps = deque(steps)
        self.size_bytes = sum(map(_compute_size_bytes, self._steps))

    def __iter__(self) -> Iterator[FusionStep]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def append(self, fusion_step: FusionStep) -> None:
        self._steps.append(fusion_step)
        self.size_bytes += _compute_size_bytes(fusion_step)

    def pop_oldest(self) -> FusionStep:
        fusion_step = self._steps.popleft()
        self.size_bytes -= _compute_size_bytes(fusion_step)
        return fusion_step


class WarmupBuffer(StepQueue):
    """The latest steps, on which a secondary model warms up at once. On a slow plant, warm-up would take days."""

    def __init__(self, active: FusionService) -> None:
        super().__init__()
        self._capacity_bytes = min(WARMUP_TICKS * len(active.context.assets) * active.bytes_per_tick, MAX_WARMUP_BYTES)

    def append(self, fusion_step: FusionStep) -> None:
        super().append(fusion_step)
        while self.size_bytes > self._capacity_bytes:
            self.pop_oldest()


class ShadowRunner:
    def __init__(self, fusion: FusionService, backlog: Iterable[FusionStep], *, is_older: bool) -> None:
        """`is_older` means that `fusion` is the fallback, so the active model is the one under test."""
        self.fusion = fusion
        self.backlog = StepQueue(backlog)
        self.is_older = is_older
        self.comparison = ShadowComparison(fusion.model.description, len(fusion.context.assets))

    @property
    def is_overloaded(self) -> bool:
        return self.backlog.size_bytes > MAX_BACKLOG_BYTES

    def replay_step(self, now_us: int) -> None:
        """Run the oldest step of the backlog, and compare its diagnoses with the active model's."""
        fusion_step = self.backlog.pop_oldest()
        for message in fusion_step.frames:
            self.fusion.handle_message(message, now_us)
        for shadow_message, active_message in zip(self.fusion.step(now_us), fusion_step.diagnoses, strict=False):
            if _get_tick_key(shadow_message) == _get_tick_key(active_message):
                rows, shadow_diagnosis = self.fusion.decode_diagnosis(shadow_message)
                _, active_diagnosis = self.fusion.decode_diagnosis(active_message)
                if self.is_older:
                    self.comparison.compare_diagnoses(rows, shadow_diagnosis, active_diagnosis)
                else:
                    self.comparison.compare_diagnoses(rows, active_diagnosis, shadow_diagnosis)


def _compute_size_bytes(fusion_step: FusionStep) -> int:
    return sum(len(message.payload.data) for message in fusion_step.frames + fusion_step.diagnoses)


def _get_tick_key(message: Message) -> tuple[object, ...]:
    return message.payload.assets, message.payload.first_ticks, len(message.payload.data)
