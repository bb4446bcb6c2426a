"""Retrains on a schedule or on request, and serves the registry's models to the edge."""

import subprocess
import sys
from functools import lru_cache
from importlib.util import find_spec

from steadfuse import topics
from steadfuse.config.retraining import RetrainingConfig
from steadfuse.errors import SteadfuseError
from steadfuse.messages.model_rollout import ChunkRequest, ModelCatalogue, ModelChunk, ModelCommand, NormalInterval
from steadfuse.timestamps import SECOND_US, to_datetime
from steadfuse.topics import Message, Role
from steadfuse_edge.model import Model
from steadfuse_services.recording.disk_queue import DiskQueue
from steadfuse_services.recording.uploader import BATCH_INTERVAL_US
from steadfuse_services.rollout.download import CHUNK_BYTES
from steadfuse_services.rollout.status_view import RolloutView
from steadfuse_services.runtime.error_log import log
from steadfuse_services.runtime.retained_commands import refuse_retained
from steadfuse_services.runtime.service import Service, ServiceContext
from steadfuse_services.storage.model_files import ModelFiles
from steadfuse_services.storage.state_paths import get_state_path
from steadfuse_services.trainer.model_registry import JobOutcome, ModelRegistry, RetrainingRequest

MAX_RUN_STARTS = 3  # This limits the restarts of a run during which the trainer is killed.
RUN_TIMEOUT_US = 3600 * SECOND_US
# A run waits between these limits for the newest data to reach the recordings.
MIN_UPLOAD_WAIT_US = BATCH_INTERVAL_US + 2 * SECOND_US
MAX_UPLOAD_WAIT_US = 60 * SECOND_US
JOB_COMMAND = [sys.executable, "-m", "steadfuse_services.trainer.job"]


class TrainerService(Service):
    role = Role.TRAINER

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        if find_spec("sklearn") is None:  # Only the job imports it.
            raise SteadfuseError("the trainer needs the `cloud` extra: pip install 'steadfuse[cloud]'")
        context.model.read_archive()
        config = context.config
        self.interval_us = round((config.retraining or RetrainingConfig()).every_days * 86400 * SECOND_US)
        self.rollout_view = RolloutView(context.model.id, config.assets)
        self.inbox = get_state_path(config, "inbox")
        self._pack_bundle = lru_cache(maxsize=2)(ModelFiles.pack_bundle)
        self._registry: ModelRegistry | None = None
        self._job: subprocess.Popen[bytes] | None = None
        self._run_start_us: int | None = None
        self._outbox: list[Message] = []
        self._published_catalogue: ModelCatalogue | None = None

    def open_registry(self, now_us: int) -> ModelRegistry:
        """Open the registry on first use, because validating the config also constructs a trainer."""
        config = self.context.config
        self._registry = self._registry or ModelRegistry(config, Model.load(config.model or ""), now_us)
        return self._registry

    def handle_message(self, message: Message, now_us: int) -> None:
        payload = message.payload
        registry = self.open_registry(now_us)
        if message.topic in (topics.ROLLOUT, topics.GROUP_ROLLOUT):
            self.rollout_view.handle_message(message)
        elif isinstance(payload, ChunkRequest) and registry.catalogue.find_version(payload.version):
            try:
                data = self._pack_bundle(registry.model_files, payload.version)[
                    payload.offset : payload.offset + CHUNK_BYTES
                ]
            except OSError as error:
                self.context.error_log.record_error("disk failure", f"cannot read model {payload.version}: {error}")
                data = b""
            chunk = ModelChunk(version=payload.version, offset=payload.offset, data=data)
            self._outbox.append(topics.MODEL_CHUNK.create_message(chunk, payload.group))
        elif isinstance(payload, ModelCommand) and payload.is_for_trainer:
            refuse_retained(message.is_retained)
            self._execute_command(registry, message.names[0], payload, now_us)

    def _execute_command(self, registry: ModelRegistry, asset: str, command: ModelCommand, now_us: int) -> None:
        if command.action == "retrain" or not (command.start and command.end):
            # A request during a run applies to the next run, which sees any interval that is marked meanwhile.
            earlier_accepted = registry.state.pending_request.accepted_sensors if registry.state.pending_request else ()
            registry.update_state(
                pending_request=RetrainingRequest(
                    requested_by=command.author_note or "on request",
                    accepted_sensors=command.accept or earlier_accepted,
                )
            )
        elif command.action == "unmark":
            registry.remove_normal_intervals(asset, command.start, command.end)
        elif asset in self.context.config.recorded_assets:
            registry.add_normal_interval(
                NormalInterval(
                    asset=asset,
                    start=command.start,
                    end=command.end,
                    made=to_datetime(now_us),
                    signature=command.author_note,
                )
            )
        else:
            raise ValueError(f"{asset} is not among the recorded assets")

    def step(self, now_us: int) -> list[Message]:
        registry = self.open_registry(now_us)
        try:
            self._poll_run(registry, now_us)
        except (SteadfuseError, OSError) as error:
            self.context.error_log.record_error("disk failure", str(error))
        while registry.errors:
            self.context.error_log.record_error("unusable state", registry.errors.pop(0))
        messages = self._outbox
        self._outbox = []
        schedule = {
            "recorded": self.context.config.recorded_assets,
            "training_since": to_datetime(self._run_start_us) if self._run_start_us else None,
            "next_round": to_datetime(registry.state.last_run_us + self.interval_us) if self.interval_us else None,
        }
        if (catalogue := registry.catalogue.model_copy(update=schedule)) != self._published_catalogue:
            self._published_catalogue = catalogue
            messages.append(topics.CATALOGUE.create_message(catalogue, registry.base_model_id))
        return messages

    def get_retained_messages(self) -> list[Message]:
        self._published_catalogue = None
        return []

    def _poll_run(self, registry: ModelRegistry, now_us: int) -> None:
        state = registry.state
        if self._run_start_us is None:
            is_scheduled = self.interval_us and now_us >= state.last_run_us + self.interval_us
            if (
                request := state.active_request
                or state.pending_request
                or (is_scheduled and RetrainingRequest(requested_by="on schedule"))
            ):
                pending_request = state.pending_request if state.active_request else None
                registry.update_state(
                    active_request=request,
                    pending_request=pending_request,
                    start_count=state.start_count + 1,
                    last_run_us=now_us,
                )
                self._run_start_us = now_us
        elif state.start_count > MAX_RUN_STARTS:
            self._finish_run(
                registry, JobOutcome(failure=f"the trainer ended {MAX_RUN_STARTS} times during this run"), now_us
            )
        elif self._job is None:
            elapsed_us = abs(now_us - self._run_start_us)
            if elapsed_us > MAX_UPLOAD_WAIT_US or (
                elapsed_us > MIN_UPLOAD_WAIT_US and not DiskQueue.has_batches(self.inbox)
            ):
                self._start_job(registry)
        elif (exit_status := self._job.poll()) is not None:
            cause = (
                "the job was killed; check that there is enough memory" if exit_status < 0 else "see the trainer's log"
            )
            outcome = registry.take_outcome() or JobOutcome(
                failure=f"the job's process ended with status {exit_status}: {cause}"
            )
            self._finish_run(registry, outcome, now_us)
        elif now_us - self._run_start_us > RUN_TIMEOUT_US:
            self._job.kill()
            self._finish_run(registry, JobOutcome(failure="the job exceeded its timeout of one hour"), now_us)

    def _start_job(self, registry: ModelRegistry) -> None:
        task = registry.create_task(self.context.config, self.rollout_view.get_majority_model())
        log.info("retraining %s", registry.catalogue.find_version(task.parent_id))
        self._job = subprocess.Popen(JOB_COMMAND, stdin=subprocess.PIPE, bufsize=0)
        assert self._job.stdin
        self._job.stdin.write(task.model_dump_json(exclude_unset=True).encode() + b"\n")

    def _finish_run(self, registry: ModelRegistry, outcome: JobOutcome, now_us: int) -> None:
        if self._job:
            self._job.communicate()
        self._job = None
        self._run_start_us = None
        for message in outcome.unreadable_recordings:
            self.context.error_log.record_error("damaged file", message)
        ids_in_use = [
            model_id
            for rollout in self.rollout_view.get_statuses().values()
            for model_id in (rollout.active, rollout.previous)
        ]
        log.info("the retraining run has ended: %s", registry.record_outcome(outcome, ids_in_use, now_us).text)
