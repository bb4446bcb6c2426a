"""Designs the preprocessing filters, so that the edge needs no scipy."""

from collections.abc import Sequence

import numpy as np
from scipy import signal as dsp

from steadfuse.config.sensors import (
    ButterworthConfig,
    FilterConfig,
    OffsetConfig,
    RollingWindowConfig,
    SmoothingConfig,
    SplineConfig,
    ZScoreConfig,
)
from steadfuse.errors import SteadfuseError
from steadfuse.recording import Floats, Signal
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.preprocess.filters import (
    AffineFilter,
    FilterStep,
    FirFilter,
    GapFiller,
    RollingFilter,
    ToneTracker,
    apply_filters,
)

MAX_RESPONSE_SAMPLES = 50_000
MIN_TAP_FRACTION = 1e-7  # Taps below this fraction of the impulse response's peak are truncated.


def design_filters(
    name: str, filters: Sequence[FilterConfig], healthy: Signal, interval_us: int
) -> tuple[FilterStep, ...]:
    steps: list[FilterStep] = []
    for config in filters:
        match config:
            case OffsetConfig():
                steps.append(AffineFilter(offset=config.value))
            case ZScoreConfig():
                filtered = apply_filters(
                    steps, healthy, np.full(sum(step.history_length for step in steps), np.nan)
                ).value
                steps.append(AffineFilter(offset=-filtered.mean(), factor=1 / (filtered.std() or 1)))
            case RollingWindowConfig():
                steps.append(RollingFilter(step=config.step, sample_count=config.samples))
            case SplineConfig():
                steps.append(GapFiller(interval_us=interval_us, max_gap_samples=config.longest))
            case SmoothingConfig():
                steps.append(_convert_to_fir(name, [config.alpha], [1, config.alpha - 1]))
            case ButterworthConfig():
                rate_hz = SECOND_US / interval_us
                if config.hz >= rate_hz / 2:
                    raise SteadfuseError(
                        f"{name} is sampled at {rate_hz:g} Hz, so a filter must lie below {rate_hz / 2:g} Hz"
                    )
                steps.append(_convert_to_fir(name, *dsp.butter(2, config.hz, config.step, fs=rate_hz)))
    return tuple(steps)


def _convert_to_fir(name: str, numerator: Sequence[float], denominator: Sequence[float]) -> FirFilter:
    response = dsp.lfilter(numerator, denominator, dsp.unit_impulse(2 * MAX_RESPONSE_SAMPLES))
    tap_count = np.flatnonzero(np.abs(response) > MIN_TAP_FRACTION * np.abs(response).max())[-1] + 1
    if tap_count > MAX_RESPONSE_SAMPLES:
        raise SteadfuseError(f"a filter for {name} would span over {MAX_RESPONSE_SAMPLES} samples; raise its frequency")
    taps = response[:tap_count]
    taps[-1] += response[tap_count:].sum()  # This keeps the DC gain exact.
    return FirFilter(taps=tuple(taps))


def compute_power_spectrum(values: Floats) -> tuple[Floats, Floats]:
    """Return frequencies in cycles per sample, and the power at each, scaled so that white noise gives its variance."""
    frequency, density = dsp.welch(values[: 1 << 20], nperseg=min(256, len(values)))
    return frequency[1:-1], density[1:-1] / 2


def estimate_noise_floor(values: Floats) -> float:
    """Return the standard deviation of the noise floor of `values`."""
    return float(np.sqrt(np.quantile(compute_power_spectrum(values)[1], 0.25)))


def design_vibration_filters(
    values: Floats, samples_per_tick: float
) -> tuple[tuple[FilterStep, ...], ToneTracker | None]:
    """Return a low-pass filter and a tracker for the strongest spectral line, each only if it is useful.

    The cutoff lies above the vibration's band, which keeps noise out of the vibration level.
    """
    frequency, power = compute_power_spectrum(values)
    excess_power = np.maximum(power - np.quantile(power, 0.25), 0)
    peak_frequency = frequency[excess_power.argmax()]
    has_spectral_line = (
        excess_power[np.abs(frequency - peak_frequency) <= 0.2 * peak_frequency].sum() > 0.4 * power.sum()
    )
    tone = (
        ToneTracker(cycles_per_sample=peak_frequency)
        if has_spectral_line and peak_frequency * samples_per_tick >= 2 and peak_frequency < 0.3
        else None
    )
    cutoff = 1.5 * frequency[np.searchsorted(excess_power.cumsum(), 0.9 * excess_power.sum())]
    if cutoff > 0.3 or cutoff * samples_per_tick < 8:
        return (), tone
    return (FirFilter(taps=tuple(dsp.firwin(int(3 / cutoff) | 1, cutoff, fs=1))),), tone
