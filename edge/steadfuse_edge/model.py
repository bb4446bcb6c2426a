"""A trained fusion model: its description, tables and network, and how it is saved and loaded."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import Field

from steadfuse.config.sensors import SensorConfig
from steadfuse.errors import SteadfuseError
from steadfuse.lineage import Lineage
from steadfuse.stored_names import map_stored_names
from steadfuse.validation import StrictModel
from steadfuse_edge.fusion.gain_detector import Mixture
from steadfuse_edge.fusion.regression_bank import RegressionTables
from steadfuse_edge.model_directory import (
    ARCHIVE_FILE,
    FUSION_KIND,
    Files,
    ModelContents,
    compute_checksum,
    compute_model_id,
    load_model_directory,
    save_model_directory,
    serialise_model,
    verify_checksum,
)
from steadfuse_edge.preprocess.sensor_spec import SensorSpec

Precision = Literal["fp32", "int8"]
# The fields of `SensorSpec` that its frames depend on.
FRAMING_FIELDS = {"name", "interval_us", "is_oscillating", "filters", "level_statistic", "tone"}


class EstimateTarget(StrictModel):
    """The quantity that `estimate` estimates: a reference known only in training, or one of the sensors."""

    name: str
    unit: str = ""
    mean: float
    scale: float = Field(gt=0)


class FusionArchitecture(StrictModel):
    channels: tuple[int, ...]  # of the CNN's layers
    kernel_size: int
    layer_count: int  # of the Transformer
    head_count: int
    width: int
    feed_forward_width: int
    dropout: float
    window_ticks: int  # the attention window in ticks, including the current one
    recurrent_width: int  # width of the recurrent state; 0 for none

    model_config = map_stored_names(
        kernel_size="kernel",
        layer_count="layers",
        head_count="heads",
        feed_forward_width="feed_forward",
        window_ticks="window",
        recurrent_width="memory",
    )


class Calibration(StrictModel):
    """Thresholds and baselines that were fitted on held-out data."""

    thresholds: tuple[float, ...]  # log odds of a fault that raise a flag, for each learned kind
    extended_on_delay_ticks: int = 0  # the alarm's on-delay for a flag that is not conclusive
    sigma_factor: float = 1.0
    weights: tuple[float, ...]  # each sensor's usual weight
    weight_sigmas: tuple[float, ...]

    model_config = map_stored_names(extended_on_delay_ticks="alarm_ticks", weight_sigmas="weight_spreads")


class ModelDescription(StrictModel):
    period_us: int = Field(gt=0)
    sensors: tuple[SensorSpec, ...] = Field(min_length=1)
    target: EstimateTarget | None
    architecture: FusionArchitecture
    calibration: Calibration
    precision: Precision = "fp32"  # of the graph; the weights for retraining are always fp32
    archive_checksum: str | None = None  # of the healthy data that is kept for retraining
    lineage: Lineage = Lineage()

    model_config = map_stored_names(period_us="period", archive_checksum="archive")

    @property
    def sensor_names(self) -> list[str]:
        return [sensor.name for sensor in self.sensors]


@dataclass(frozen=True)
class Model:
    """A trained fusion model, from `train` or `Model.load`."""

    description: ModelDescription
    tables: RegressionTables
    mixture: Mixture
    graph: bytes  # ONNX
    weights: bytes  # safetensors, for retraining
    archive: bytes | Path | None = None  # Parquet. `load` leaves the file on disk; inference does not need it.

    @cached_property
    def _files(self) -> Files:
        """`load` fills this cache with the stored bytes. Only a new model, as from `replace`, is serialised."""
        contents = ModelContents(self.tables.to_stored() | self.mixture.to_stored(), self.graph, self.weights)
        return serialise_model(FUSION_KIND, self.description, contents)

    def apply_sensor_configs(self, configs: Mapping[str, SensorConfig]) -> "Model":
        """Return a copy with the settings in `configs`, by sensor name, that need no new training.

        The copy has the same `id`, and `save` writes it without those settings.
        """
        names = self.description.sensor_names
        if unknown_names := configs.keys() - {*names, self.description.target and self.description.target.name}:
            raise SteadfuseError(
                f"the config has settings for {min(unknown_names)!r}, but the model has {', '.join(names)}"
            )
        sensors = tuple(
            sensor.apply_config(configs.get(sensor.name, SensorConfig())) for sensor in self.description.sensors
        )
        model = replace(self, description=self.description.model_copy(update={"sensors": sensors}))
        vars(model)["_files"] = self._files
        return model

    @cached_property
    def id(self) -> str:
        """A hash of the whole model, which is the key of any state that fits only this model."""
        return compute_model_id(FUSION_KIND, self._files)

    def check_compatibility(self, running: "Model") -> None:
        """Raise SteadfuseError if the frames or the estimate mean something else in the `running` model."""
        for label, value in _get_compatibility_properties(self.description).items():
            if value != _get_compatibility_properties(running.description)[label]:
                raise SteadfuseError(f"model {self.id} cannot replace {running.id}: they differ in {label}")

    def read_archive(self) -> bytes:
        """Return the Parquet bytes of the healthy data that retraining needs."""
        if self.archive is None:
            raise SteadfuseError(f"model {self.id} has no {ARCHIVE_FILE}, the healthy data that retraining needs")
        if isinstance(self.archive, bytes):
            return self.archive
        try:
            content = self.archive.read_bytes()
        except OSError as error:
            raise SteadfuseError(f"cannot read {self.archive}: {error.strerror}") from error
        verify_checksum(self.archive, compute_checksum(content), self.description.archive_checksum)
        return content

    def save(self, folder: Path | str) -> None:
        """Write the model to the directory `folder`, atomically.

        A model that is already in `folder` is replaced. If `folder` contains anything else, SteadfuseError is raised.
        """
        archive = self.read_archive() if self.archive else b""
        save_model_directory(Path(folder), FUSION_KIND, self._files, archive)

    @classmethod
    def load(cls, folder: Path | str) -> "Model":
        """Read the model in the directory `folder`. Raise SteadfuseError if it is incomplete or damaged."""
        description, (arrays, graph, weights), files = load_model_directory(Path(folder), FUSION_KIND, ModelDescription)
        mixture = Mixture.from_stored(Mixture.pop_stored_values(arrays))
        model = cls(
            description,
            RegressionTables.from_stored(arrays),
            mixture,
            graph,
            weights,
            _find_archive(Path(folder), description),
        )
        vars(model)["_files"] = files
        return model


def _find_archive(directory: Path, description: ModelDescription) -> Path | None:
    """Return the archive's path, or None. The checksum is computed in chunks, to limit the memory used."""
    path = directory / ARCHIVE_FILE
    try:
        with path.open("rb") as file:
            verify_checksum(path, hashlib.file_digest(file, "sha256").hexdigest(), description.archive_checksum)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SteadfuseError(f"cannot read {path}: {error.strerror}") from error
    return path.absolute()


def _get_compatibility_properties(description: ModelDescription) -> dict[str, object]:
    """Return the properties that must be equal in two compatible models, keyed by their text in an error message."""
    return {
        "their period": description.period_us,
        "their sensors": description.sensor_names,
        "how they filter the sensors": [sensor.model_dump(include=FRAMING_FIELDS) for sensor in description.sensors],
        "what they estimate": description.target and description.target.name,
    }
