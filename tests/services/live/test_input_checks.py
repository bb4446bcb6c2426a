"""The warnings about live data that differs from the training data."""

import itertools

import numpy as np
import pytest

from steadfuse.messages.samples import SampleBlock
from steadfuse.timestamps import SECOND_US
from tests.support.service_harness import PumpHarness, ServiceHarness


def get_input_warnings(harness):
    return {(event["sensor"], event["state"]): event["text"] for event in harness.get_events("input")}


def test_data_like_training_gives_no_warning():
    harness = PumpHarness()
    harness.run_pump(35)
    assert get_input_warnings(harness) == {}


@pytest.mark.parametrize(
    ("distortion", "subject", "expected_text"),
    [
        (lambda values: values * 100, "scale", "100 times too large"),
        (lambda values: values * 14.5, "scale", "and lay between"),
        (lambda values: values + np.random.default_rng(0).normal(0, 1, len(values)), "noise", "times as noisy"),
    ],
)
def test_scale_or_noise_mismatch_is_reported_once(distortion, subject, expected_text):
    harness = PumpHarness()
    harness.run_pump(5, pressure=distortion)
    (event,) = harness.get_events("input")
    assert (event["sensor"], event["state"]) == ("pressure", subject)
    assert expected_text in event["text"]


@pytest.mark.parametrize(("bar_per_sample", "is_reported"), [(3e-3, True), (1e-4, False)])
def test_smoothness_is_reported_only_while_plant_moves(bar_per_sample, is_reported):
    harness = PumpHarness()
    samples = itertools.count()
    harness.run_pump(5, pressure=lambda values: 3 + bar_per_sample * np.fromiter(samples, float, len(values)))
    assert ("as smooth" in get_input_warnings(harness).get(("pressure", "noise"), "")) == is_reported


def test_misspelt_and_missing_sensors_are_reported():
    harness = ServiceHarness()
    for _ in range(25):
        harness.publish("steadfuse/pump/in/Presure", "4")
        harness.advance_time(1)
    warnings = get_input_warnings(harness)
    assert "Is it 'pressure'?" in warnings["Presure", "unknown"]
    assert "steadfuse/pump/in/current" in warnings["current", "unheard"]
    assert len(harness.get_events("input")) == 5


@pytest.mark.parametrize(
    ("offset_s", "interval_s", "subject", "expected_text"),
    [
        (0, 0.1, "rate", "comes every 0.1 s, and came every 0.01 s"),
        (-3600, 0.1, "clock", "dated 1 h before they arrive"),
        (3600, 0.1, "clock", "1 h ahead"),
    ],
)
def test_rate_or_clock_mismatch_is_reported(offset_s, interval_s, subject, expected_text):
    harness = ServiceHarness()
    for _ in range(50):
        harness.publish(
            "steadfuse/pump/sensor/pressure",
            SampleBlock(t=harness.now_us + offset_s * SECOND_US, values=[4.0]).encode(),
        )
        harness.advance_time(interval_s)
    assert expected_text in get_input_warnings(harness)["pressure", subject]
