"""Generates training batches: streams with new random faults, processed by the same code as at the edge."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from steadfuse.enums import Fault
from steadfuse.recording import Bools, Floats, Ints, Recording
from steadfuse.simulation.fault_injection import FaultInjection, inject_faults
from steadfuse_cloud.fitting.training_data import TrainingData
from steadfuse_cloud.training.augmentation import AugmentedSegment, SegmentAugmenter
from steadfuse_cloud.training.fault_sampler import FaultSampler, sample_log_uniform
from steadfuse_edge.fusion.fault_category import BIAS_OR_GAIN_CODES
from steadfuse_edge.fusion.features import FeatureExtractor
from steadfuse_edge.fusion.parameters import DEFAULT_PARAMETERS
from steadfuse_edge.fusion.regression_bank import (
    TrustSelection,
    compute_terms,
    create_steady_lags,
    predict_targets,
    standardise_frames,
)
from steadfuse_edge.fusion.residuals import EXTRAPOLATION_ERROR, ResidualGenerator
from steadfuse_edge.preprocess.frames import FRESH, LEVEL, MAX_STEP, MEAN, FrameBuilder, detect_data_loss
from steadfuse_edge.running_statistics import compute_ewma, forward_fill

UNLABELLED = -100  # torch's cross-entropy ignores this label.
FLAG_BLOCK_TICKS = 8  # The simulated flags are constant within a block of this length.
# For this many ticks after a fault, the features cannot yet show that it has ended.
GRACE_TICKS = {Fault.IMPULSE: 24, Fault.GAIN: 14, Fault.BIAS: 8, Fault.NOISE: 8, Fault.STUCK: 2, Fault.DROPOUT: 0}


class TrainingBatch(NamedTuple):
    """The arrays are (tick, stream, sensor, …)."""

    features: Floats
    context: Floats
    labels: Ints
    is_faulty: Bools
    is_trusted: Bools
    level: Floats  # the level without the fault; NaN where unknown
    truth: Floats  # (tick, stream): the estimate's target; NaN where unknown


class BatchGenerator:
    def __init__(self, data: TrainingData, tick_range: range, stream_ticks: int, stream_count: int) -> None:
        self.data = data
        self.tick_range = tick_range
        self.stream_count = stream_count
        self.stream_ticks = min(stream_ticks, len(tick_range)) // FLAG_BLOCK_TICKS * FLAG_BLOCK_TICKS
        self.frame_builder = FrameBuilder(data.sensors, data.period_us)
        self.residual_generator = ResidualGenerator(data.sensors, data.tables)
        self.feature_extractor = FeatureExtractor(data.sensors, data.period_us, data.tables)
        self.augmenter = SegmentAugmenter(data)
        self.fault_sampler = FaultSampler(data)
        self.sensor_indexes = {sensor.name: index for index, sensor in enumerate(data.sensors)}
        # Streams are sampled more often where the plant is active than where it is idle.
        movement = np.abs(np.diff(self.augmenter.levels[tick_range.start : tick_range.stop], axis=0, prepend=0)).mean(
            axis=1
        )
        cumulative_movement = np.concatenate([[0], movement.cumsum()])
        start_weights = cumulative_movement[self.stream_ticks :] - cumulative_movement[: -self.stream_ticks]
        self.cumulative_start_weights = (start_weights + 0.2 * start_weights.mean() + 1e-9).cumsum()
        jitter = np.abs(np.diff(data.residuals[..., -1], axis=0, prepend=0))
        self.residual_jitter = uniform_filter1d(jitter, 65, axis=0) + 0.05 * jitter.mean(axis=0) + 1e-6
        # Residuals whose size varies between parts of the recording will also vary in future data.
        sizes = [np.abs(part).mean(axis=0) + 1e-6 for part in np.array_split(data.residuals[..., -1], 5)]
        self.residual_variability = min(float(np.log(sizes).std(axis=0).mean()), 0.4)

    def sample_batch(self, rng: np.random.Generator) -> TrainingBatch:
        data = self.data
        tables = self.data.tables
        tick_count = self.stream_ticks
        segments = [
            self.augmenter.sample_segment(self._sample_start_row(rng), tick_count, rng)
            for _ in range(self.stream_count)
        ]
        first_ticks = data.first_tick + np.array([segment.start_row for segment in segments])
        injections = [self.fault_sampler.sample_faults(start, tick_count, rng) for start in first_ticks]
        clean_frames = self._build_frames([segment.signals for segment in segments], first_ticks)
        frames = self._build_frames(
            [_apply_noise_and_faults(*pair) for pair in zip(segments, injections, strict=True)], first_ticks
        )

        standardised = standardise_frames(clean_frames, tables.centre, tables.scale)
        is_missing = detect_data_loss(frames, self.residual_generator.dropout_timeouts_us)
        # Shared noise must not count as a fault's effect, or every fault during it would be labelled immediately.
        fault_free_frames = clean_frames.copy()
        if noisy_streams := [stream for stream, segment in enumerate(segments) if segment.has_shared_noise]:
            fault_free_frames[:, noisy_streams] = self._build_frames(
                [_apply_noise_and_faults(segments[stream], []) for stream in noisy_streams], first_ticks[noisy_streams]
            )
        labels, is_faulty, is_flagged = self._build_labels(injections, first_ticks, frames, fault_free_frames, rng)
        labels[is_missing] = UNLABELLED
        is_trusted: Bools = ~(is_flagged | is_missing).reshape(-1, FLAG_BLOCK_TICKS, *is_missing.shape[1:]).any(axis=1)
        error = self._sample_model_error(segments, standardised, clean_frames[..., FRESH] > 0, rng)

        residual_state = self.residual_generator.create_state(self.stream_count)
        feature_state = self.feature_extractor.create_state(self.stream_count)
        parts = []
        for block, start in enumerate(range(0, tick_count, FLAG_BLOCK_TICKS)):
            rows = slice(start, start + FLAG_BLOCK_TICKS)
            trust = TrustSelection(tables, is_trusted[block])
            residuals, residual_state = self.residual_generator.step(residual_state, frames[rows], trust, error[rows])
            features, feature_state = self.feature_extractor.step(feature_state, frames[rows], residuals, trust)
            parts.append(features)
        level = np.where(clean_frames[..., FRESH] > 0, standardised[..., LEVEL], np.nan)
        truth = [
            data.truth[segment.start_row : segment.start_row + tick_count] + (0 if segment.is_unmodified else np.nan)
            for segment in segments
        ]
        return TrainingBatch(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.context for part in parts]),
            labels,
            is_faulty,
            is_trusted.repeat(FLAG_BLOCK_TICKS, axis=0),
            level,
            np.stack(truth, axis=1).astype(np.float32),
        )

    def _sample_start_row(self, rng: np.random.Generator) -> int:
        return self.tick_range.start + int(
            self.cumulative_start_weights.searchsorted(rng.random() * self.cumulative_start_weights[-1])
        )

    def _build_frames(self, streams: list[Recording], first_ticks: Ints) -> Floats:
        return self.frame_builder.step(
            self.frame_builder.create_state(len(streams)), streams, first_ticks, self.stream_ticks
        )

    def _build_labels(
        self,
        injections: list[list[FaultInjection]],
        first_ticks: Ints,
        frames: Floats,
        clean_frames: Floats,
        rng: np.random.Generator,
    ) -> tuple[Ints, Bools, Bools]:
        """Return the labels, the true fault mask, and simulated flags, some of which are false."""
        tables = self.data.tables
        period_us = self.data.period_us
        sensor_count = len(self.sensor_indexes)
        effect = np.nan_to_num((frames - clean_frames) / tables.scale).astype(np.float32)
        level_effect = np.abs(effect[..., LEVEL]) / tables.mean_residual_sigma[1, :sensor_count, -1]
        level_effect += np.abs(effect[..., MEAN]) * self.feature_extractor.is_oscillating * 3
        level_effect = compute_ewma(
            level_effect.clip(max=1e3), np.zeros((len(first_ticks), 1, sensor_count), np.float32), (6.0,)
        )[0][:, 0]
        relative_jitter = self.residual_jitter[
            first_ticks - self.data.first_tick + np.arange(self.stream_ticks)[:, None]
        ] / self.residual_jitter.mean(axis=0)
        labels = np.zeros(level_effect.shape, np.int64)
        is_faulty = np.zeros(level_effect.shape, bool)
        is_flagged = np.zeros(level_effect.shape, bool)
        for stream, (faults, first_tick) in enumerate(zip(injections, first_ticks, strict=True)):
            for fault in faults:
                sensor = self.sensor_indexes[fault.sensor]
                start, end = (time // period_us - first_tick + 1 for time in (fault.start_us, fault.end_us))
                fault_index = np.s_[start:end, stream, sensor]
                if fault.kind.code in BIAS_OR_GAIN_CODES:
                    # A gain is visible sooner while the jitter is low. A bias may be confused with slow drift of the
                    # residuals.
                    jitter_scale = 1 if fault.kind == Fault.BIAS else relative_jitter[start:end, stream, sensor]
                    visible_delay = _find_first_true(
                        level_effect[fault_index] > jitter_scale * (1 if fault.kind == Fault.BIAS else 0.3)
                    )
                    flag_delay = _find_first_true(
                        level_effect[fault_index] > jitter_scale * sample_log_uniform(rng, 1.5, 7)
                    )
                else:
                    threshold = 0 if fault.kind == Fault.STUCK else 1
                    visible_delay = _find_first_true(
                        np.abs(effect[fault_index][:, MAX_STEP]) + np.abs(effect[fault_index][:, LEVEL]) > threshold
                    )
                    flag_delay = visible_delay + int(rng.exponential(2))
                interval_ticks = self.data.sensors[sensor].interval_us // period_us
                grace_ticks = GRACE_TICKS[fault.kind] + min(2 * interval_ticks, 30)
                is_faulty[fault_index] = True
                labels[start : end + grace_ticks, stream, sensor] = UNLABELLED
                if fault.kind != Fault.DROPOUT:
                    labels[start + visible_delay : end, stream, sensor] = fault.kind.code
                if start + flag_delay < end and rng.random() < 0.93:
                    # Late and false flags train the network to rely on the features and not on the flag.
                    clear_row = end + DEFAULT_PARAMETERS.clear_delay_ticks
                    clear_row += int(rng.integers(grace_ticks + 8 if rng.random() < 0.6 else 200))
                    is_flagged[
                        -(-(start + flag_delay + 1) // FLAG_BLOCK_TICKS) * FLAG_BLOCK_TICKS : clear_row, stream, sensor
                    ] = True
            for _ in range(rng.poisson(self.stream_ticks * sensor_count / 3500)):
                start = rng.integers(self.stream_ticks)
                is_flagged[start : start + rng.integers(20, 250), stream, rng.integers(sensor_count)] = True
        return labels, is_faulty, is_flagged

    def _sample_model_error(
        self, segments: list[AugmentedSegment], standardised: Floats, is_fresh: Bools, rng: np.random.Generator
    ) -> Floats:
        """Return an error to add to the predictions, so that healthy residuals resemble those of future data.

        The tables overfit their own recording, and the network would memorise its residuals. They are therefore
        replaced by a random blend of out-of-fold residuals.
        """
        data = self.data
        tables = self.data.tables
        tick_count = self.stream_ticks
        sensor_count = len(self.sensor_indexes)
        level = standardised[..., LEVEL]
        fitted_residuals = (
            level[..., None]
            - predict_targets(tables, compute_terms(standardised, create_steady_lags(standardised[0]))[0])[
                :, :, :sensor_count
            ]
        )
        error = forward_fill(fitted_residuals, is_fresh, np.zeros_like(fitted_residuals[0]))
        range_excess = np.maximum(np.maximum(level - tables.level_bounds[1], tables.level_bounds[0] - level), 0).max(
            axis=-1
        )
        for stream, segment in enumerate(segments):
            angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.5 else rng.choice([0, np.pi]) + rng.normal(0, 0.3)
            size = sample_log_uniform(rng, 0.85, 1.2 + self.residual_variability) * np.sqrt(segment.amplitude_scale)
            other_row = self._sample_start_row(rng)
            error[:, stream] -= (
                np.float32(size * np.cos(angle)) * data.residuals[segment.start_row : segment.start_row + tick_count]
            )
            # The blended residuals are scaled to this segment's jitter, so that a quiet interval stays quiet.
            jitter_ratio = (
                self.residual_jitter[segment.start_row : segment.start_row + tick_count]
                / self.residual_jitter[other_row : other_row + tick_count]
            ).clip(0, 2)
            error[:, stream] -= (size * np.sin(angle) * jitter_ratio)[..., None] * data.residuals[
                other_row : other_row + tick_count
            ]
            # Beyond the healthy range, each sensor has its own nonlinearity.
            curvature = rng.normal(0, 0.5 * EXTRAPOLATION_ERROR, sensor_count).astype(np.float32)
            extrapolation_error = range_excess[:, stream, None] * curvature * (np.abs(level[:, stream]) > 2)
            error[:, stream] += extrapolation_error[..., None] - (
                extrapolation_error[:, tables.predictors[:sensor_count], None] * self._signed_predictor_weights
            ).sum(axis=2)
        # The error fades in, because the lag filters' initial settling error is real.
        return error * (1 - np.exp(-np.arange(tick_count, dtype=np.float32) / 40))[:, None, None, None]

    @property
    def _signed_predictor_weights(self) -> Floats:
        """The signed weight (sensor, predictor, mask) of each predictor in each prediction."""
        tables = self.data.tables
        sensor_count = len(self.sensor_indexes)
        signs = np.sign(np.take_along_axis(self.augmenter.directions, tables.predictors[:sensor_count], axis=1))
        return (tables.predictor_weights[:sensor_count].swapaxes(1, 2) * signs[..., None]).astype(np.float32)


def _apply_noise_and_faults(segment: AugmentedSegment, injections: list[FaultInjection]) -> Recording:
    return {
        name: inject_faults(name, signal._replace(value=signal.value + segment.noise[name]), injections)
        for name, signal in segment.signals.items()
    }


def _find_first_true(condition: Bools) -> int:
    return int(condition.argmax()) if condition.any() else 1 << 30
