"""The rollout service among the other services, on a simulated clock."""

import json
from dataclasses import replace

import numpy as np
import pytest

from steadfuse import topics
from steadfuse_edge.model_directory import FUSION_KIND, GRAPH_FILE
from steadfuse_edge.rollout import shadow_comparison
from steadfuse_services.rollout import service, shadow
from tests.support.retraining_harness import DEMO_CONTROLLER, RolloutHarness, make_model_variant, register_model

WARMUP_TICKS = 30
DESCRIPTION_FILE = FUSION_KIND.description_file


@pytest.fixture(autouse=True)
def short_warmup(monkeypatch):
    monkeypatch.setattr(shadow_comparison, "COLD_START_TICKS", 15)
    for module in (shadow, service):
        monkeypatch.setattr(module, "WARMUP_TICKS", WARMUP_TICKS)


def is_every_tick_fused(harness):
    times = np.array([status["time"].rstrip("Z") for status in harness.get_json_payloads("status")], "datetime64[ms]")
    return {*np.diff(times).astype(int)} == {100} and np.isfinite(harness.get_column("status", "estimate")[15:]).all()


def test_approved_swap_misses_no_tick_and_is_bumpless(tmp_path, pump_model):
    harness = RolloutHarness(tmp_path / "a", controller=DEMO_CONTROLLER)
    reference = RolloutHarness(tmp_path / "b", controller=DEMO_CONTROLLER)
    new_id = register_model(harness.registry, make_model_variant(pump_model, estimate_shift=0.4))
    harness.run_ticks(50)
    assert (harness.rollout_status.active, harness.rollout_status.phase) == (pump_model.id, "waiting")
    assert harness.get_last_model_event_text().endswith("waits for approval")

    harness.send_model_command("approve", new_id, by="kim")
    assert (harness.rollout_status.active, harness.rollout_status.phase) == (new_id, "probation")
    assert [event["text"] for event in harness.get_events("model")[-2:]] == [
        f"approved version 2 ({new_id}) (by: kim)",
        f"running version 2 ({new_id})",
    ]
    harness.run_ticks(20)
    harness.send_model_command("rollback", new_id)  # The estimate is still being blended.
    assert harness.rollout_status.active == pump_model.id
    assert "an operator asked" in harness.rollout_status.declined[new_id]
    harness.run_ticks(20)
    harness.send_model_command("approve", new_id)
    harness.run_ticks(70)
    assert harness.rollout_status.active == new_id
    assert is_every_tick_fused(harness)
    assert not harness.get_events("mode")[2:]

    reference.run_ticks(160)
    command_steps = np.diff(harness.get_column("command", "value") - reference.get_column("command", "value"))
    # Without blending, the shift would be a step of 0.58. Later, the two plants' noise differs too.
    assert abs(command_steps[command_steps.nonzero()[0][0]]) < 0.02
    assert np.abs(command_steps).max() < 0.2
    assert (reference.get_column("truth", "value") - harness.get_column("truth", "value"))[-1] == pytest.approx(
        0.4, abs=0.06
    )
    assert harness.services["controller"].input_reader.target.mean == pump_model.description.target.mean + 0.4


def test_swap_keeps_alarms_and_survives_restart(tmp_path, pump_model):
    harness = RolloutHarness(tmp_path)
    harness.run_ticks(20)
    harness.publish("steadfuse/pump/inject", {"sensor": "pressure", "kind": "stuck", "seconds": 100})
    harness.run_ticks(60)
    alarms = harness.get_json_payloads("fault/pressure")
    assert alarms[-1]["fault"] == "stuck"

    new_id = register_model(harness.registry, make_model_variant(pump_model, estimate_shift=0.01))
    harness.run_ticks(1)  # The candidate warms up on the buffered ticks.
    assert harness.rollout_status.active == new_id
    harness.run_ticks(25)
    assert harness.get_json_payloads("fault/pressure") == alarms
    assert harness.get_column("status", "pressure.fault_code")[-30:].all()

    harness.start_service("monitor")  # The monitor has no saved state.
    harness.publish_messages(harness.services["fusion"].get_retained_messages())
    harness.run_ticks(2)
    assert harness.get_last_model_event_text() == f"running model {new_id}"

    del harness.services["trainer"]
    harness.start_service("fusion")
    harness.run_ticks(1)
    assert (harness.rollout_status.active, harness.rollout_status.phase) == (new_id, "probation")
    harness.send_model_command("rollback", new_id)
    harness.start_service("trainer")
    harness.start_service("fusion")
    harness.run_ticks(2)
    assert (harness.rollout_status.active, harness.rollout_status.phase) == (pump_model.id, "steady")


def test_versions_roll_back_in_reverse_order(tmp_path, pump_model, monkeypatch):
    monkeypatch.setattr(service, "compute_observation_ticks", lambda period: 20)
    harness = RolloutHarness(tmp_path)
    model_ids = [pump_model.id]
    harness.run_ticks(WARMUP_TICKS + 5)
    for shift in (0.01, 0.02):
        model_ids.append(register_model(harness.registry, make_model_variant(pump_model, shift), model_ids[-1]))
        harness.run_ticks(8)
        assert (harness.rollout_status.active, harness.rollout_status.phase) == (model_ids[-1], "steady")
    harness.send_model_command("rollback", model_ids[2])
    harness.send_model_command("rollback", model_ids[2])  # This is a duplicate delivery.
    assert harness.rollout_status.active == model_ids[1]
    assert harness.get_last_model_event_text().endswith("the model is not active")
    register_model(harness.registry, make_model_variant(pump_model, 0.03), model_ids[2])
    harness.run_until_idle()
    assert "which was declined here" in harness.get_last_model_event_text()
    harness.send_model_command("rollback", model_ids[1])
    harness.send_model_command("rollback", model_ids[0])
    assert harness.rollout_status.active == model_ids[0]
    assert harness.get_last_model_event_text().endswith("no model ran before it")


def test_rollback_to_rejected_model_allows_its_descendants(tmp_path, pump_model):
    harness = RolloutHarness(tmp_path)
    new_id = register_model(harness.registry, make_model_variant(pump_model, 0.01))
    harness.run_ticks(WARMUP_TICKS + 5)
    harness.send_model_command("reject", pump_model.id)
    harness.send_model_command("rollback", new_id)
    child_id = register_model(harness.registry, make_model_variant(pump_model, 0.02))
    harness.run_ticks(1)
    assert (harness.rollout_status.active, [*harness.rollout_status.declined]) == (child_id, [new_id])


def truncate_graph(directory, _):
    (directory / GRAPH_FILE).write_bytes((directory / GRAPH_FILE).read_bytes()[:1000])


def reverse_graph(directory, _):
    (directory / GRAPH_FILE).write_bytes((directory / GRAPH_FILE).read_bytes()[::-1])


def write_newer_format(directory, _):
    (directory / DESCRIPTION_FILE).write_text(
        json.dumps(json.loads((directory / DESCRIPTION_FILE).read_text()) | {"format": 99})
    )


def write_other_model(directory, model):
    make_model_variant(model, 0.2).save(directory)


def test_bad_model_is_rejected_with_reason(tmp_path, pump_model):
    harness = RolloutHarness(tmp_path)
    sensors = pump_model.description.sensors
    harness.run_ticks(WARMUP_TICKS + 5)
    # The files are corrupted after the announcement, or before it, or they are intact but the model is unusable.
    cases = [
        ({}, truncate_graph, False, "the download is truncated"),
        ({}, reverse_graph, False, "the download does not match the checksum"),
        ({}, reverse_graph, True, "model.onnx does not match its checksum"),
        ({}, write_newer_format, True, "has format 99"),
        ({}, write_other_model, True, "not the announced model"),
        ({"period_us": 200_000}, None, False, "they differ in"),
        ({"sensors": sensors[::-1]}, None, False, "they differ in"),
        ({"graph": b"no graph"}, None, False, "the model does not run"),
        ({"estimate_shift": 50}, None, False, "in shadow, the new model gave no estimate, or an implausible one"),
    ]
    for index, (changes, corrupt, is_before_announcement, expected_text) in enumerate(cases):
        graph = changes.pop("graph", pump_model.graph)
        model = replace(
            make_model_variant(pump_model, **{"estimate_shift": index / 1000 + 0.001} | changes), graph=graph
        )
        register_model(
            harness.registry,
            model,
            corrupt_files=corrupt and is_before_announcement and (lambda directory: corrupt(directory, pump_model)),  # noqa: B023
        )
        if corrupt and not is_before_announcement:
            corrupt(harness.registry.model_files.get_path(model.id), pump_model)
        harness.run_ticks(2)
        assert harness.get_last_model_event_text().startswith("refused version")
        assert expected_text in harness.get_last_model_event_text()
        assert (harness.rollout_status.active, harness.rollout_status.phase) == (pump_model.id, "steady")
    assert is_every_tick_fused(harness)


@pytest.mark.parametrize("failure", ["raises", "gives outliers"])
def test_model_that_fails_on_probation_is_rolled_back(tmp_path, pump_model, failure):
    harness = RolloutHarness(tmp_path)
    new_id = register_model(harness.registry, make_model_variant(pump_model, 0.01))
    harness.run_ticks(WARMUP_TICKS + 5)
    assert harness.rollout_status.active == new_id
    engine = harness.services["fusion"].active.engine
    if failure == "raises":
        engine.network = None
    else:
        engine.reconstructor.target = engine.reconstructor.target.model_copy(update={"mean": 30})
    harness.run_ticks(6)
    assert harness.rollout_status.active == pump_model.id
    assert harness.get_last_model_event_text().startswith("rolled back from version 2")
    assert is_every_tick_fused(harness)
    assert (harness.get_column("status", "estimate") > 10).sum() == (3 if failure == "gives outliers" else 0)


def test_lost_chunk_is_requested_again_and_damaged_cache_falls_back(tmp_path, pump_model):
    harness = RolloutHarness(tmp_path)
    new_id = register_model(harness.registry, make_model_variant(pump_model, 0.01))
    harness.dropped_topics = (topics.MODEL_CHUNK,)
    harness.run_ticks(WARMUP_TICKS + 5)
    assert harness.rollout_status.phase == "fetching"
    harness.dropped_topics = ()
    harness.run_ticks(20)
    assert harness.rollout_status.active == new_id

    truncate_graph(harness.services["fusion"].model_cache.model_files.get_path(new_id), None)
    harness.start_service("fusion")
    harness.run_ticks(1)
    assert harness.rollout_status.active == pump_model.id
    assert harness.get_last_model_event_text().startswith(f"cannot start model {new_id}")


def test_rollback_completes_without_idle_time(tmp_path, pump_model, monkeypatch):
    monkeypatch.setattr(service, "ROLLBACK_TIMEOUT_US", 1_000_000)
    harness = RolloutHarness(tmp_path)
    new_id = register_model(harness.registry, make_model_variant(pump_model, 0.01))
    harness.run_ticks(WARMUP_TICKS + 5)
    for tick in range(30):
        harness.advance_time(0.1)  # Every step has a tick, so the service is never idle.
        if tick == 5:
            harness.publish("steadfuse/pump/model", {"action": "rollback", "version": new_id})
    assert harness.rollout_status.active == pump_model.id
    assert is_every_tick_fused(harness)


def test_candidate_is_rejected_after_max_starts(tmp_path, pump_model):
    harness = RolloutHarness(tmp_path)
    register_model(harness.registry, make_model_variant(pump_model, 0.01))
    for _ in range(service.MAX_CANDIDATE_STARTS):
        harness.run_until_idle()
        assert harness.rollout_status.phase == "shadow"
        harness.start_service("fusion")
    harness.run_until_idle()
    assert harness.get_last_model_event_text().endswith("fusion ended 3 times while testing the model")


def test_approved_configured_model_needs_no_probation(tmp_path, pump_model):
    harness = RolloutHarness(tmp_path)
    new_id = register_model(harness.registry, make_model_variant(pump_model, 0.01))
    harness.run_ticks(WARMUP_TICKS + 5)
    assert (harness.rollout_status.active, harness.rollout_status.phase) == (new_id, "probation")
    harness.send_model_command("approve", pump_model.id)
    assert (harness.rollout_status.active, harness.rollout_status.phase) == (pump_model.id, "steady")


def test_failed_fallback_ends_probation_and_refuses_rollback(tmp_path, pump_model):
    harness = RolloutHarness(tmp_path)
    first_id = register_model(harness.registry, make_model_variant(pump_model, 0.01))
    harness.run_ticks(WARMUP_TICKS + 5)
    second_id = register_model(harness.registry, make_model_variant(pump_model, 0.02), first_id)
    harness.run_until_idle()
    harness.send_model_command("approve", second_id)
    truncate_graph(harness.services["fusion"].model_cache.model_files.get_path(first_id), None)
    harness.start_service("fusion")
    harness.run_until_idle()
    assert harness.get_last_model_event_text().startswith("the probation ends early")
    harness.send_model_command("rollback", second_id)
    assert harness.get_last_model_event_text().startswith("cannot roll back to")
    assert (harness.rollout_status.active, harness.rollout_status.phase) == (second_id, "steady")
