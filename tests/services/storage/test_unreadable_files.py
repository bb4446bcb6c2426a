"""Stored files name their format. A newer one is refused, and a damaged one is quarantined and reported."""

import asyncio
import json
import sqlite3
import zlib
from contextlib import closing

import msgpack
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from released.support import ASSETS, DATA, MODEL_ID, RETRAINED_ID, copy_state, wait_until
from steadfuse import topics
from steadfuse.errors import SteadfuseError
from steadfuse.messages.upload import UploadBatch
from steadfuse_edge.rollout import shadow_comparison
from steadfuse_services.dashboard.event_log import EventLog
from steadfuse_services.dashboard.event_log_writer import EventLogWriter
from steadfuse_services.recording.batch_codec import BatchContents
from steadfuse_services.rollout import service as rollout_service
from steadfuse_services.rollout import shadow
from steadfuse_services.trainer import job
from tests.support.retraining_harness import RolloutHarness, make_model_variant, register_model
from tests.support.service_harness import ServiceHarness

UPLOADER_STATE_FILE = "queue/courier/ledger.json"
ROLLOUT_STATE_FILE = f"models/{MODEL_ID}/fusion/ledger.json"
REGISTRY_STATE_FILE = f"store/{MODEL_ID}/ledger.json"
OUTCOME_FILE = f"store/{MODEL_ID}/outcome.json"
QUEUED_BATCH_FILE = "queue/courier/0001773480606000000.parcel"
INBOX_BATCH_FILE = "inbox/0001773480604000000-fbad207e.parcel"
RECORDING_FILE = "recordings/pump/2026-03-14/samples/0930.parquet"
NEWER_MESSAGE = "has format 2, and this steadfuse reads up to 1: upgrade steadfuse"
NEWER_BATCH = zlib.compress(msgpack.packb({"format": 2, "streams": []}))


@pytest.fixture
def state_directory(tmp_path):
    return copy_state(tmp_path)


def start_services(state_directory, *names):
    harness = RolloutHarness(state_directory, names, model=DATA / "model", assets=ASSETS)
    harness.advance_time()
    return harness


def wait_for_empty_queues(harness):
    queues = harness.services["courier"].queue, harness.services["recorder"].inbox
    wait_until(
        lambda: harness.advance_time(301) or not any(queue.file_sizes for queue in queues), "the batches to be recorded"
    )


def run_retraining_job(harness):
    return job.run_job(
        harness.registry.create_task(harness.context.config, MODEL_ID).model_copy(update={"accepted_sensors": ()})
    )


def write_newer_recording(path):
    pq.write_table(pq.read_table(path).replace_schema_metadata({"steadfuse.format": "2"}), path)


def test_every_file_records_its_format(state_directory):
    harness = start_services(state_directory, "simulator", "courier", "recorder", "trainer")
    harness.advance_time(1)
    harness.services["courier"].shut_down(harness.now_us)
    batch = max((state_directory / "queue/courier").glob("*.parcel")).read_bytes()
    assert msgpack.unpackb(zlib.decompress(batch))["format"] == 1
    del harness.services["simulator"], harness.services["trainer"]
    wait_for_empty_queues(harness)
    assert pq.read_schema(state_directory / RECORDING_FILE).metadata[b"steadfuse.format"] == b"1"
    assert [
        json.loads((state_directory / name).read_text())["format"]
        for name in (UPLOADER_STATE_FILE, REGISTRY_STATE_FILE)
    ] == [1, 1]
    EventLog(state_directory / "logbook.sqlite", 1e9).close()
    with closing(sqlite3.connect(state_directory / "logbook.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)


@pytest.mark.parametrize(
    ("service", "name"),
    [("courier", UPLOADER_STATE_FILE), ("fusion", ROLLOUT_STATE_FILE), ("trainer", REGISTRY_STATE_FILE)],
)
def test_newer_state_file_stops_service_and_is_unchanged(state_directory, service, name):
    (state_directory / name).write_text('{"format": 2}')
    with pytest.raises(SteadfuseError, match=f"{name} {NEWER_MESSAGE}"):
        start_services(state_directory, service)
    assert (state_directory / name).read_text() == '{"format": 2}'


def test_damaged_state_files_get_distinct_quarantine_names(state_directory, caplog):
    contents = [b"", b"[]", b'{"format": "1"}', b'{"newest": 7}', b"\xff"]
    for content in contents:
        (state_directory / UPLOADER_STATE_FILE).write_bytes(content)
        assert start_services(state_directory, "courier").context.error_log.error_counts == {"unusable state": 1}
    assert sorted(path.read_bytes() for path in state_directory.glob("queue/courier/*.damaged")) == sorted(contents)
    assert "it is kept as ledger.5.damaged" in caplog.text


def test_damaged_rollout_state_requires_approval(tmp_path, pump_model, monkeypatch):
    monkeypatch.setattr(shadow_comparison, "COLD_START_TICKS", 15)
    for module in (shadow, rollout_service):
        monkeypatch.setattr(module, "WARMUP_TICKS", 30)
    harness = RolloutHarness(tmp_path)
    rejected_id = register_model(harness.registry, make_model_variant(pump_model, estimate_shift=0.01))
    harness.run_ticks(1)
    harness.send_model_command("reject", rejected_id)
    directory = harness.services["fusion"].model_cache.model_files.directory
    (directory / "ledger.json").write_text("{")
    for _ in range(2):  # The need for approval survives a restart.
        harness.start_service("fusion")
    harness.run_ticks(45)
    assert (harness.rollout_status.active, harness.rollout_status.phase) == (pump_model.id, "waiting")
    assert any("could not be read" in event["text"] for event in harness.get_events("model"))
    assert (directory / "ledger.damaged").read_text() == "{"
    harness.send_model_command("approve", rejected_id)
    assert harness.rollout_status.active == rejected_id
    assert not harness.services["fusion"].model_cache.state.needs_approval


def test_damaged_registry_state_quarantines_its_models(state_directory):
    (state_directory / REGISTRY_STATE_FILE).write_text("{")
    harness = start_services(state_directory, "trainer")
    assert [version.id for version in harness.registry.catalogue.versions] == [MODEL_ID]
    harness.registry.create_task(harness.context.config, None)  # This prunes the unlisted models.
    assert (state_directory / f"store/{MODEL_ID}.damaged/{RETRAINED_ID}/model.onnx").exists()
    assert harness.context.error_log.error_counts == {"unusable state": 1}


@pytest.mark.parametrize(("content", "message"), [("{", "is damaged"), ('{"format": 2}', NEWER_MESSAGE)])
def test_unreadable_outcome_is_quarantined_and_fails_run(state_directory, content, message):
    (state_directory / OUTCOME_FILE).write_text(content)
    harness = start_services(state_directory, "trainer")
    assert message in harness.registry.take_outcome().failure
    assert (state_directory / OUTCOME_FILE).with_suffix(".damaged").read_text() == content
    harness.advance_time()
    assert harness.context.error_log.error_counts == {"unusable state": 1}


@pytest.mark.parametrize("name", [QUEUED_BATCH_FILE, INBOX_BATCH_FILE])
@pytest.mark.parametrize(
    ("content", "suffix", "kind"),
    [(b"junk", ".damaged", "lost parcel"), (NEWER_BATCH, ".parcel", "unusable state")],
    ids=["damaged", "newer"],
)
def test_unreadable_batch_is_kept_and_does_not_block_queue(state_directory, name, content, suffix, kind):
    (state_directory / name).write_bytes(content)
    harness = start_services(state_directory, "courier", "recorder")
    wait_for_empty_queues(harness)
    assert (state_directory / name).with_suffix(suffix).read_bytes() == content
    assert harness.context.error_log.error_counts[kind] == 1
    assert pq.read_metadata(state_directory / RECORDING_FILE).num_rows == 2 * 3202


def test_newer_batch_is_not_acknowledged(tmp_path):
    harness = start_services(tmp_path, "recorder")
    with pytest.raises(ValueError, match=NEWER_MESSAGE):
        harness.publish_messages(
            [topics.UPLOAD_BATCH.create_message(UploadBatch(serial=1, data=NEWER_BATCH), "courier")]
        )
    assert not harness.services["recorder"].step(harness.now_us)


MSGPACK_VALUES = st.recursive(
    st.none() | st.integers(-1, 1) | st.sampled_from(["format", "samples"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["format", "samples"]), inner),
)


@given(st.binary(max_size=40) | MSGPACK_VALUES.map(msgpack.packb))
def test_arbitrary_batch_payload_is_refused(payload):
    with pytest.raises(ValueError):
        BatchContents.decompress(zlib.compress(payload))


def test_recording_damaged_twice_is_quarantined_twice(state_directory):
    batch = (state_directory / INBOX_BATCH_FILE).read_bytes()
    for content in (b"first", b"second"):
        (state_directory / RECORDING_FILE).write_bytes(content)
        (state_directory / INBOX_BATCH_FILE).write_bytes(batch)
        harness = start_services(state_directory, "courier", "recorder")
        wait_for_empty_queues(harness)
        assert harness.context.error_log.error_counts["damaged file"] == 1
    assert {path.read_bytes() for path in state_directory.rglob("*.damaged")} == {b"first", b"second"}


def test_newer_recording_is_neither_extended_nor_trained_on(state_directory, caplog):
    write_newer_recording(state_directory / RECORDING_FILE)
    content = (state_directory / RECORDING_FILE).read_bytes()
    harness = start_services(state_directory, "recorder", "trainer")
    assert NEWER_MESSAGE in run_retraining_job(harness).failure
    wait_until(
        lambda: harness.advance_time() or harness.context.error_log.error_counts["unusable state"],
        "the recorder's refusal",
    )
    assert NEWER_MESSAGE in caplog.text
    assert (state_directory / RECORDING_FILE).read_bytes() == content
    assert (state_directory / INBOX_BATCH_FILE).exists()


@pytest.mark.parametrize("offset", [-4, 3000], ids=["footer", "page"])
def test_job_skips_damaged_recording_and_trainer_reports_it(state_directory, offset):
    harness = start_services(state_directory, "courier", "recorder")
    wait_for_empty_queues(harness)
    content = bytearray((state_directory / RECORDING_FILE).read_bytes())
    content[offset] ^= 1
    (state_directory / RECORDING_FILE).write_bytes(content)
    harness = start_services(state_directory, "trainer")
    outcome = run_retraining_job(harness)
    (message,) = outcome.unreadable_recordings
    assert RECORDING_FILE in message
    harness.services["trainer"]._finish_run(harness.registry, outcome, harness.now_us)
    assert harness.context.error_log.error_counts == {"damaged file": 1}


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


def test_newer_event_log_is_refused_and_unchanged(state_directory):
    path = state_directory / "logbook.sqlite"
    execute_sql(path, "PRAGMA user_version = 2")
    content = path.read_bytes()
    with pytest.raises(SteadfuseError, match=NEWER_MESSAGE):
        EventLog(path, 1e9)
    assert path.read_bytes() == content


@pytest.mark.parametrize("part", ["header", "events", "pieces"])
def test_corrupt_event_log_is_quarantined_and_logging_continues(state_directory, part, caplog):
    path = state_directory / "logbook.sqlite"
    pages = execute_sql(path, f"SELECT rootpage FROM sqlite_schema WHERE name = '{part}'") or [(1,)]
    with path.open("r+b") as file:
        file.seek(4096 * (pages[0][0] - 1))
        file.write(b"\xff" * 100)
    harness = ServiceHarness(["dashboard"])

    async def log_event():
        log_writer = EventLogWriter(harness.services["dashboard"], EventLog(path, 1e9))
        await log_writer.run_query(lambda event_log: event_log.read_ticks("pump", 0, 2**62))
        harness.publish("steadfuse/pump/inject", {"sensor": "current", "kind": "bias", "seconds": 1})
        await log_writer.close()

    asyncio.run(log_event())
    assert len(execute_sql(path, "SELECT id FROM events")) == 1
    assert b"guard open" in path.with_suffix(".damaged").read_bytes()
    assert harness.context.error_log.error_counts == {"damaged file": 1}
    assert "it is kept as logbook.damaged" in caplog.text


def test_damaged_event_log_row_is_skipped(state_directory):
    path = state_directory / "logbook.sqlite"
    execute_sql(path, "UPDATE events SET event = CAST(x'ff' AS TEXT) WHERE time = (SELECT max(time) FROM events)")
    execute_sql(path, "UPDATE pieces SET rows = x'00' WHERE start = 1773480600000000")
    with closing(EventLog(path, 1e9)) as event_log:
        assert [entry.event.text for entry in event_log.read_events(1)] == ["pressure: bias"]
        assert len(event_log.read_ticks("pump", 0, 2**62)["time"]) == 900
        assert len(event_log.errors) == 6
    assert len(execute_sql(path, "SELECT id FROM events")) == 21
