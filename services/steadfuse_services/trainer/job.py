"""One retraining run, in a separate process, so that its memory is released and the trainer stays responsive."""

import os
import sys
import threading

import numpy as np

from steadfuse.config.retraining import RetrainingConfig
from steadfuse.errors import SteadfuseError
from steadfuse.recording import Recording
from steadfuse.timestamps import SECOND_US, to_microseconds
from steadfuse_edge.model import Model
from steadfuse_services.recording.parquet_store import ParquetStore
from steadfuse_services.storage.model_files import ModelFiles
from steadfuse_services.storage.state_file import write_state_file
from steadfuse_services.trainer.data_sampling import (
    CHUNK_TICKS,
    MAX_ASSETS,
    RecordingSampler,
    TimeRange,
    compute_chunk_budget,
)
from steadfuse_services.trainer.model_registry import OUTCOME_FILE, JobOutcome, RetrainingTask

NICENESS = 5  # The job may share a host with the edge services.
MIN_WINDOW_US = 7 * 86400 * SECOND_US


def run_job(task: RetrainingTask) -> JobOutcome:
    store = ParquetStore(task.config)
    try:
        outcome = _retrain_model(task, store)
    except SteadfuseError as error:
        outcome = JobOutcome(failure=str(error))
    return outcome.model_copy(update={"unreadable_recordings": tuple(store.read_errors.values())})


def _retrain_model(task: RetrainingTask, store: ParquetStore) -> JobOutcome:
    if task.accepted_sensors and len(task.config.assets) > 1:
        raise SteadfuseError(
            "a sensor cannot be accepted, since several assets share the model; use the action `replaced` on it"
        )
    # The import takes seconds, so it comes after `main` has tied this process's lifetime to the trainer's.
    from steadfuse_cloud.retrain import Recent, retrain

    model_files = ModelFiles(task.registry_directory)
    config = task.config
    model = Model.load(model_files.get_path(task.parent_id)).apply_sensor_configs(config.sensors)
    minutes = (config.retraining or RetrainingConfig()).tuning_minutes
    recent = [Recent(*asset_data) for asset_data in _read_recent_data(task, model, store)]
    retrained = retrain(
        model, recent, accept=task.accepted_sensors, controller=config.controller, minutes=minutes, seed=task.seed
    )
    if retrained.model:
        retrained.model.save(model_files.get_path(retrained.model.id))
    return JobOutcome(result=retrained.round, model_id=retrained.model.id if retrained.model else None)


def _read_recent_data(
    task: RetrainingTask, model: Model, store: ParquetStore
) -> list[tuple[Recording, list[TimeRange]]]:
    config = task.config
    description = model.description
    normal_ranges = {
        asset: [
            (to_microseconds(interval.start), to_microseconds(interval.end))
            for interval in task.normal_intervals
            if interval.asset == asset
        ]
        for asset in config.recorded_assets
    }
    newly_marked = task.newly_marked_assets
    # A large fleet's assets are sampled at random. Those with an interval that is new to the parent come first.
    asset_order = np.random.default_rng(task.seed).permutation(len(config.recorded_assets))
    recorded = [
        asset for index in asset_order if store.get_asset_directory(asset := config.recorded_assets[index]).exists()
    ]
    chunk_budget = compute_chunk_budget(description)
    chosen = sorted(recorded, key=lambda asset: asset not in newly_marked)[: min(MAX_ASSETS, -(-chunk_budget // 4))]
    interval_days = config.retraining.every_days if config.retraining else 0
    window_us = max(round(interval_days * 86400 * SECOND_US), MIN_WINDOW_US, 2 * CHUNK_TICKS * description.period_us)
    recent = []
    for asset in chosen:
        sampler = RecordingSampler(store, asset, description)
        if chunks := sampler.choose_chunks(
            window_us, normal_ranges[asset] if asset in newly_marked else (), chunk_budget // len(chosen)
        ):
            recent.append((sampler.read_chunks(chunks), normal_ranges[asset]))
    if not recent:
        raise SteadfuseError("nothing has been recorded yet")
    return recent


def main() -> None:
    task = RetrainingTask.model_validate_json(sys.stdin.buffer.readline())
    # The pipe closes when the trainer exits, for any reason.
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    os.nice(NICENESS)
    write_state_file(task.registry_directory, run_job(task), OUTCOME_FILE)


if __name__ == "__main__":
    main()
