"""Describes the expected false alarm rate and the limitations of a trained model."""

from steadfuse.formatting import format_list
from steadfuse_cloud.evaluation.holdout_metrics import MAX_TESTED_SENSORS, HoldoutMetrics

MIN_TRAINING_FRACTION = 0.25  # of the planned training; below this, detection is clearly worse


def describe_false_alarm_rate(metrics: HoldoutMetrics) -> list[str]:
    observed_rate, max_rate = metrics.false_alarms_per_week
    bound_text = f"at most {max_rate:,.{0 if max_rate >= 10 else 1}f}"
    if metrics.false_alarm_count:
        sentences = [
            f"Expect about {observed_rate:,.{0 if observed_rate >= 10 else 1}f} false alarms a week ({bound_text})."
        ]
    elif max_rate <= 1:
        sentences = [f"Expect {bound_text} false alarms a week."]
    else:
        sentences = [
            "The alarm delays are set for under one false alarm a week. The recording is too short to confirm that: it "
            f"only shows that the rate is {bound_text} a week. Replay three healthy weeks to confirm the rate."
        ]
    if metrics.unsettled_sensors:
        sentences.append(
            "The recording covers too few operating conditions to give the rate: "
            f"{format_list(metrics.unsettled_sensors)} still reached new levels near its end. Train on as many loads "
            "and seasons as you can, since an unseen one counts as a process upset."
        )
    return sentences


def describe_limitations(metrics: HoldoutMetrics) -> list[str]:
    """Return the caveats on the detection results in `metrics`."""
    sentences = []
    if metrics.training_fraction < MIN_TRAINING_FRACTION:
        sentences.append(
            f"Training progress reached only {100 * metrics.training_fraction:.2g} % within the time limit, so the "
            "network misses faults that it could detect. Train again with more --minutes, or on a less busy computer."
        )
    if metrics.extrapolated_sensors:
        sentences.append(
            f"The smallest detectable bias was measured for {MAX_TESTED_SENSORS} sensors. For the other "
            f"{len(metrics.extrapolated_sensors)}, it is scaled from those by how closely each sensor is predicted."
        )
    return sentences
