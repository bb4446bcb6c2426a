"""Normalises readings for the operating condition, and imputes missing readings."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from steadfuse.recording import Floats, Ints
from steadfuse.stored_names import StoredDataclass

MAX_LEVEL = 8.0  # in standard deviations over whole lives; a larger level adds no information
MIN_SETTING_EFFECT = 0.1  # in the same unit; a setting whose usual effect on every reading is smaller may be missing


@dataclass(frozen=True)
class OperatingConditions(StoredDataclass):
    """Clusters of the settings. In each, a new machine's readings are linear in the settings."""

    setting_scales: Floats  # (setting,)
    centres: Floats  # (condition, setting), scaled
    radii: Floats  # (condition,): the largest distance of a row from its centre
    coefficients: Floats  # (condition, 1 + setting, channel)
    scales: Floats  # (condition, channel)
    covariance: Floats  # (channel, channel), of the levels

    STORED_NAMES: ClassVar = {"radii": "reaches"}

    def find_nearest(self, settings: Floats) -> tuple[Ints, Floats]:
        """Return each row's condition, and its scaled offset from that centre. A missing setting has offset 0."""
        scaled = settings / self.setting_scales
        condition = np.argmin([np.nansum((scaled - centre) ** 2, axis=1) for centre in self.centres], axis=0)
        return condition, np.nan_to_num(scaled - self.centres[condition])

    def compute_residuals(self, settings: Floats, readings: Floats) -> Floats:
        """Return the scaled deviation (row, channel) from a new machine, or NaN in an unknown operating condition."""
        condition, offsets = self.find_nearest(settings)
        residuals = np.empty_like(readings)
        for index, (coefficients, scales) in enumerate(zip(self.coefficients, self.scales, strict=True)):
            rows = condition == index
            residuals[rows] = (readings[rows] - coefficients[0] - offsets[rows] @ coefficients[1:]) / scales
        is_unknown = np.linalg.norm(offsets, axis=1) > self.radii[condition]
        setting_effects = np.abs(self.coefficients[:, 1:] / self.scales[:, None])
        is_required = (setting_effects > MIN_SETTING_EFFECT).any(axis=(0, 2))
        is_required |= len(self.centres) > 1
        # Loggers write a row of zeros for a cycle that they missed.
        is_unknown |= ~np.nan_to_num(readings).any(axis=1) & (np.abs(residuals) > MAX_LEVEL).any(axis=1)
        residuals[is_unknown | np.isnan(settings[:, is_required]).any(axis=1)] = np.nan
        return residuals.clip(-MAX_LEVEL, MAX_LEVEL)

    def compute_levels(self, settings: Floats, readings: Floats) -> Floats:
        """Return the residuals, with each missing one predicted from the rest of its row. An empty row stays NaN."""
        levels = self.compute_residuals(settings, readings)
        is_missing = np.isnan(levels)
        incomplete_rows = np.flatnonzero(is_missing.any(axis=1) & ~is_missing.all(axis=1))
        masks, mask_indexes = np.unique(is_missing[incomplete_rows], axis=0, return_inverse=True)
        for index, mask in enumerate(masks):
            rows = incomplete_rows[mask_indexes == index]
            known_covariance = self.covariance[~mask]
            slopes = np.linalg.solve(known_covariance[:, ~mask], known_covariance[:, mask])
            levels[np.ix_(rows, mask)] = levels[np.ix_(rows, ~mask)] @ slopes
        return levels
