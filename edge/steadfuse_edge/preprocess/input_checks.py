"""Compare a sensor's first live samples with its training data: sample rate, scale and noise."""

from collections.abc import Iterator
from statistics import median

import numpy as np

from steadfuse.recording import Floats, Signal
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.fusion.regression_bank import RegressionTables
from steadfuse_edge.preprocess.frames import FRESH, LEVEL, ROUGHNESS
from steadfuse_edge.preprocess.sensor_spec import SensorSpec

# How much data each check waits for.
TIMING_BLOCK_COUNT = 8
SCALE_FRAME_COUNT = 5
NOISE_FRAME_COUNT = 30
MAX_RATE_RATIO = 1.5
MAX_NOISE_RATIO = 5.0
MIN_MOVEMENT_FRACTION = 0.5  # of the healthy standard deviation, within `NOISE_FRAME_COUNT` frames
# For each possible cause, the factor and the offset from the trained unit to the live one.
UNIT_CONVERSIONS = {
    **{f"it is {10**power} times too large": (10.0**power, 0.0) for power in (1, 2, 3)},
    **{f"it is {10**power} times too small": (0.1**power, 0.0) for power in (1, 2, 3)},
    "it is in °F and training was in °C": (1.8, 32.0),
    "it is in °C and training was in °F": (1 / 1.8, -32 / 1.8),
    "it is in K and training was in °C": (1.0, 273.15),
    "it is in °C and training was in K": (1.0, -273.15),
    "it is in psi and training was in bar": (14.5038, 0.0),
    "it is in bar and training was in psi": (1 / 14.5038, 0.0),
}
InputWarning = tuple[str, str]  # its subject, and its text


class SensorInputCheck:
    """The checks for one sensor of one asset. No check depends on a single block or frame."""

    def __init__(self, sensor: SensorSpec, tables: RegressionTables, sensor_index: int) -> None:
        self.sensor = sensor
        self.bounds = (
            tables.centre[sensor_index, LEVEL]
            + tables.scale[sensor_index, LEVEL] * tables.level_bounds[:, sensor_index]
        )
        self.roughness, self.level_sigma = tables.scale[sensor_index, [ROUGHNESS, LEVEL]]
        self._times_us: list[Floats] = []
        self._frames: list[list[float]] = []
        self._has_scale_warning = False
        self.is_timing_checked = False
        self.is_level_checked = False

    def check_block(self, signal: Signal) -> Iterator[InputWarning]:
        self._times_us.append(signal.time[-100:])
        if len(self._times_us) == TIMING_BLOCK_COUNT:
            self.is_timing_checked = True
            yield from self._check_timing()
            self._times_us.clear()

    def check_frames(self, frames: Floats) -> Iterator[InputWarning]:
        for frame in [frame for frame in frames.tolist() if frame[FRESH]][: NOISE_FRAME_COUNT - len(self._frames)]:
            self._frames.append(frame)
            if len(self._frames) == SCALE_FRAME_COUNT:
                yield from self._check_scale(median(frame[LEVEL] for frame in self._frames))
            elif len(self._frames) == NOISE_FRAME_COUNT:
                self.is_level_checked = True
                if not self._has_scale_warning:
                    yield from self._check_noise(median(frame[ROUGHNESS] for frame in self._frames) / self.roughness)

    def _check_timing(self) -> Iterator[InputWarning]:
        sensor = self.sensor
        intervals_us = np.diff(np.unique(np.concatenate(self._times_us)))
        if len(intervals_us):
            interval_us = float(np.median(intervals_us))
            has_other_rate = not 1 / MAX_RATE_RATIO < interval_us / sensor.interval_us < MAX_RATE_RATIO
            if has_other_rate if sensor.is_regular else interval_us > sensor.dropout_timeout_us:
                yield (
                    "rate",
                    f"{sensor.name} comes every {interval_us / SECOND_US:.3g} s, and came every "
                    f"{sensor.interval_us / SECOND_US:.3g} s in training. "
                    "Match the two, or train on `steadfuse record`",
                )
            elif (
                sensor.historian_compression
                and np.ptp(intervals_us) < 0.2 * interval_us
                and sensor.dropout_timeout_us > 20 * interval_us
            ):
                yield (
                    "rate",
                    f"{sensor.name} comes every {interval_us / SECOND_US:.3g} s, but its history was compressed, so a "
                    f"dropout shows only after {sensor.dropout_timeout_us / SECOND_US:,.0f} s. "
                    "Set its `silence` to detect one sooner",
                )

    def _check_scale(self, level: float) -> Iterator[InputWarning]:
        low, high = self.bounds.tolist()
        # A cold or idle plant may lie somewhat outside its range in training.
        if low - (high - low) / 2 <= level <= high + (high - low) / 2:
            return
        self._has_scale_warning = True
        causes = [
            cause for cause, (factor, offset) in UNIT_CONVERSIONS.items() if low <= (level - offset) / factor <= high
        ]
        # If the range contains zero, any value divided by a large factor lies within it.
        cause = causes[0] if causes and low * high > 0 else "its unit is different"
        verb = "has an amplitude of" if self.sensor.is_oscillating else "reads"
        yield (
            "scale",
            f"{self.sensor.name} {verb} {level:.4g}, and lay between {low:.4g} and {high:.4g} in training. Unless "
            f"the plant has changed, perhaps {cause}: see `scale` and `offset` under [[sources]]",
        )

    def _check_noise(self, ratio: float) -> Iterator[InputWarning]:
        if ratio > MAX_NOISE_RATIO:
            yield (
                "noise",
                f"{self.sensor.name} is {ratio:.0f} times as noisy as in training, and may be flagged for it. If "
                "that history was averaged or compressed, train on `steadfuse record`",
            )
        elif 0 < ratio < 1 / (2 * MAX_NOISE_RATIO) and self.sensor.is_regular and self._is_moving():
            yield "noise", f"{self.sensor.name} is {1 / ratio:.0f} times as smooth as in training. Is it filtered now?"

    def _is_moving(self) -> bool:
        """Return whether the level varies. A plant that is idle, or held constant by a controller, is smooth too."""
        return bool(np.ptp([frame[LEVEL] for frame in self._frames]) > MIN_MOVEMENT_FRACTION * self.level_sigma)
