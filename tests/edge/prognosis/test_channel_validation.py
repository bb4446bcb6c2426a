"""Channel validation distinguishes sensor faults from wear, on a synthetic fleet."""

import numpy as np
import pytest

from steadfuse_cloud.prognosis.degradation_filter import fit_degradation_model
from steadfuse_edge.prognosis.channel_validation import validate_channels

# Two failure modes. Only channel 7 shows the second.
FAILURE_MODES = np.array([[1, 0.8, -1, 0.6, -0.7, 1.2, 0.9, 0], [0, 0, 0, 0, 0, 0, 0, 2.0]])
NOISE_SIGMA = 0.3


def simulate_life(seed, mode=0):
    rng = np.random.default_rng(seed)
    wear = 3 * np.linspace(0, 1, rng.integers(150, 220)) ** 3
    return wear[:, None] * FAILURE_MODES[mode] + NOISE_SIGMA * rng.standard_normal((len(wear), FAILURE_MODES.shape[1]))


@pytest.fixture(scope="module")
def degradation_model():
    fleet = [simulate_life(seed, seed % 2) for seed in range(100, 130)]
    return fit_degradation_model([(unit, unit) for unit in fleet])


def run_validation(degradation_model, levels):
    """Return the final validated levels, and which channels were reconstructed at each row."""
    stages = list(validate_channels(degradation_model, levels, levels))
    return stages[-1].levels, np.concatenate([stage.is_reconstructed for stage in stages])


@pytest.mark.parametrize("mode", [0, 1])
def test_validator_does_not_flag_wear(degradation_model, mode):
    flags = [run_validation(degradation_model, simulate_life(seed, mode))[1] for seed in range(8)]
    assert np.concatenate(flags).any(axis=1).mean() < 0.01
    assert not any(is_reconstructed[-1].any() for is_reconstructed in flags)


@pytest.mark.parametrize("final_offset", [-1.0, 3.0])
def test_validator_isolates_drift_and_reconstructs_from_onset(degradation_model, final_offset):
    healthy_levels = simulate_life(1)
    levels = healthy_levels.copy()
    levels[-80:, 2] += np.linspace(0, final_offset, 80)
    validated_levels, is_reconstructed = run_validation(degradation_model, levels)
    assert np.flatnonzero(is_reconstructed[-1]).tolist() == [2]
    assert np.array_equal(np.delete(validated_levels, 2, axis=1), np.delete(healthy_levels, 2, axis=1))
    errors = (validated_levels - healthy_levels)[-80:, 2].reshape(4, 20).mean(axis=1)
    assert np.abs(errors).max() < 0.2
    assert (validated_levels != levels)[:, 2].argmax() < is_reconstructed[:, 2].argmax()


def test_validator_reconstructs_wear_of_stuck_and_missing_channels(degradation_model):
    healthy_levels = simulate_life(2)
    levels = healthy_levels.copy()
    levels[60:, 0] = levels[60, 0]
    levels[90:, 5] = np.nan
    validated_levels, is_reconstructed = run_validation(degradation_model, levels)
    assert np.flatnonzero(is_reconstructed[-1]).tolist() == [0, 5]
    assert validated_levels[-20:].mean(axis=0) == pytest.approx(healthy_levels[-20:].mean(axis=0), abs=0.25)


def test_validator_clears_flag_after_fault_ends(degradation_model):
    levels = simulate_life(3)
    levels[50:70, 1] += 4
    validated_levels, is_reconstructed = run_validation(degradation_model, levels)
    assert is_reconstructed[50:70, 1].all()
    assert not is_reconstructed[75:].any()
    assert np.abs(validated_levels[50:70, 1]).max() < 1


def test_validator_keeps_change_in_many_channels(degradation_model):
    levels = simulate_life(4)[:100]
    levels[60:] += [3, -3, 3, 3, 3, -3, 3, 0]
    validated_levels, _ = run_validation(degradation_model, levels)
    assert np.array_equal(validated_levels[60:], levels[60:])


def test_validator_flags_nothing_with_two_channels():
    fleet = [simulate_life(seed)[:, :2] for seed in range(20)]
    levels = simulate_life(50)[:, :2]
    levels[80:, 0] += 3
    assert not run_validation(fit_degradation_model([(unit, unit) for unit in fleet]), levels)[1].any()


def test_validator_is_causal(degradation_model):
    levels = simulate_life(5)
    levels[40:, 3] += np.linspace(0, 2, len(levels) - 40)
    levels[100:, 6] = levels[100, 6]
    stages = list(validate_channels(degradation_model, levels, levels))
    assert len(stages) >= 3
    for stage in stages:
        for end in (stage.first_row + 1, len(stage.levels)):
            assert np.array_equal(run_validation(degradation_model, levels[:end])[0], stage.levels[:end])


def test_validator_keeps_unseen_failure_mode(degradation_model):
    levels = simulate_life(6)
    levels += np.linspace(0, 1, len(levels))[:, None] ** 2 * [6, -4, 3, -2, 2, 0, 0, 0]
    validated_levels, is_reconstructed = run_validation(degradation_model, levels)
    assert is_reconstructed.any()
    assert np.array_equal(validated_levels[-60:], levels[-60:])


def test_validator_isolates_drifting_channel_of_correlated_pair():
    def simulate_life_with_pair(seed):
        levels = simulate_life(seed)
        rng = np.random.default_rng(seed)
        pair_wear = rng.normal(0, 2) * np.linspace(0, 1, len(levels))[:, None] ** 3
        return np.hstack([levels, pair_wear + NOISE_SIGMA * rng.standard_normal((len(levels), 2))])

    degradation_model = fit_degradation_model([(unit, unit) for unit in map(simulate_life_with_pair, range(100, 130))])
    for seed in range(6):
        levels = simulate_life_with_pair(seed)[:100]
        drifting_channel = 8 + seed % 2
        levels[40:, drifting_channel] += np.linspace(0, 3, 60)
        assert np.flatnonzero(run_validation(degradation_model, levels)[1][-1]).tolist() == [drifting_channel]
