import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_t

from steadfuse_edge.fusion.gain_detector import (
    CANDIDATE_GAINS,
    DEGREES_OF_FREEDOM,
    MAX_LOG_RATIO,
    GainDetector,
    Mixture,
)

RNG = np.random.default_rng(0)
ROOTS = RNG.normal(0, 0.5, (2, 4, 4))
MIXTURE = Mixture(
    member_indexes=np.arange(4),
    zero_levels=np.full(4, -3, np.float32),
    log_weights=np.log([0.3, 0.7]).astype(np.float32),
    means=RNG.normal(0, 0.5, (2, 4)).astype(np.float32),
    covariances=(ROOTS @ ROOTS.swapaxes(1, 2) + 0.1 * np.eye(4)).astype(np.float32),
    thresholds=np.full(4, 0.4, np.float32),
)


def compute_log_density(level, is_included):
    components = zip(MIXTURE.means[:, is_included], MIXTURE.covariances[:, is_included][:, :, is_included], strict=True)
    return logsumexp(
        MIXTURE.log_weights
        + [multivariate_t.logpdf(level[is_included], *component, DEGREES_OF_FREEDOM) for component in components]
    )


@pytest.mark.parametrize("is_trusted", [[1, 1, 1, 1], [1, 0, 1, 1], [0, 1, 0, 1]])
def test_log_ratios_match_student_t_density_over_trusted_sensors(is_trusted):
    level = MIXTURE.means[1] + np.float32(0.2)
    is_trusted = np.array(is_trusted, bool)
    log_ratios = GainDetector(MIXTURE).compute_log_ratios(level[None], is_trusted.tobytes())[0]
    for sensor, is_sensor in enumerate(np.eye(4, dtype=bool)):
        corrected_levels = [
            np.where(is_sensor, (level - MIXTURE.zero_levels) / gain + MIXTURE.zero_levels, level)
            for gain in CANDIDATE_GAINS
        ]
        log_likelihoods = np.array(
            [compute_log_density(point, is_trusted | is_sensor) for point in corrected_levels]
        ) - np.log(CANDIDATE_GAINS)
        np.testing.assert_allclose(
            log_ratios[sensor],
            (log_likelihoods[1:] - log_likelihoods[0]).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO),
            atol=1e-3,
        )


def test_log_ratios_are_zero_out_of_distribution():
    assert (
        not GainDetector(MIXTURE).compute_log_ratios(np.full((1, 4), 20, np.float32), np.ones(4, bool).tobytes()).any()
    )
