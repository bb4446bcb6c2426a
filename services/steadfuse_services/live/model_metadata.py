"""Encodes and decodes the metadata by which other services follow the model that fusion runs."""

from dataclasses import replace

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from steadfuse.messages.model_rollout import ModelMetadata
from steadfuse_edge.fusion.regression_bank import RegressionTables
from steadfuse_edge.model import Model, ModelDescription
from steadfuse_services.runtime.service import ServiceContext


def build_model_metadata(model: Model, base_model_id: str) -> ModelMetadata:
    tables = safetensors.save({name: np.ascontiguousarray(array) for name, array in model.tables.to_stored().items()})
    return ModelMetadata(
        family=base_model_id, version=model.id, description=model.description.model_dump_json(), tables=tables
    )


def apply_model_metadata(context: ServiceContext, metadata: ModelMetadata) -> Model | None:
    """Return the configured model with the description and tables in `metadata`.

    Return None if `metadata` was retained for another base model, or if retraining is off.
    """
    configured_model = context.model
    if metadata.family != configured_model.id or not context.config.retraining:
        return None
    description = ModelDescription.model_validate_json(metadata.description)
    try:
        tables = RegressionTables.from_stored(safetensors.load(metadata.tables))
    except (SafetensorError, TypeError) as error:
        raise ValueError("the tables in the model metadata are damaged") from error
    return replace(configured_model, description=description, tables=tables)
