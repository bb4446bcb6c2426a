"""The trainer's model registry: every version with its checksum and parent, and the retraining runs."""

from collections.abc import Collection
from datetime import datetime
from pathlib import Path
from typing import Any

from steadfuse.config.root import Config
from steadfuse.errors import SteadfuseError
from steadfuse.lineage import Round
from steadfuse.messages.model_rollout import ModelCatalogue, ModelId, ModelVersion, NormalInterval, RetrainingAttempt
from steadfuse.stored_formats import quarantine_and_describe
from steadfuse.stored_names import map_stored_names
from steadfuse.timestamps import to_datetime
from steadfuse.validation import StrictModel
from steadfuse_edge.model import Model
from steadfuse_edge.model_directory import compute_checksum
from steadfuse_services.storage.model_files import ModelFiles
from steadfuse_services.storage.state_file import DamagedStateFileError, read_state_file, write_state_file
from steadfuse_services.storage.state_paths import get_state_path

MAX_STORED_VERSIONS = 20
MAX_STORED_ATTEMPTS = 20
MAX_NORMAL_INTERVALS = 100
OUTCOME_FILE = "outcome.json"


class RetrainingRequest(StrictModel):
    """A request for a retraining run."""

    requested_by: str
    accepted_sensors: tuple[str, ...] = ()

    model_config = map_stored_names(requested_by="by", accepted_sensors="accept")


class RegistryState(StrictModel):
    catalogue: ModelCatalogue
    last_run_us: int  # The start of the last run, or else the creation of the registry, in µs.
    run_count: int = 0  # The number of finished runs.
    pending_request: RetrainingRequest | None = None  # The request for the next run.
    active_request: RetrainingRequest | None = None  # The current run, which restarts after a crash.
    start_count: int = 0  # The number of starts of the current run.

    model_config = map_stored_names(
        last_run_us="last_round",
        run_count="rounds",
        pending_request="asked",
        active_request="under_way",
        start_count="starts",
    )


class RetrainingTask(StrictModel):
    config: Config
    registry_directory: Path
    parent_id: ModelId
    normal_intervals: tuple[NormalInterval, ...]
    newly_marked_assets: frozenset[str]  # These have a new-normal interval that the parent has not fully learned.
    accepted_sensors: tuple[str, ...]
    seed: int


class JobOutcome(StrictModel):
    result: Round | None = None
    model_id: ModelId | None = None  # The job has saved this model in the registry's directory.
    failure: str | None = None
    unreadable_recordings: tuple[str, ...] = ()  # There is a message for each file that the run skipped.

    model_config = map_stored_names(result="found", model_id="model")


class ModelRegistry:
    def __init__(self, config: Config, configured_model: Model, now_us: int) -> None:
        """Open the registry, or create it with `configured_model`. The caller must report the messages in `errors`."""
        self.errors: list[str] = []
        self.base_model_id = configured_model.id
        self.model_files = ModelFiles(get_state_path(config, "store") / configured_model.id)
        if (state := self._read_state()) is None:
            configured_model.save(self.model_files.get_path(self.base_model_id))
            state = RegistryState(
                catalogue=ModelCatalogue(versions=(self._create_version(1, self.base_model_id, None, now_us),)),
                last_run_us=now_us,
            )
            write_state_file(self.model_files.directory, state)
        self.state = state

    def _read_state(self) -> RegistryState | None:
        """Quarantine the whole directory if its state file is damaged, or its unlisted models would be pruned."""
        try:
            return read_state_file(self.model_files.directory, RegistryState)
        except DamagedStateFileError as error:
            message = (
                f"the model store cannot be opened, and {quarantine_and_describe(self.model_files.directory)}: {error}"
            )
            if self.model_files.directory.exists():
                raise SteadfuseError(message) from error
            self.errors.append(message)
            return None

    @property
    def catalogue(self) -> ModelCatalogue:
        return self.state.catalogue

    def update_state(self, catalogue_changes: dict[str, Any] | None = None, **changes: Any) -> None:
        """Apply `catalogue_changes` and the other `changes`. They take effect only after the write has succeeded."""
        state = self.state.model_copy(
            update=changes | {"catalogue": self.catalogue.model_copy(update=catalogue_changes)}
        )
        write_state_file(self.model_files.directory, state)
        self.state = state

    def add_normal_interval(self, interval: NormalInterval) -> None:
        key = (interval.asset, interval.start, interval.end)
        other_intervals = [other for other in self.catalogue.marks if (other.asset, other.start, other.end) != key]
        self.update_state({"marks": (*other_intervals, interval)[-MAX_NORMAL_INTERVALS:]})

    def remove_normal_intervals(self, asset: str, start: datetime, end: datetime) -> None:
        self.update_state(
            {
                "marks": tuple(
                    interval for interval in self.catalogue.marks if not interval.has_overlap(asset, start, end)
                )
            }
        )

    def create_task(self, config: Config, active_id: str | None) -> RetrainingTask:
        """Return the next job's task, with `active_id` as the parent, and delete what an earlier job has left."""
        self.take_outcome()
        self.model_files.prune_models([version.id for version in self.catalogue.versions])
        parent = self.catalogue.find_version(active_id) or self.catalogue.versions[-1]
        since_time = parent.made if parent.parent else to_datetime(0)
        intervals = self.catalogue.marks
        return RetrainingTask(
            config=config,
            registry_directory=self.model_files.directory,
            parent_id=parent.id,
            normal_intervals=intervals,
            newly_marked_assets=frozenset(
                interval.asset for interval in intervals if max(interval.made, interval.end) >= since_time
            ),
            accepted_sensors=self.state.active_request.accepted_sensors if self.state.active_request else (),
            seed=self.state.run_count,
        )

    def take_outcome(self) -> JobOutcome | None:
        """Read and delete a job's outcome. An unreadable or newer file is quarantined, and counts as a failure."""
        path = self.model_files.directory / OUTCOME_FILE
        try:
            outcome = read_state_file(self.model_files.directory, JobOutcome, OUTCOME_FILE)
        except SteadfuseError as error:
            self.errors.append(f"{error}; {quarantine_and_describe(path)}")
            return JobOutcome(failure=self.errors[-1])
        path.unlink(missing_ok=True)
        return outcome

    def record_outcome(self, outcome: JobOutcome, ids_in_use: Collection[str | None], now_us: int) -> RetrainingAttempt:
        versions = self.catalogue.versions
        result = outcome.result
        request = self.state.active_request
        text = outcome.failure or (result and result.refusal) or ""
        if outcome.model_id and result:
            number = versions[-1].number + 1
            new_version = self._create_version(number, outcome.model_id, result.parent, self.state.last_run_us)
            newest_ids = [version.id for version in versions[1 - MAX_STORED_VERSIONS :]]
            retained_ids = {self.base_model_id, *ids_in_use, *newest_ids} - {new_version.id}
            versions = (*(version for version in versions if version.id in retained_ids), new_version)
            text = f"{new_version} passed the gate"
        requested_by = request.requested_by if request else ""
        attempt = RetrainingAttempt(
            time=to_datetime(now_us), by=requested_by, text=text, version=outcome.model_id, found=result
        )
        catalogue_changes = {
            "versions": versions,
            "attempts": (*self.catalogue.attempts, attempt)[-MAX_STORED_ATTEMPTS:],
        }
        self.update_state(catalogue_changes, active_request=None, start_count=0, run_count=self.state.run_count + 1)
        return attempt

    def _create_version(self, number: int, model_id: str, parent: str | None, start_us: int) -> ModelVersion:
        bundle = self.model_files.pack_bundle(model_id)
        made = to_datetime(start_us)
        return ModelVersion(
            number=number, id=model_id, parent=parent, made=made, size=len(bundle), checksum=compute_checksum(bundle)
        )
