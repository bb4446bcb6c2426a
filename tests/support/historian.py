"""A plant of four related sensors at 1 Hz, and the compression methods of historians."""

import numpy as np
from scipy.signal import lfilter

from steadfuse.recording import Signal
from steadfuse.timestamps import SECOND_US

START_US = 1_767_225_600 * SECOND_US
# Each sensor's mean, its gain from the load, its lag in seconds, and its noise as a fraction of the gain.
SENSORS = {
    "flow": (40, 8, 2, 0.02),
    "pressure": (3, 0.4, 4, 0.03),
    "current": (12, 2, 1, 0.04),
    "heat": (60, 5, 30, 0.01),
}
DEADBAND_FRACTION = 0.1  # of a sensor's gain


def apply_lag(values, seconds):
    return lfilter([1 / seconds], [1, 1 / seconds - 1], values)


def simulate_plant(seconds, seed):
    rng = np.random.default_rng(seed)
    load = apply_lag(apply_lag(rng.uniform(-1.8, 1.8, seconds // 200 + 1).repeat(200)[:seconds], 25), 25)
    time = START_US + SECOND_US * np.arange(seconds)
    return {
        name: Signal(time, mean + gain * (apply_lag(load, lag) + noise * rng.standard_normal(seconds)))
        for name, (mean, gain, lag, noise) in SENSORS.items()
    }


def quantise_signal(signal, band):
    return Signal(signal.time, np.rint(signal.value / band) * band)


def compress_deadband(signal, band):
    kept_indices = [0]
    for index, value in enumerate(signal.value):
        if abs(value - signal.value[kept_indices[-1]]) >= 0.999 * band:
            kept_indices.append(index)
    return Signal(signal.time[kept_indices], signal.value[kept_indices])


def compress_swinging_door(signal, band):
    kept_indices = [0]
    low = -np.inf
    high = np.inf
    for index in range(1, len(signal.time)):
        if not low <= (signal.value[index] - signal.value[kept_indices[-1]]) / (index - kept_indices[-1]) <= high:
            kept_indices = [*kept_indices, index - 1]
            low = -np.inf
            high = np.inf
        rise = signal.value[index] - signal.value[kept_indices[-1]]
        run = index - kept_indices[-1]
        low = max(low, (rise - band) / run)
        high = min(high, (rise + band) / run)
    return Signal(signal.time[kept_indices], signal.value[kept_indices])


def export_repeated(signal, band):
    compressed = compress_deadband(signal, band)
    return Signal(signal.time, compressed.value[compressed.time.searchsorted(signal.time, "right") - 1])


def export_interpolated(signal, band):
    compressed = compress_swinging_door(signal, band)
    return Signal(signal.time, np.interp(signal.time, compressed.time, compressed.value).round(5))


def keep_all_samples(signal, _band):
    return signal


# Each case has the transform of the live samples, and the further transform of the export.
COMPRESSION_CASES = {
    "whole": (keep_all_samples, keep_all_samples),
    "on change": (quantise_signal, compress_deadband),
    "deadband": (keep_all_samples, compress_deadband),
    "deadband, repeated": (keep_all_samples, export_repeated),
    "swinging door": (keep_all_samples, compress_swinging_door),
    "swinging door, interpolated": (keep_all_samples, export_interpolated),
}


def transform_recording(transform, recording):
    return {name: transform(signal, DEADBAND_FRACTION * SENSORS[name][1]) for name, signal in recording.items()}
