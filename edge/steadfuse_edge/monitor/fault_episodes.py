"""Find the intervals of a result in which a sensor was flagged, and explain each."""

from typing import NamedTuple

import numpy as np

from steadfuse.enums import FAULTS, Fault
from steadfuse.recording import Bools, Ints
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.model import ModelDescription
from steadfuse_edge.monitor.alarm_text import AlarmTextFormatter
from steadfuse_edge.result_columns import ResultColumns

MAX_EPISODE_GAP_TICKS = 60  # A flag that returns within this gap belongs to the same episode.
DATA_LOSS_FAULTS = (Fault.DROPOUT, Fault.INVALID)
DEVIATION_WINDOW_TICKS = 16  # over which a deviation is averaged


class FaultEpisode(NamedTuple):
    sensor_index: int
    fault: Fault
    first_row: int  # rows of the result
    last_row: int


def find_intervals(condition: Bools, max_gap: int = 1) -> list[tuple[int, int]]:
    """Return the first and last index of each run of `condition`. Runs at most `max_gap` apart are merged."""
    rows = np.flatnonzero(condition)
    breaks = np.flatnonzero(np.diff(rows) > max_gap)
    return list(
        zip(np.append(rows[:1], rows[breaks + 1]).tolist(), np.append(rows[breaks], rows[-1:]).tolist(), strict=True)
    )


def find_dominant_fault(codes: Ints) -> Fault:
    """Return the most frequent fault among the non-zero `codes`."""
    return FAULTS[np.bincount(codes[codes > 0].astype(int)).argmax()]


def get_fault_codes(result: ResultColumns, description: ModelDescription, sensor_index: int) -> Ints:
    """Return the fault codes of `sensor_index`, without the initial dropout before a slow sensor's first sample."""
    sensor = description.sensors[sensor_index]
    codes = result[f"{sensor.name}.fault_code"]
    first_sample_row = np.isfinite(result[f"{sensor.name}.reading"]).argmax()
    initial_dropout_ticks = (codes != Fault.DROPOUT.code).argmax()
    if (
        first_sample_row * description.period_us <= sensor.dropout_timeout_us
        and initial_dropout_ticks <= first_sample_row + MAX_EPISODE_GAP_TICKS
    ):
        return np.where(np.arange(len(codes)) < initial_dropout_ticks, 0, codes)
    return codes


def find_episodes(result: ResultColumns, description: ModelDescription) -> list[FaultEpisode]:
    """Return the episodes of every sensor in `result`, ordered by their first row."""
    episodes = []
    for sensor_index in range(len(description.sensors)):
        codes = get_fault_codes(result, description, sensor_index)
        for first, last in find_intervals(codes > 0, MAX_EPISODE_GAP_TICKS):
            episodes.append(FaultEpisode(sensor_index, find_dominant_fault(codes[first : last + 1]), first, last))
    return sorted(episodes, key=lambda episode: episode.first_row)


def explain_episode(
    episode: FaultEpisode, result: ResultColumns, description: ModelDescription, text_formatter: AlarmTextFormatter
) -> str:
    """Return the alarm text for `episode`, at the tick with the largest product of deviation and duration."""
    name = description.sensor_names[episode.sensor_index]
    rows = slice(episode.first_row, episode.last_row + 1)
    readings = result[f"{name}.reading"][rows]
    values = result[f"{name}.value"][rows]
    has_fault = result[f"{name}.fault_code"][rows] == episode.fault.code
    sums = np.convolve(np.nan_to_num(readings - values), np.ones(DEVIATION_WINDOW_TICKS))[: len(has_fault)]
    deviations = sums / np.minimum(np.arange(1, len(has_fault) + 1), DEVIATION_WINDOW_TICKS)
    # A flag outlasts a flat run or a dropout, and the text must describe a tick at which the fault is present.
    is_present_by_fault = {Fault.STUCK: readings == np.append(np.nan, readings[:-1])} | dict.fromkeys(
        DATA_LOSS_FAULTS, np.isnan(readings)
    )
    if (is_present := has_fault & is_present_by_fault.get(episode.fault, has_fault)).any():
        has_fault = is_present
    row = (
        len(has_fault) - 1 - int(np.where(has_fault, np.abs(deviations) * np.arange(len(has_fault)), -1)[::-1].argmax())
    )
    return text_formatter.format_explanation(
        episode.sensor_index,
        episode.fault,
        [result[f"{other_name}.fault_code"][episode.first_row + row] > 0 for other_name in description.sensor_names],
        duration_s=(row + 1) * description.period_us / SECOND_US,
        reading=readings[row],
        reconstructed=values[row],
        deviation=deviations[row],
    )
