"""The uploader, the recorder and the Parquet store, through outages and crashes."""

import signal
import subprocess
import sys
from datetime import datetime

import numpy as np
import pyarrow.parquet as pq
import pytest

from steadfuse import topics
from steadfuse.config.root import Config
from steadfuse.files import read_recording
from steadfuse.recording import Signal
from steadfuse.simulation import pump
from steadfuse.timestamps import SECOND_US
from steadfuse_services.recording import uploader
from steadfuse_services.recording.batch_codec import BatchContents, UploadBatchBuilder
from steadfuse_services.recording.parquet_store import (
    DAY_US,
    SAMPLES_KIND,
    TICKS_KIND,
    ParquetStore,
    concatenate_tables,
)
from steadfuse_services.trainer import data_sampling
from tests.support.live_servers import wait_until
from tests.support.retraining_harness import RolloutHarness
from tests.support.service_harness import START_US

SERVICES = ("simulator", "preprocess", "fusion", "monitor", "courier", "recorder")


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(uploader, "BATCH_INTERVAL_US", SECOND_US)
    monkeypatch.setattr(uploader, "RETRY_TIMEOUT_US", SECOND_US)


def flush_and_read(harness, kind):
    """Stop the other services, wait for the queues to empty, and return the recorded table of `kind`."""
    harness.services = {name: harness.services[name] for name in ("courier", "recorder")}
    harness.publish("steadfuse/pump/model", {"action": "retrain"})
    for _ in range(3):
        harness.advance_time(1.1)
    queues = harness.services["courier"].queue, harness.services["recorder"].inbox
    wait_until(lambda: harness.advance_time() or not any(queue.file_sizes for queue in queues), "the queues to empty")
    return concatenate_tables(
        map(pq.read_table, harness.services["recorder"].parquet_store.read_time_ranges("pump", kind))
    )


def test_outage_lost_acks_and_restarts_keep_every_row_once(tmp_path):
    harness = RolloutHarness(tmp_path, SERVICES)
    harness.run_ticks(15)
    for harness.dropped_topics in ((topics.UPLOAD_BATCH,), (topics.UPLOAD_ACK,)):
        harness.run_ticks(25)
        harness.start_service("recorder")
    harness.services["courier"].shut_down(harness.now_us)
    harness.start_service("courier")
    harness.dropped_topics = ()
    harness.run_ticks(10)

    ticks = flush_and_read(harness, TICKS_KIND)
    statuses = harness.get_json_payloads("status")
    assert ticks["time"].to_pylist() == [datetime.fromisoformat(status["time"]) for status in statuses]
    for column in ("estimate", "pressure.fault", "mode"):
        assert ticks[column].to_pylist() == [status[column] for status in statuses]
    (path,) = (tmp_path / "recordings").glob("pump/2026-03-14/samples/*")
    assert path.name == "0930.parquet"
    assert not harness.get_events("input")
    for name, (time, value, _) in read_recording(path).items():
        np.testing.assert_array_equal([time, value], harness.get_samples(name))


def test_late_plant_start_loses_no_tick(tmp_path):
    harness = RolloutHarness(tmp_path, SERVICES)
    simulator = harness.services.pop("simulator")
    harness.run_ticks(10)
    simulator.simulated_assets["pump"].pump.time_us = harness.now_us
    harness.services = {"simulator": simulator} | harness.services
    harness.run_ticks(5)
    times = np.array([status["time"].rstrip("Z") for status in harness.get_json_payloads("status")], "datetime64[ms]")
    assert {*np.diff(times).astype(int)} == {100}
    assert harness.get_last_json("status")["estimate"] is not None
    assert not harness.get_events("input")


@pytest.mark.parametrize("cause", ["the queue for the cloud is full", "no status was received", "disk has failed"])
def test_lost_ticks_are_counted_and_reported(tmp_path, monkeypatch, cause):
    monkeypatch.setattr(uploader, "LOSS_REPORT_INTERVAL_US", SECOND_US)
    harness = RolloutHarness(tmp_path, SERVICES)
    harness.run_ticks(12)
    courier = harness.services["courier"]
    if "full" in cause:
        courier.retraining_config = courier.retraining_config.model_copy(update={"queue_megabytes": 0.03})
        harness.dropped_topics = (topics.UPLOAD_BATCH,)
        harness.run_ticks(50)
        assert 0 < sum(path.stat().st_size for path in courier.queue.directory.iterdir()) < 30_000
    elif "disk" in cause:
        directory = courier.queue.directory
        courier.queue.directory = tmp_path / "file" / "queue"
        (tmp_path / "file").touch()
        harness.run_ticks(20)
        courier.queue.directory = directory
    else:
        del harness.services["courier"]
        harness.run_ticks(10)
        harness.start_service("courier")
    harness.dropped_topics = ()
    harness.run_ticks(3)

    missing_count = len(harness.get_json_payloads("status")) - len(flush_and_read(harness, TICKS_KIND))
    event_texts = [event["text"] for event in harness.get_events("input")]
    assert all(cause in text for text in event_texts)
    assert (
        sum(int(text.split()[3]) for text in event_texts)
        == missing_count
        == harness.context.error_log.error_counts["unrecorded tick"]
        > 0
    )


def build_batch(asset, time, value, offset=0.0):
    builder = UploadBatchBuilder()
    builder.add_samples(asset, "pressure", Signal(np.array(time), np.array(value, float)))
    for time_us in time:
        builder.add_tick(asset, time_us, {"pressure.offset": offset})
    return builder.build_contents()


def test_kill_during_write_leaves_no_partial_file(tmp_path):
    """The writer kills itself with half of a file written, once for a new file and once for one that it extends."""
    script = """
import os, sys, pyarrow.parquet as pq
from steadfuse_services.recording import parquet_store
from steadfuse_services.recording import batch_codec
def write(table, path, write=pq.write_table, **options):
    write(table, path, **options)
    os.truncate(path, path.stat().st_size // 2)
    os.kill(os.getpid(), 9)
pq.write_table = write
contents = batch_codec.BatchContents.decompress(sys.stdin.buffer.read())
parquet_store.ParquetStore(parquet_store.Config(state=sys.argv[1])).write_batches([contents], parquet_store.DAY_US)
"""
    store = ParquetStore(Config(state=tmp_path))
    for number in (1, 2):
        contents = build_batch("pump", [START_US + number], [number])
        result = subprocess.run([sys.executable, "-c", script, tmp_path], input=contents.compress())
        assert result.returncode == -signal.SIGKILL
        files = [path for path in store.root.rglob("*") if path.is_file()]
        assert [len(pq.read_table(path)) for path in files] == [1, 1] * (number - 1)
        store.write_batches([contents], DAY_US)  # The batch is still in the inbox.
    assert pq.read_table(*store.read_time_ranges("pump", SAMPLES_KIND))["value"].to_pylist() == [1, 2]
    assert not any(store.temporary_directory.iterdir())


def test_asset_name_gives_one_directory_and_damaged_file_is_quarantined(tmp_path):
    store = ParquetStore(Config(state=tmp_path))
    names = ["..", "../x", "温" * 200, "温" * 199]
    store.write_batches([build_batch(name, [START_US], [1]) for name in names], DAY_US)
    assert {store.get_asset_directory(name) for name in names} == {*store.root.iterdir()}
    assert len({*store.root.iterdir()}) == 4
    (path,) = store.read_time_ranges("..", SAMPLES_KIND)
    path.write_bytes(b"PAR1")
    assert not store.read_time_ranges("..", SAMPLES_KIND)
    assert store.write_batches([build_batch("..", [START_US + 1], [np.nan])], DAY_US) == [path.with_suffix(".damaged")]
    assert pq.read_table(path)["valid"].to_pylist() == [False]
    for damaged_data in (b"", b"junk", build_batch("..", [START_US], [1]).compress()[:-9]):
        with pytest.raises(ValueError, match="the upload batch is"):
            BatchContents.decompress(damaged_data)


def test_retention_limits_age_and_size(tmp_path):
    store = ParquetStore(Config(state=tmp_path))
    store.write_batches([build_batch("pump", [START_US + day * DAY_US for day in range(10)], range(10))], DAY_US)

    def list_days():
        return sorted(int(directory.name[-2:]) for directory in store.get_asset_directory("pump").iterdir())

    store.delete_expired(START_US + 1000 * DAY_US, 5, 1e9)
    assert list_days() == [18, 19, 20, 21, 22, 23]
    size = sum(path.stat().st_size for path in store.root.glob("*/*-23/*/*"))
    assert store.delete_expired(START_US, 5, 2.2 * size) == 8
    assert list_days() == [22, 23]


def test_sampler_selects_marked_and_newest_chunks_without_offsets(tmp_path, pump_model):
    store = ParquetStore(Config(state=tmp_path))
    chunk_us = data_sampling.CHUNK_TICKS * pump.PUMP_PERIOD_US
    first_chunk = START_US // chunk_us
    offsets = [0.0] * 98 + [None, 0.5]  # The sensor is out of service, and then replaced.
    store.write_batches(
        [build_batch("pump", [(first_chunk + index) * chunk_us], [5], offset) for index, offset in enumerate(offsets)],
        DAY_US,
    )
    sampler = data_sampling.RecordingSampler(store, "pump", pump_model.description)
    chunks = sampler.choose_chunks(40 * chunk_us, [((first_chunk + 3) * chunk_us, (first_chunk + 4) * chunk_us)], 8)
    assert [chunk - first_chunk for chunk in chunks] == [3, 4, 59, 77, 96, 97, 98, 99]
    recording = sampler.read_chunks(chunks)
    np.testing.assert_array_equal(recording["pressure"].value, [5] * 6 + [np.nan, 4.5])
    assert not len(recording["current"].time)
