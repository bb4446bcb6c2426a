"""Blend the estimates of two models, so that a swap causes no step."""

from collections.abc import Sequence

import numpy as np

from steadfuse.recording import Floats
from steadfuse_edge.fusion.diagnosis import Diagnosis

BLEND_TICKS = 50


class EstimateBlender:
    """Ramp the gap between two estimates to 0. A step would pass through a controller's proportional gain."""

    def __init__(self, estimate_gaps: Floats) -> None:
        """`estimate_gaps` has, for each asset, the last published estimate minus that of the new model."""
        self.estimate_gaps = estimate_gaps.copy()
        self._remaining_ticks = np.where(estimate_gaps != 0, BLEND_TICKS, 0)

    @property
    def is_finished(self) -> bool:
        return not self._remaining_ticks.any()

    @property
    def remaining_gaps(self) -> Floats:
        return self.estimate_gaps * self._remaining_ticks / BLEND_TICKS

    def blend_estimate(self, rows: Sequence[int], diagnosis: Diagnosis) -> Diagnosis:
        """Return `diagnosis`, for the assets in `rows`, with the remaining gap added to its estimate."""
        remaining_ticks = np.maximum(
            self._remaining_ticks[rows] - np.arange(1, len(diagnosis.estimate) + 1)[:, None], 0
        )
        self._remaining_ticks[rows] = remaining_ticks[-1]
        return diagnosis._replace(
            estimate=diagnosis.estimate + self.estimate_gaps[rows] * remaining_ticks / BLEND_TICKS
        )
