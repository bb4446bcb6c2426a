"""The limits by which fault trials pass or fail."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from steadfuse.enums import Fault
from steadfuse.recording import Signal
from steadfuse.simulation.fault_injection import BiasFault, DropoutFault, FaultInjection, StuckFault, inject_faults
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.verification.simulation.plants import PumpRig
from steadfuse_cloud.verification.trials.fault_isolation import (
    compute_error_scales,
    find_isolated_sensors,
    find_significant_sensors,
    instrument_faults,
)
from steadfuse_cloud.verification.trials.fault_trials import get_max_fault_error
from steadfuse_cloud.verification.trials.success_rate import SIGNIFICANCE_LEVEL, SuccessRate
from tests.support.control_loops import make_controller_parameters


@given(st.integers(1, 5000), st.floats(0.5, 1))
def test_required_count_matches_binomial_test(trial_count, min_fraction):
    required_count = SuccessRate(0, trial_count, min_fraction).required_count
    assert 1 <= required_count <= trial_count
    assert required_count == 1 or binom.cdf(required_count - 1, trial_count, min_fraction) <= SIGNIFICANCE_LEVEL
    assert binom.cdf(required_count, trial_count, min_fraction) > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize(
    ("rate", "is_accepted"),
    [
        (SuccessRate(8, 10, 0.9), True),
        (SuccessRate(400, 500, 0.9), False),
        (SuccessRate(0, 1, 0.9), False),
        (SuccessRate(499, 500, 1), False),
        (SuccessRate(0, 500, 0), True),
        (SuccessRate(0, 0, 0.9), True),
    ],
)
def test_success_rate_accepts_only_insignificant_shortfall(rate, is_accepted):
    assert rate.is_accepted == is_accepted


def test_max_fault_error_defaults_to_the_tolerance():
    assert get_max_fault_error(make_controller_parameters()) == pytest.approx(0.05 * 3)
    assert get_max_fault_error(make_controller_parameters(tolerance=0.4)) == 0.4
    assert get_max_fault_error(make_controller_parameters(tolerance=0.4, max_fault_error=0.7)) == 0.7


@pytest.mark.parametrize(
    ("sensor", "distortion", "expected"),
    [
        ("flow", BiasFault(0.6), {"flow"}),
        ("flow", BiasFault(-0.4), set()),
        ("flow", StuckFault(), set()),  # the signal is constant, so this adds no error
        ("flow", DropoutFault(), set()),
        ("ambient", BiasFault(100), set()),
    ],
)
def test_fault_significance_depends_on_scaled_error(sensor, distortion, expected):
    faults = instrument_faults([FaultInjection(sensor, Fault.BIAS, 10, 20, distortion)])
    inject_faults(sensor, Signal(np.arange(100), np.ones(100)), faults)
    assert find_significant_sensors(faults, {"flow": 2.0}, max_error=1.0) == expected


def test_error_scales_omit_sensor_without_weight(pump_model):
    rig = PumpRig(20)
    scales = compute_error_scales(pump_model, rig)
    assert scales.keys() == {"vibration", "pressure", "current"}
    assert scales["pressure"] * rig.healthy_recording["pressure"].value.std() == pytest.approx(
        rig.true_value.value.std()
    )


def test_isolation_requires_flag_on_faulty_sensor_during_fault(pump_model):
    names = pump_model.description.sensor_names
    faults = [FaultInjection(name, Fault.BIAS, SECOND_US, 2 * SECOND_US, BiasFault(1)) for name in names[:2]]
    is_flagged = np.zeros((30, len(names)), bool)
    is_flagged[19, 0] = True
    is_flagged[20:, 1] = True
    is_flagged[:, 2] = True
    assert find_isolated_sensors(faults, is_flagged, pump_model) == {names[0]}
