"""Parse SenML in JSON (RFC 8428)."""

from collections.abc import Iterator
from typing import Any

from steadfuse.timestamps import SECOND_US
from steadfuse_edge.gateway.values import Reading, parse_value

MIN_ABSOLUTE_TIME_S = 2**28  # A smaller time is relative to the arrival.
MAX_VERSION = 10


def parse_senml(pack: Any) -> Iterator[tuple[str, Reading, str]]:
    """Yield the full name, reading and unit of each number in `pack`. A base field applies until it is set again."""
    if not isinstance(pack, list) or not all(isinstance(record, dict) for record in pack):
        raise ValueError("SenML is a list of objects")
    for record in pack:
        _check_extensions(record)
    base: dict[str, Any] = {"bn": "", "bt": 0, "bv": 0, "bs": 0, "bu": ""}
    for record in pack:
        base |= {key: record[key] for key in base if key in record}
        if "vb" in record:
            value = parse_value(record["vb"], {})
        elif key := next((key for key in "vs" if key in record), None):
            value = parse_value(base[f"b{key}"], {}) + parse_value(record[key], {})
        else:
            continue
        time_s = parse_value(base["bt"], {}) + parse_value(record.get("t", 0), {})
        if not abs(time_s) < 1e11:
            raise ValueError("a record's time is out of range")
        time_us = round(time_s * SECOND_US)
        reading = Reading(value, time_us) if time_s >= MIN_ABSOLUTE_TIME_S else Reading(value, None, -time_us)
        yield f"{base['bn']}{record.get('n', '')}", reading, str(record.get("u", base["bu"]))


def _check_extensions(record: dict[str, Any]) -> None:
    """Refuse a newer version or a mandatory extension, which may change the meaning of values (section 4.4)."""
    version = record.get("bver", MAX_VERSION)
    if not isinstance(version, int | float) or not version <= MAX_VERSION:
        raise ValueError(
            f"the SenML version `bver` is {version!r:.40}, and only those up to {MAX_VERSION} are supported"
        )
    for label in record:
        if label.endswith("_"):
            raise ValueError(
                f"the SenML field {label[-40:]!r} ends in `_`, so it is mandatory, and it is not supported"
            )
