"""A released state directory: recordings, parcels, the model store, the ledgers and the containers' secrets."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from released import adapters
from released.support import (
    ASSETS,
    DATA,
    MODEL_ID,
    REJECTED_ID,
    RETRAINED_ID,
    START_US,
    assert_fields,
    copy_state,
    wait_until,
)
from steadfuse.files import read_recording
from steadfuse_edge import Model


@pytest.fixture
def state_directory(tmp_path):
    return copy_state(tmp_path)


def start_services(state_directory, *names):
    return adapters.Services(names, model=DATA / "model", assets=ASSETS, state=state_directory, retraining={})


def get_last_message(services, topic):
    return json.loads(services.get_payloads(topic)[-1])


def test_the_directories_keep_their_names(tmp_path):
    expected = [tmp_path / name for name in ("queue", "inbox", "drafts", "recordings", "store", "models")]
    assert adapters.get_state_directories(tmp_path, "wall") == expected
    assert adapters.get_state_directories(tmp_path, "data") == [path / "_played" for path in expected]


def test_a_recording_opens_for_the_user_and_for_the_trainer(state_directory):
    for recording in (
        read_recording([state_directory / "recordings/pump/2026-03-14/samples/0930.parquet"]),
        adapters.read_training_recording(state_directory, "pump", Model.load(DATA / "model")),
    ):
        assert {name: (len(s.time), s.time[0] - START_US, s.value[0]) for name, s in recording.items()} == {
            "vibration": (2000, 1000, 0.6),
            "temperature": (2, 1_000_000, 58.2),
            "pressure": (200, 10_000, 4.942),
            "current": (1000, 2000, 14.8),
        }


def test_queued_parcels_extend_the_recordings_and_the_couriers_losses_are_reported(state_directory):
    day_directory = state_directory / "recordings/line%2F2%2Eb/2026-03-14"
    released_columns = {path: pq.read_schema(path).names for path in day_directory.glob("*/0930.parquet")}
    services = start_services(state_directory, "courier", "recorder")

    def is_recorded():
        services.advance_clock(301)
        return not any(state_directory.rglob("*.parcel"))

    wait_until(is_recorded, "the parcels to be recorded")
    assert all({*names} <= {*pq.read_schema(path).names} for path, names in released_columns.items())
    ticks = pq.read_table(day_directory / "ticks/0930.parquet")
    tick_numbers = (ticks["time"].to_numpy().astype(np.int64) - START_US) // 100_000
    assert tick_numbers.tolist() == [*range(1, 41), *range(44, 61)]
    assert not ticks["pressure.fault"].null_count and not ticks["pressure.offset"].null_count
    assert len(read_recording([day_directory / "samples/0930.parquet"])["pressure"].time) == 600
    assert "lacks 3 ticks" in get_last_message(services, "steadfuse/pump/event")["text"]
    assert services.get_error_counts() == {"lost recording": 2}


def test_the_trainer_announces_the_versions_rounds_and_marks_of_its_store(state_directory):
    services = start_services(state_directory, "trainer")
    services.advance_clock(1)
    catalogue = get_last_message(services, f"steadfuse/_models/{MODEL_ID}")
    assert [(version["number"], version["id"], version["parent"]) for version in catalogue["versions"]] == [
        (1, MODEL_ID, None),
        (2, RETRAINED_ID, MODEL_ID),
        (3, REJECTED_ID, RETRAINED_ID),
    ]
    checksum = "b292038632c0ec7b9d3a770c960237c0c234f43a7806cf5f76c25022b0f8090b"
    assert_fields(catalogue["versions"][1], size=356180, checksum=checksum, made="2026-03-14T09:30:00Z")
    assert_fields(catalogue["attempts"][0], by="by: ann", version=RETRAINED_ID)
    assert_fields(catalogue["attempts"][0]["found"], parent=MODEL_ID, used_seconds=300, tuned=False)
    (mark,) = catalogue["marks"]
    assert_fields(mark, asset="pump", start="2026-03-01T00:00:00Z", signature="by: ann, note: new impeller")
    assert catalogue["training_since"]  # the stored request has begun a round
    assert not services.get_error_counts()


def test_a_pending_request_and_an_uncollected_outcome_are_read(state_directory):
    assert adapters.read_store(state_directory, Model.load(DATA / "model")) == {
        "round_count": 2,
        "requested_by": "by: bob",
        "accepted_sensors": ("pressure",),
        "outcome_model_id": RETRAINED_ID,
        "outcome_parent_id": MODEL_ID,
    }


def test_fusion_resumes_the_retrained_model_and_remembers_a_rejection(state_directory):
    services = start_services(state_directory, "fusion")
    services.advance_clock(1)
    rollout = get_last_message(services, "steadfuse/_rollout/fusion")
    declined = {REJECTED_ID: "an operator rejected it (by: ann, note: not yet)"}
    assert_fields(rollout, active=RETRAINED_ID, previous=MODEL_ID, phase="steady", declined=declined)
    assert not services.get_error_counts()


def test_the_logbook_keeps_the_secret_that_names_the_dashboards_session(state_directory):
    secret = adapters.read_logbook_secret(state_directory / "logbook.sqlite")
    assert secret.hex() == "0c4635973a2228c151f1f163f998d9c76c06cc0fd8a68d4de1a2f268bec50bd4"


def test_the_containers_keep_their_passwords(tmp_path):
    (tmp_path / "plant.toml").write_text(f'model = "{DATA / "model"}"\nassets = ["pump"]\n')
    keys_directory = tmp_path / "keys"
    adapters.create_key_directories(keys_directory)
    for name in ("operator.password", "fusion.password", "redis.secret", "bridge-id.secret"):
        (keys_directory / "vault" / name).write_text(f"test-{name}")
    adapters.run_command("stack", "--keys", keys_directory, "prepare", tmp_path / "plant.toml")
    password = adapters.run_command("stack", "--keys", keys_directory, "password", "operator")
    assert password.strip() == "test-operator.password"
    assert (keys_directory / "fusion/broker.password").read_text() == "test-fusion.password"
    assert (keys_directory / "monitor/redis.password").read_text() == "test-redis.secret"
    assert "bridge-test-bridge-id.s" in (keys_directory / "broker/bridge.conf").read_text()
    assert all((keys_directory / name).exists() for name in ("vault/ca.crt", "vault/ca.key", "redis/users.acl"))
