"""Aggregation of ticks into cycles, live and in replay."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadfuse.config.prognosis import PrognosisConfig
from steadfuse.enums import Fault
from steadfuse.errors import SteadfuseError
from steadfuse.recording import Signal
from steadfuse.simulation import pump
from steadfuse.timestamps import SECOND_US
from steadfuse_edge import replay
from steadfuse_edge.prognosis.cycle_aggregation import CycleAggregator
from steadfuse_edge.prognosis.cycle_replay import CycleReplay

START_US = 1_767_225_600 * SECOND_US
RUNNING_CONDITION = {"sensor": "current", "above": 5}


def make_aggregator(model, **config):
    return CycleAggregator(PrognosisConfig.model_validate(config), model.description)


def aggregate_ticks(aggregator, current, split_indexes=(), **pressure):
    """Return each cycle's last tick and mean pressure, where the pressure defaults to the tick's index."""
    ticks = np.arange(len(current))
    columns = dict.fromkeys(aggregator.columns, 0.0 * ticks)
    columns |= {name: np.where(np.isnan(current), np.nan, ticks) for name in columns if name.endswith(".reading")}
    columns |= {"current.value": np.array(current, float), "pressure.value": 1.0 * ticks}
    columns |= {f"pressure.{part}": np.array(column, float) for part, column in pressure.items()}
    partial_cycle = aggregator.create_state()
    cycles = []
    for chunk in filter(len, np.split(ticks, sorted(split_indexes))):
        chunk_columns = {name: column[chunk] for name, column in columns.items()}
        cycles += aggregator.step(partial_cycle, START_US + chunk * pump.PUMP_PERIOD_US, chunk_columns, np.nan)
    channel = aggregator.channels.index("pressure")
    return [((end_us - START_US) // pump.PUMP_PERIOD_US, means[channel]) for end_us, means in cycles]


def test_fixed_duration_cycle_counts_only_running_time(pump_model):
    current = [9, 9, 0, 0, np.nan, 9, 9, 9, 9, 9]
    assert aggregate_ticks(make_aggregator(pump_model, cycle=0.3, running=RUNNING_CONDITION), current) == [
        (5, 2),
        (8, 7),
    ]
    assert aggregate_ticks(make_aggregator(pump_model, cycle=0.3), current) == [(2, 1), (6, 14 / 3), (9, 8)]


def test_run_ignores_short_stop_and_ends_at_long_stop_or_dropout(pump_model):
    aggregator = make_aggregator(pump_model, cycle="run", running=RUNNING_CONDITION, shortest=0.3)
    current = [0, 9, 9, 0, 0, 9, 0, 0, 0, 9, 9, 0, 0, 0, 9, 9, 9, np.nan, np.nan, np.nan, 9, 9, 9, 0]
    assert aggregate_ticks(aggregator, current) == [(5, 8 / 3), (16, 15)]


@pytest.mark.parametrize("config", [{"cycle": 0.4}, {"cycle": "run", "shortest": 0.2}])
@given(st.lists(st.sampled_from([0, 9, 9]), min_size=1, max_size=40), st.sets(st.integers(0, 40)))
def test_aggregator_is_independent_of_chunking(pump_model, config, current, split_indexes):
    aggregator = make_aggregator(pump_model, running=RUNNING_CONDITION, **config)
    assert aggregate_ticks(aggregator, current, split_indexes) == aggregate_ticks(aggregator, current)


@pytest.mark.parametrize(
    ("fault", "value", "expected_mean"),
    [(Fault.STUCK, 1, 1), (Fault.IMPULSE, 1, 1), (Fault.BIAS, 1, 7), (Fault.GAIN, 1, 7), (Fault.NOISE, None, np.nan)],
)
def test_aggregator_uses_reconstructed_value_except_for_bias_and_gain(pump_model, fault, value, expected_mean):
    pressure = {"reading": [7, 7], "value": [value] * 2, "fault_code": [fault.code] * 2}
    np.testing.assert_equal(
        aggregate_ticks(make_aggregator(pump_model, cycle=0.2), [9, 9], **pressure), [(1, expected_mean)]
    )


def replay_cycles(model, aggregator, *recordings):
    cycle_replay = CycleReplay(model, aggregator)
    for recording in recordings:
        cycle_replay.add_recording(recording)
    return np.array([cycle.means for cycle in cycle_replay.finish_cycles()])


def test_replay_keeps_wear_that_fusion_flags_as_sensor_fault(pump_model):
    healthy = pump.simulate_recording(60, START_US, np.random.default_rng(0))
    time, value, unit = healthy["pressure"]
    worn = healthy | {"pressure": Signal(time, value - np.linspace(0, 0.6, len(time)), unit)}
    assert replay(pump_model, worn)["pressure.fault_code"][-100:].all()
    aggregator = make_aggregator(pump_model, cycle=10)
    differences = replay_cycles(pump_model, aggregator, healthy) - replay_cycles(pump_model, aggregator, worn)
    assert differences[:, aggregator.channels.index("pressure")] == pytest.approx(np.arange(0.05, 0.6, 0.1), abs=0.01)


@pytest.fixture(scope="module")
def recording():
    return pump.simulate_recording(12, START_US, np.random.default_rng(0), "friction")


@pytest.fixture
def aggregator(pump_model):
    return make_aggregator(pump_model, cycle=2, output="drive")


def slice_recording(recording, after_us, until_us):
    return {name: signal.slice_time(START_US + after_us, START_US + until_us) for name, signal in recording.items()}


def test_replay_averages_output_as_last_channel(pump_model, aggregator, recording):
    cycles = replay_cycles(pump_model, aggregator, recording)
    assert cycles.shape == (6, 5)
    assert cycles[1, -1] == pytest.approx(recording["drive"].value[20:40].mean())


def test_replay_merges_overlapping_recordings(pump_model, aggregator, recording):
    first = slice_recording(recording, -1, 5_030_000)
    second = slice_recording(recording, 4 * SECOND_US, 12 * SECOND_US)
    expected = replay_cycles(pump_model, aggregator, recording)
    assert replay_cycles(pump_model, aggregator, first, second) == pytest.approx(expected)


def test_replay_skips_long_standstill(pump_model, aggregator, recording):
    year_us = 365 * 86400 * SECOND_US
    repeated = {
        name: signal.concatenate(signal._replace(time=signal.time + year_us)) for name, signal in recording.items()
    }
    cycles = replay_cycles(pump_model, aggregator, recording)
    assert replay_cycles(pump_model, aggregator, repeated) == pytest.approx(np.vstack([cycles, cycles]))


def test_replay_rejects_recordings_out_of_order(pump_model, aggregator, recording):
    first = slice_recording(recording, -1, 4 * SECOND_US)
    second = slice_recording(recording, 4 * SECOND_US, 12 * SECOND_US)
    with pytest.raises(SteadfuseError, match="in the order of time"):
        replay_cycles(pump_model, aggregator, second, first)
