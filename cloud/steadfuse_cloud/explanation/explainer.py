"""Explains the faults in a recording."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from steadfuse.errors import SteadfuseError
from steadfuse.recording import Ints, Recording
from steadfuse_cloud.explanation.attribution import POST_FLAG_TICKS, PRE_FLAG_TICKS, Attribution, Attributor
from steadfuse_cloud.explanation.clusters import ActivationClusters
from steadfuse_cloud.explanation.faithfulness import (
    FAITHFULNESS_TRIAL_TICKS,
    FaithfulnessTrial,
    run_faithfulness_trials,
)
from steadfuse_cloud.explanation.replay_cursor import ReplayCursor
from steadfuse_edge.fusion.fault_category import is_signal_fault
from steadfuse_edge.model import Model
from steadfuse_edge.monitor.alarm_text import AlarmTextFormatter
from steadfuse_edge.monitor.fault_episodes import DATA_LOSS_FAULTS, FaultEpisode, explain_episode, find_episodes
from steadfuse_edge.result_columns import ResultColumns
from steadfuse_edge.stream import replay

MAX_EXPLAINED_EPISODES = 12
MAX_INJECTION_POINTS = 100


class ExplainedEpisode(NamedTuple):
    episode: FaultEpisode
    text: str
    # None for data loss, which is detected from the samples' ages and not by the network
    attribution: Attribution | None


class Explanation(NamedTuple):
    result: ResultColumns
    episode_count: int  # all fault episodes in the recording; `episodes` holds the longest
    episodes: list[ExplainedEpisode]
    trials: list[FaithfulnessTrial]
    clusters: ActivationClusters | None


def explain_faults(
    model: Model,
    recording: Recording,
    *,
    at_us: int | None = None,
    trial_count: int = 200,
    seed: int = 0,
    progress: Callable[[float], None] = lambda _: None,
) -> Explanation:
    """Explain the longest faults in `recording`, and test the explanations on injected faults.

    Args:

    model: The model whose flags are explained.
    recording: The recording to replay.
    at_us: If given, only the faults that are flagged at this time are explained.
    trial_count: The number of detected injected faults on which the explanations are tested.
    seed: The seed for those trials and for the clusters.
    progress: A callback that receives the completed fraction, from 0 to 1.
    """
    description = model.description
    rng = np.random.default_rng(seed)
    with threadpool_limits(1):
        result = replay(model, recording, lambda done: progress(0.1 * done))
        ticks = result["time"].astype(np.int64) // description.period_us
        episodes = find_episodes(result, description)
        selected_episodes = _select_episodes(
            episodes, None if at_us is None else at_us // description.period_us - ticks[0]
        )
        onset_rows = {episode: _find_onset_row(episode, result, model) for episode in selected_episodes}
        start_rows = {
            episode: max(onset_row - PRE_FLAG_TICKS, 0)
            for episode, onset_row in onset_rows.items()
            if onset_row is not None
        }
        unflagged_rows = _find_unflagged_rows(result, model, recording) if trial_count else np.empty(0, int)
        injection_rows = rng.choice(
            unflagged_rows, min(len(unflagged_rows), MAX_INJECTION_POINTS), replace=False
        ).tolist()

        cursor = ReplayCursor(model, recording, int(ticks[0]))
        cursors = {}
        for row in sorted({*start_rows.values(), *injection_rows}):
            cursor.advance_to(int(ticks[row]))
            cursors[row] = cursor.copy()
            progress(0.1 + 0.1 * row / len(ticks))

        attributor = Attributor(model)
        text_formatter = AlarmTextFormatter(model)
        explained_episodes = []
        for episode, onset_row in onset_rows.items():
            attribution = None
            if onset_row is not None:
                row = start_rows[episode]
                frames = cursors[row].peek_frames(min(onset_row + POST_FLAG_TICKS, len(ticks)) - row)
                attribution = attributor.attribute_flag(cursors[row].state, frames, onset_row - row)
            explained_episodes.append(
                ExplainedEpisode(episode, explain_episode(episode, result, description, text_formatter), attribution)
            )

        trials = []
        detected_count = 0
        for trial in (
            run_faithfulness_trials(attributor, description, [cursors[row] for row in injection_rows], trial_count, rng)
            if injection_rows
            else ()
        ):
            trials.append(trial)
            detected_count += trial.attribution is not None
            progress(0.2 + 0.8 * detected_count / trial_count)
        return Explanation(
            result,
            len(episodes),
            explained_episodes,
            trials,
            ActivationClusters(trials, rng) if detected_count else None,
        )


def _select_episodes(episodes: list[FaultEpisode], row: int | None) -> list[FaultEpisode]:
    if row is not None and not (
        episodes := [episode for episode in episodes if episode.first_row <= row <= episode.last_row]
    ):
        raise SteadfuseError("no sensor is flagged at that time; without --at, the longest faults are explained")
    longest = sorted(episodes, key=lambda episode: episode.first_row - episode.last_row)[:MAX_EXPLAINED_EPISODES]
    return sorted(longest, key=lambda episode: episode.first_row)


def _find_onset_row(episode: FaultEpisode, result: ResultColumns, model: Model) -> int | None:
    """Return the first row of `episode` with a signal fault, or None if the episode is mainly data loss."""
    if episode.fault in DATA_LOSS_FAULTS:
        return None
    codes = result[f"{model.description.sensor_names[episode.sensor_index]}.fault_code"][episode.first_row :]
    return episode.first_row + int(is_signal_fault(codes).argmax())


def _find_unflagged_rows(result: ResultColumns, model: Model, recording: Recording) -> Ints:
    """Return the rows from which no sensor of `recording` is flagged for `FAITHFULNESS_TRIAL_TICKS`."""
    flag_counts = sum(result[f"{name}.fault_code"] > 0 for name in model.description.sensor_names if name in recording)
    cumulative_counts = np.concatenate([[0], np.cumsum(flag_counts)])
    return np.flatnonzero(cumulative_counts[FAITHFULNESS_TRIAL_TICKS:] == cumulative_counts[:-FAITHFULNESS_TRIAL_TICKS])
