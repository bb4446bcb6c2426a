"""A trained prognosis model and its stored form."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from steadfuse.recording import Floats
from steadfuse.stored_names import StoredDataclass, map_stored_names
from steadfuse.validation import StrictModel
from steadfuse_edge.model_directory import (
    PROGNOSIS_KIND,
    Files,
    ModelContents,
    compute_model_id,
    load_model_directory,
    save_model_directory,
    serialise_model,
)
from steadfuse_edge.prognosis.degradation_filter import DegradationModel
from steadfuse_edge.prognosis.operating_conditions import OperatingConditions
from steadfuse_edge.prognosis.window_builders import (
    BandStatistics,
    CycleWindowBuilder,
    LifeWindowSpec,
    VibrationWindowBuilder,
    VibrationWindowSpec,
    WindowBuilder,
)


class PrognosisArchitecture(StrictModel):
    """The network's width and blocks. Each block can be disabled for an ablation."""

    width: int = 32
    has_channel_attention: bool = True
    has_cnn: bool = True
    has_bilstm: bool = True
    has_self_attention: bool = True

    model_config = map_stored_names(
        has_channel_attention="channel_attention",
        has_cnn="cnn",
        has_bilstm="bilstm",
        has_self_attention="self_attention",
    )


class PredictionInterval(StrictModel):
    coverage: float  # the target fraction of true lives inside the interval
    margin_cycles: float  # the conformal margin, in cycles, that is added to the network's own bounds
    # The factor on the bounds' distances from the life, for a fleet unlike the calibration fleet.
    width_factor: float = 1

    model_config = map_stored_names(margin_cycles="margin", width_factor="stretch")

    @property
    def widening_warning(self) -> str:
        return f"Intervals are made {self.width_factor:.2f} times as wide, since the --adapt fleet wears differently."


class PrognosisDescription(StrictModel):
    channels: tuple[str, ...] = Field(min_length=1)
    settings: tuple[str, ...]
    constant_columns: tuple[str, ...]  # the columns that were constant in training
    shifted_columns: tuple[str, ...] = ()  # the columns that wear differently in the adaptation fleet
    classes: tuple[str, ...]  # empty if training had no labels
    has_detection_head: bool  # whether the detection head had labels
    window_spec: LifeWindowSpec | VibrationWindowSpec
    interval: PredictionInterval | None
    is_adapted: bool
    architecture: PrognosisArchitecture
    member_count: int

    model_config = map_stored_names(
        constant_columns="ignored",
        shifted_columns="strayed",
        has_detection_head="detects",
        window_spec="sight",
        is_adapted="adapted",
        member_count="members",
    )

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that a history must have."""
        return self.settings + self.channels

    @property
    def life_spec(self) -> LifeWindowSpec | None:
        """The window spec of a life model, or None for a vibration model."""
        return self.window_spec if isinstance(self.window_spec, LifeWindowSpec) else None


@dataclass(frozen=True)
class ShapleyWeights(StoredDataclass):
    """Shapley values are `coefficients @ values`, where a coalition's value is predicted from its channels alone."""

    coalitions: Floats  # (coalition, channel), true or false; the first is empty
    coefficients: Floats  # (channel, coalition)

    STORED_NAMES: ClassVar = {"coefficients": "payouts"}


@dataclass(frozen=True)
class PrognosisModel:
    """A life or vibration model, as `steadfuse prognosis train` produces it."""

    description: PrognosisDescription
    window_builder: WindowBuilder
    shapley_weights: ShapleyWeights
    graph: bytes  # ONNX
    weights: bytes  # safetensors

    @property
    def id(self) -> str:
        return compute_model_id(PROGNOSIS_KIND, self._files)

    def disable_validation(self) -> "PrognosisModel":
        """Return a model that trusts every reading, without channel validation."""
        if not isinstance(self.window_builder, CycleWindowBuilder):
            return self
        return replace(self, window_builder=replace(self.window_builder, degradation_model=None))

    def save(self, folder: Path | str) -> None:
        """Write the model to the directory `folder`."""
        save_model_directory(Path(folder), PROGNOSIS_KIND, self._files)

    @cached_property
    def _files(self) -> Files:
        """`load` fills this cache with the stored bytes. Only a new model, as from `replace`, is serialised."""
        builder = self.window_builder
        arrays = builder.tables.to_stored() | self.shapley_weights.to_stored()
        if isinstance(builder, CycleWindowBuilder) and builder.degradation_model:
            arrays |= builder.degradation_model.to_stored()
        return serialise_model(PROGNOSIS_KIND, self.description, ModelContents(arrays, self.graph, self.weights))

    @classmethod
    def load(cls, folder: Path | str) -> "PrognosisModel":
        """Read the model in the directory `folder`."""
        description, (arrays, graph, weights), files = load_model_directory(
            Path(folder), PROGNOSIS_KIND, PrognosisDescription
        )
        shapley_weights = ShapleyWeights.from_stored(ShapleyWeights.pop_stored_values(arrays))
        degradation_arrays = DegradationModel.pop_stored_values(arrays)
        window_builder: WindowBuilder
        if isinstance(window_spec := description.window_spec, LifeWindowSpec):
            degradation_model = DegradationModel.from_stored(degradation_arrays) if degradation_arrays else None
            window_builder = CycleWindowBuilder(
                window_spec,
                description.settings,
                description.channels,
                OperatingConditions.from_stored(arrays),
                degradation_model,
            )
        else:
            window_builder = VibrationWindowBuilder(
                window_spec, description.channels, BandStatistics.from_stored(arrays)
            )
        model = cls(description, window_builder, shapley_weights, graph, weights)
        vars(model)["_files"] = files
        return model
