"""Which sensor is flagged when more than one could explain the residuals, and how flags clear."""

import numpy as np
import pytest

from steadfuse.enums import FLAG_REASONS, Fault, FlagReason
from steadfuse.simulation import pump
from steadfuse.simulation.fault_injection import BiasFault, DropoutFault, FaultInjection, StuckFault
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.evaluation.trial_generator import FaultTrial, TrialGenerator
from steadfuse_edge.fusion.diagnosis import pack_diagnosis, unpack_diagnosis
from steadfuse_edge.fusion.fault_category import FaultCategory
from steadfuse_edge.fusion.fault_latch import FaultLatch
from steadfuse_edge.fusion.fault_score import FaultScore
from steadfuse_edge.fusion.parameters import DEFAULT_PARAMETERS
from tests.support.service_harness import START_US

FIRST_TICK = START_US // pump.PUMP_PERIOD_US + 1
SENSOR_NAMES = list(pump.PUMP_SENSORS)
PRESSURE = SENSOR_NAMES.index("pressure")
CURRENT = SENSOR_NAMES.index("current")


@pytest.fixture(scope="module")
def generator(pump_model):
    assert pump_model.description.sensor_names == SENSOR_NAMES
    rng = np.random.default_rng(5)
    return TrialGenerator(
        pump_model, pump.simulate_recording(200, START_US, rng), range(FIRST_TICK, FIRST_TICK + 2000), rng
    )


def create_drift(generator, name, first_tick, sigmas_per_s, range_s=(8, 1000)):
    start_us, end_us = (first_tick * pump.PUMP_PERIOD_US + offset_s * SECOND_US for offset_s in range_s)
    return FaultInjection(
        name, Fault.BIAS, start_us, end_us, BiasFault(slope_per_s=sigmas_per_s * generator.recording[name].value.std())
    )


def test_drift_is_isolated_during_vibration_dropout(generator):
    trials = []
    for trial_index, first_tick in enumerate(range(FIRST_TICK, FIRST_TICK + 1600, 50)):
        dropout = FaultInjection(
            "vibration", Fault.DROPOUT, (first_tick + 40) * pump.PUMP_PERIOD_US, 2 * START_US, DropoutFault()
        )
        name = ("pressure", "current")[trial_index % 2]
        rate = (0.05, -0.05)[trial_index // 2 % 2]
        trials.append(FaultTrial("", first_tick, [dropout, create_drift(generator, name, first_tick, rate)]))
    is_flagged = generator.diagnose_frames(generator.build_frames(trials, 330)).fault[-1] > 0
    assert is_flagged[:, [PRESSURE, CURRENT]].tolist() == [[True, False], [False, True]] * 16


def test_simultaneous_drifts_are_process_anomaly_without_flags(generator):
    drifts = [
        create_drift(generator, "pressure", FIRST_TICK, 0.03),
        create_drift(generator, "temperature", FIRST_TICK, -0.03),
    ]
    diagnosis = generator.diagnose_frames(generator.build_frames([FaultTrial("", FIRST_TICK, drifts)], 500))
    assert not diagnosis.fault[-50:].any()
    assert (diagnosis.anomaly_score[-50:].max(axis=-1) >= 1).all()
    assert diagnosis.is_ambiguous[-50:, 0, [SENSOR_NAMES.index("temperature"), PRESSURE]].all()


def test_sequential_drifts_are_both_flagged(generator):
    drifts = [
        create_drift(generator, "pressure", FIRST_TICK, 0.03),
        create_drift(generator, "temperature", FIRST_TICK, -0.03, (50, 1000)),
    ]
    diagnosis = generator.diagnose_frames(generator.build_frames([FaultTrial("", FIRST_TICK, drifts)], 900))
    assert [SENSOR_NAMES[index] for index in np.flatnonzero(diagnosis.fault[-1, 0])] == ["temperature", "pressure"]


def make_healthy_score(tick_count):
    return FaultScore.from_logits(np.tile(np.float32([9, 0, 0, 0, 0, 0]), (tick_count, 1, 1, 1)))


@pytest.mark.parametrize(
    ("kind", "age_ticks", "expected_ticks"),
    [(Fault.GAIN, 200, 20), (Fault.GAIN, 2550, 300), (Fault.BIAS, 10**6, 1000), (Fault.STUCK, 10**6, 20)],
)
def test_clear_delay_grows_with_age_of_bias_or_gain_flag(kind, age_ticks, expected_ticks):
    latch = FaultLatch([0], DEFAULT_PARAMETERS)
    state = latch.create_state(1)._replace(fault=np.array([[kind.code]]), flag_age_ticks=np.array([[age_ticks]]))
    is_triggered = np.zeros((1100, 1, 1), bool)
    previous = FaultCategory.from_codes(state.fault)
    fault, _ = latch.step(state, previous, make_healthy_score(1100), is_triggered, np.zeros(is_triggered.shape, int))
    assert (fault == 0).argmax() + 1 == expected_ticks


@pytest.mark.parametrize(("age_ticks", "healthy_ticks"), [(200, 20), (2550, 300)])
def test_frequent_dropouts_do_not_change_clear_delay(age_ticks, healthy_ticks):
    latch = FaultLatch([0], DEFAULT_PARAMETERS)
    gain = np.array([[Fault.GAIN.code]])
    state = latch.create_state(1)._replace(fault=gain, latched_fault=gain, flag_age_ticks=np.array([[age_ticks]]))
    is_triggered = np.zeros((1, 1, 1), bool)
    faults = []
    for is_missing in np.tile([False] * 11 + [True] * 3, 40):
        missing_code = np.full(is_triggered.shape, is_missing * Fault.DROPOUT.code)
        previous = FaultCategory.from_codes(state.fault)
        fault, state = latch.step(state, previous, make_healthy_score(1), is_triggered, missing_code)
        faults.append(fault.item())
    assert faults.count(Fault.GAIN.code) == pytest.approx(1.1 * healthy_ticks, abs=3)


@pytest.mark.parametrize(
    ("distortion", "expected_reasons"),
    [
        (BiasFault(2.0), {FlagReason.NETWORK, FlagReason.HYSTERESIS}),
        (DropoutFault(), {FlagReason.TIMEOUT}),
        (StuckFault(np.inf), {FlagReason.INVALID_SAMPLE}),
    ],
)
def test_every_flag_has_reason_after_packing(generator, distortion, expected_reasons):
    fault = FaultInjection("current", Fault.BIAS, START_US + 8 * SECOND_US, START_US + 14 * SECOND_US, distortion)
    diagnosis = generator.diagnose_frames(generator.build_frames([FaultTrial("", FIRST_TICK, [fault])], 250))
    reason = unpack_diagnosis(pack_diagnosis(diagnosis), len(SENSOR_NAMES)).reason
    assert ((reason > 0) == (diagnosis.fault > 0)).all()
    assert {FLAG_REASONS[code] for code in reason[:, 0, CURRENT] if code} == expected_reasons
