"""Injects known faults into unflagged intervals of a recording, to test whether the explanations locate them."""

from collections.abc import Iterator, Sequence
from itertools import cycle, product
from typing import NamedTuple

import numpy as np

from steadfuse.enums import LEARNED_FAULTS, Fault
from steadfuse.simulation import fault_scenarios
from steadfuse.simulation.fault_scenarios import SignalMoments
from steadfuse_cloud.explanation.attribution import POST_FLAG_TICKS, PRE_FLAG_TICKS, Attribution, Attributor
from steadfuse_cloud.explanation.replay_cursor import ReplayCursor
from steadfuse_edge.fusion.fault_category import is_signal_fault
from steadfuse_edge.model import ModelDescription

FAITHFULNESS_TRIAL_TICKS = 320
MAX_ATTEMPTS_PER_FAULT = 3  # per requested detection


class FaithfulnessTrial(NamedTuple):
    sensor_index: int
    kind: Fault
    attribution: Attribution | None  # None if no sensor was flagged


def run_faithfulness_trials(
    attributor: Attributor,
    description: ModelDescription,
    cursors: Sequence[ReplayCursor],
    trial_count: int,
    rng: np.random.Generator,
) -> Iterator[FaithfulnessTrial]:
    """Yield trials until `trial_count` faults are detected.

    The first flag on any sensor is explained, even a wrong one.
    """
    moments = {}
    period_us = description.period_us
    engine = attributor.engine
    for spec in description.sensors:
        signal = spec.select_valid_samples(cursors[0].signals[spec.name])
        if not spec.is_input and len(signal.time) > 1:
            moments[spec.name] = SignalMoments.from_signal(signal)
    remaining_count = trial_count
    cases = rng.permutation(np.array(list(product(moments, LEARNED_FAULTS[1:])), object))
    for _, (name, kind) in zip(range(MAX_ATTEMPTS_PER_FAULT * trial_count), cycle(cases)):
        cursor = cursors[int(rng.integers(len(cursors)))]
        sensor = description.sensor_names.index(name)
        interval_us = (
            (cursor.tick + PRE_FLAG_TICKS - 1) * period_us,
            (cursor.tick + FAITHFULNESS_TRIAL_TICKS) * period_us,
        )
        frames = cursor.peek_frames(
            FAITHFULNESS_TRIAL_TICKS,
            fault_scenarios.plan_injections(kind, [name], interval_us, moments, period_us, rng),
        )
        codes = engine.step(cursor.state, frames)[0].fault[
            PRE_FLAG_TICKS : FAITHFULNESS_TRIAL_TICKS - POST_FLAG_TICKS + 1, 0
        ]
        if not (is_flagged := is_signal_fault(codes).any(axis=-1)).any():
            yield FaithfulnessTrial(sensor, kind, None)
            continue
        onset_index = int(is_flagged.argmax())
        state = engine.step(cursor.state, frames[:onset_index])[1] if onset_index else cursor.state
        yield FaithfulnessTrial(
            sensor,
            kind,
            attributor.attribute_flag(
                state, frames[onset_index : onset_index + PRE_FLAG_TICKS + POST_FLAG_TICKS], PRE_FLAG_TICKS
            ),
        )
        remaining_count -= 1
        if not remaining_count:
            return


class FaithfulnessScore(NamedTuple):
    """The accuracies and fractions refer to the detected faults."""

    injected_count: int
    detected_count: int
    saliency_accuracy: float  # The most salient sensor is the injected one.
    attention_accuracy: float  # The most attended sensor is the injected one.
    faithful_fraction: float  # Ablating the most salient sensor lowers the score more than ablating any other.
    salient_score_drop: float  # mean drop in the fault score without the most salient sensor
    other_score_drop: float  # mean drop without another sensor

    @classmethod
    def from_trials(cls, trials: Sequence[FaithfulnessTrial]) -> "FaithfulnessScore":
        rows = [
            (
                attribution.most_salient_sensor == sensor,
                attribution.most_attended_sensor == sensor,
                attribution.is_faithful,
                attribution.score_drops[0],
                attribution.score_drops[1].sum() / max(len(attribution.ablated_scores) - 1, 1),
            )
            for sensor, _, attribution in trials
            if attribution
        ]
        return cls(len(trials), len(rows), *(np.mean(rows, axis=0).tolist() if rows else [np.nan] * 5))
