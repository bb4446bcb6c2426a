"""The fusion service with retraining enabled. It performs the I/O for the transitions in `state_machine`."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from steadfuse import topics
from steadfuse.errors import SteadfuseError
from steadfuse.messages.model_rollout import ModelCatalogue, ModelCommand
from steadfuse.timestamps import SECOND_US
from steadfuse.topics import Message, Role
from steadfuse_edge.rollout.estimate_blending import EstimateBlender
from steadfuse_edge.rollout.shadow_comparison import WARMUP_TICKS, compute_observation_ticks
from steadfuse_services.live.fusion import FusionService
from steadfuse_services.rollout.download import ModelDownload
from steadfuse_services.rollout.model_cache import ModelCache
from steadfuse_services.rollout.shadow import FusionStep, ShadowRunner, WarmupBuffer
from steadfuse_services.rollout.state_machine import (
    Phase,
    RolloutEvent,
    get_next_phase,
    is_event_allowed,
    select_comparison_event,
)
from steadfuse_services.rollout.status_publisher import StatusPublisher
from steadfuse_services.rollout.status_view import format_model_name
from steadfuse_services.runtime.retained_commands import refuse_retained
from steadfuse_services.runtime.service import Service, ServiceContext

MAX_CANDIDATE_STARTS = 3  # This limits the restarts that a candidate can cause by crashing the process.
MAX_POLL_INTERVAL_US = SECOND_US
ROLLBACK_TIMEOUT_US = 10 * SECOND_US  # After this, a rollback no longer waits for the fallback to catch up.


@dataclass
class SecondaryModel:
    """The candidate or the fallback. It has a `download`, then a `loading` future, and then a `shadow` runner."""

    model_id: str
    download: ModelDownload | None = None
    loading: Future[FusionService] | None = None
    shadow: ShadowRunner | None = None
    rollback_reason: str = ""  # This and the request time are set in `Phase.RETURNING`.
    rollback_request_us: int = 0


class RolloutService(Service):
    role = Role.FUSION
    has_warmup = True

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        config = context.config
        self.model_cache = ModelCache(context)
        self.name = config.get_service_name(self.role)
        self.status_publisher = StatusPublisher(self.model_cache)
        self.is_approval_required = bool(config.controller or (config.retraining and config.retraining.always_ask))
        self.catalogue: ModelCatalogue | None = None
        self.phase = Phase.STEADY
        self.secondary: SecondaryModel | None = None  # This is None exactly in `Phase.STEADY`.
        self._blender: EstimateBlender | None = None
        self._pending_frames: list[Message] = []
        self._alarms: dict[tuple[str, ...], Message] = {}
        self._is_poll_due = True
        self._last_poll_us = 0
        self.active = self._load_active_model()
        self.warmup_buffer = WarmupBuffer(self.active)
        if self.model_cache.state.needs_approval:
            self.status_publisher.queue_event(
                "the state file of approved and rejected models could not be read, so the configured model runs, "
                "and the next model waits for approval"
            )

    def _load_active_model(self) -> FusionService:
        """Load the model that was last active, and roll back for as long as loading fails."""
        cache = self.model_cache
        while True:
            try:
                return cache.load_service(cache.active_id)
            except SteadfuseError as error:
                if cache.previous_id is None:
                    raise
                self.status_publisher.queue_event(
                    f"cannot start model {cache.active_id}, so {cache.previous_id} runs: {error}"
                )
                cache.record_rollback(f"the model could not be started: {error}")

    @property
    def _shadow(self) -> ShadowRunner | None:
        return self.secondary.shadow if self.secondary else None

    @property
    def _candidate_id(self) -> str | None:
        return self.secondary.model_id if self.secondary and self.phase.has_candidate else None

    def _apply_event(self, event: RolloutEvent, new_secondary: SecondaryModel | None = None) -> None:
        """Make the transition for `event`. `new_secondary`, if given, replaces the secondary model."""
        self.phase = get_next_phase(self.phase, event)
        self.secondary = None if self.phase is Phase.STEADY else new_secondary or self.secondary

    def handle_message(self, message: Message, now_us: int) -> None:
        topic = message.topic
        if topic is topics.FRAMES:
            self.active.handle_message(message, now_us)
            self._pending_frames.append(message)
            return
        self._is_poll_due = True
        if topic is topics.FAULT:
            self._alarms[message.names] = message
            self.active.handle_message(message, now_us)
            if shadow := self._shadow:
                shadow.fusion.handle_message(message, now_us)
        elif topic is topics.CATALOGUE and message.names == (self.model_cache.base_model_id,):
            self.catalogue = message.payload
        elif topic is topics.MODEL_CHUNK and self.secondary and self.secondary.download:
            self.secondary.download.add_chunk(message.payload)
        elif topic is topics.MODEL_COMMAND and not message.payload.is_for_trainer:
            refuse_retained(message.is_retained)
            self._execute_command(message.payload, now_us)

    def handle_clock_step(self, step_us: int, now_us: int) -> None:
        self.active.handle_clock_step(step_us, now_us)
        if shadow := self._shadow:
            shadow.fusion.handle_clock_step(step_us, now_us)

    def step(self, now_us: int) -> list[Message]:
        messages = self._diagnose_frames(now_us)
        if self.secondary or self._is_poll_due:
            self._is_poll_due = True
            # The rollout waits for a step without a diagnosis, but for no longer than MAX_POLL_INTERVAL_US.
            if not messages or abs(now_us - self._last_poll_us) > MAX_POLL_INTERVAL_US:
                messages = messages + self._poll_rollout(now_us)
        return messages

    def get_wake_time(self, now_us: int) -> int:
        shadow = self._shadow
        return now_us if self._is_poll_due or (shadow and shadow.backlog) else self.active.get_wake_time(now_us)

    def warm_up(self) -> None:
        self.active.warm_up()

    def _diagnose_frames(self, now_us: int) -> list[Message]:
        """Step the active model. If it raises while a fallback runs, roll back and diagnose the same frames again."""
        shadow = self._shadow
        self.active.has_backlog = self.has_backlog
        try:
            diagnoses = self.active.step(now_us)
        except Exception as error:
            if not (shadow and self.phase.has_fallback):
                raise
            while shadow.backlog:
                shadow.replay_step(now_us)
            self._roll_back(shadow, f"the model failed: {error}", is_blended=False)
            for frames in self._pending_frames:
                self.active.handle_message(frames, now_us)
            diagnoses = self.active.step(now_us)
            shadow = None
        if not diagnoses:
            return diagnoses
        fusion_step = FusionStep(self._pending_frames, diagnoses)
        self._pending_frames = []
        self.warmup_buffer.append(fusion_step)
        if shadow:
            shadow.backlog.append(fusion_step)
        if blender := self._blender:
            diagnoses = [self.active.transform_diagnosis(message, blender.blend_estimate) for message in diagnoses]
            self._blender = None if blender.is_finished else blender
        return diagnoses

    def _poll_rollout(self, now_us: int) -> list[Message]:
        """Advance the secondary model, and return its chunk request and the status messages."""
        self._is_poll_due = False
        self._last_poll_us = now_us
        messages = []
        self._resume_probation()
        self._select_candidate()
        if secondary := self.secondary:
            if secondary.download and (request := secondary.download.create_request(now_us)):
                messages.append(topics.CHUNK_REQUEST.create_message(request, self.name))
            try:
                self._poll_loading(secondary, now_us)
                if secondary.shadow:
                    self._poll_shadow(secondary, secondary.shadow, now_us)
            except Exception as error:  # No failure of the secondary model may stop the active model.
                self._discard_secondary(secondary, str(error))
        return messages + self.status_publisher.take_messages(self.active.model, self._candidate_id, self.phase, now_us)

    def _resume_probation(self) -> None:
        cache = self.model_cache
        if self.phase is Phase.STEADY and not cache.state.is_observation_over and cache.previous_id:
            self._apply_event(RolloutEvent.PROBATION_RESUMED, self._load_fallback(cache.previous_id))

    def _load_fallback(self, model_id: str) -> SecondaryModel:
        return SecondaryModel(model_id, loading=self.model_cache.load_in_background(model_id))

    def _select_candidate(self) -> None:
        """Start to download the approved version or else, once probation is over, a version that is newly on offer."""
        state = self.model_cache.state
        if not self.catalogue or not is_event_allowed(self.phase, RolloutEvent.CANDIDATE_SELECTED):
            return
        if not state.is_observation_over and not state.approved_id:
            return
        version = self.catalogue.find_version(state.approved_id) or self.catalogue.versions[-1]
        is_approved = version.id == state.approved_id
        is_new = (
            version.id != state.last_offered_id
            and version.id not in state.rejection_reasons
            and version.parent is not None
        )
        if version.id in (self.model_cache.active_id, self._candidate_id) or not (is_new or is_approved):
            return
        if state.start_count >= MAX_CANDIDATE_STARTS:
            self._reject_model(version.id, f"fusion ended {MAX_CANDIDATE_STARTS} times while testing the model")
        elif version.parent in state.rejection_reasons and not is_approved:
            parent_name = self._format_model(version.parent)
            self._reject_model(version.id, f"the model was trained from {parent_name}, which was declined here")
        else:
            download = ModelDownload(version, self.context.group_id)
            self._apply_event(RolloutEvent.CANDIDATE_SELECTED, SecondaryModel(version.id, download))

    def _poll_loading(self, secondary: SecondaryModel, now_us: int) -> None:
        """Load a complete download, and start a loaded model in shadow with the active model's faults and alarms."""
        if secondary.download and secondary.download.is_complete:
            self.model_cache.update_state(start_count=self.model_cache.state.start_count + 1)
            secondary.loading = self.model_cache.load_in_background(secondary.model_id, secondary.download)
            secondary.download = None
        if secondary.loading and secondary.loading.done():
            fusion = secondary.loading.result()
            secondary.loading = None
            fusion.inherit_faults(self.active)
            for alarm in self._alarms.values():
                fusion.handle_message(alarm, now_us)
            secondary.shadow = ShadowRunner(fusion, self.warmup_buffer, is_older=self.phase.has_fallback)
            self._apply_event(RolloutEvent.SECONDARY_LOADED)

    def _poll_shadow(self, secondary: SecondaryModel, shadow: ShadowRunner, now_us: int) -> None:
        """Replay one step of the backlog, and evaluate the comparison once `shadow` has caught up."""
        if self.phase is Phase.RETURNING:
            if shadow.backlog and abs(now_us - secondary.rollback_request_us) > ROLLBACK_TIMEOUT_US:
                self._roll_back(shadow, secondary.rollback_reason, is_blended=False)
                return
        elif shadow.is_overloaded:
            raise SteadfuseError("this host cannot keep up with two models; split the assets over more shards")
        if shadow.backlog:
            shadow.replay_step(now_us)
            if shadow.backlog:
                return
        elif self.phase is Phase.WAITING and self.model_cache.state.approved_id != secondary.model_id:
            return
        self._evaluate_comparison(secondary, shadow)

    def _evaluate_comparison(self, secondary: SecondaryModel, shadow: ShadowRunner) -> None:
        cache = self.model_cache
        mismatch = shadow.comparison.find_rejection_reason()
        tick_count = shadow.comparison.median_tick_count
        if tick_count and cache.state.start_count:
            cache.update_state(start_count=0)
        period_us = self.active.model.description.period_us
        required_ticks = compute_observation_ticks(period_us) if self.phase.has_fallback else WARMUP_TICKS
        is_approval_required = self.is_approval_required or cache.state.needs_approval
        event = select_comparison_event(
            self.phase,
            has_mismatch=bool(mismatch),
            is_complete=tick_count >= required_ticks,
            is_approved=not is_approval_required or cache.state.approved_id == secondary.model_id,
        )
        match event:
            case RolloutEvent.ROLLED_BACK:
                reason = secondary.rollback_reason or f"on probation, {mismatch}"
                self._roll_back(shadow, reason, is_blended=not mismatch)
            case RolloutEvent.SECONDARY_FAILED:
                self._discard_secondary(secondary, f"in shadow, {mismatch}")
            case RolloutEvent.PROBATION_PASSED:
                cache.update_state(is_observation_over=True)
                self._apply_event(event)
                self._is_poll_due = True
            case RolloutEvent.CANDIDATE_ACTIVATED:
                self._activate_candidate(shadow)
            case RolloutEvent.APPROVAL_REQUIRED:
                self._apply_event(event)
                self.status_publisher.queue_event(
                    f"{self._format_model(secondary.model_id)} has run well in shadow, and waits for approval"
                )

    def _activate_candidate(self, shadow: ShadowRunner) -> None:
        """Swap the models. Both have diagnosed the same ticks, so the candidate continues with the next tick."""
        cache = self.model_cache
        fallback = ShadowRunner(self.active, (), is_older=True)
        fallback.comparison.resume_from(shadow.comparison)
        self._set_active(shadow.fusion, EstimateBlender(shadow.comparison.estimate_gaps))
        cache.record_activation(self.active.model.id, self.catalogue.versions[-1].id if self.catalogue else None)
        self._apply_event(RolloutEvent.CANDIDATE_ACTIVATED, SecondaryModel(fallback.fusion.model.id, shadow=fallback))
        if cache.state.is_observation_over:  # The configured model needs no probation.
            self._apply_event(RolloutEvent.PROBATION_PASSED)
        self.status_publisher.queue_event(f"running {self._format_model(cache.active_id)}")

    def _roll_back(self, shadow: ShadowRunner, reason: str, *, is_blended: bool) -> None:
        """Activate the fallback in `shadow`. If `is_blended`, the estimate moves to the fallback's gradually."""
        cache = self.model_cache
        replaced_id = cache.active_id
        remaining_gaps = self._blender.remaining_gaps if self._blender else 0
        blender = EstimateBlender(remaining_gaps - shadow.comparison.estimate_gaps) if is_blended else None
        self._set_active(shadow.fusion, blender)
        cache.record_rollback(reason)
        self._apply_event(RolloutEvent.ROLLED_BACK)
        self.status_publisher.queue_event(
            f"rolled back from {self._format_model(replaced_id)} to {self._format_model(cache.active_id)}: {reason}"
        )

    def _set_active(self, fusion: FusionService, blender: EstimateBlender | None) -> None:
        self.active = fusion
        self._blender = blender
        self._is_poll_due = True
        fusion.request_save()

    def _discard_secondary(self, secondary: SecondaryModel, reason: str) -> None:
        """Reject a candidate that has failed. If the fallback has failed, keep the active model without probation."""
        failed_phase = self.phase
        self._apply_event(RolloutEvent.SECONDARY_FAILED)
        self._is_poll_due = True
        if failed_phase.has_candidate:
            self._reject_model(secondary.model_id, reason)
            return
        self.model_cache.update_state(is_observation_over=True)
        name = self._format_model(secondary.model_id)
        if failed_phase is Phase.RETURNING:
            self.status_publisher.queue_event(f"cannot roll back to {name}: {reason}", is_rejection=True)
        else:
            self.status_publisher.queue_event(f"the probation ends early, because {name} is unavailable: {reason}")

    def _reject_model(self, model_id: str, reason: str) -> None:
        self.model_cache.reject_model(model_id, reason)
        active_name = self._format_model(self.model_cache.active_id)
        self.status_publisher.queue_event(
            f"refused {self._format_model(model_id)}, and {active_name} stays active: {reason}"
        )

    def _execute_command(self, command: ModelCommand, now_us: int) -> None:
        cache = self.model_cache
        model_id = command.version or ""
        name = self._format_model(model_id)
        author_suffix = f" ({command.author_note})" if command.author_note else ""
        if error := self._find_command_error(command.action, model_id):
            text = f"refused: {command.action} {name}{author_suffix}; {error}"
            self.status_publisher.queue_event(text, is_rejection=True)
        elif command.action == "rollback":
            self._request_rollback(f"an operator asked for it{author_suffix}", now_us)
        elif command.action == "reject":
            if model_id == self._candidate_id:
                self._apply_event(RolloutEvent.CANDIDATE_REJECTED)
            self._reject_model(model_id, f"an operator rejected it{author_suffix}")
        else:
            cache.approve_model(model_id)
            self.status_publisher.queue_event(f"approved {name}{author_suffix}")

    def _find_command_error(self, action: str, model_id: str) -> str | None:
        """Return why `action` cannot be applied to `model_id`, or None if it can."""
        is_active = model_id == self.model_cache.active_id
        if action == "rollback":
            if not is_active:
                return "the model is not active"
            return None if self.model_cache.previous_id else "no model ran before it"
        if is_active:
            return "the model is already active"
        if not (self.catalogue and self.catalogue.find_version(model_id)):
            return "the trainer has not announced the model"
        return None

    def _request_rollback(self, reason: str, now_us: int) -> None:
        cache = self.model_cache
        assert cache.previous_id
        fallback = self.secondary if self.phase.has_fallback else None
        fallback = fallback or self._load_fallback(cache.previous_id)
        fallback.rollback_reason = reason
        fallback.rollback_request_us = now_us
        self._apply_event(RolloutEvent.ROLLBACK_REQUESTED, fallback)
        cache.update_state(approved_id=None, start_count=0)

    def _format_model(self, model_id: str) -> str:
        return format_model_name(self.catalogue, model_id)

    def get_retained_messages(self) -> list[Message]:
        self._is_poll_due = True
        return self.status_publisher.get_retained_messages(self.active.model)

    def get_state_keys(self) -> Sequence[str]:
        return self.active.get_state_keys()

    def restore_state(self, saved_state: Mapping[str, bytes], now_us: int) -> None:
        self.active.restore_state(saved_state, now_us)

    def collect_unsaved_state(self, now_us: int, is_forced: bool) -> dict[str, bytes]:
        return self.active.collect_unsaved_state(now_us, is_forced)
