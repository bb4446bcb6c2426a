"""Each rule of the detector has a behaviour that holds by default, and fails with the rule disabled."""

from dataclasses import fields, replace
from types import SimpleNamespace

import numpy as np
import pytest

from steadfuse.enums import LEARNED_FAULTS, Fault, FlagReason
from steadfuse_edge.fusion.decision import Decision, DecisionInput
from steadfuse_edge.fusion.engine import FusionEngine
from steadfuse_edge.fusion.fault_category import FaultCategory
from steadfuse_edge.fusion.features import CONTEXT_COLUMN_COUNT
from steadfuse_edge.fusion.gain_detector import GainDetector, GainTest, Mixture
from steadfuse_edge.fusion.parameters import DEFAULT_PARAMETERS, RULE_ABLATIONS
from steadfuse_edge.fusion.process_anomaly import AnomalyScores
from steadfuse_edge.fusion.regression_bank import TrustSelection
from steadfuse_edge.fusion.signature_checks import Signatures
from steadfuse_edge.preprocess.frames import FLAT_S, FRAME_COLUMN_COUNT, MEAN

SENSOR_COUNT = 4  # of the demo's model, whose bias and gain thresholds are 4
VIBRATION, TEMPERATURE, PRESSURE, CURRENT = range(SENSOR_COUNT)
HEALTHY_SCORE = -9
RULE_CHECKS = {}


def register_check(function):
    """Register `function(model, parameters)`, which returns whether the behaviour holds, under its rule's name."""
    RULE_CHECKS[function.__name__.removeprefix("check_")] = function
    return function


@pytest.mark.parametrize("rule", RULE_ABLATIONS)
def test_behaviour_holds_with_default_parameters(pump_model, rule):
    assert RULE_CHECKS[rule](pump_model, DEFAULT_PARAMETERS)


@pytest.mark.parametrize("rule", RULE_ABLATIONS)
def test_behaviour_fails_with_its_rule_disabled(pump_model, rule):
    ablation = RULE_ABLATIONS[rule]
    assert sum(getattr(ablation, field.name) != field.default for field in fields(ablation)) == 1
    assert not RULE_CHECKS[rule](pump_model, ablation)


def make_array(by_sensor, default=0.0, tick_count=1):
    """Return (tick, 1, sensor) with the values in `by_sensor`, and `default` elsewhere."""
    return np.tile([by_sensor.get(sensor, default) for sensor in range(SENSOR_COUNT)], (tick_count, 1, 1))


def make_logits(scores, tick_count=1):
    """Return logits that give each sensor in `scores` its (kind, log odds); all other sensors are healthy."""
    logits = np.full((tick_count, 1, SENSOR_COUNT, len(LEARNED_FAULTS)), -30, np.float32)
    logits[..., Fault.OK.code] = 0
    for sensor in range(SENSOR_COUNT):
        kind, log_odds = scores.get(sensor, (Fault.NOISE, HEALTHY_SCORE))
        logits[..., sensor, kind.code] = log_odds
    return logits


def make_latch_state(engine, flags, flag_age_ticks=0):
    fault = make_array({sensor: kind.code for sensor, kind in flags.items()}, 0)[0]
    latched_fault = fault * FaultCategory.from_codes(fault).is_bias_or_gain
    state = engine.latch.create_state(1)
    return state._replace(fault=fault, latched_fault=latched_fault, flag_age_ticks=flag_age_ticks * (fault > 0))


# The decision step and the latch.


class DecisionDriver:
    """Run the decision step one tick at a time on synthetic inputs, from the given `flags`."""

    def __init__(self, model, parameters, flags=None, flag_age_ticks=0):
        engine = FusionEngine(model, parameters)
        self.decider = engine.decider
        self.state = self.decider.create_state(1, SENSOR_COUNT)
        self.latch_state = make_latch_state(engine, flags or {}, flag_age_ticks)

    def run_ticks(self, tick_count, scores=None, *, gain_test=None, signatures=None, missing=()):
        """Return the last tick's `Decision`, with (sensor) arrays."""
        all_false = make_array({}, False)
        logits = make_logits(scores or {})
        signatures = signatures or Signatures(np.ones(logits.shape, bool), all_false, all_false, all_false)
        gain_test = gain_test or GainTest(make_array({}), all_false, all_false, make_array({}, 1.0))
        missing_code = make_array(dict.fromkeys(missing, Fault.DROPOUT.code), 0)
        for _ in range(tick_count):
            previous = FaultCategory.from_codes(self.latch_state.fault)
            is_trusted = ~previous.is_flagged & (missing_code[0] == 0)
            inputs = DecisionInput(logits, signatures, gain_test, missing_code, is_trusted, previous)
            decision, self.state, self.latch_state = self.decider.step(self.state, self.latch_state, inputs)
        return Decision(*(array[0, 0] for array in decision))


def make_confirmed_gain(sensor, statistic):
    is_sensor = make_array({sensor: True}, False)
    return GainTest(is_sensor * statistic, is_sensor, is_sensor, make_array({sensor: 0.9}, 1.0))


@register_check
def check_cusum(model, parameters):
    """A bias score of 1 under the threshold adds 2 each tick, and so passes 45 at tick 23."""
    driver = DecisionDriver(model, parameters)
    scores = {PRESSURE: (Fault.BIAS, 3)}
    assert not driver.run_ticks(22, scores).fault.any()
    return driver.run_ticks(1, scores).reason[PRESSURE] == FlagReason.CUSUM.code


@register_check
def check_second_fault_margin(model, parameters):
    """A score that flags a first bias does not flag a second one, but a higher score does."""
    assert DecisionDriver(model, parameters).run_ticks(1, {PRESSURE: (Fault.BIAS, 5)}).fault[PRESSURE]
    driver = DecisionDriver(model, parameters, {CURRENT: Fault.BIAS})
    is_flagged_early = driver.run_ticks(1, {PRESSURE: (Fault.BIAS, 5)}).fault[PRESSURE]
    assert driver.run_ticks(1, {PRESSURE: (Fault.BIAS, 6)}).reason[PRESSURE] == FlagReason.NETWORK.code
    return not is_flagged_early


@register_check
def check_second_gain_factor(model, parameters):
    """A gain statistic that flags a first sensor does not flag a second one, but a higher statistic does."""
    assert DecisionDriver(model, parameters).run_ticks(1, gain_test=make_confirmed_gain(PRESSURE, 2)).fault[PRESSURE]
    driver = DecisionDriver(model, parameters, {CURRENT: Fault.STUCK})
    is_flagged_early = driver.run_ticks(1, gain_test=make_confirmed_gain(PRESSURE, 2)).fault[PRESSURE]
    decision = driver.run_ticks(1, gain_test=make_confirmed_gain(PRESSURE, 4))
    assert decision.reason[PRESSURE] == FlagReason.GAIN_TEST.code
    return not is_flagged_early


@register_check
def check_single_isolation(model, parameters):
    """Of two biases only the more likely is flagged, while a stuck sensor does not compete with them."""
    scores = {TEMPERATURE: (Fault.STUCK, 5), PRESSURE: (Fault.BIAS, 7), CURRENT: (Fault.BIAS, 8)}
    fault = DecisionDriver(model, parameters).run_ticks(1, scores).fault
    return np.flatnonzero(fault).tolist() == [TEMPERATURE, CURRENT]


@register_check
def check_clear_delay(model, parameters):
    driver = DecisionDriver(model, parameters, {PRESSURE: Fault.STUCK})
    reason = driver.run_ticks(19).reason[PRESSURE]
    assert not driver.run_ticks(1).fault.any()
    return reason == FlagReason.HYSTERESIS.code


@register_check
def check_return_delay(model, parameters):
    driver = DecisionDriver(model, parameters, {PRESSURE: Fault.DROPOUT})
    reason = driver.run_ticks(9).reason[PRESSURE]
    assert not driver.run_ticks(1).fault.any()
    return reason == FlagReason.TIMEOUT.code


@register_check
def check_slow_clear(model, parameters):
    """A gain flag of 550 ticks takes (550 - 150) / 8 healthy ticks to clear."""
    driver = DecisionDriver(model, parameters, {PRESSURE: Fault.GAIN}, flag_age_ticks=550)
    fault = driver.run_ticks(49).fault[PRESSURE]
    assert not driver.run_ticks(1).fault.any()
    return fault == Fault.GAIN.code


@register_check
def check_kind_vote(model, parameters):
    """Two ticks of another kind do not change a flag's kind."""
    driver = DecisionDriver(model, parameters)
    driver.run_ticks(30, {PRESSURE: (Fault.GAIN, 8)})
    return driver.run_ticks(2, {PRESSURE: (Fault.BIAS, 8)}).fault[PRESSURE] == Fault.GAIN.code


@register_check
def check_dropout_latch(model, parameters):
    driver = DecisionDriver(model, parameters, {PRESSURE: Fault.BIAS})
    assert driver.run_ticks(30, missing=[PRESSURE]).fault[PRESSURE] == Fault.DROPOUT.code
    return driver.run_ticks(15).fault[PRESSURE] == Fault.BIAS.code


# The gain detector, on four levels that move together about 0, where a reading of 0 has the level -10.


def run_gain_detector(parameters, *segments, threshold=0.4):
    """Return the `GainTest` for `segments`, each a tick count and the gains by sensor during those ticks."""
    mixture = Mixture(
        member_indexes=np.arange(SENSOR_COUNT),
        zero_levels=np.full(SENSOR_COUNT, -10, np.float32),
        log_weights=np.zeros(1, np.float32),
        means=np.zeros((1, SENSOR_COUNT), np.float32),
        covariances=(1 + 0.05 * np.eye(SENSOR_COUNT, dtype=np.float32))[None],
        thresholds=np.full(SENSOR_COUNT, threshold, np.float32),
    )
    gains = np.concatenate([make_array(by_sensor, 1.0, tick_count) for tick_count, by_sensor in segments])
    detector = GainDetector(mixture, parameters)
    all_true = np.ones((1, SENSOR_COUNT), bool)
    level = (10 * (gains - 1)).astype(np.float32)
    return detector.step(detector.create_state(1), level, all_true, all_true, all_true, np.ones(1, bool))[0]


@register_check
def check_gain_override(model, parameters):
    """A persistent gain of 0.88 is flagged although the network classifies the sensor as healthy."""
    gain_test = GainTest(*(array[-1:] for array in run_gain_detector(parameters, (400, {PRESSURE: 0.88}))))
    decision = DecisionDriver(model, parameters).run_ticks(1, gain_test=gain_test)
    return decision.fault.tolist() == [0, 0, Fault.GAIN.code, 0] and decision.reason.max() == FlagReason.GAIN_TEST.code


@register_check
def check_gain_on_delay(model, parameters):
    gain_test = run_gain_detector(parameters, (150, {PRESSURE: 0.88}))
    assert gain_test.statistic[-1, 0, PRESSURE] > 1
    return not gain_test.is_confirmed.any()


@register_check
def check_gain_hysteresis(model, parameters):
    """A confirmed gain stays confirmed while its statistic is a little under the threshold."""
    gain_test = run_gain_detector(parameters, (1000, {PRESSURE: 0.88}), (1500, {PRESSURE: 0.96}), threshold=1.9)
    assert gain_test.is_confirmed[999, 0, PRESSURE] and 0.3 < gain_test.statistic[-1, 0, PRESSURE] < 1
    return gain_test.is_confirmed[-1, 0, PRESSURE]


@register_check
def check_gain_lead(model, parameters):
    """Two sensors with the same gain error cannot be isolated."""
    gain_test = run_gain_detector(parameters, (400, {PRESSURE: 0.93, CURRENT: 0.93}))
    assert gain_test.statistic[-1, 0, PRESSURE] > 0
    return not gain_test.is_leading[-1].any()


@register_check
def check_gain_reset(model, parameters):
    """A gain error that has ended is released long before its long-term statistic would have decayed."""
    gain_test = run_gain_detector(parameters, (800, {PRESSURE: 0.88}), (60, {}))
    assert gain_test.is_confirmed[799, 0, PRESSURE]
    return not gain_test.is_confirmed[-1].any()


@register_check
def check_gain_correction(model, parameters):
    """A reading of 9 with a gain of 0.9, which only the gain detector sees, becomes 10."""
    gain_test = make_confirmed_gain(PRESSURE, 2)
    decision = DecisionDriver(model, parameters).run_ticks(1, gain_test=gain_test)
    trust = TrustSelection(model.tables, make_array({PRESSURE: False}, True)[0])
    values = FusionEngine(model, parameters).reconstructor.reconstruct_values(
        make_array({}, 9.0), decision, SimpleNamespace(rebuilt=make_array({})), gain_test, make_array({}, 1.0), trust
    )
    return values[0, 0].tolist() == pytest.approx([9, 9, 10, 9])


# The process anomaly detector.


def run_anomaly_detector(model, parameters, disagreement_by_sensor, flags=None, flag_age_ticks=0):
    """Return one tick's `AnomalyScores`. Each value of `disagreement_by_sensor` is a number, or one for each choice."""
    engine = FusionEngine(model, parameters)
    latch_state = make_latch_state(engine, flags or {}, flag_age_ticks)
    previous = FaultCategory.from_codes(latch_state.fault)
    disagreement = np.zeros((1, 1, SENSOR_COUNT, 1 + model.tables.predictors.shape[1]), np.float32)
    for sensor, values in disagreement_by_sensor.items():
        disagreement[0, 0, sensor] = values
    residuals = SimpleNamespace(disagreement=disagreement, recent_level=make_array({}))
    trust = TrustSelection(model.tables, ~previous.is_flagged)
    detector = engine.anomaly_detector
    return detector.step(detector.create_state(1), residuals, make_logits({}), trust, previous, latch_state)[0]


@register_check
def check_anomaly_veto(model, parameters):
    """A bias may be flagged while one sensor disagrees, but not while no single sensor explains the disagreement."""
    one_disagrees = run_anomaly_detector(model, parameters, {PRESSURE: 20})
    two_disagree = run_anomaly_detector(model, parameters, {PRESSURE: 20, CURRENT: 20})
    assert is_permitted(run_signature_checks(model, parameters, anomaly=one_disagrees), Fault.BIAS)
    return not is_permitted(run_signature_checks(model, parameters, anomaly=two_disagree), Fault.BIAS)


@register_check
def check_misisolation_release(model, parameters):
    """The flagged pressure agrees once the current is left out, and the current disagrees without the pressure."""
    disagreement = {PRESSURE: [20, 20, 20, 0.5, 20], CURRENT: 20}
    anomaly = run_anomaly_detector(model, parameters, disagreement, {PRESSURE: Fault.BIAS})
    signatures = run_signature_checks(model, parameters, anomaly=anomaly, flags={PRESSURE: Fault.BIAS})
    return not is_permitted(signatures, Fault.BIAS)


@register_check
def check_common_cause(model, parameters):
    """Two bias flags that rose together are ambiguous, unless they are old."""
    flags = {TEMPERATURE: Fault.BIAS, PRESSURE: Fault.BIAS}
    assert not run_anomaly_detector(model, parameters, {}, flags, flag_age_ticks=300).is_ambiguous.any()
    anomaly = run_anomaly_detector(model, parameters, {}, flags, flag_age_ticks=100)
    return np.flatnonzero(anomaly.is_ambiguous).tolist() == [TEMPERATURE, PRESSURE] and anomaly.has_other_cause.all()


# The signature checks, all on the pressure, whose longest healthy flat run is two samples of 0.01 s.


def run_signature_checks(
    model, parameters, *, flat_s=0.0, reading=5.0, normalised_residual=0.0, level=0.0, anomaly=None, flags=None
):
    engine = FusionEngine(model, parameters)
    previous = FaultCategory.from_codes(make_latch_state(engine, flags or {}).fault)
    frames = np.zeros((1, 1, SENSOR_COUNT, FRAME_COLUMN_COUNT))
    frames[0, 0, PRESSURE, [FLAT_S, MEAN]] = flat_s, reading
    zeros = make_array({})
    residuals = SimpleNamespace(
        normalised_residual=make_array({PRESSURE: normalised_residual}),
        level=make_array({PRESSURE: level}),
        recent_level=zeros,
        disagreement=zeros[..., None],
    )
    features = SimpleNamespace(
        context=np.zeros((*zeros.shape, CONTEXT_COLUMN_COUNT)), mean_offset=zeros, spike_score=zeros, log_step=zeros
    )
    checker = engine.signature_checker
    trust = TrustSelection(model.tables, ~previous.is_flagged)
    anomaly = anomaly or make_range_anomaly([])
    return checker.step(checker.create_state(1), frames, residuals, features, anomaly, trust, previous)[0]


def make_range_anomaly(out_of_range_sensors):
    all_false = make_array({}, False)
    range_score = make_array(dict.fromkeys(out_of_range_sensors, 2.0))
    return AnomalyScores(range_score, make_array({}), all_false[..., :1], all_false, all_false)


def is_permitted(signatures, kind):
    return signatures.is_permitted[0, 0, PRESSURE, kind.code]


@register_check
def check_signature_required(model, parameters):
    assert is_permitted(run_signature_checks(model, parameters, flat_s=1), Fault.STUCK)
    signatures = run_signature_checks(model, parameters)
    return not is_permitted(signatures, Fault.STUCK) and not is_permitted(signatures, Fault.IMPULSE)


@register_check
def check_contradicted_flat_run(model, parameters):
    """A short flat run permits `stuck` only if the prediction has moved away."""
    assert not is_permitted(run_signature_checks(model, parameters, flat_s=0.02), Fault.STUCK)
    return is_permitted(run_signature_checks(model, parameters, flat_s=0.02, normalised_residual=4), Fault.STUCK)


@register_check
def check_coarse_exemption(model, parameters):
    scale = model.tables.scale.copy()
    scale[PRESSURE, FLAT_S] = 1  # 100 equal samples while healthy
    coarse_model = replace(model, tables=replace(model.tables, scale=scale))
    return not is_permitted(run_signature_checks(coarse_model, parameters, flat_s=10), Fault.STUCK)


@register_check
def check_rest_exemption(model, parameters):
    resting_model = replace(model, tables=replace(model.tables, rest_values=np.full((SENSOR_COUNT, 2), 7.0)))
    assert is_permitted(run_signature_checks(resting_model, parameters, flat_s=1, reading=6), Fault.STUCK)
    return not is_permitted(run_signature_checks(resting_model, parameters, flat_s=1, reading=7), Fault.STUCK)


@register_check
def check_shutdown_exemption(model, parameters):
    alone = run_signature_checks(model, parameters, flat_s=1, anomaly=make_range_anomaly([PRESSURE]))
    together = run_signature_checks(model, parameters, flat_s=1, anomaly=make_range_anomaly([PRESSURE, CURRENT]))
    assert is_permitted(alone, Fault.STUCK)
    return not is_permitted(together, Fault.STUCK)


@register_check
def check_outlier_override(model, parameters):
    """One sample far from its prediction is flagged although the network classifies the sensor as healthy."""
    signatures = run_signature_checks(model, parameters, normalised_residual=50, level=5)
    signatures.is_permitted[..., Fault.IMPULSE.code] = True
    decision = DecisionDriver(model, parameters).run_ticks(1, signatures=signatures)
    return decision.fault[PRESSURE] == Fault.IMPULSE.code and decision.reason[PRESSURE] == FlagReason.OUTLIER.code
