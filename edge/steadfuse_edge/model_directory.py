"""The directory of a fusion or life model: a description with checksums, a graph, tables and weights."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from pydantic import ValidationError
from safetensors import numpy as safetensors

from steadfuse.atomic_write import write_directory_atomically
from steadfuse.errors import SteadfuseError
from steadfuse.recording import Floats
from steadfuse.validation import StrictModel, format_first_error

GRAPH_FILE = "model.onnx"
TABLES_FILE = "tables.safetensors"
WEIGHTS_FILE = "weights.safetensors"
ARCHIVE_FILE = "archive.parquet"  # healthy data for retraining; a model runs without it
DescriptionT = TypeVar("DescriptionT", bound=StrictModel)
Files = Mapping[str, bytes]  # a model as it is stored, by file name, without its archive


class ModelKind(NamedTuple):
    description_file: str  # the file's name
    format_version: int
    train_command: str  # the command that trains this kind


FUSION_KIND = ModelKind("model.json", 2, "train")
PROGNOSIS_KIND = ModelKind("prognosis.json", 1, "prognosis train")


class ModelContents(NamedTuple):
    arrays: dict[str, Floats]
    graph: bytes  # ONNX
    weights: bytes  # safetensors


def save_model_directory(directory: Path, kind: ModelKind, files: Files, archive: bytes = b"") -> None:
    """Write `files` and `archive` to `directory` atomically. Only an existing model of this `kind` is replaced."""
    check_destination(directory, kind)
    with write_directory_atomically(directory) as temporary_path:
        for name, content in (dict(files) | ({ARCHIVE_FILE: archive} if archive else {})).items():
            (temporary_path / name).write_bytes(content)


def compute_model_id(kind: ModelKind, files: Files) -> str:
    """Hash the stored description, which holds the checksum of every other file.

    No schema is involved, so adding or renaming a field cannot change the id of a stored model. Whitespace and line
    endings do not count, as in `load_model_directory`.
    """
    document = json.loads(files[kind.description_file])
    header = {key: document.pop(key) for key in ("format", "checksums")}
    if kind == PROGNOSIS_KIND and header["format"] == 1:
        # The life model that 0.1.0 shipped lacks these two keys, and its id was computed with their defaults.
        document = _insert_missing_key(document, "strayed", [], after="ignored")
        if interval := document["interval"]:
            document["interval"] = _insert_missing_key(interval, "stretch", 1.0, after="margin")
        header["checksums"][kind.description_file] = compute_checksum(_encode_json(document))
    return compute_checksum(_encode_json(header | document))[:12]


def _insert_missing_key(mapping: dict[str, Any], key: str, value: object, after: str) -> dict[str, Any]:
    if key in mapping:
        return mapping
    items = list(mapping.items())
    items.insert(list(mapping).index(after) + 1, (key, value))
    return dict(items)


def load_model_directory(
    directory: Path, kind: ModelKind, schema: type[DescriptionT]
) -> tuple[DescriptionT, ModelContents, Files]:
    """Read the model of this `kind` in `directory`, verify its checksums, and validate its description as `schema`."""
    path = directory / kind.description_file
    try:
        _check_kind(directory, kind)
        stored_description = path.read_bytes()
        document = json.loads(stored_description)
        version = document.pop("format")
        checksums = dict(document.pop("checksums"))
        if version != kind.format_version:
            remedy = "upgrade steadfuse" if version > kind.format_version else "train it again"
            raise SteadfuseError(
                f"the model in {directory} has format {version}, "
                f"and this steadfuse reads {kind.format_version}: {remedy}"
            )
        files = {name: (directory / name).read_bytes() for name in (GRAPH_FILE, TABLES_FILE, WEIGHTS_FILE)}
        description = schema.model_validate(document)
    except OSError as error:
        raise SteadfuseError(f"{directory} is not a complete model: {error.filename}: {error.strerror}") from error
    except ValidationError as error:
        raise SteadfuseError(f"{path} is damaged: {format_first_error(error)}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SteadfuseError(f"{path} is not a model's description: {error}") from error
    for name, content in (files | {kind.description_file: _encode_json(document)}).items():
        verify_checksum(directory / name, compute_checksum(content), checksums.get(name))
    contents = ModelContents(safetensors.load(files[TABLES_FILE]), files[GRAPH_FILE], files[WEIGHTS_FILE])
    return description, contents, files | {kind.description_file: stored_description}


def check_destination(directory: Path, kind: ModelKind = FUSION_KIND) -> None:
    """Raise SteadfuseError if saving a model of this `kind` to `directory` would overwrite anything else."""
    if not directory.exists():
        return
    if not directory.is_dir():
        raise SteadfuseError(f"{directory} is a file; a model needs a directory")
    _check_kind(directory, kind)
    model_names = {kind.description_file, GRAPH_FILE, TABLES_FILE, WEIGHTS_FILE, ARCHIVE_FILE}
    if other_names := {path.name for path in directory.iterdir()} - model_names:
        raise SteadfuseError(
            f"{directory} holds {min(other_names)}, which is not part of a model; choose a new or empty directory"
        )


def compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def verify_checksum(path: Path, actual: str, expected: str | None) -> None:
    if actual != expected:
        raise SteadfuseError(f"{path} does not match its checksum: it is truncated, modified or from another model")


def serialise_model(kind: ModelKind, description: StrictModel, contents: ModelContents) -> Files:
    arrays = {name: np.ascontiguousarray(array) for name, array in contents.arrays.items()}
    files = {GRAPH_FILE: contents.graph, TABLES_FILE: safetensors.save(arrays), WEIGHTS_FILE: contents.weights}
    document = description.model_dump(mode="json")
    checksums = {
        name: compute_checksum(content)
        for name, content in (files | {kind.description_file: _encode_json(document)}).items()
    }
    return files | {
        kind.description_file: _encode_json({"format": kind.format_version, "checksums": checksums} | document)
    }


def _check_kind(directory: Path, kind: ModelKind) -> None:
    for other_kind in {FUSION_KIND, PROGNOSIS_KIND} - {kind}:
        if (directory / other_kind.description_file).exists():
            raise SteadfuseError(
                f"{directory} holds a model from `{other_kind.train_command}`, not from `{kind.train_command}`"
            )


def _encode_json(document: Mapping[str, object]) -> bytes:
    return json.dumps(document, indent=1, ensure_ascii=False).encode() + b"\n"
