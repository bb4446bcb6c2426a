"""Writes `data/`. It runs only against commit 2db3d16, whose internal names it uses: see README.md."""

import asyncio
import shutil
import sys
from pathlib import Path

import numpy as np

from bench import START
from fleets import bearings, fleet_of
from plant_and_cloud import CONTROLLER, Plant, shelve, variant
from steadfuse import pump, topics
from steadfuse.config.sensors import SensorConfig
from steadfuse.files import write_recording
from steadfuse.recording import SECOND, Signal
from steadfuse_cloud.prognosis.loop import Recipe
from steadfuse_cloud.prognosis.train import train as train_prognosis
from steadfuse_cloud.retrain import Recent, retrain
from steadfuse_cloud.train import train
from steadfuse_edge import Model
from steadfuse_edge.prognosis.model import Architecture
from steadfuse_services.dashboard.clerk import Clerk
from steadfuse_services.dashboard.logbook import Logbook
from steadfuse_services.demo.tour import MODEL
from steadfuse_services.live.service import Setting
from steadfuse_services.retraining.shelf import write_ledger
from steadfuse_services.retraining.store import OUTCOME, Outcome, Request
from steadfuse_services.shell.journal import Entry, Journal

ASSETS = ["pump", "line/2.b"]
PUMP, LINE = "steadfuse/pump", "steadfuse/line%2F2.b"
EDGE = ("simulator", "preprocess", "fusion", "monitor")


def record_pump(tick_count, seed):
    plant = pump.Pump(START, np.random.default_rng(seed))
    ticks = [plant.advance(plant.duty(), 1) for _ in range(tick_count)]
    return {
        name: Signal(*(np.concatenate([tick[name][part] for tick in ticks]) for part in (0, 1))) for name in ticks[0]
    }


def write_models(data):
    shutil.copytree(MODEL, data / "model")
    shutil.copytree(MODEL.with_name("life"), data / "life")
    recording = record_pump(200, seed=3)
    time, value, _ = recording["pressure"]
    recording["pressure"] = Signal(time, value + 0.8 * (time > START + 12 * SECOND))
    write_recording({name: Signal(s.time, s.value.round(3)) for name, s in recording.items()}, data / "biased.parquet")


def write_vibration_model(data):
    fleet = fleet_of(bearings(dict.fromkeys(("normal", "ball", "race"), 8000)))
    recipe = Recipe(members=4, steps=60, batch=32, architecture=Architecture(width=8))
    train_prognosis(fleet, window=512, recipe=recipe)[0].save(data / "vibration")


def write_filtered_model(data):
    """Every filter step, an input and a tone, none of which the demo's model has."""
    generator = np.random.default_rng(5)
    seconds = np.arange(30_000) / 50
    load = np.sin(seconds / 7) + 0.5 * np.sin(seconds / 2.3)
    values = {
        "flow": 10 + 2 * load,
        "level": 3 - load,
        "hum": (2 + 0.5 * load) * np.sin(2 * np.pi * 11 * seconds),
        "shake": (2 + 0.5 * load) * generator.normal(size=len(load)),
    }
    times = START + 20_000 * np.arange(len(load))
    recording = {
        name: Signal(times, (value + generator.normal(0, 0.02, len(load))).round(3)) for name, value in values.items()
    }
    flow = [{"step": "spline"}, {"step": "offset", "value": 0.5}, {"step": "lowpass", "hz": 5}]
    level = [{"step": "median", "samples": 5}, {"step": "smooth", "alpha": 0.3}, {"step": "zscore"}]
    sensors = {
        "flow": SensorConfig(filters=flow, unit="l/s", valid_range=(0, 100), error_codes=(-999,)),
        "level": SensorConfig(filters=level),
        "shake": SensorConfig(filters=[{"step": "highpass", "hz": 2}, {"step": "std", "samples": 50}]),
    }
    model, _ = train(recording, period=1, estimate="flow", sensors=sensors, minutes=0.1)
    model.save(data / "filtered")
    (data / "filtered" / "archive.parquet").unlink()
    excerpt = {name: Signal(signal.time[:1500], signal.value[:1500]) for name, signal in recording.items()}
    write_recording(excerpt, data / "filtered.parquet")


def write_live_state(data):
    """Redis and the logbook, after operator actions and faults on two assets."""
    prognosis = {"model": data / "life", "cycle": 3, "output": "drive"}
    names = (*EDGE, "prognosis", "dashboard")
    plant = Plant(data / "state", names, assets=ASSETS, controller=CONTROLLER, prognosis=prognosis, retraining=None)
    plant.settle = plant.wait
    plant.run(100)
    plant.publish(f"{PUMP}/operator", {"action": "overhaul", "by": "day shift", "note": "new bearings"})
    plant.publish(f"{PUMP}/setpoint", 0.25)
    plant.publish(f"{LINE}/setpoint", -0.4, retained=True)
    plant.publish(f"{LINE}/inject", {"sensor": "pressure", "kind": "bias", "seconds": 3000})
    plant.publish(f"{LINE}/operator", {"action": "replaced", "sensor": "pressure"})
    plant.run(700)
    plant.publish(f"{PUMP}/inject", {"sensor": "pressure", "kind": "bias", "seconds": 3000})
    plant.run(200)
    plant.publish(f"{PUMP}/operator", {"action": "acknowledge", "sensor": "pressure", "by": "ann"})
    plant.publish(f"{PUMP}/operator", {"action": "shelve", "sensor": "temperature", "seconds": 3600})
    plant.publish(f"{PUMP}/operator", {"action": "interlock", "by": "ann", "note": "guard open"})
    plant.publish(f"{LINE}/operator", {"action": "out_of_service", "sensor": "current"})
    plant.publish(f"{LINE}/operator", {"action": "manual", "output": 0.7})
    plant.run(14)

    records = {}
    for service in plant.services.values():
        service._untold = set(ASSETS) if service.role == "monitor" else getattr(service, "_untold", None)
        records |= service.unsaved(plant.now, everything=True)
    journal = Journal()
    for topic, payload in [(topic, payload) for topic, payload in plant.heard if topic == f"{PUMP}/event"][-4:]:
        journal.add(Entry(topic, payload), 0)
    records[f"steadfuse/_events/monitor/{Setting(plant.setting.config, None).group}"] = journal.unsaved()
    for key, value in records.items():
        (data / "redis" / key).parent.mkdir(parents=True, exist_ok=True)
        (data / "redis" / key).write_bytes(value)

    (data / "state").mkdir(exist_ok=True)
    logbook = Logbook(data / "state" / "logbook.sqlite", 1e8)
    asyncio.run(Clerk(plant.services["dashboard"], logbook).close())


def write_recordings(data):
    """Two seconds that the recorder has filed, two in its inbox, and two in the courier's queue after a gap."""
    plant = Plant(data / "state", (*EDGE, "courier", "recorder"), assets=ASSETS)
    courier, recorder = plant.services["courier"], plant.services["recorder"]
    plant.run(20)
    courier.finish(plant.now)
    plant.wait()
    recorder._filing.result()
    plant.wait()
    plant.run(20)
    courier.finish(plant.now)
    plant.wait()
    plant.cut = (topics.PARCEL, topics.STATUS)
    courier._tell_at = plant.now + 60 * SECOND
    plant.run(3)
    plant.cut = (topics.PARCEL,)
    plant.run(17)
    courier.finish(plant.now)
    (recorder.archive.inbox / "lock").unlink()


def write_model_store(data):
    """A retrained model that runs, a rejected one, a mark, a pending request and an uncollected outcome."""
    model = Model.load(MODEL)
    retrained, result = retrain(model, [Recent(record_pump(3000, seed=4))], minutes=0)
    plant = Plant(data / "state", assets=ASSETS, retraining={"always_ask": True})
    store = plant.store
    retrained.save(store.shelf.path(retrained.id))
    store.note(under_way=Request(by="by: ann"))
    store.conclude(Outcome(found=result, model=retrained.id), (), plant.now)
    plant.run(1)
    plant.order("approve", retrained.id, by="ann")
    while plant.services["fusion"].depot.ledger.line == () or not plant.services["fusion"].depot.ledger.proven:
        plant.run(50)
    rejected_id = shelve(store, variant(model, shift=0.01), parent=retrained.id)
    plant.run(1)
    plant.order("reject", rejected_id, by="ann", note="not yet")
    plant.order("mark", start="2026-03-01T00:00:00Z", end="2026-03-02T00:00:00Z", by="ann", note="new impeller")
    plant.services["fusion"].depot.finish()
    store.note(asked=Request(by="by: bob", accept=("pressure",)))
    write_ledger(store.shelf.folder, Outcome(found=result, model=retrained.id), OUTCOME)
    # The tests copy `model/` into the store, and need neither the rejected model's files nor a second archive.
    for model_id in (model.id, rejected_id):
        for directory in (data / "state").glob(f"*/{model.id}/**/{model_id}"):
            shutil.rmtree(directory)
    (store.shelf.path(retrained.id) / "archive.parquet").unlink()


WRITERS = (
    write_models,
    write_live_state,
    write_recordings,
    write_model_store,
    write_vibration_model,
    write_filtered_model,
)

if __name__ == "__main__":
    for write in WRITERS:
        write(Path(sys.argv[1]).absolute())
