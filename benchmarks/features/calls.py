"""Benchmarks of the Python API. Imports and inputs are not timed, but count towards the peak memory."""

from pathlib import Path

from benchmarks.features.cases import DEMO_MODEL_DIRECTORY, TRAINING_MINUTES, TRIAL_COUNT
from benchmarks.features.resource_usage import ResourceCost, measure_call
from steadfuse.files import read_recording, write_recording
from steadfuse.recording import get_time_range
from steadfuse_edge import Model, Stream, replay

STEPPED_FRACTION = 0.1  # of the recording


def measure_read(size: float) -> ResourceCost:
    return measure_call(lambda: read_recording("export.csv"))


def measure_write(size: float) -> ResourceCost:
    recording = read_recording("long.parquet")
    return measure_call(lambda: write_recording(recording, "written.csv"))


def measure_replay(size: float) -> ResourceCost:
    model = Model.load(DEMO_MODEL_DIRECTORY)
    recording = read_recording("faulty.parquet")
    return measure_call(lambda: replay(model, recording))


def measure_step(size: float) -> ResourceCost:
    stream = Stream(Model.load(DEMO_MODEL_DIRECTORY))
    recording = read_recording("faulty.parquet")
    start_us, end_us = get_time_range(recording)
    period_us = stream.description.period_us
    times_us = range(start_us, start_us + round(STEPPED_FRACTION * (end_us - start_us)), period_us)
    ticks = [
        ({name: signal.slice_time(time_us, time_us + period_us) for name, signal in recording.items()}, time_us)
        for time_us in times_us
    ]
    return measure_call(
        lambda: all(stream.step(samples, time_us + period_us) is not None for samples, time_us in ticks)
    )


def measure_train(size: float) -> ResourceCost:
    from steadfuse_cloud.train import train

    recording = read_recording("long.parquet")
    return measure_call(lambda: train(recording, minutes=TRAINING_MINUTES))


def measure_evaluate(size: float) -> ResourceCost:
    from steadfuse_cloud.evaluation.evaluate import evaluate

    model = Model.load(DEMO_MODEL_DIRECTORY)
    recording = read_recording("healthy.parquet")
    return measure_call(lambda: evaluate(model, recording, trials=TRIAL_COUNT))


def measure_explain(size: float) -> ResourceCost:
    from steadfuse_cloud.explanation import explain_faults

    model = Model.load(DEMO_MODEL_DIRECTORY)
    recording = read_recording("faulty.parquet")
    return measure_call(lambda: explain_faults(model, recording, trial_count=TRIAL_COUNT))


def measure_retrain(size: float) -> ResourceCost:
    from steadfuse_cloud.retrain import Recent, retrain

    model = Model.load(DEMO_MODEL_DIRECTORY)
    recording = read_recording("healthy.parquet")
    return measure_call(lambda: retrain(model, [Recent(recording)], minutes=TRAINING_MINUTES))


def measure_life(size: float) -> ResourceCost:
    from steadfuse.files.fleets import read_fleet
    from steadfuse_edge.prognosis.fleet_prediction import predict_fleet
    from steadfuse_edge.prognosis.model import PrognosisModel

    model = PrognosisModel.load(Path("life-train"))
    fleet = read_fleet("fleet.csv")
    return measure_call(lambda: predict_fleet(model, fleet))
