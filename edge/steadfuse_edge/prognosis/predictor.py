"""Predicts remaining life, fault class and SHAP values from a unit's history, with ONNX Runtime."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from steadfuse.cycle_history import CycleHistory
from steadfuse.recording import Bools, Floats, Ints
from steadfuse_edge.onnx_session import open_session
from steadfuse_edge.prognosis.cycle_windows import Windows
from steadfuse_edge.prognosis.model import PredictionInterval, PrognosisModel

BATCH_SIZE = 256  # windows; a larger batch would not fit in the processor's cache


class HeadOutputs(NamedTuple):
    """The network's outputs. The field names are the ONNX graph's output names."""

    life: Floats  # (window, 3): the life, and its lower and upper quantile, as fractions of the cap
    fault: Floats  # (window,): a probability
    classes: Floats  # (window, class): probabilities


class PredictionTrajectory(NamedTuple):
    """One entry for each row that ends a window. A head that was trained without labels gives NaN."""

    rows: Ints  # of the history
    rul: Floats
    rul_low: Floats
    rul_high: Floats
    fault: Floats
    classes: Floats  # (row, class)


class Prediction(NamedTuple):
    """The prediction for a unit's last usable cycle. A head that was trained without labels gives NaN or None."""

    cycle: float
    rul: float
    rul_low: float
    rul_high: float
    fault: float  # the probability that the remaining life is below the horizon
    fault_class: str | None
    class_probability: float
    base: float  # the predicted life if no channel had changed since the unit was new
    shap: dict[str, float]  # the cycles that each channel adds to `base`; wear is negative
    rebuilt: list[str]  # the channels that were missing or untrusted in that cycle

    def leading(self, count: int = 3) -> list[str]:
        """Return up to `count` channels, in decreasing order of their absolute SHAP value."""
        return sorted(filter(self.shap.get, self.shap), key=lambda name: -abs(self.shap[name]))[:count]


class Predictor:
    """Runs the prognosis `model` on unit histories."""

    def __init__(self, model: PrognosisModel) -> None:
        self.model = model
        self._session = open_session(model.graph)

    def latest(self, history: CycleHistory) -> Prediction | None:
        """Return the prediction for the last usable cycle of `history`, or None if it has no usable cycle."""
        rows, window, is_reconstructed = self.model.window_builder.build_windows(history, is_last_only=True)
        if not len(rows):
            return None
        description = self.model.description
        trajectory = self.predict_windows(rows, window)
        base, values = self.explain_window(window, is_reconstructed[0])
        return Prediction(
            cycle=float(history.cycles[rows[0]]),
            rul=trajectory.rul.item(),
            rul_low=trajectory.rul_low.item(),
            rul_high=trajectory.rul_high.item(),
            fault=trajectory.fault.item(),
            fault_class=description.classes[trajectory.classes.argmax()] if description.classes else None,
            class_probability=float(trajectory.classes.max()) if description.classes else np.nan,
            base=base,
            shap=dict(zip(description.channels, values.tolist(), strict=True)),
            rebuilt=list(compress(description.channels, is_reconstructed[0])),
        )

    def predict_windows(self, rows: Ints, windows: Windows) -> PredictionTrajectory:
        """Return the predictions for `windows`, which end at `rows` of their history."""
        description = self.model.description
        heads = self._run_network(windows)
        unknown = np.full(len(rows), np.nan)
        life = (unknown,) * 3
        if description.life_spec and description.interval:
            life = to_life_cycles(heads.life, description.life_spec.cap_cycles, description.interval)
        fault = heads.fault if description.has_detection_head else unknown
        return PredictionTrajectory(rows, *life, fault, heads.classes[:, : len(description.classes)])

    def explain_window(self, window: Windows, is_reconstructed: Bools = False) -> tuple[float, Floats]:
        """Return the base value and each channel's SHAP value, for one `window`.

        The values explain the remaining life, or for a vibration model the probability of the predicted class. A
        channel in `is_reconstructed` is a function of the others, so its value is distributed among them.
        """
        coalition_values = self._evaluate_coalitions(window, self.model.shapley_weights.coalitions)
        values = (self.model.shapley_weights.coefficients @ coalition_values).round(9)
        if (trusted_values := np.where(is_reconstructed, 0, values)).any():
            magnitudes = np.abs(trusted_values)
            values = trusted_values + (values - trusted_values).sum() * magnitudes / magnitudes.sum()
        return float(coalition_values[0]), values + 0.0  # adding 0.0 turns -0.0 into 0.0

    def _evaluate_coalitions(self, window: Windows, coalitions: Floats) -> Floats:
        """Return, for each of `coalitions`, the prediction with all other channels set to the healthy reference."""
        reference = self.model.window_builder.build_reference(window)
        # Channels that equal the reference are removed from every coalition, so that rounding gives them no value.
        has_changed = ~np.isclose(window.readings, reference).all(axis=(2, 3))
        masks, mask_indexes = np.unique(np.vstack([coalitions & has_changed, has_changed]), axis=0, return_inverse=True)
        readings = np.where(masks[:, :, None, None], window.readings, reference)
        masked_windows = Windows(readings, window.context.repeat(len(masks), axis=0))
        trajectory = self.predict_windows(np.arange(len(masks)), masked_windows)
        if self.model.description.life_spec:
            return trajectory.rul[mask_indexes[:-1]]
        predicted_class = trajectory.classes[mask_indexes[-1]].argmax()
        return trajectory.classes[mask_indexes[:-1], predicted_class]

    def _run_network(self, windows: Windows) -> HeadOutputs:
        batches = [
            self._session.run(None, windows.select_windows(slice(start, start + BATCH_SIZE))._asdict())
            for start in range(0, len(windows.readings), BATCH_SIZE)
        ]
        empty_batch = np.empty((0, 3)), np.empty(0), np.empty((0, max(len(self.model.description.classes), 1)))
        return HeadOutputs(*map(np.concatenate, zip(empty_batch, *batches, strict=True)))


def to_life_cycles(life: Floats, cap_cycles: float, interval: PredictionInterval) -> tuple[Floats, Floats, Floats]:
    """Convert the head output `life` to cycles: the remaining life, and the bounds that `interval` calibrates."""
    lives = (life.astype(float) * cap_cycles + [0, -interval.margin_cycles, interval.margin_cycles]).clip(0, cap_cycles)
    rul, low, high = (lives + (interval.width_factor - 1) * (lives - lives[:, :1])).clip(0, cap_cycles).T
    return rul, np.minimum(low, rul), np.maximum(high, rul)
