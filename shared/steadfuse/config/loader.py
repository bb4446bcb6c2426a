"""Load the config file, with errors that name the line."""

import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from steadfuse.config.root import Config
from steadfuse.errors import SteadfuseError
from steadfuse.validation import format_first_error

MAX_CONFIG_BYTES = 1 << 20
ERROR_MESSAGES = {"extra_forbidden": "unknown key", "missing": "this key is required"}


def load_config(path: Path | None, overrides: Mapping[str, Any] | None = None) -> Config:
    """Load the config from `path`, if given, and apply the command line's `overrides`.

    A dotted key in `overrides` addresses a key within a table.
    """
    settings = _read_config_file(path).model_dump(exclude_unset=True) if path else {}
    for key, value in (overrides or {}).items():
        table, _, name = key.rpartition(".")
        if value not in (None, ()):
            (settings.setdefault(table, {}) if table else settings)[name] = value
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise SteadfuseError(format_first_error(error)) from error


def _read_config_file(path: Path) -> Config:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise SteadfuseError(f"{path} is over {MAX_CONFIG_BYTES >> 20} MiB, which is too large for a config")
        text = path.read_text(encoding="utf-8-sig")
        return Config.model_validate(tomllib.loads(text), context=path.resolve().parent)
    except OSError as error:
        raise SteadfuseError(f"cannot read {path}: {error.strerror}") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SteadfuseError(f"{path} is not TOML in UTF-8: {error}") from error
    except ValidationError as error:
        first_error = error.errors()[0]
        line = _find_key_line(text, first_error["loc"])
        key = ".".join(map(str, first_error["loc"]))
        reason = ERROR_MESSAGES.get(first_error["type"], first_error["msg"].removeprefix("Value error, "))
        raise SteadfuseError(f"{path}{f', line {line}' if line else ''}: {key}: {reason}") from error


def _find_key_line(text: str, key: Sequence[str | int]) -> int | None:
    """Return the number of the first line at which `text`, parsed up to that line, has the longest prefix of `key`."""
    lines = text.split("\n")
    max_depth = 0
    key_line = None
    for line_number, line in enumerate(lines, start=1):
        if "]" in line or any(str(part) in line for part in key):
            with suppress(tomllib.TOMLDecodeError):
                if (
                    depth := _count_matching_levels(tomllib.loads("\n".join(lines[:line_number]) + "\n"), key)
                ) > max_depth:
                    max_depth = depth
                    key_line = line_number
    return key_line


def _count_matching_levels(value: Any, key: Sequence[str | int]) -> int:
    try:
        return 1 + _count_matching_levels(value[key[0]], key[1:])
    except (LookupError, TypeError):
        return 0
