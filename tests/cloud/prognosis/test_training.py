"""The parts of prognosis training, without the export."""

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_limits

from steadfuse.errors import SteadfuseError
from steadfuse_cloud.prognosis.batch_generator import AugmentationSettings, compute_remaining_cycles
from steadfuse_cloud.prognosis.domain_alignment import reverse_gradient
from steadfuse_cloud.prognosis.losses import HeadTargets, JointLoss
from steadfuse_cloud.prognosis.network import HedlfNetwork
from steadfuse_cloud.prognosis.operating_conditions import fit_conditions
from steadfuse_cloud.prognosis.shapley_weights import compute_shapley_weights
from steadfuse_cloud.prognosis.train import calibrate_interval, train, train_ensemble
from steadfuse_cloud.prognosis.trainer import PrognosisHyperparameters
from steadfuse_cloud.prognosis.training_data import prepare_life_data
from steadfuse_edge.prognosis.model import PrognosisArchitecture
from steadfuse_edge.prognosis.predictor import to_life_cycles
from steadfuse_edge.prognosis.spectrograms import compute_spectrograms
from tests.support.synthetic_fleets import simulate_bearings, simulate_machines, table_to_fleet

pytestmark = pytest.mark.slow

MACHINES = simulate_machines(16)


@pytest.fixture(scope="module", autouse=True)
def limit_threads():
    """Use one native thread, as `train` does. On a busy machine, k-means is much slower with more."""
    with threadpool_limits(1):
        yield


def prepare_data(target_table=None, table=MACHINES, cap_cycles=50):
    target_fleet = {} if target_table is None else table_to_fleet(target_table)
    rng = np.random.default_rng(0)
    return prepare_life_data(
        table_to_fleet(table), target_fleet, ("load",), cap_cycles, None, 2, AugmentationSettings(), rng
    )


@pytest.fixture(scope="module")
def training_data():
    return prepare_data()


def cross_validate(training_data, minutes=np.inf, **overrides):
    hyperparameters = PrognosisHyperparameters(
        member_count=2, batch_size=32, architecture=PrognosisArchitecture(width=8), **overrides
    )
    return train_ensemble(training_data, hyperparameters, minutes, np.random.default_rng(0), lambda fraction: None)[1]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (simulate_machines(9), {}, "ran to failure, and there are 9. Training needs at least 10"),
        (MACHINES.assign(failed=MACHINES["unit"] < 4), {}, "there are 3"),
        (MACHINES.query("cycle <= 40"), {}, "every history ends at cycle 40"),
        (MACHINES, {"settings": ["speed"]}, "'speed' is not among the columns"),
        (MACHINES.assign(rul=500), {"cap": 20}, "only 0 histories come within the cap"),
        (MACHINES, {"cap": 20, "horizon": 20}, "below the cap"),
        (MACHINES, {"adapt": table_to_fleet(MACHINES.drop(columns="heat"))}, "has no readings of heat"),
        (simulate_bearings({"normal": 8000}), {"window": 512}, "at least two classes"),
        (simulate_bearings({"normal": 8000, "ball": 8000}), {"window": 4096}, "'ball' has 2 windows"),
    ],
)
def test_train_rejects_unusable_data(table, options, message):
    with pytest.raises(SteadfuseError, match=message):
        train(table_to_fleet(table), **options)


@pytest.mark.parametrize(
    ("table", "options"), [(MACHINES, {}), (simulate_bearings({"normal": 8000, "ball": 8000}), {"window": 512})]
)
def test_train_rejects_single_member(table, options):
    with pytest.raises(SteadfuseError, match="member_count is 1 and must be at least 2"):
        train(table_to_fleet(table), hyperparameters=PrognosisHyperparameters(member_count=1), **options)


def test_remaining_cycles_of_censored_unit_are_known_only_beyond_cap():
    history = table_to_fleet(MACHINES.query("unit == 1 and cycle <= 4").assign(failed=0))["1"]
    np.testing.assert_array_equal(compute_remaining_cycles(history, cap_cycles=2), [np.inf, np.inf, np.nan, np.nan])


def test_each_unit_is_in_one_fold(training_data):
    assert len(set(zip(training_data.dataset.units, training_data.folds, strict=True))) == 16
    assert np.bincount(training_data.folds).all()


def test_conditions_remove_continuous_setting():
    rng = np.random.default_rng(0)
    load = rng.uniform(0, 10, (2000, 1))
    wear = np.repeat([[0], [1]], 1000, axis=0)
    readings = load**2 + wear + rng.normal(0, 0.1, load.shape)
    conditions = fit_conditions(load, readings, wear[:, 0] == 0)
    assert np.corrcoef(conditions.compute_levels(load, readings)[:, 0], wear[:, 0])[0, 1] > 0.95
    assert np.isnan(conditions.compute_levels(np.array([[15.0]]), np.array([[225.0]])))


def test_conditions_allow_missing_setting_only_without_effect():
    rng = np.random.default_rng(0)
    settings = rng.normal(size=(5000, 2))
    conditions = fit_conditions(settings, settings[:, :1] + rng.normal(size=(5000, 1)), np.ones(5000, bool))
    levels = conditions.compute_levels(np.array([[np.nan, 0], [0, np.nan]]), np.zeros((2, 1)))
    assert np.isnan(levels[:, 0]).tolist() == [True, False]


def test_new_value_of_constant_setting_is_unknown_condition():
    readings = np.random.default_rng(0).normal(size=(100, 1))
    conditions = fit_conditions(np.full((100, 1), 0.1), readings, np.ones(100, bool))
    assert np.isnan(conditions.compute_levels(np.array([[0.1], [0.12]]), readings[:2])[:, 0]).tolist() == [False, True]


def test_asymmetric_loss_reduces_overestimates(training_data):
    def measure_overestimate_fraction(weight):
        cross_validation = cross_validate(training_data, step_count=60, overestimate_weight=weight)
        return np.mean(
            (cross_validation.heads.life[:, 0] > cross_validation.targets.life)[cross_validation.targets.life < 1]
        )

    assert measure_overestimate_fraction(8) < measure_overestimate_fraction(1) - 0.1


def test_training_is_deterministic(training_data):
    first = cross_validate(training_data, step_count=3)
    second = cross_validate(training_data, step_count=3)
    assert first.is_complete
    assert (first.heads.life == second.heads.life).all()


def test_training_stops_at_time_limit(training_data):
    assert not cross_validate(training_data, minutes=1e-4, step_count=10**9).is_complete


def test_head_without_labels_gets_no_gradient():
    network = HedlfNetwork(PrognosisArchitecture(), (3, 12, 2), class_count=2)
    joint_loss = JointLoss(1.5, 0.9)
    unknown = torch.full((4,), torch.nan)
    outputs = network(torch.randn(4, 3, 12, 2), torch.zeros(4, 12, 3))
    joint_loss(outputs, HeadTargets(unknown, unknown, torch.tensor([0, 1, 1, torch.nan]))).backward()
    assert network.life.weight.grad is None
    assert network.fault.weight.grad is None
    assert network.classes.weight.grad.abs().sum() > 0
    assert joint_loss.log_sigmas.grad.bool().tolist() == [False, False, True]


def test_reverse_gradient_negates_and_scales_gradient():
    features = torch.tensor([1.0, 2.0], requires_grad=True)
    output = reverse_gradient(features, 0.5)
    output.sum().backward()
    assert (output.tolist(), features.grad.tolist()) == ([1, 2], [-0.5, -0.5])


def test_cap_is_clipped_to_longest_life():
    assert prepare_data(cap_cycles=10_000).window_builder.spec.cap_cycles == MACHINES["cycle"].max() - 1


def test_adaptation_drops_reversed_channel_and_counts_its_wear_as_novel():
    shifted = prepare_data(simulate_machines(16, seed=1, flow_direction=1))
    similar = prepare_data(simulate_machines(16, seed=1))
    assert (shifted.shifted_columns, similar.shifted_columns) == (("flow",), ())
    assert similar.novel_fraction < 0.15
    assert shifted.novel_fraction == pytest.approx(0.55, abs=0.15)  # every other unit leaks


def test_target_fleet_without_wear_counts_as_novel():
    assert prepare_data(simulate_machines(16, seed=1).query("cycle <= 10")).novel_fraction == 1


def test_novel_fleet_widens_interval_around_same_life(training_data):
    cross_validation = cross_validate(training_data, step_count=1)
    life = np.array([[0.5, 0.45, 0.6], [1.4, 0.9, 1.6]])
    interval = calibrate_interval(cross_validation, 100, 0.9, novel_fraction=1).model_copy(update={"margin_cycles": 1})
    np.testing.assert_allclose(np.transpose(to_life_cycles(life, 100, interval)), [[50, 26, 94], [100, 56, 100]])


def test_adaptation_equalises_gain_of_new_operating_condition():
    target_table = simulate_machines(30, seed=1)
    is_high_load = target_table["load"] == 80
    for name, gain in (("heat", 0.5), ("flow", 0.05)):
        target_table.loc[is_high_load, name] = 80 + gain * (target_table[name] - 80)
    target_table = target_table[is_high_load | (target_table["cycle"] % 2 == 0)]
    adapted = prepare_data(target_table, MACHINES.query("load == 20"))
    levels = adapted.window_builder.tables.compute_levels(
        np.array([[20.0], [80]]), np.array([[28.0, 25, 20], [84, 85, 80]])
    )
    assert adapted.shifted_columns == ("flow",)
    assert levels[1, :2] == pytest.approx(levels[0, :2], rel=0.1)


def test_spectrogram_is_independent_of_sample_rate():
    def compute_mean_spectrum(rate_hz):
        samples = simulate_bearings({"ball": rate_hz}, duration_s=4)[["shake"]].to_numpy()
        return compute_spectrograms(samples, 512, 8000, rate_hz)[1].mean(axis=(0, 1, 2))

    np.testing.assert_allclose(compute_mean_spectrum(32_000), compute_mean_spectrum(8000), atol=0.5)
    with pytest.raises(SteadfuseError, match="4000 Hz, and the model needs 8000 Hz"):
        compute_mean_spectrum(4000)


def test_sampled_shapley_values_are_exact_for_pairwise_interactions():
    weights = compute_shapley_weights(15)
    rng = np.random.default_rng(0)
    main_effects = rng.normal(size=15)
    interactions = np.triu(rng.normal(size=(15, 15)), 1)
    main_effects[4] = 0
    interactions[4] = 0
    interactions[:, 4] = 0
    coalition_values = (
        7 + weights.coalitions @ main_effects + ((weights.coalitions @ interactions) * weights.coalitions).sum(axis=1)
    )
    np.testing.assert_allclose(
        weights.coefficients @ coalition_values,
        main_effects + (interactions + interactions.T).sum(axis=1) / 2,
        atol=1e-9,
    )
