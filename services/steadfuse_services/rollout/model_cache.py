"""A fusion service's models and rollout state on disk. A worker thread does the I/O, so that no tick waits for it."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from steadfuse.errors import SteadfuseError
from steadfuse.messages.model_rollout import ModelId
from steadfuse.stored_names import map_stored_names
from steadfuse.topics import Role
from steadfuse.validation import StrictModel
from steadfuse_edge.model import Model
from steadfuse_services.live.fusion import FusionService
from steadfuse_services.rollout.download import ModelDownload
from steadfuse_services.runtime.service import ServiceContext
from steadfuse_services.storage.model_files import ModelFiles
from steadfuse_services.storage.state_file import recover_state_file, write_state_file
from steadfuse_services.storage.state_paths import get_state_path

MAX_CACHED_VERSIONS = 5
MAX_REJECTION_REASONS = 20
MAX_TEXT_LENGTH = 600  # characters of a reason or an event


class RolloutState(StrictModel):
    activation_history: tuple[ModelId, ...] = ()  # The retrained models in order of activation; the last one is active.
    is_observation_over: bool = True  # The active model's probation is over.
    last_offered_id: ModelId | None = (
        None  # The version on offer at the last activation, which may have been of an older one.
    )
    approved_id: ModelId | None = None
    rejection_reasons: dict[ModelId, str] = {}  # noqa: RUF012 - The value is the rejection reason.
    start_count: int = 0  # The starts of the current candidate that ended before its first comparison.
    needs_approval: bool = False  # An unreadable state file may have held a rejection of the model on offer.

    model_config = map_stored_names(
        activation_history="line",
        is_observation_over="proven",
        last_offered_id="seen",
        approved_id="approved",
        rejection_reasons="declined",
        start_count="starts",
    )


class ModelCache:
    def __init__(self, context: ServiceContext) -> None:
        config = context.config
        self.context = context
        self.base_model_id = context.model.id
        self.model_files = ModelFiles(
            get_state_path(config, "models") / self.base_model_id / config.get_service_name(Role.FUSION)
        )
        self._worker = ThreadPoolExecutor(1)
        self.state = recover_state_file(
            self.model_files.directory, RolloutState(), RolloutState(needs_approval=True), context.error_log
        )

    @property
    def active_id(self) -> str:
        return (self.base_model_id, *self.state.activation_history)[-1]

    @property
    def previous_id(self) -> str | None:
        return (None, self.base_model_id, *self.state.activation_history)[-2]

    def update_state(self, **changes: Any) -> None:
        self.state = self.state.model_copy(update=changes)
        self._worker.submit(self._write_state, self.state)

    def record_activation(self, model_id: str, offered_id: str | None) -> None:
        history = (*(other_id for other_id in self.state.activation_history if other_id != model_id), model_id)[
            -MAX_CACHED_VERSIONS:
        ]
        is_configured = model_id == self.base_model_id
        history = () if is_configured else history
        self.update_state(
            activation_history=history,
            is_observation_over=is_configured,
            last_offered_id=offered_id,
            approved_id=None,
            start_count=0,
            needs_approval=False,
        )

    def record_rollback(self, reason: str) -> None:
        """Reject the active model. Clear any rejection of the previous one, or its descendants would never be tried."""
        reasons = self._build_rejection_reasons(self.active_id, reason, cleared_id=self.previous_id)
        self.update_state(
            rejection_reasons=reasons,
            activation_history=self.state.activation_history[:-1],
            is_observation_over=True,
            start_count=0,
        )

    def reject_model(self, model_id: str, reason: str) -> None:
        approved_id = self.state.approved_id
        self.update_state(
            rejection_reasons=self._build_rejection_reasons(model_id, reason),
            approved_id=None if approved_id == model_id else approved_id,
            start_count=0,
        )

    def approve_model(self, model_id: str) -> None:
        self.update_state(
            approved_id=model_id,
            rejection_reasons={
                other_id: other_reason
                for other_id, other_reason in self.state.rejection_reasons.items()
                if other_id != model_id
            },
        )

    def _build_rejection_reasons(self, model_id: str, reason: str, cleared_id: str | None = None) -> dict[str, str]:
        others = [
            (other_id, other_reason)
            for other_id, other_reason in self.state.rejection_reasons.items()
            if other_id not in (model_id, cleared_id)
        ]
        return dict([*others, (model_id, reason[:MAX_TEXT_LENGTH])][-MAX_REJECTION_REASONS:])

    def load_service(self, model_id: str) -> FusionService:
        """Return a fusion service for `model_id`. Every failure is raised as SteadfuseError."""
        if model_id == self.base_model_id:
            return FusionService(self.context)
        loaded_model = Model.load(self.model_files.get_path(model_id))
        self._check_model(model_id, loaded_model)
        try:
            return FusionService(self.context, loaded_model.apply_sensor_configs(self.context.config.sensors))
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise SteadfuseError(f"the model does not run: {error}") from error

    def load_in_background(self, model_id: str, download: ModelDownload | None = None) -> Future[FusionService]:
        def install_and_load() -> FusionService:
            if download:
                self.model_files.prune_models(self.state.activation_history)
                check_model = partial(self._check_model, model_id)
                self.model_files.install_bundle(model_id, download.get_verified_bundle(), check_model)
            return self.load_service(model_id)

        return self._worker.submit(install_and_load)

    def wait_until_idle(self) -> None:
        """Wait for every pending load and write."""
        self._worker.submit(lambda: None).result()

    def _check_model(self, announced_id: str, loaded_model: Model) -> None:
        if loaded_model.id != announced_id:
            raise SteadfuseError(f"the files hold model {loaded_model.id}, and not the announced model {announced_id}")
        loaded_model.check_compatibility(self.context.model)

    def _write_state(self, state: RolloutState) -> None:
        try:
            write_state_file(self.model_files.directory, state)
        except SteadfuseError as error:
            self.context.error_log.record_error("disk failure", f"{error}; a restart will not know which model runs")
