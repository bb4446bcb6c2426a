"""Publishes a fusion service's rollout: each event once, and the status and model metadata when they change."""

from steadfuse import topics
from steadfuse.formatting import replace_unprintable
from steadfuse.messages.alarms import Event
from steadfuse.messages.model_rollout import RolloutStatus
from steadfuse.timestamps import to_datetime
from steadfuse.topics import Message, Role
from steadfuse_edge.model import Model
from steadfuse_services.live.model_metadata import build_model_metadata
from steadfuse_services.rollout.model_cache import MAX_TEXT_LENGTH, ModelCache
from steadfuse_services.rollout.state_machine import Phase
from steadfuse_services.runtime.error_log import log


class StatusPublisher:
    def __init__(self, model_cache: ModelCache) -> None:
        self.model_cache = model_cache
        self.context = model_cache.context
        self._pending_events: list[tuple[str, bool]] = []
        self._published_model_id = model_cache.active_id
        self._published_status: tuple[object, ...] = ()

    def queue_event(self, text: str, *, is_rejection: bool = False) -> None:
        """Queue `text` as an event for each asset. `is_rejection` means that a command was not executed."""
        self._pending_events.append((replace_unprintable(text, MAX_TEXT_LENGTH), is_rejection))

    def get_retained_messages(self, active_model: Model) -> list[Message]:
        """Return the model metadata. The next `take_messages` repeats the status."""
        self._published_status = ()
        return [self._create_metadata_message(active_model)]

    def take_messages(self, active_model: Model, candidate_id: str | None, phase: Phase, now_us: int) -> list[Message]:
        messages = [] if active_model.id == self._published_model_id else [self._create_metadata_message(active_model)]
        if (status := (self.model_cache.state, candidate_id, phase)) != self._published_status:
            self._published_status = status
            messages += self._create_status_messages(candidate_id, phase, now_us)
        for text, is_rejection in self._pending_events:
            state = "refused" if is_rejection else self.model_cache.active_id
            log.info("%s", text)
            for asset in self.context.assets:
                messages.append(
                    topics.EVENT.create_message(Event.create_for_asset(asset, now_us, "model", text, state), asset)
                )
        self._pending_events = []
        return messages

    def _create_metadata_message(self, active_model: Model) -> Message:
        self._published_model_id = active_model.id
        return topics.MODEL_METADATA.create_message(
            build_model_metadata(active_model, self.model_cache.base_model_id), self.context.group_id
        )

    def _create_status_messages(self, candidate_id: str | None, phase: Phase, now_us: int) -> list[Message]:
        model_cache = self.model_cache
        status = RolloutStatus(
            time=to_datetime(now_us),
            family=model_cache.base_model_id,
            assets=self.context.assets,
            active=model_cache.active_id,
            previous=model_cache.previous_id,
            candidate=candidate_id,
            phase=phase.value,
            declined=model_cache.state.rejection_reasons,
        )
        name = self.context.config.get_service_name(Role.FUSION)
        # Another run on the same broker may overwrite ROLLOUT, but not GROUP_ROLLOUT.
        return [
            topics.ROLLOUT.create_message(status, name),
            topics.GROUP_ROLLOUT.create_message(status, name, self.context.group_id),
        ]
