"""The learned methods of the published comparison, trained on injected faults like the fusion network."""

import numpy as np
import torch
from scipy.signal import lfilter
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import Tensor, nn

from benchmarks.comparison.trials import SETTLING_TICKS, Method, MethodOutput, TrialSet, score_method
from steadfuse.recording import Floats, Ints
from steadfuse.simulation import pump
from steadfuse_cloud.evaluation.scores import DetectionScores
from steadfuse_edge.preprocess.frames import FLAT_S, LEVEL, MAX_STEP, MEAN, ROUGHNESS
from steadfuse_edge.running_statistics import count_run_lengths, forward_fill

SVM_STRIDE = 5
SVM_SAMPLES = 4000


def train_lstm(training_set: TrialSet, step_count: int) -> Method:
    """Train an LSTM that estimates the load from every column of every sensor's frame."""
    torch.manual_seed(0)

    def build_inputs(trial_set: TrialSet) -> Tensor:
        standardised = np.concatenate(
            [trial_set.scaled[..., :1].clip(-5, 5), np.arcsinh(trial_set.scaled[..., 1:])], axis=-1
        )
        return torch.from_numpy(standardised).flatten(2)

    x = build_inputs(training_set)
    y = torch.from_numpy(training_set.truth).float()
    cell = nn.LSTM(x.shape[-1], 64)
    head = nn.Linear(64, 1)
    parameters = [*cell.parameters(), *head.parameters()]
    optimiser = torch.optim.Adam(parameters)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=step_count)
    for _ in range(step_count):
        trials = torch.randint(x.shape[1], (16,))
        optimiser.zero_grad()
        nn.functional.mse_loss(
            head(cell(x[:, trials])[0])[SETTLING_TICKS:, :, 0], y[SETTLING_TICKS:, trials]
        ).backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimiser.step()
        schedule.step()
    return lambda trial_set: MethodOutput(head(cell(build_inputs(trial_set))[0])[..., 0].detach().numpy())


def train_svm(healthy: TrialSet, training_set: TrialSet, validation: TrialSet) -> Method:
    """Train one SVM per sensor, on running statistics of all sensors and of their cross-prediction residuals."""
    sensor_count = healthy.scaled.shape[2]

    def compute_running_mean(x: Floats, time_constant_ticks: float) -> Floats:
        return lfilter([1 / time_constant_ticks], [1, 1 / time_constant_ticks - 1], x, axis=0)

    def build_regressors(trial_set: TrialSet, sensor: int) -> Floats:
        others = np.delete(trial_set.scaled[..., LEVEL], sensor, axis=-1)
        return np.concatenate(
            [others, compute_running_mean(others, 10), compute_running_mean(others, 30), others[..., :1] * 0 + 1],
            axis=-1,
        )

    coefficients = [
        np.linalg.lstsq(
            np.vstack(build_regressors(healthy, index)[100:]), healthy.scaled[100:, :, index, LEVEL].ravel()
        )[0]
        for index in range(sensor_count)
    ]

    def build_features(trial_set: TrialSet, sensor: int) -> Floats:
        predicted = np.stack(
            [build_regressors(trial_set, index) @ coefficients[index] for index in range(sensor_count)], axis=-1
        )
        residuals = trial_set.scaled[..., LEVEL] - predicted
        sensor_frames = trial_set.scaled[:, :, sensor]
        residual = residuals[..., sensor]
        columns = [
            *(compute_running_mean(sensor_frames[..., column], 10) for column in (MAX_STEP, ROUGHNESS, MEAN)),
            sensor_frames[..., FLAT_S],
            10 * compute_running_mean(residual * predicted[..., sensor], 30),
            10 * compute_running_mean(np.abs(np.diff(residual, axis=0, prepend=0)), 20),
            compute_running_mean(trial_set.scaled[..., ROUGHNESS].mean(axis=-1), 10),
        ]
        return np.arcsinh(
            np.concatenate([np.stack(columns, axis=-1), 10 * np.abs(compute_running_mean(residuals, 20))], axis=-1)
        )

    labels = DetectionScores(
        training_set.trials, list(pump.PUMP_SENSORS), pump.PUMP_PERIOD_US, np.zeros(training_set.scaled.shape[:3], int)
    ).true_codes
    rng = np.random.default_rng(0)
    classifiers = []
    for sensor in range(sensor_count):
        x = np.vstack(build_features(training_set, sensor)[SETTLING_TICKS:])
        y = labels[SETTLING_TICKS:, :, sensor].ravel()
        sample_weights = 1 / np.sqrt(np.bincount(y)[y])
        rows = rng.choice(len(y), SVM_SAMPLES, replace=False, p=sample_weights / sample_weights.sum())
        search = GridSearchCV(make_pipeline(StandardScaler(), SVC()), {"svc__C": [3, 30, 300]}, cv=3)
        classifiers.append(search.fit(x[rows], y[rows]))

    def classify_ticks(trial_set: TrialSet) -> Ints:
        codes = [
            classifier.predict(np.vstack(build_features(trial_set, index)[::SVM_STRIDE]))
            for index, classifier in enumerate(classifiers)
        ]
        return np.stack(codes, axis=-1).reshape(-1, len(trial_set.trials), sensor_count)

    def debounce_codes(codes: Ints, on_delay_count: int) -> MethodOutput:
        """Raise a flag after `on_delay_count` consecutive fault codes, and clear it after four healthy ones."""
        initial_counts = np.zeros(codes.shape[1:], int)
        is_settled = (count_run_lengths(codes > 0, initial_counts) >= on_delay_count) | (
            count_run_lengths(codes == 0, initial_counts) >= 4
        )
        return MethodOutput(
            codes=forward_fill(codes[..., None], is_settled, initial_counts[..., None])[..., 0].repeat(
                SVM_STRIDE, axis=0
            )
        )

    validation_codes = classify_ticks(validation)
    on_delay_count = max(
        range(1, 9),
        key=lambda count: score_method(lambda _: debounce_codes(validation_codes, count), validation)["macro F1"],
    )
    return lambda trial_set: debounce_codes(classify_ticks(trial_set), on_delay_count)
