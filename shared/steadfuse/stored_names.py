"""Mappings from field names to the keys under which the fields are stored.

A stored key never changes, because files, Redis and retained messages of earlier releases contain it. A field that a
mapping does not list is stored under its own name, so add it to the mapping when renaming it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

from pydantic import ConfigDict


def map_stored_names(**stored_names: str) -> ConfigDict:
    """Return a `model_config` that reads and writes each field in `stored_names` under its stored key.

    Constructors, `model_copy(update=...)` and `include=` take field names. `model_dump` returns stored keys, unless it
    is called with `by_alias=False`.
    """
    return ConfigDict(
        alias_generator=lambda name: stored_names.get(name, name),
        validate_by_name=True,
        validate_by_alias=True,
        serialize_by_alias=True,
    )


@dataclass(frozen=True)
class StoredDataclass:
    """A dataclass whose `STORED_NAMES` maps field names to stored keys, for both reading and writing."""

    STORED_NAMES: ClassVar[Mapping[str, str]]

    @classmethod
    def _get_field_names_by_key(cls) -> dict[str, str]:
        return {cls.STORED_NAMES.get(field.name, field.name): field.name for field in fields(cls)}

    def to_stored(self) -> dict[str, Any]:
        """Return the fields' values by stored key, in field order."""
        return {key: getattr(self, name) for key, name in self._get_field_names_by_key().items()}

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> Self:
        """Build an instance from `values` by stored key. Raise TypeError if a key is unknown or missing."""
        field_names = cls._get_field_names_by_key()
        if unknown_keys := values.keys() - field_names.keys():
            raise TypeError(f"{cls.__name__} has no stored key {min(unknown_keys)!r}")
        return cls(**{field_names[key]: value for key, value in values.items()})

    @classmethod
    def pop_stored_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Remove this class's stored keys from `values`, and return the removed items."""
        return {key: values.pop(key) for key in cls._get_field_names_by_key() if key in values}
