import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadfuse.enums import Fault
from steadfuse.errors import SteadfuseError
from steadfuse.recording import Signal
from steadfuse.simulation import fault_scenarios, pump
from steadfuse.simulation.fault_injection import BiasFault, DropoutFault, FaultInjection, inject_faults
from steadfuse.timestamps import SECOND_US
from steadfuse_edge import Stream, replay
from tests.support.service_harness import START_US

HEALTHY = pump.simulate_recording(60, START_US, np.random.default_rng(3))
TRUTH = HEALTHY.pop("load").value
FAULT_RANGE_US = (START_US + 15 * SECOND_US, START_US + 40 * SECOND_US)
FAULT_ROWS = slice(330, 400)
RECOVERED_ROWS = slice(540, None)
SETTLED_TIME = np.datetime64(START_US + 3 * SECOND_US, "us")  # the temperature's first sample comes after a second


def inject_into_healthy(*injections):
    return {name: inject_faults(name, signal, injections) for name, signal in HEALTHY.items()}


def build_scenario(name, *sensors):
    return inject_into_healthy(
        *fault_scenarios.plan_injections(
            name, sensors, FAULT_RANGE_US, pump.HEALTHY_MOMENTS, pump.PUMP_PERIOD_US, np.random.default_rng(0)
        )
    )


def get_flagged_sensors(result, rows=slice(None)):
    is_settled = result["time"][rows] > SETTLED_TIME
    return {name for name in HEALTHY if result[f"{name}.fault_code"][rows][is_settled].any()}


@pytest.fixture(scope="module")
def healthy_result(pump_model):
    return replay(pump_model, HEALTHY)


def compute_rms(error):
    return np.sqrt(np.mean(error**2))


def test_replay_of_healthy_pump_is_nominal_with_unchanged_readings(healthy_result):
    result = healthy_result
    assert not get_flagged_sensors(result)
    assert set(result["mode"][40:]) == {"nominal"}
    assert result["anomaly"].max() < 1
    assert (result["pressure.value"] == result["pressure.reading"]).all()
    assert compute_rms((result["estimate"] - TRUTH)[40:]) < 0.05
    np.testing.assert_allclose(sum(result[f"{name}.weight"] for name in HEALTHY), 1, atol=1e-5)


@pytest.mark.parametrize("sensor", HEALTHY)
@pytest.mark.parametrize("kind", ["bias", "gain", "stuck", "impulse", "noise", "dropout"])
def test_replay_isolates_and_clears_each_fault(pump_model, healthy_result, kind, sensor):
    result = replay(pump_model, build_scenario(kind, sensor))
    assert get_flagged_sensors(result) == {sensor}
    # At one sample a second, noise looks like impulses, and a gain like a bias until the level has changed.
    confusable_kinds = [{"noise", "impulse"}, {"bias", "gain"}] if sensor == "temperature" else []
    expected_kinds = next((pair for pair in confusable_kinds if kind in pair), {kind})
    faults = result[f"{sensor}.fault"][FAULT_ROWS]
    assert np.isin(faults[faults != "ok"], list(expected_kinds)).mean() > 0.6
    assert np.median(result[f"{sensor}.weight"][FAULT_ROWS][faults != "ok"]) < 1e-6
    assert "degraded" in result["mode"][FAULT_ROWS]
    healthy_values = healthy_result[f"{sensor}.value"]
    errors = (result[f"{sensor}.value"] - healthy_values)[FAULT_ROWS][faults != "ok"]
    assert compute_rms(errors) < 0.3 * healthy_values[40:].std()
    assert compute_rms((result["estimate"] - TRUTH)[FAULT_ROWS]) < 0.08
    assert not get_flagged_sensors(result, RECOVERED_ROWS)


def test_replay_flags_two_simultaneous_faults(pump_model):
    result = replay(pump_model, build_scenario("simultaneous", "pressure", "current"))
    assert get_flagged_sensors(result, FAULT_ROWS) == {"pressure", "current"}


def test_replay_keeps_flag_of_fault_present_from_start(pump_model):
    result = replay(
        pump_model, inject_into_healthy(FaultInjection("current", Fault.BIAS, 0, START_US * 2, BiasFault(2.0)))
    )
    assert get_flagged_sensors(result) == {"current"}
    assert result["current.fault_code"][100:].all()


@pytest.mark.parametrize("silent_names", [["current"], list(HEALTHY)])
def test_dropout_does_not_clear_bias_flag(pump_model, silent_names):
    bias = FaultInjection("current", Fault.BIAS, 0, START_US * 2, BiasFault(2.0))
    dropouts = (
        FaultInjection(name, Fault.DROPOUT, FAULT_RANGE_US[0], FAULT_RANGE_US[0] + 5 * SECOND_US, DropoutFault())
        for name in silent_names
    )
    faults = replay(pump_model, inject_into_healthy(bias, *dropouts))["current.fault"]
    assert faults[190] == "dropout"
    assert set(faults[202:]) <= {"bias", "gain"}


def test_total_dropout_gives_safe_mode_and_no_estimate(pump_model):
    result = replay(
        pump_model,
        inject_into_healthy(
            *(FaultInjection(name, Fault.DROPOUT, *FAULT_RANGE_US, DropoutFault()) for name in HEALTHY)
        ),
    )
    assert np.isnan(result["estimate"][FAULT_ROWS]).all()
    assert set(result["mode"][FAULT_ROWS]) == {"safe"}
    assert set(result["mode"][RECOVERED_ROWS]) == {"nominal"}


def test_process_surge_raises_anomaly_without_flags(pump_model):
    machine = pump.Pump(START_US, np.random.default_rng(4))
    periods = [machine.step(machine.sample_demand() + 7 * (tick > 150)) for tick in range(450)]
    surge = {
        name: Signal(*(np.concatenate([period[name][field] for period in periods]) for field in (0, 1)))
        for name in HEALTHY
    }
    result = replay(pump_model, surge)
    assert (result["anomaly"][200:] >= 1).mean() > 0.95
    assert not get_flagged_sensors(result)


@settings(max_examples=10)
@given(st.lists(st.integers(0, 60 * SECOND_US), max_size=12).map(sorted), st.sampled_from(["sequential", "dropout"]))
def test_stream_results_are_independent_of_chunking(pump_model, cuts_us, name):
    recording = build_scenario(name, "current", "pressure")
    stream = Stream(pump_model)
    chunks = []
    for start_us, end_us in zip([-1, *cuts_us], [*cuts_us, 60 * SECOND_US], strict=True):
        samples = {
            name: signal.slice_time(START_US + start_us, START_US + end_us) for name, signal in recording.items()
        }
        chunks.append(stream.step(samples, START_US + end_us))
    for column, expected in replay(pump_model, recording).items():
        streamed = np.concatenate([chunk[column] for chunk in chunks if chunk])
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(streamed, expected, atol=2e-3, err_msg=column)
        else:
            np.testing.assert_array_equal(streamed, expected, err_msg=column)


@settings(max_examples=15)
@given(st.lists(st.floats(allow_subnormal=False), min_size=1, max_size=8), st.sampled_from(list(HEALTHY)))
def test_replay_recovers_from_arbitrary_readings(pump_model, readings, sensor):
    times_us, values, _ = HEALTHY[sensor]
    values = values.copy()
    start = len(values) // 4
    values[start : start + len(readings)] = readings
    result = replay(pump_model, HEALTHY | {sensor: Signal(times_us, values)})
    assert not get_flagged_sensors(result, RECOVERED_ROWS)
    assert compute_rms((result["estimate"] - TRUTH)[RECOVERED_ROWS]) < 0.05


@pytest.mark.parametrize(
    ("samples", "expected_error"),
    [
        ({"flow": Signal([1], [1.0])}, "no sensor 'flow'"),
        ({"current": Signal([2, 1], [1.0, 1.0])}, "strictly increasing"),
        ({"current": Signal([1, 2], [1.0])}, "one time for each value"),
        ({"current": Signal([1, START_US], [1.0, 1.0])}, "the limit is"),
    ],
)
def test_stream_rejects_invalid_samples(pump_model, samples, expected_error):
    with pytest.raises(SteadfuseError, match=expected_error):
        Stream(pump_model).step(samples, START_US)
