"""A directory of models by id: the trainer's registry, and each fusion service's cache."""

import re
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

import msgpack
from pydantic import TypeAdapter

from steadfuse.atomic_write import write_directory_atomically
from steadfuse.errors import SteadfuseError
from steadfuse_edge.model import Model
from steadfuse_edge.model_directory import ARCHIVE_FILE

BUNDLE_ADAPTER = TypeAdapter(dict[str, bytes])
FILE_NAME_PATTERN = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


class ModelFiles:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_path(self, model_id: str) -> Path:
        return self.directory / model_id

    def pack_bundle(self, model_id: str) -> bytes:
        """Return the files of `model_id` as one download, without the data archive for retraining."""
        paths = sorted(self.get_path(model_id).iterdir())
        return msgpack.packb({path.name: path.read_bytes() for path in paths if path.name != ARCHIVE_FILE})

    def install_bundle(self, model_id: str, bundle: bytes, check_model: Callable[[Model], None]) -> None:
        """Store `bundle` as `model_id` if it loads and passes `check_model`. Otherwise raise SteadfuseError."""
        try:
            files = BUNDLE_ADAPTER.validate_python(msgpack.unpackb(bundle), strict=True)
        except (ValueError, TypeError) as error:
            raise SteadfuseError("the bundle is not a map of file names to contents") from error
        if not all(map(FILE_NAME_PATTERN.fullmatch, files)):
            raise SteadfuseError("the bundle holds a file with an invalid name")
        with write_directory_atomically(self.get_path(model_id)) as temporary_directory:
            for name, content in files.items():
                (temporary_directory / name).write_bytes(content)
            try:
                check_model(Model.load(temporary_directory))
            except SteadfuseError as error:  # The temporary path means nothing to an operator.
                message = (
                    str(error).replace(f"{temporary_directory}/", "").replace(str(temporary_directory), "the bundle")
                )
                raise SteadfuseError(message) from error

    def prune_models(self, retained_ids: Collection[str | None]) -> None:
        """Delete every directory but those of `retained_ids`, including temporary ones that a crash has left."""
        for path in self.directory.glob("*"):
            if path.is_dir() and path.name not in retained_ids:
                shutil.rmtree(path, ignore_errors=True)
