"""Fits the regression bank: the predictors, one regression per predictor mask, and their cross-validated errors."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from steadfuse.recording import Bools, Floats, Ints
from steadfuse_cloud.fitting.ranges import compute_range_margin
from steadfuse_edge.fusion.regression_bank import (
    MAX_PREDICTOR_COUNT,
    RESIDUAL_TIME_CONSTANTS_TICKS,
    TERMS_PER_PREDICTOR,
    build_regressors,
    encode_predictor_mask,
    get_pair_indexes,
)
from steadfuse_edge.running_statistics import compute_ewma, forward_fill

FOLD_COUNT = 5
MAX_ROWS = 100_000  # A regression on about fifty terms gains nothing from more rows.
MIN_SIGMA = 0.01
EXCLUDING_PENALTY = 1e9  # This ridge penalty removes a term.
# Each row penalises (levels, short lags, long lags, products). The simplest model comes first.
RIDGE_PENALTIES = [
    (EXCLUDING_PENALTY, EXCLUDING_PENALTY, EXCLUDING_PENALTY, EXCLUDING_PENALTY),
    *((ridge, EXCLUDING_PENALTY, EXCLUDING_PENALTY, EXCLUDING_PENALTY) for ridge in (1e-1, 1e-3, 1e-5)),
    *((ridge, ridge * 10, EXCLUDING_PENALTY, EXCLUDING_PENALTY) for ridge in (1e-3, 1e-5)),
    *((ridge, EXCLUDING_PENALTY, EXCLUDING_PENALTY, product) for ridge, product in ((1e-3, 1e-2), (1e-5, 1e-4))),
    *((ridge, ridge, ridge * 10, EXCLUDING_PENALTY) for ridge in (1e-3, 1e-5)),
    *((ridge, ridge, EXCLUDING_PENALTY, product) for ridge, product in ((1e-3, 1e-2), (1e-5, 1e-4))),
    *((ridge, ridge, ridge * 10, product) for ridge, product in ((1e-3, 1e-2), (1e-5, 1e-4))),
]
MAX_ERROR_RATIO = 0.95  # A more complex model must reduce the validation squared error to this fraction.
SLOW_TIME_CONSTANT_TICKS = RESIDUAL_TIME_CONSTANTS_TICKS[1]  # of the errors' running mean
SLOW_WEIGHT = 30  # weight of that mean's square in the loss
MIN_SLOW_ROWS = 100 * SLOW_TIME_CONSTANT_TICKS  # Fewer rows give too few independent values of that mean.
MAX_ATTENUATION = 1.05  # ratio of the amplitudes of the target's and the prediction's running means
# The attenuation correction is accepted only below these ratios of the validation squared error.
MAX_SLOW_ERROR_RATIO = 2 / 3  # for the running mean
MAX_TICK_ERROR_RATIO = 1.3  # for single ticks
MIN_OUTLIER_THRESHOLD = 8.0  # sigmas
OUTLIER_MARGIN = 1.3  # factor on the largest healthy residual
HEALTHY_OUTLIER_FRACTION = 1e-4  # This fraction of a healthy recording's samples may be outliers.


class RegressionFit(NamedTuple):
    coefficients: Floats  # (regressor, mask)
    early_coefficients: Floats  # (regressor, mask), fitted without the last fold
    predictor_weights: Floats  # (mask, predictor)
    sigma: Floats  # (mask)
    residuals: Floats  # (tick, mask), out of fold


def select_predictors(
    terms: Floats, target: Floats, is_usable: Bools, candidates: list[int], predictor_count: int
) -> list[int]:
    """Select `predictor_count` of the `candidates` by greedy forward selection.

    The steps alternate between the sensor that adds most to those selected, which makes the prediction accurate, and
    the best substitute for the first, which keeps the prediction available when that predictor fails.
    """
    if len(candidates) <= predictor_count:
        return candidates
    rows = np.flatnonzero(is_usable)[:: max(len(target) // 5000, 1)]
    x = terms[rows][:, :, [0, 4]].astype(float)
    y = target[rows] - target[rows].mean()

    def compute_error(sensors: list[int]) -> float:
        regressors = x[:, sensors].reshape(len(x), -1)
        regressors = regressors - regressors.mean(axis=0)
        moments = regressors.T @ y
        return float(
            -moments @ np.linalg.solve(regressors.T @ regressors + 1e-4 * len(x) * np.eye(len(moments)), moments)
        )

    selected: list[int] = []
    while len(selected) < predictor_count:
        # A substitute is scored as if the first predictor had failed.
        base = selected if len(selected) % 2 == 0 else selected[1:]
        selected.append(
            min(
                (candidate for candidate in candidates if candidate not in selected),
                key=lambda candidate: compute_error([*base, candidate]),
            )
        )
    return selected


def count_predictors(sensor_count: int, has_target: bool) -> int:
    return max(min(sensor_count if has_target else sensor_count - 1, MAX_PREDICTOR_COUNT), 1)


def assign_folds(levels: Floats) -> Ints:
    """Return each tick's fold. Active ticks have more weight, so that a long idle time does not fill most folds."""
    activity = (1 + np.minimum(np.mean(levels**2, axis=1), 2)).cumsum(dtype=float)
    return np.minimum(FOLD_COUNT * activity // activity[-1], FOLD_COUNT - 1).astype(int)


def fit_regressions(
    terms: Floats, target: Floats, is_usable: Bools, fold: Ints, predictors: Ints, target_index: int, bounds: Floats
) -> RegressionFit:
    """Regress `target` on the `terms` (tick, sensor, term) of each subset of `predictors`.

    An entry of `predictors` that equals `target_index` is an empty slot.
    """
    predictor_count = len(predictors)
    regressors = build_regressors(terms, predictors[None], bounds)[:, 0]
    first_slots, second_slots = get_pair_indexes(predictor_count)
    required_masks = np.concatenate(
        [1 << np.arange(predictor_count).repeat(TERMS_PER_PREDICTOR), 1 << first_slots | 1 << second_slots, [0]]
    )
    penalty_group = np.concatenate([np.tile([0, 1, 1, 1, 1, 2, 2], predictor_count), np.full(len(first_slots), 3), [4]])
    empty_mask = encode_predictor_mask(predictors == target_index)

    stride = -(-int(is_usable.sum()) // MAX_ROWS)
    fold_rows = [np.flatnonzero(fold[is_usable] == fold_index)[::stride] for fold_index in range(FOLD_COUNT)]
    grams = _compute_gram_matrices((column[is_usable] for column in (*regressors.T, target)), fold_rows)
    row_count = sum(map(len, fold_rows))
    slow_grams = None
    # The estimate has no residual, so needs no correction.
    if target_index < terms.shape[1] and row_count >= MIN_SLOW_ROWS:
        slow_grams = _compute_gram_matrices(
            (_compute_running_mean(column[is_usable]) for column in (*regressors.T, target)), fold_rows
        )
    penalties = row_count * np.column_stack([RIDGE_PENALTIES, np.zeros(len(RIDGE_PENALTIES))])

    solutions = np.zeros((FOLD_COUNT + 1, len(required_masks), 1 << predictor_count))
    for mask in range(1 << predictor_count):
        active_terms = np.flatnonzero((required_masks & ~(mask & ~empty_mask)) == 0)
        with_target = np.append(active_terms, -1)
        submatrix = np.s_[:, with_target[:, None], with_target]
        solution = _fit_simplest_model(grams[submatrix], penalties[:, penalty_group[active_terms]])
        if slow_grams is not None:
            solution = _correct_attenuation(
                solution, grams[submatrix], slow_grams[submatrix], penalties[:, penalty_group[active_terms]]
            )
        solutions[:, active_terms, mask] = solution

    residuals = np.empty((len(target), 1 << predictor_count), np.float32)
    for fold_index in range(FOLD_COUNT):
        residuals[fold == fold_index] = target[fold == fold_index, None] - regressors[fold == fold_index] @ solutions[
            fold_index
        ].astype(np.float32)
    sigma = np.maximum(np.sqrt(np.mean(residuals[is_usable] ** 2, axis=0)), MIN_SIGMA)
    residuals = forward_fill(residuals[:, None], is_usable[:, None], np.zeros((1, 1 << predictor_count), np.float32))[
        :, 0
    ]
    predictor_weights = _compute_predictor_weights(
        solutions[-1], grams.sum(axis=0)[:-1, :-1] / row_count, required_masks, predictor_count
    )
    return RegressionFit(solutions[-1], solutions[-2], predictor_weights, sigma, residuals)


def _compute_gram_matrices(columns: Iterable[Floats], fold_rows: list[Ints]) -> Floats:
    """Return one Gram matrix per fold. `columns` is consumed lazily, so that a long recording is not copied whole."""
    by_part = zip(*([column[rows] for rows in fold_rows] for column in columns), strict=True)
    return np.array([rows.T @ rows for rows in (np.column_stack(part).astype(float) for part in by_part)])


def _compute_running_mean(column: Floats) -> Floats:
    return lfilter([1 / SLOW_TIME_CONSTANT_TICKS], [1, 1 / SLOW_TIME_CONSTANT_TICKS - 1], column).astype(column.dtype)


def _correct_attenuation(least_squares: Floats, grams: Floats, slow_grams: Floats, penalties: Floats) -> Floats:
    """Return coefficients without regression dilution, or `least_squares` if those are no better.

    Least squares attenuates a noisy predictor, so a large change that only this predictor measures looks like a gain
    error. Adding the errors' running mean to the loss corrects that. It also overfits more easily, so it is used only
    where attenuation is found.
    """
    slow_gram = slow_grams.sum(axis=0)
    if (
        least_squares[-1] @ slow_gram[:-1, -1]
        <= MAX_ATTENUATION * least_squares[-1] @ slow_gram[:-1, :-1] @ least_squares[-1]
    ):
        return least_squares
    corrected = _fit_simplest_model(grams + SLOW_WEIGHT * slow_grams, penalties)
    is_better = _compute_validation_error(corrected, slow_grams) < MAX_SLOW_ERROR_RATIO * _compute_validation_error(
        least_squares, slow_grams
    )
    return (
        corrected
        if is_better
        and _compute_validation_error(corrected, grams)
        < MAX_TICK_ERROR_RATIO * _compute_validation_error(least_squares, grams)
        else least_squares
    )


def _fit_simplest_model(grams: Floats, penalties: Floats) -> Floats:
    """Return the coefficients (fit, regressor) under the best `penalties`: without each fold, and then on all folds."""
    training_grams = np.concatenate([grams.sum(axis=0) - grams, grams.sum(axis=0)[None]])
    ridges = (penalties[:, None, :, None] + 1e-9) * np.eye(penalties.shape[1])
    solutions = np.linalg.solve(training_grams[:, :-1, :-1] + ridges, training_grams[:, :-1, -1:])[..., 0]
    solutions *= (penalties < EXCLUDING_PENALTY)[:, None]
    errors = _compute_validation_error(solutions, grams)
    best_index = 0
    for index, error in enumerate(errors):
        best_index = index if error < MAX_ERROR_RATIO * errors[best_index] else best_index
    return solutions[best_index]


def _compute_validation_error(fits: Floats, grams: Floats) -> Floats:
    """Return the total squared error of the folds, each under the fit (…, fit, regressor) that excluded it."""
    augmented = np.concatenate([fits[..., :FOLD_COUNT, :], -np.ones_like(fits[..., :FOLD_COUNT, :1])], axis=-1)
    return np.einsum("...fi,fij,...fj->...", augmented, grams, augmented)


def _compute_predictor_weights(
    coefficients: Floats, moments: Floats, required_masks: Ints, predictor_count: int
) -> Floats:
    """Return the fraction of the prediction's variation that comes from each predictor."""
    covariance = moments - np.outer(moments[-1], moments[-1])
    contributions = [coefficients * (required_masks == 1 << slot)[:, None] for slot in range(predictor_count)]
    sizes = np.sqrt(
        np.abs([np.einsum("ip,ij,jp->p", contribution, covariance, contribution) for contribution in contributions])
    ).T
    return sizes / np.maximum(sizes.sum(axis=1, keepdims=True), 1e-12)


def compute_mean_residual_sigma(fit: RegressionFit) -> tuple[Floats, float]:
    """Return the sigma of a healthy residual's running means (time constant, mask), and the tolerance in sigmas."""
    residuals = fit.residuals[:MAX_ROWS].clip(-10 * fit.sigma, 10 * fit.sigma).astype(np.float32)
    means = compute_ewma(
        residuals[:, None],
        np.zeros((1, len(RESIDUAL_TIME_CONSTANTS_TICKS), len(fit.sigma)), np.float32),
        RESIDUAL_TIME_CONSTANTS_TICKS,
    )[0][:, :, 0]
    # A short recording underestimates slow variation, so the sigma has a lower limit.
    min_sigma = fit.sigma * np.sqrt(0.01 + np.array(RESIDUAL_TIME_CONSTANTS_TICKS)[:, None] / len(residuals)).clip(
        max=1
    )
    mean_residual_sigma = np.maximum(np.sqrt(np.mean(means**2, axis=0)), min_sigma)
    scores = means[:, 1, -1] / mean_residual_sigma[1, -1]
    return mean_residual_sigma, float(compute_range_margin(scores) * max(np.abs(scores).max(), 3.8))


def compute_outlier_threshold(fit: RegressionFit) -> float:
    """Return a threshold, in sigmas, above the sensor's healthy outliers, such as a throttle's when it opens fully."""
    full_mask = len(fit.sigma) - 1
    masks = [full_mask, *(full_mask & ~(1 << slot) for slot in range(full_mask.bit_length()))]
    normalised_residuals = np.abs(fit.residuals[:, masks] / fit.sigma[masks]).min(axis=1)
    return max(
        OUTLIER_MARGIN * float(np.quantile(normalised_residuals, 1 - HEALTHY_OUTLIER_FRACTION, method="higher")),
        MIN_OUTLIER_THRESHOLD,
    )
