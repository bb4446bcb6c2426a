"""Reads and writes the JSON state file of a directory."""

from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from steadfuse.atomic_write import write_file_atomically
from steadfuse.errors import SteadfuseError
from steadfuse.stored_formats import FIRST_FORMAT, FORMAT_KEY, NewerFormatError, check_format, quarantine_and_describe
from steadfuse.validation import format_first_error
from steadfuse_services.runtime.error_log import ErrorLog

StateT = TypeVar("StateT", bound=BaseModel)
STATE_FILE = "ledger.json"
STATE_FILE_FORMAT = 1  # This covers the three schemas of ledger.json, and outcome.json.
FIELDS_ADAPTER = TypeAdapter(dict[str, Any])


class DamagedStateFileError(SteadfuseError):
    """The file was read, and its content is invalid."""


def read_state_file(directory: Path, state_type: type[StateT], file_name: str = STATE_FILE) -> StateT | None:
    """Return the file's content as `state_type`, or None if there is no file.

    Raise NewerFormatError, DamagedStateFileError, or SteadfuseError for a disk failure.
    """
    path = directory / file_name
    try:
        fields = FIELDS_ADAPTER.validate_json(path.read_bytes())
        check_format(path, fields.pop(FORMAT_KEY, FIRST_FORMAT), STATE_FILE_FORMAT)
        return state_type.model_validate(fields)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SteadfuseError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        reason = format_first_error(error) if isinstance(error, ValidationError) else error
        raise DamagedStateFileError(f"{path} is damaged: {reason}") from error


def recover_state_file(directory: Path, default: StateT, replacement: StateT, error_log: ErrorLog) -> StateT:
    """Read the state file in `directory`, or return `default` if there is none.

    An unreadable file is quarantined and reported, and `replacement` is returned. A newer file raises NewerFormatError.
    """
    try:
        return read_state_file(directory, type(default)) or default
    except NewerFormatError:
        raise
    except SteadfuseError as error:
        error_log.record_error(
            "unusable state", f"{error}; {quarantine_and_describe(directory / STATE_FILE)}; starting a new state file"
        )
    with suppress(SteadfuseError):  # The caller's next write reports a failing disk.
        write_state_file(directory, replacement)
    return replacement


def write_state_file(directory: Path, state: BaseModel, file_name: str = STATE_FILE) -> None:
    with write_file_atomically(directory / file_name) as temporary_path:
        fields = {FORMAT_KEY: STATE_FILE_FORMAT} | state.model_dump(mode="json")
        temporary_path.write_bytes(FIELDS_ADAPTER.dump_json(fields, indent=1))
