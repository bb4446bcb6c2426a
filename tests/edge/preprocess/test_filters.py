import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal as dsp

from steadfuse.config.loader import load_config
from steadfuse.config.sensors import PRESET_FILTER_CHAINS, ButterworthConfig
from steadfuse.errors import SteadfuseError
from steadfuse.recording import Signal
from steadfuse_cloud.fitting.filter_design import design_filters
from steadfuse_edge.preprocess.filters import apply_filters

INTERVAL_US = 1000
NOISE = Signal(np.arange(2000) * INTERVAL_US, 3 + np.random.default_rng(0).standard_normal(2000))


def apply_preset(chain, signal, cuts=()):
    steps = design_filters("x", PRESET_FILTER_CHAINS[chain], NOISE, INTERVAL_US)
    history = np.full(sum(step.history_length for step in steps), np.nan)
    chunks = zip(np.split(signal.time, cuts), np.split(signal.value, cuts), strict=True)
    return np.concatenate([apply_filters(steps, Signal(*chunk), history).value for chunk in chunks])


@pytest.mark.parametrize("chain", PRESET_FILTER_CHAINS)
@given(
    cuts=st.lists(st.integers(0, 400), max_size=6).map(sorted), lost_indexes=st.sets(st.integers(1, 399), max_size=30)
)
def test_filter_output_is_independent_of_chunking(chain, cuts, lost_indexes):
    signal = Signal(*(np.delete(array[:400], sorted(lost_indexes)) for array in NOISE[:2]))
    np.testing.assert_allclose(apply_preset(chain, signal, cuts), apply_preset(chain, signal), atol=1e-9)


def test_vibration_preset_is_rolling_std_above_10_hz():
    highpassed = dsp.lfilter(*dsp.butter(2, 10, "highpass", fs=1000), NOISE.value - NOISE.value[0])
    assert apply_preset("vibration", NOISE)[-1] == pytest.approx(highpassed[-100:].std(), rel=1e-4)


def test_temperature_preset_is_standardised_median():
    spiked = Signal(NOISE.time[:9], np.array([3, 3, 3, 3, 900, 3, 3, 3, 3.0]))
    assert np.ptp(apply_preset("temperature", spiked)) == 0
    scores = apply_preset("temperature", NOISE)
    assert (scores.mean(), scores.std()) == pytest.approx((0, 1), abs=1e-9)


def test_pressure_preset_fills_gap_in_ramp():
    ramp = Signal(NOISE.time[:100], np.arange(100.0))
    gapped = Signal(*(np.delete(array, range(40, 47)) for array in ramp[:2]))
    np.testing.assert_allclose(apply_preset("pressure", gapped), apply_preset("pressure", ramp), atol=1e-6)


def test_current_preset_weights_newest_sample_by_0_3():
    step = Signal(NOISE.time[:4], np.array([0, 1, 1, 1.0]))
    np.testing.assert_allclose(apply_preset("current", step), [0, 0.3, 0.51, 0.657], atol=1e-6)


def test_design_rejects_cutoff_at_nyquist_frequency():
    with pytest.raises(SteadfuseError, match="must lie below 500 Hz"):
        design_filters("x", [ButterworthConfig(step="lowpass", hz=500)], NOISE, INTERVAL_US)


@pytest.mark.parametrize("chain", PRESET_FILTER_CHAINS)
def test_config_resolves_preset_name(chain, tmp_path):
    (tmp_path / "plant.toml").write_text(f'[sensors.x]\nfilters = "{chain}"\n')
    assert load_config(tmp_path / "plant.toml").sensors["x"].filters == PRESET_FILTER_CHAINS[chain]
