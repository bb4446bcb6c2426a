"""Tests whether a count of successful trials is consistent with a required success rate."""

from typing import NamedTuple

from scipy.special import bdtr

SIGNIFICANCE_LEVEL = 0.01  # the largest probability that a loop which meets `min_fraction` fails by chance


class SuccessRate(NamedTuple):
    """The outcome of independent trials, of which at least `min_fraction` should succeed in the long run."""

    success_count: int
    trial_count: int
    min_fraction: float

    @property
    def required_count(self) -> int:
        """The smallest `success_count` that a one-sided exact binomial test does not reject.

        With very few trials that test rejects nothing, so one success is required even then.
        """
        if not self.trial_count or not self.min_fraction:
            return 0
        counts = range(1, self.trial_count + 1)
        return next(n for n in counts if bdtr(n, self.trial_count, self.min_fraction) > SIGNIFICANCE_LEVEL)

    @property
    def is_accepted(self) -> bool:
        return self.success_count >= self.required_count

    @property
    def is_below_min_fraction(self) -> bool:
        return self.trial_count > 0 and self.success_count / self.trial_count < self.min_fraction
