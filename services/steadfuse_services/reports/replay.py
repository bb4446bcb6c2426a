"""The report of `replay`."""

from pathlib import Path

import htpy as h
import numpy as np

from steadfuse.enums import MODES
from steadfuse.formatting import format_count, format_duration, format_list
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.model import Model
from steadfuse_edge.monitor.alarm_text import AlarmTextFormatter
from steadfuse_edge.monitor.fault_episodes import (
    MAX_EPISODE_GAP_TICKS,
    FaultEpisode,
    explain_episode,
    find_episodes,
    find_intervals,
)
from steadfuse_edge.result_columns import ResultColumns
from steadfuse_services.pages import badge, bar, figures, grid, section, table, write_report
from steadfuse_services.pages.parts import format_utc
from steadfuse_services.pages.trends import TrendCharts

MAX_LISTED_EPISODES = 100


def write_replay_report(path: Path, model: Model, result: ResultColumns, source: Path) -> None:
    description = model.description
    times = result["time"]
    period_s = description.period_us / SECOND_US
    trends = TrendCharts(model, result)
    episodes = find_episodes(result, description)
    mode_fractions = np.bincount(result["mode_code"], minlength=len(MODES)) / len(times)
    upsets = find_intervals(result["anomaly"] >= 1, MAX_EPISODE_GAP_TICKS)
    flagged_names = [
        name
        for index, name in enumerate(description.sensor_names)
        if any(episode.sensor_index == index for episode in episodes)
    ]
    sensor_rows = [
        [
            name,
            f"{sum(episode.sensor_index == index for episode in episodes):,}",
            bar(fraction := (result[f"{name}.fault_code"] > 0).mean(), f"{fraction:.1%}"),
            bar(result[f"{name}.weight"].mean()),
        ]
        for index, name in enumerate(description.sensor_names)
    ]
    write_report(
        path,
        f"Replay of {source.name}",
        f"{format_utc(times[0])} to {format_utc(times[-1])}; "
        f"{format_count(len(times), 'tick')} of {format_duration(period_s)}; model {model.id}",
        figures(
            {"Sensor faults": f"{len(episodes):,}", "Process upsets": f"{len(upsets):,}"}
            | {f"Time in {mode}": f"{fraction:.1%}" for mode, fraction in zip(MODES, mode_fractions, strict=True)}
        ),
        section(
            "Sensor faults",
            f"Flagged at some time: {format_list(flagged_names)}." if episodes else "No sensor was flagged.",
            (episodes and _render_fault_table(episodes, model, result)) or None,
            table(["sensor", "faults", "time flagged", "mean weight"], sensor_rows),
        ),
        section(
            "The process",
            grid(trends.render_estimate(), trends.render_severity(), trends.render_weights(), trends.render_anomaly()),
            (upsets and _render_upset_table(upsets, result, period_s)) or None,
        ),
        section("Readings", grid(*map(trends.render_sensor, range(len(description.sensors))))),
    )


def _render_fault_table(episodes: list[FaultEpisode], model: Model, result: ResultColumns) -> h.Node:
    description = model.description
    text_formatter = AlarmTextFormatter(model)
    longest_episodes = sorted(episodes, key=lambda episode: episode.first_row - episode.last_row)[:MAX_LISTED_EPISODES]
    rows: list[list[h.Node]] = [
        [
            h.time[format_utc(result["time"][episode.first_row])],
            badge(episode.fault, "warn"),
            format_duration((episode.last_row + 1 - episode.first_row) * description.period_us / SECOND_US),
            h.span(".sentence")[explain_episode(episode, result, description, text_formatter)],
        ]
        for episode in sorted(longest_episodes, key=lambda episode: episode.first_row)
    ]
    return [
        _render_truncation_note(len(episodes)),
        table(["from", "fault", "flagged for", "evidence"], rows, text=(1, 3)),
    ]


def _render_upset_table(upsets: list[tuple[int, int]], result: ResultColumns, period_s: float) -> h.Node:
    rows: list[list[h.Node]] = [
        [
            h.time[format_utc(result["time"][first_row])],
            format_duration((last_row + 1 - first_row) * period_s),
            f"{result['anomaly'][first_row : last_row + 1].max():.2f}",
        ]
        for first_row, last_row in sorted(sorted(upsets, key=lambda rows: rows[0] - rows[1])[:MAX_LISTED_EPISODES])
    ]
    return [
        h.h3["Process upsets"],
        _render_truncation_note(len(upsets)),
        table(["from", "duration", "highest anomaly score"], rows),
    ]


def _render_truncation_note(count: int) -> h.Node:
    return (
        h.p[f"These are the {MAX_LISTED_EPISODES} longest of {count:,}; the result file has them all."]
        if count > MAX_LISTED_EPISODES
        else None
    )
