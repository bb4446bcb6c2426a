"""Extract readings from bare values, and from JSON with JMESPath."""

import math
from functools import cache, cached_property
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from pydantic_core import from_json

from steadfuse.config.sources import SourceConfig
from steadfuse_edge.gateway.formats import opcua
from steadfuse_edge.gateway.quality_expression import classify_quality
from steadfuse_edge.gateway.timestamps import parse_device_time
from steadfuse_edge.gateway.values import Reading, build_spaced_readings, parse_value, scale_value, unpack_values

_compile_expression = cache(jmespath.compile)


class JsonDocument:
    """A payload, parsed once for all the sources on its topic. Text that is not JSON is one string."""

    def __init__(self, payload: bytes) -> None:
        # Firmware in C often sends its string's terminator too.
        self.payload = payload.removeprefix(b"\xef\xbb\xbf").strip(b"\0 \t\r\n")
        self.has_null = b"null" in payload

    @cached_property
    def tree(self) -> Any:
        try:
            tree = from_json(self.payload)
        except ValueError as error:
            if self.payload.startswith((b"{", b"[")):
                raise ValueError(f"the payload is not JSON: {error}") from None
        else:
            if isinstance(tree, dict | list) and opcua.may_hold_status(self.payload):
                opcua.mask_bad_values(tree)
            return tree
        try:
            return self.payload.decode()
        except UnicodeDecodeError:
            raise ValueError("the payload is not text") from None


def extract_json_readings(document: JsonDocument, source: SourceConfig, now_us: int) -> list[Reading]:
    if source.hex and not (source.each or source.value):  # Hex digits alone would be parsed as a decimal number.
        return extract_record_readings(document, [document.payload.decode(errors="replace").strip('"')], source, now_us)
    records = _search_path(source.each, document.tree) if source.each else [document.tree]
    if not isinstance(records, list):
        records = [] if records is None else [records]
    return extract_record_readings(document, records, source, now_us)


def extract_record_readings(
    document: JsonDocument, records: list[Any], source: SourceConfig, now_us: int
) -> list[Reading]:
    return [reading for record in records for reading in _read_record(document, record, source, now_us)]


def _read_record(document: JsonDocument, record: Any, source: SourceConfig, now_us: int) -> list[Reading]:
    value_path = source.value
    time_path = source.time
    if value_path is None and isinstance(record, dict):
        if "value" not in record:
            raise ValueError(f"the record has no `value` key; it has {', '.join(list(record)[:8]) or 'nothing'}")
        value_path = "value"
        time_path = time_path or "time"
    raw_value = _search_path(value_path, record) if value_path else record
    if isinstance(raw_value, dict):
        raw_value = opcua.unwrap_value(raw_value)
    is_good = has_good_quality(record, source) and not (raw_value is None and opcua.is_failure_report(record))
    # JMESPath returns null both for an absent key, which is no reading, and for a null, which is a failed read.
    # A record that `each` selects is about this sensor, and may report bad quality without a value.
    if (
        raw_value is None
        and (is_good or not source.each)
        and value_path
        and not (document.has_null and _is_null(value_path, record))
    ):
        return []
    time_us = parse_device_time(_search_path(time_path, record), source.timezone, now_us) if time_path else None
    if not is_good or raw_value is None:
        return [Reading(math.nan, time_us)]
    if source.hex and not (isinstance(raw_value, float) and math.isnan(raw_value)):
        raw_values = unpack_values(bytes.fromhex(str(raw_value).removeprefix("0x")), source.hex)[:1]
    else:
        raw_values = [
            parse_value(item, source.words) for item in (raw_value if isinstance(raw_value, list) else [raw_value])
        ]
    scale, rate = (
        parse_value(_search_path(key, record), {}) if isinstance(key, str) else key
        for key in (source.scale, source.rate)
    )
    return build_spaced_readings([scale_value(item, source, scale) for item in raw_values], time_us, rate)


def _search_path(path: str, tree: Any) -> Any:
    try:
        return _compile_expression(path).search(tree)
    except (JMESPathError, TypeError) as error:
        raise ValueError(f"{path} does not fit the payload: {error}") from None


def has_good_quality(record: Any, source: SourceConfig) -> bool:
    """Evaluate `source.good` on `record`. Raise ValueError if that gives a text or number of unknown meaning."""
    if source.good is None:
        return True
    quality = _search_path(source.good, record)
    if (is_valid := classify_quality(quality)) is None:
        raise ValueError(
            f"`good` gives {quality!r:.40}, which is not a known quality; "
            f"write a comparison, such as {source.good} == 'text' or {source.good} == `100`"
        )
    return is_valid


def _is_null(path: str, record: Any) -> bool:
    """Return whether `path` selects an explicit null in `record`, as opposed to an absent key."""
    try:
        result = _search_path(path, _replace_nulls_with_nan(record))
    except ValueError:
        return False
    return isinstance(result, float) and math.isnan(result)


def _replace_nulls_with_nan(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _replace_nulls_with_nan(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_replace_nulls_with_nan(value) for value in tree]
    return math.nan if tree is None else tree
