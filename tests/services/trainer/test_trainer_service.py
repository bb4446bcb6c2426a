"""Retraining runs that are requested, scheduled, failed and interrupted. The jobs are stubs."""

import sys

import pytest

from steadfuse.timestamps import SECOND_US, to_datetime
from steadfuse_services.trainer import job, model_registry, service
from tests.support.live_servers import wait_until
from tests.support.retraining_harness import RolloutHarness, make_model_variant, register_model

KILL_DURING_WRITE_SCRIPT = """
import json, os, pathlib, sys
from steadfuse.atomic_write import write_directory_atomically
with write_directory_atomically(pathlib.Path(json.loads(input())["registry_directory"], "0123456789ab")) as directory:
    (directory / "model.onnx").write_text("half")
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def harness(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "JOB_COMMAND", [sys.executable, "-c", KILL_DURING_WRITE_SCRIPT])
    return RolloutHarness(tmp_path, ("trainer",), retraining={"every_days": 1})


def wait_for_attempt(harness, attempt_count):
    wait_until(
        lambda: harness.advance_time(1) or len(harness.registry.catalogue.attempts) == attempt_count, "the run to end"
    )
    return harness.registry.catalogue.attempts[-1]


def test_job_killed_during_write_leaves_registry_intact(harness, pump_model):
    stored_id = register_model(harness.registry, make_model_variant(pump_model, 0.1))
    harness.advance_time(86000)
    assert harness.services["trainer"].step(harness.now_us) == []
    assert not harness.registry.state.active_request
    harness.advance_time(400)
    attempt = wait_for_attempt(harness, 2)
    assert attempt.by == "on schedule"
    assert "the job was killed" in attempt.text
    assert attempt.version is None

    harness.start_service("trainer")
    harness.registry.create_task(harness.context.config, None)
    assert {path.name for path in harness.registry.model_files.directory.iterdir()} == {
        pump_model.id,
        stored_id,
        "ledger.json",
    }
    assert [version.id for version in harness.registry.catalogue.versions] == [pump_model.id, stored_id]


def test_run_fails_after_max_starts(harness):
    harness.publish("steadfuse/pump/model", {"action": "retrain", "by": "kim"})
    for _ in range(service.MAX_RUN_STARTS):
        harness.advance_time()
        harness.start_service("trainer")
    attempt = wait_for_attempt(harness, 1)
    assert (attempt.by, attempt.text) == ("by: kim", "the trainer ended 3 times during this run")


def test_marks_survive_restart_until_unmarked(harness):
    interval = {"start": "2026-03-01T00:00:00Z", "end": "2026-03-02T00:00:00+01:00"}
    for _ in range(2):
        harness.publish("steadfuse/pump/model", {"action": "mark"} | interval)
    harness.start_service("trainer")
    assert len(harness.registry.create_task(harness.context.config, None).normal_intervals) == 1
    for invalid_command in ({"action": "mark"}, {"action": "rollback"}, {"action": "approve", "version": "../x"}):
        with pytest.raises(ValueError, match=r"needs a|pattern"):
            harness.publish("steadfuse/pump/model", invalid_command)
    with pytest.raises(ValueError, match="retained"):
        harness.publish("steadfuse/pump/model", {"action": "retrain"}, is_retained=True)
    harness.publish("steadfuse/pump/model", {"action": "unmark"} | interval | {"start": "2026-03-01T12:00:00Z"})
    assert not harness.registry.catalogue.marks


def test_mark_is_new_until_run_starts_after_its_creation_and_end(harness, pump_model):
    def mark_interval(end_offset_s):
        end = to_datetime(harness.now_us + end_offset_s * SECOND_US).isoformat()
        harness.publish("steadfuse/pump/model", {"action": "mark", "start": "2026-03-01T00:00:00Z", "end": end})

    def get_newly_marked_after_run(during_run=lambda: None):
        harness.now_us += SECOND_US
        harness.registry.update_state(last_run_us=harness.now_us)
        harness.now_us += SECOND_US
        during_run()
        new_id = register_model(
            harness.registry,
            make_model_variant(pump_model, harness.registry.state.run_count + 1),
            now_us=harness.now_us + 1,
        )
        return harness.registry.create_task(harness.context.config, new_id).newly_marked_assets

    assert get_newly_marked_after_run(during_run=lambda: mark_interval(-100)) == {"pump"}
    assert not get_newly_marked_after_run()
    mark_interval(2)
    assert get_newly_marked_after_run() == {"pump"}
    assert not get_newly_marked_after_run()


def test_accept_applies_to_one_run_and_single_asset(harness):
    config = harness.context.config
    harness.publish("steadfuse/pump/model", {"action": "retrain", "accept": ["pressure"]})
    harness.publish("steadfuse/pump/model", {"action": "retrain"})
    harness.advance_time()
    harness.start_service("trainer")
    harness.advance_time()
    assert harness.registry.create_task(config, None).accepted_sensors == ("pressure",)
    outcome = job.run_job(harness.registry.create_task(config.model_copy(update={"assets": ("pump", "fan")}), None))
    assert "several assets share the model" in outcome.failure
    wait_for_attempt(harness, 1)
    assert harness.registry.create_task(config, None).accepted_sensors == ()


def test_registry_keeps_newest_and_active_versions(harness, pump_model, monkeypatch):
    monkeypatch.setattr(model_registry, "MAX_STORED_VERSIONS", 2)
    active_id = register_model(harness.registry, make_model_variant(pump_model, 0.1))
    for shift in (0.2, 0.3, 0.4):
        register_model(harness.registry, make_model_variant(pump_model, shift), ids_in_use=[active_id])
    assert [version.number for version in harness.registry.catalogue.versions] == [1, 2, 4, 5]
    assert harness.registry.create_task(harness.context.config, active_id).parent_id == active_id
