"""Computes the vibration network's input: a short spectrogram of each window."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from steadfuse.errors import SteadfuseError
from steadfuse.recording import Floats, Ints

FFT_LENGTH = 64  # samples in a frame
SPECTROGRAM_STEP_COUNT = 8  # time steps in a window
BAND_COUNT = 26  # of 32; the higher bands show the recorder's anti-alias filter, which would reveal its sample rate
MIN_WINDOW_SAMPLES = FFT_LENGTH * (SPECTROGRAM_STEP_COUNT + 1) // 2  # one frame for each step, overlapping by half


def compute_spectrograms(
    samples: Floats, window_samples: int, model_rate_hz: float | None, sample_rate_hz: float | None
) -> tuple[Ints, Floats]:
    """Split `samples` (sample, channel) at `sample_rate_hz` into windows of `window_samples` at `model_rate_hz`.

    Return each window's last row and its log power (window, channel, step, band). Windows with a gap are omitted.
    """
    window_rows = window_samples
    if model_rate_hz and sample_rate_hz:
        if sample_rate_hz < 0.99 * model_rate_hz:
            raise SteadfuseError(
                f"the recording is sampled at {sample_rate_hz:g} Hz, and the model needs {model_rate_hz:g} Hz or more"
            )
        window_rows = round(window_samples * sample_rate_hz / model_rate_hz)
    window_count = len(samples) // window_rows
    windows = samples[: window_count * window_rows].reshape(window_count, window_rows, samples.shape[1]).swapaxes(1, 2)
    complete_indexes = np.flatnonzero(~np.isnan(windows).any(axis=(1, 2)))
    windows = windows[complete_indexes] - windows[complete_indexes].mean(axis=-1, keepdims=True)
    if window_rows != window_samples:
        # Truncating the spectrum applies the low-pass filter and the decimation together.
        windows = np.fft.irfft(np.fft.rfft(windows), window_samples) * window_samples / window_rows
    frames = sliding_window_view(windows, FFT_LENGTH, axis=-1)[:, :, :: FFT_LENGTH // 2]
    power = np.abs(np.fft.rfft(frames * np.hanning(FFT_LENGTH))[..., :BAND_COUNT]) ** 2
    steps = np.stack([part.mean(axis=2) for part in np.array_split(power, SPECTROGRAM_STEP_COUNT, axis=2)], axis=2)
    return (complete_indexes + 1) * window_rows - 1, np.log(steps + 1e-30)
