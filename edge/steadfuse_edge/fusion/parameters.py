"""The thresholds of the detector's rules.

What training fits is in the model instead. Constants that define the network's inputs stay beside their code, because
changing one invalidates every trained model.
"""

import math
from dataclasses import dataclass

NEVER_TICKS = 10**9


@dataclass(frozen=True, slots=True)
class DetectorParameters:
    """Levels are in a sensor's healthy standard deviations, and scores in log odds, unless a comment says otherwise."""

    # `decision`
    cusum_allowance: float = 3.0  # bias and gain scores that are less than this under their threshold accumulate
    cusum_threshold: float = 45.0  # the accumulated score that raises a flag
    # A second fault needs a higher score, because the plant's own controls react to the first sensor's error.
    second_fault_margin: float = 1.5  # added to the network's threshold
    second_gain_factor: float = 3.0  # multiplies the gain detector's threshold
    has_single_isolation: bool = True  # of several bias or gain candidates, only the most likely is flagged at a tick

    # `gain_detector`
    gain_on_delay_ticks: int = 150  # for which the statistic must exceed its threshold; twice this for a flagged sensor
    gain_release_fraction: float = 0.3  # of the threshold, under which a confirmed gain is released
    min_gain_lead_ratio: float = 1.5  # of a sensor's statistic to that of every other trusted sensor
    min_recent_gain_statistic: float = -0.7  # the short-term statistic under which a gain error counts as ended

    # `process_anomaly`
    anomaly_veto_score: float = 1.0  # the unexplained disagreement from which no new bias or gain is flagged
    max_agreement_score: float = 2.0  # in standard deviations of the mean residual
    # Two sensors seldom fail in the same minute. Two bias or gain flags with ages in this range have a common cause.
    min_common_cause_age_ticks: int = 60
    max_common_cause_age_ticks: int = 200
    common_cause_hold_ticks: int = 1000  # a process change shows in different sensors at different loads

    # `signature_checks`
    max_signature_age_ticks: int = 2  # a flat run or spike this recent permits a new `stuck` or `impulse` flag
    flat_signature_hold_ticks: int = 100  # the same, for a sensor that is already flagged
    spike_signature_hold_ticks: int = 36  # the same, plus three sample intervals
    long_flat_factor: float = 3.0  # multiplies the longest run of equal samples in the healthy recording
    coarse_flat_sample_count: float = 20  # a healthy run of equal samples over which a flat run alone is no signature
    min_stuck_residual: float = 3.0  # sigmas from the prediction that make any flat run a signature; twice this at rest
    has_rest_exemption: bool = True  # a flat run at a usual rest value, such as an end stop, is no signature
    has_shutdown_exemption: bool = True  # nor is one while this sensor and another are outside their normal ranges
    min_spike_score: float = 0.25  # for a sensor with several samples a tick
    min_spike_log_step: float = 1.5  # for a slower one: the log of its largest step over the healthy one
    min_outlier_error: float = 2.0  # from the prediction; half of this from the sensor's own recent level
    conclusive_tolerance_factor: float = 1.3  # multiplies `RegressionTables.tolerance`
    conclusive_offset: float = 3.0  # of an oscillating sensor's mean, in standard deviations of a tick's mean

    # `fault_latch`
    max_healthy_score: float = 0.0  # a flagged sensor's tick counts as healthy under this score
    clear_delay_ticks: int = 20  # consecutive healthy ticks that clear a flag
    return_delay_ticks: int = 10  # the same after a dropout, counted from the second sample
    # A persistent bias or gain is invisible at some loads, so an old flag takes a fraction of its age to clear.
    slow_clear_fraction: float = 1 / 8
    min_slow_clear_age_ticks: int = 150
    max_clear_delay_ticks: int = 1000
    vote_time_constant_ticks: float = 24.0  # over which a flag's kind is voted on, so that it does not flicker
    has_dropout_latch: bool = True  # a bias or gain flag resumes after a dropout

    # `reconstruction`
    max_gain_correction_residual: float = 3.0  # sigmas; a gain with a larger residual is reconstructed, not divided out
    # The estimate is not reliable once its sigma exceeds both of the next two limits.
    max_estimate_sigma: float = 0.4
    max_estimate_sigma_growth: float = 1.5  # multiplies the sigma with all predictors
    max_ambiguous_weight: float = 0.2  # nor is it once ambiguous sensors have more than this weight


DEFAULT_PARAMETERS = DetectorParameters()

# For each rule, the parameters that disable that rule alone. The tests and the ablation benchmark both use this table.
RULE_ABLATIONS = {
    "cusum": DetectorParameters(cusum_allowance=0),
    "second_fault_margin": DetectorParameters(second_fault_margin=0),
    "second_gain_factor": DetectorParameters(second_gain_factor=1),
    "single_isolation": DetectorParameters(has_single_isolation=False),
    "outlier_override": DetectorParameters(min_outlier_error=math.inf),
    "gain_override": DetectorParameters(gain_on_delay_ticks=NEVER_TICKS),
    "gain_on_delay": DetectorParameters(gain_on_delay_ticks=0),
    "gain_hysteresis": DetectorParameters(gain_release_fraction=1),
    "gain_lead": DetectorParameters(min_gain_lead_ratio=0),
    "gain_reset": DetectorParameters(min_recent_gain_statistic=-math.inf),
    "gain_correction": DetectorParameters(max_gain_correction_residual=0),
    "anomaly_veto": DetectorParameters(anomaly_veto_score=math.inf),
    "misisolation_release": DetectorParameters(max_agreement_score=0),
    "common_cause": DetectorParameters(min_common_cause_age_ticks=NEVER_TICKS),
    "signature_required": DetectorParameters(max_signature_age_ticks=NEVER_TICKS),
    "contradicted_flat_run": DetectorParameters(min_stuck_residual=math.inf),
    "coarse_exemption": DetectorParameters(coarse_flat_sample_count=math.inf),
    "rest_exemption": DetectorParameters(has_rest_exemption=False),
    "shutdown_exemption": DetectorParameters(has_shutdown_exemption=False),
    "clear_delay": DetectorParameters(clear_delay_ticks=1),
    "return_delay": DetectorParameters(return_delay_ticks=0),
    "slow_clear": DetectorParameters(slow_clear_fraction=0),
    "kind_vote": DetectorParameters(vote_time_constant_ticks=0.01),
    "dropout_latch": DetectorParameters(has_dropout_latch=False),
}
