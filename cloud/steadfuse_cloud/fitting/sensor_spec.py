"""Infers each sensor's sampling behaviour, and a period that suits all sensors."""

import statistics
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from steadfuse.config.sensors import RollingWindowConfig, SensorConfig
from steadfuse.errors import SteadfuseError
from steadfuse.recording import Recording, Signal, get_time_range
from steadfuse.timestamps import SECOND_US
from steadfuse.topic_filters import check_name
from steadfuse_cloud.fitting.filter_design import design_filters, design_vibration_filters
from steadfuse_cloud.fitting.historian_resampling import HistorianCompression, detect_compression, resample_signal
from steadfuse_edge.preprocess.sensor_spec import SensorSpec

MIN_READINGS = 20
TARGET_MAX_TICKS = 500_000
MIN_DEFAULT_PERIOD_US = SECOND_US // 10  # This published period is the default's lower limit.
ROUND_PERIODS_S = (0.1, 0.2, 0.25, 0.5, 1, 2, 5, 10, 15, 20, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400)


def prepare_sensors(
    recording: Recording, period_s: float | None, reference: str | None, configs: Mapping[str, SensorConfig]
) -> tuple[Recording, int, tuple[SensorSpec, ...]]:
    """Return the valid readings as the live sensors will send them, the period in µs, and the sensors' specs.

    The `reference` column gets no spec.
    """
    sensor_configs = {name: configs.get(name, SensorConfig()) for name in recording}
    masked = {name: _mask_invalid_samples(name, signal, sensor_configs[name]) for name, signal in recording.items()}
    names = [name for name in recording if name != reference]
    compressions = {name: compression for name in names if (compression := detect_compression(masked[name]))}
    stored = {
        name: _require_valid_samples(name, compressions[name].stored_signal, 2)
        if name in compressions
        else _require_valid_samples(name, signal)
        for name, signal in masked.items()
    }
    readings = {name: stored[name] for name in names}
    start_us, end_us = get_time_range(readings)
    intervals_us = {
        name: float(np.median(np.diff(recording[name].time if name in compressions else readings[name].time)))
        for name in names
    }
    for name, compression in compressions.items():  # The sensor changed more often than the historian stored it.
        intervals_us[name] = max(
            compression.scan_interval_us,
            intervals_us[name] / 4,
            min(intervals_us[name], (end_us - start_us) / TARGET_MAX_TICKS),
        )
    period_us = (
        choose_period(intervals_us.values(), end_us - start_us) if period_s is None else round(period_s * SECOND_US)
    )
    if period_us < 1000:
        raise SteadfuseError("the period has to be at least 0.001 s")

    dropout_timeouts_us = {}
    for name, signal, max_gap_us in resample_compressed(readings, compressions, period_us):
        dropout_timeouts_us[name] = max(2 * max_gap_us, 3 * period_us)
        stored[name] = _require_valid_samples(name, signal)
    readings = {name: stored[name] for name in names}
    sensors = []
    for name in names:
        sensor = infer_sensor_spec(name, readings, period_us, sensor_configs[name])
        if name in compressions:
            updates = {
                "is_regular": False,
                "dropout_timeout_us": dropout_timeouts_us[name],
                "historian_compression": compressions[name].kind,
            }
            sensor = sensor.model_copy(update=updates).apply_config(sensor_configs[name])
        sensors.append(sensor)
    return stored, period_us, tuple(sensors)


def resample_compressed(
    readings: Recording, compressions: Mapping[str, HistorianCompression], period_us: int
) -> Iterator[tuple[str, Signal, int]]:
    """Yield each compressed sensor's name, its resampled signal, and its longest gap in µs."""
    rng = np.random.default_rng(0)
    end_us = get_time_range(readings)[1]
    for name, compression in compressions.items():
        # The last stored value holds until the end of the recording.
        extended = readings | {name: readings[name].concatenate(Signal(np.array([end_us + 1]), np.zeros(1)))}
        max_gap_us = round(_find_max_sensor_gap(name, extended)) + 1
        yield name, resample_signal(compression, period_us, end_us, max_gap_us, rng), max_gap_us


def choose_period(intervals_us: Iterable[float], duration_us: int) -> int:
    """Return a round period, in µs, at which at least half of the sensors have a new sample on most ticks."""
    interval_us = statistics.median_high(intervals_us)
    # A short, fast recording needs a shorter period to hold enough ticks.
    if duration_us / MIN_DEFAULT_PERIOD_US < 3000 and interval_us < MIN_DEFAULT_PERIOD_US:
        return int(max(float(f"{interval_us:.2g}"), MIN_DEFAULT_PERIOD_US // 10))
    interval_s = interval_us / SECOND_US
    return round(
        SECOND_US
        * next((period_s for period_s in ROUND_PERIODS_S if period_s >= 0.95 * interval_s), ROUND_PERIODS_S[-1])
    )


def _mask_invalid_samples(name: str, signal: Signal, config: SensorConfig) -> Signal:
    try:
        check_name(name)
    except ValueError as error:
        raise SteadfuseError(str(error)) from error
    is_valid = (
        SensorSpec(name=name, interval_us=1, is_regular=False, dropout_timeout_us=1)
        .apply_config(config)
        .is_valid(signal.value)
    )
    return signal if is_valid.all() else signal._replace(value=np.where(is_valid, signal.value, np.nan))


def _require_valid_samples(name: str, signal: Signal, min_count: int = MIN_READINGS) -> Signal:
    is_valid = ~np.isnan(signal.value)
    if is_valid.sum() < min_count:
        raise SteadfuseError(f"{name} has {is_valid.sum()} valid readings; training needs at least {MIN_READINGS}")
    return Signal(signal.time[is_valid], signal.value[is_valid], signal.unit)


def infer_sensor_spec(name: str, recording: Recording, period_us: int, config: SensorConfig) -> SensorSpec:
    signal = recording[name]
    gaps_us = np.diff(signal.time)
    interval_us = max(round(float(np.median(gaps_us))), 1)
    is_regular = bool(np.mean(np.abs(gaps_us - interval_us) <= 0.1 * interval_us) > 0.9)
    # A gap during which the whole recording paused is ignored for a regular sensor.
    max_gap_us = np.quantile(gaps_us, 0.999) if is_regular else _find_max_sensor_gap(name, recording)
    dropout_timeout_us = round(max(2 * max_gap_us, 3 * interval_us, 3 * period_us))
    # A column of 0 and 1 is a run signal or a switch, and therefore an input of the plant.
    is_binary = bool(np.isin(signal.value, (0, 1)).all())
    sensor = SensorSpec(
        name=name,
        unit=signal.unit,
        is_input=is_binary,
        interval_us=interval_us,
        is_regular=is_regular,
        dropout_timeout_us=dropout_timeout_us,
    )

    is_oscillating = is_regular and _is_oscillating(signal, period_us // interval_us)
    if config.filters is not None:
        has_std_filter = any(isinstance(step, RollingWindowConfig) and step.step == "std" for step in config.filters)
        filters = design_filters(name, config.filters, signal, interval_us)
        level = "spread" if is_oscillating and not has_std_filter else "last"
        sensor = sensor.model_copy(
            update={"filters": filters, "level_statistic": level, "is_oscillating": is_oscillating}
        )
    elif is_oscillating:
        filters, tone = design_vibration_filters(signal.value, period_us / interval_us)
        sensor = sensor.model_copy(
            update={"filters": filters, "level_statistic": "spread", "is_oscillating": True, "tone": tone}
        )
    return sensor.apply_config(config)


def _find_max_sensor_gap(name: str, recording: Recording) -> float:
    """Return the longest gap, in µs, during which other sensors had samples, but at least the 99.9 % quantile."""
    time = recording[name].time
    gaps_us = np.diff(time)
    other_times = [signal.time for other, signal in recording.items() if other != name]
    other_sample_counts = sum((np.diff(other.searchsorted(time)) for other in other_times), np.zeros(len(gaps_us), int))
    sensor_gaps_us = gaps_us[other_sample_counts > 2 * len(other_times)]
    return float(max(np.quantile(gaps_us, 0.999), sensor_gaps_us.max(initial=0)))


def _is_oscillating(signal: Signal, samples_per_tick: int) -> bool:
    if samples_per_tick < 8:
        return False
    tick_samples = signal.value[: len(signal.value) // samples_per_tick * samples_per_tick].reshape(
        -1, samples_per_tick
    )
    # For white noise the ratio is the square root of `samples_per_tick`. A constant, noisy reading is no vibration.
    within_tick_sigma = tick_samples.std(axis=1).mean()
    between_tick_sigma = tick_samples.mean(axis=1).std()
    return bool(
        within_tick_sigma > 2.5 * between_tick_sigma
        and (
            abs(signal.value.mean()) < within_tick_sigma
            or within_tick_sigma > 1.5 * between_tick_sigma * samples_per_tick**0.5
        )
    )
