"""Detects a historian's compression, and resamples compressed history to resemble the live stream.

A historian stores a sample only when it differs from the last by a deadband, or when a straight line no longer fits the
samples since then. An export may repeat or interpolate the stored samples. In both cases the sensor's noise and most of
its samples are lost, and a model trained on the rest would flag the live sensor as noisy or stuck.
"""

from typing import Literal, NamedTuple

import numpy as np

from steadfuse.recording import Floats, Ints, Signal

MIN_POINTS = 40  # Fewer points do not determine a band.
MAX_HEARTBEAT_FRACTION = 0.04  # This fraction of the steps may lie within a deadband.
MAX_SAMPLES_PER_TICK = 16
MAX_SAMPLES = 4_000_000
NOISE_INTERVAL_TICKS = 150  # The synthetic noise keeps one scale for this long.
# In bands. The true noise is unknown, but with more than this the historian would have stored most samples.
NOISE_SCALE_RANGE = (0.08, 0.8)
# This fraction of the intervals is left as stored, since the live sensor may itself report on change.
ON_CHANGE_FRACTION = 0.25


class HistorianCompression(NamedTuple):
    kind: Literal["on change", "within a deadband", "as straight lines"]
    stored_signal: Signal
    band: float  # maximum deviation of a dropped sample from the stored signal
    resolution: float  # the sensor's resolution, or 0
    scan_interval_us: int  # interval between the samples that the historian received


def detect_compression(signal: Signal) -> HistorianCompression | None:
    """Return the compression of `signal`, or None if it is complete or has only lost samples at random."""
    is_valid = np.isfinite(signal.value)
    time = signal.time[is_valid]
    value = signal.value[is_valid]
    if len(time) < 3 or value.min() == value.max():
        return None
    gaps_us = np.diff(time)
    resolution = _estimate_resolution(value)
    scan_interval_us = max(int(np.quantile(gaps_us, 0.02)), 1)
    has_changed = np.diff(value, prepend=np.nan) != 0
    if np.mean(np.abs(gaps_us - np.median(gaps_us)) <= 0.25 * np.median(gaps_us)) < 0.8:
        # A historian also stores a constant value periodically.
        if has_changed.mean() > 0.9 and len(time) < MIN_POINTS:
            return HistorianCompression("on change", signal, 0, resolution, scan_interval_us)
        if has_changed.mean() > 0.7 and (band := _estimate_deadband(time[has_changed], value[has_changed])):
            kind: Literal["on change", "within a deadband"] = "within a deadband"
            if band < 1.5 * resolution:
                kind = "on change"
                band = 0
            return HistorianCompression(kind, signal, band, resolution, scan_interval_us)
        band = _estimate_line_tolerance(time, value)
        return (
            HistorianCompression("as straight lines", signal, band, resolution, scan_interval_us)
            if band > 1.5 * resolution
            else None
        )

    if has_changed.mean() < 0.7:
        band = _estimate_deadband(time[has_changed], value[has_changed])
        # A deadband gives steps of about its own size. A coarse sensor with a noisy last digit gives larger ones.
        has_small_steps = np.median(np.abs(np.diff(value[has_changed]))) < 3 * band
        if (
            has_small_steps
            and 1.5 * resolution < band < 0.5 * value.std()
            and np.ptp(np.quantile(np.diff(time[has_changed]), [0.2, 0.8])) > scan_interval_us
        ):
            return HistorianCompression(
                "within a deadband", _select_samples(signal, is_valid, has_changed), band, resolution, scan_interval_us
            )
    rounding_error = max(resolution, 1e-6 * np.abs(value).max())
    is_corner = np.concatenate([[True], np.abs(_compute_chord_deviations(time, value)) > 1.01 * rounding_error, [True]])
    # Only interpolation gives exactly linear ramps between sharp corners.
    if has_changed.mean() > 0.7 and is_corner.mean() < 0.7 and is_corner.sum() >= MIN_POINTS:
        band = float(np.quantile(np.abs(_compute_chord_deviations(time[is_corner], value[is_corner])), 0.25))
        if 5 * rounding_error < band < value.std():
            return HistorianCompression(
                "as straight lines", _select_samples(signal, is_valid, is_corner), band, resolution, scan_interval_us
            )
    return None


def _select_samples(signal: Signal, is_valid: Floats, is_selected: Floats) -> Signal:
    """Return the valid samples that `is_selected` marks, and each sample at which `is_valid` changes."""
    is_kept = np.diff(is_valid, prepend=False)
    is_kept[is_valid] |= is_selected
    is_kept[-1] = True
    return Signal(signal.time[is_kept], signal.value[is_kept], signal.unit)


def _estimate_resolution(value: Floats) -> float:
    steps = np.diff(np.unique(value))
    min_step = float(np.median(steps[steps < 1.5 * steps.min()]))
    return min_step if np.mean(np.abs(steps / min_step - np.rint(steps / min_step)) < 0.1) > 0.9 else 0.0


def _compute_chord_deviations(time: Ints, value: Floats) -> Floats:
    """Return the deviation of each sample from the line between its neighbours."""
    fraction = (time[1:-1] - time[:-2]) / (time[2:] - time[:-2])
    return value[1:-1] - value[:-2] - fraction * (value[2:] - value[:-2])


def _estimate_deadband(time: Ints, value: Floats) -> float:
    """Return the size just above which the steps cluster, regardless of their duration, or 0 if there is none."""
    steps = np.abs(np.diff(value))
    gaps_us = np.diff(time)
    if len(steps) < MIN_POINTS:
        return 0.0
    band = float(np.quantile(steps, MAX_HEARTBEAT_FRACTION))
    slow_steps = steps[gaps_us >= np.quantile(gaps_us, 0.75)]
    fast_steps = steps[gaps_us <= np.quantile(gaps_us, 0.25)]
    is_clustered = np.mean(steps < 1.5 * band) > 0.25 and np.median(slow_steps) < 1.3 * np.median(fast_steps)
    return band if is_clustered else 0.0


def _estimate_line_tolerance(time: Ints, value: Floats) -> float:
    """Return the tolerance of swinging-door compression, or 0 if there is none.

    Each stored sample deviates by about the tolerance from the line between its neighbours, regardless of the gaps. If
    samples were lost at random, the deviation grows with the gaps or, where it is all noise, has a longer tail.
    """
    if len(time) < MIN_POINTS:
        return 0.0
    deviations = np.abs(_compute_chord_deviations(time, value))
    gaps_us = np.diff(time)
    short_gap_deviation, *_, long_gap_deviation = map(
        np.median, np.array_split(deviations[np.argsort(-1 / gaps_us[1:] - 1 / gaps_us[:-1])], 4)
    )
    band, median, upper_decile = np.quantile(deviations, [0.25, 0.5, 0.9])
    return (
        float(band)
        if upper_decile < 2.33 * median and median < value.std() and long_gap_deviation < 1.25 * short_gap_deviation
        else 0.0
    )


def resample_signal(
    compression: HistorianCompression, period_us: int, end_us: int, max_gap_us: int, rng: np.random.Generator
) -> Signal:
    """Return samples up to `end_us`, except after an invalid sample or within a gap longer than `max_gap_us`."""
    time, value, unit = compression.stored_signal
    band = compression.band
    step_us = max(
        min(compression.scan_interval_us, period_us),
        period_us // MAX_SAMPLES_PER_TICK,
        (end_us - time[0]) // MAX_SAMPLES,
    )
    gaps_us = np.diff(time, append=end_us + 1)
    sample_counts = np.where(
        gaps_us <= max_gap_us, np.maximum(np.rint(gaps_us / step_us).astype(int), 1), 1
    ) * np.isfinite(value)
    source_index = np.repeat(np.arange(len(time)), sample_counts)
    elapsed_us = (np.arange(len(source_index)) - (sample_counts.cumsum() - sample_counts)[source_index]) * step_us
    rise = np.nan_to_num(np.diff(value, append=np.nan))
    if compression.kind != "as straight lines":
        rise = rise.clip(-band, band)
    times = time[source_index] + elapsed_us
    values = value[source_index] + rise[source_index] * elapsed_us / gaps_us[source_index]

    interval_index = np.unique((times - times[0]) // (NOISE_INTERVAL_TICKS * period_us), return_inverse=True)[1]
    noise_scales = np.exp(
        rng.uniform(np.log(NOISE_SCALE_RANGE[0]), np.log(NOISE_SCALE_RANGE[1]), int(interval_index[-1]) + 1)
    )
    offsets = values - value[source_index] + band * noise_scales[interval_index] * rng.standard_normal(len(times))
    values = value[source_index] + (
        np.rint(offsets / compression.resolution) * compression.resolution if compression.resolution else offsets
    )
    if compression.kind == "as straight lines":  # No live device sends lines: one is known only at its end.
        return Signal(times, values, unit)
    is_on_change = (rng.random(interval_index[-1] + 1) < ON_CHANGE_FRACTION)[interval_index]
    is_sent = ~is_on_change | (elapsed_us == 0)
    return Signal(times[is_sent], np.where(is_on_change, value[source_index], values)[is_sent], unit)
