"""The validated value of each sensor, and the estimate, in their own units."""

from typing import NamedTuple

import numpy as np

from steadfuse.recording import Bools, Floats
from steadfuse_edge.fusion.decision import Decision
from steadfuse_edge.fusion.fault_category import GAIN_CODE
from steadfuse_edge.fusion.gain_detector import GainTest
from steadfuse_edge.fusion.network import NetworkOutput
from steadfuse_edge.fusion.parameters import DetectorParameters
from steadfuse_edge.fusion.regression_bank import TrustSelection
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import LEVEL


class Estimate(NamedTuple):
    """Arrays are (tick, asset). `value` and `sigma` are NaN where there is no estimate."""

    value: Floats
    sigma: Floats
    is_reliable: Bools  # for a model without a target: every flagged sensor is reconstructed


class Reconstructor:
    def __init__(self, model: Model, parameters: DetectorParameters) -> None:
        self._parameters = parameters
        self.target = model.description.target
        self._sigma_factor = model.description.calibration.sigma_factor
        self._level_centre = model.tables.centre[:, LEVEL]
        self._level_scale = model.tables.scale[:, LEVEL]
        best_sigma = model.tables.sigma[-1, -1]
        self._max_sigma = max(parameters.max_estimate_sigma, parameters.max_estimate_sigma_growth * best_sigma)

    def reconstruct_values(
        self,
        reading: Floats,
        decision: Decision,
        output: NetworkOutput,
        gain_test: GainTest,
        normalised_residual: Floats,
        trust: TrustSelection,
    ) -> Floats:
        """Return `reading` with each sensor that `decision` flags replaced, by NaN if nothing predicts it."""
        is_healthy = decision.fault == 0
        if is_healthy.all():
            return reading
        predicted = self._level_centre + self._level_scale * output.rebuilt
        reconstructed = np.where(trust.is_predictable[..., 0], predicted, np.nan)
        # Dividing out a gain that only the gain detector sees is more accurate than replacing the reading.
        is_correctable = decision.is_gain_override & (decision.fault == GAIN_CODE) & (gain_test.statistic > 1)
        is_correctable &= normalised_residual < self._parameters.max_gain_correction_residual
        return np.where(is_healthy, reading, np.where(is_correctable, reading / gain_test.gain, reconstructed))

    def compute_estimate(
        self, output: NetworkOutput, trust: TrustSelection, values: Floats, is_ambiguous: Bools
    ) -> Estimate:
        """Scale the estimate in the network's `output`. `values` is the result of `reconstruct_values`."""
        if self.target is None:
            no_estimate = np.full(output.estimate.shape, np.nan)
            return Estimate(no_estimate, no_estimate, ~np.isnan(values).any(axis=-1))
        scale = np.where(trust.predictor_mask[:, -1] > 0, self.target.scale, np.nan)
        estimate = self.target.mean + scale * output.estimate
        is_ambiguous_estimate = (is_ambiguous * output.weights).sum(axis=-1) > self._parameters.max_ambiguous_weight
        is_reliable = (trust.sigma[:, -1, 0] < self._max_sigma) & ~is_ambiguous_estimate & ~np.isnan(estimate)
        return Estimate(estimate, scale * output.sigma * self._sigma_factor, is_reliable)
