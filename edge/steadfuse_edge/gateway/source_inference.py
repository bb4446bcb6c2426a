"""Infer source configurations from a payload of unknown format."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from steadfuse.quality import OPC_DA_GOOD
from steadfuse.timestamps import SECOND_US
from steadfuse_edge.gateway.formats import opcua
from steadfuse_edge.gateway.formats.influx import parse_line_protocol
from steadfuse_edge.gateway.formats.json_documents import JsonDocument
from steadfuse_edge.gateway.formats.senml import parse_senml
from steadfuse_edge.gateway.quality_expression import classify_quality
from steadfuse_edge.gateway.timestamps import parse_device_time
from steadfuse_edge.gateway.values import parse_value

TIME_KEY = re.compile(r"(source|server)?_?(time(stamp)?|ts|t|t0(_\w+)?|start|date(time)?|last_seen|received_at)", re.I)
NAME_KEY = re.compile(r"(tag|sensor|node)?_?(id|name|tag|key|sensor|variable)|DataSetWriterId", re.I)
RATE_KEY = re.compile(r"fs|(sampl(e|ing)_?)?rate(_hz)?", re.I)
QUALITY_KEYS = ("q", "quality", "valid")
MAX_TIME_OFFSET_US = 60 * SECOND_US
MAX_DEPTH = 8


class InferredSource(NamedTuple):
    name_parts: tuple[str, ...]  # distinguish the source from others on its topic; the last is the most specific
    source: dict[str, Any]
    unit: str = ""


def infer_sources(payload: bytes, now_us: int) -> list[InferredSource]:
    with suppress(ValueError):
        tree = JsonDocument(payload).tree
        if isinstance(tree, list) and any(isinstance(record, dict) and {"n", "bn"} & record.keys() for record in tree):
            return [
                InferredSource(tuple(re.split("[:/]", name)), {"format": "senml", "name": name}, unit)
                for name, _, unit in parse_senml(tree)
            ]
        if isinstance(tree, dict | list):
            return list(_infer_json_sources(tree, _JsonCursor(), now_us))
        return [InferredSource((), {})] if _is_number(tree) else list(_infer_influx_sources(payload))
    return []


def _infer_influx_sources(payload: bytes) -> Iterator[InferredSource]:
    for point in parse_line_protocol(payload):
        tags = {key: value for key, value in point.tags.items() if key != "host"}  # `host` varies by container.
        source = {"format": "influx", "measurement": point.measurement} | ({"tags": tags} if tags else {})
        # Telegraf's OPC UA input repeats the last good value beside a bad quality.
        if "(0x" in point.fields.get("Quality", ""):
            source["good"] = "ends_with(Quality, '(0x0)')"
        for name, value in point.fields.items():
            if _is_number(value):
                yield InferredSource((point.measurement, *tags.values(), name), source | {"name": name})


class _JsonCursor(NamedTuple):
    """The position of a traversal in a JSON tree."""

    each: str = ""
    path: tuple[str, ...] = ()  # within the record that `each` selects
    name_parts: tuple[str, ...] = ()
    time_path: str = ""
    depth: int = 0

    def build_path(self, *keys: str) -> str:
        """Return the JMESPath expression of `keys` under `path`."""
        return ".".join(map(_quote_key, (*self.path, *keys)))


def _infer_json_sources(tree: Any, cursor: _JsonCursor, now_us: int) -> Iterator[InferredSource]:
    cursor = cursor._replace(depth=cursor.depth + 1)
    if cursor.depth > MAX_DEPTH:
        return
    if isinstance(tree, list):
        for record in tree if not cursor.each else ():
            yield from _infer_record_sources(record, cursor.build_path() or "@", cursor, now_us)
        return
    if opcua.is_message_without_data(tree) or (opcua.is_status_object(tree) and opcua.is_bad_status(tree)):
        return
    if not cursor.each and {"fields", "tags", "name"} <= tree.keys():  # Telegraf puts many series on one topic.
        yield from _infer_record_sources(tree, f"[{cursor.build_path() or '@'}]", cursor, now_us)
        return
    for key, value in tree.items():
        if TIME_KEY.fullmatch(key) and abs((parse_device_time(value, None, now_us) or 0) - now_us) < MAX_TIME_OFFSET_US:
            cursor = cursor._replace(time_path=cursor.build_path(key))
    rate_path = next((cursor.build_path(key) for key in tree if RATE_KEY.fullmatch(key)), "")
    quality_keys = _find_quality_keys(tree)
    quality_path = next((cursor.build_path(key) for key in quality_keys if _is_unambiguous_quality(tree[key])), "")
    if value_key := _find_opcua_value_key(tree):
        if _is_number(opcua.unwrap_value(tree[value_key])):
            # The path ends at the wrapper, since a field changes between a Variant and a DataValue with its status.
            path = cursor.build_path() if cursor.path and opcua.is_wrapper(tree) else cursor.build_path(value_key)
            paths = {"each": cursor.each, "value": path, "time": cursor.time_path, "good": quality_path}
            yield InferredSource((*cursor.name_parts, "Value"), {name: path for name, path in paths.items() if path})
            return
        tree = {value_key: tree[value_key]}
    elif opcua.is_dataset_message(tree):
        tree = {"Payload": tree.get("Payload")}
    for key, value in tree.items():
        is_samples = bool(rate_path) and isinstance(value, list) and any(map(_is_number, value[:10]))
        if isinstance(value, dict | list) and not is_samples:
            child_cursor = cursor._replace(path=(*cursor.path, key), name_parts=(*cursor.name_parts, key))
            yield from () if key == "tags" else _infer_json_sources(value, child_cursor, now_us)
        elif is_samples or (
            _is_number(value)
            and key not in quality_keys
            and cursor.build_path(key) not in (cursor.time_path, rate_path)
        ):
            paths = {
                "each": cursor.each,
                "value": cursor.build_path(key),
                "time": cursor.time_path,
                "good": quality_path,
            }
            source = {name: path for name, path in (paths | {"rate": rate_path * is_samples}).items() if path}
            unit = tree.get("unit") if key in ("value", "v") or is_samples else None
            yield InferredSource((*cursor.name_parts, key), source, unit if isinstance(unit, str) else "")


def _find_quality_keys(tree: dict[str, Any]) -> list[str]:
    """Return the keys of `tree` that hold a quality.

    A text or number counts only beside a key such as `value`. Elsewhere it may be a flow or an air quality.
    """
    has_value_key = any(key.lower() in ("v", "value") for key in tree)
    return [key for key in tree if key.lower() in QUALITY_KEYS and (has_value_key or isinstance(tree[key], bool))]


def _is_unambiguous_quality(quality: object) -> bool:
    """Return whether `quality` means the same in every system. Among numbers, only OPC DA's good codes do."""
    if isinstance(quality, bool):
        return True
    if _is_number(quality):
        return parse_value(quality, {}) in OPC_DA_GOOD
    return isinstance(quality, str) and bool(quality) and classify_quality(quality) is not None


def _find_opcua_value_key(tree: dict[str, Any]) -> str | None:
    """Return the key of the value if `tree` is a Variant or a DataValue, whose other numbers are not readings."""
    if "Value" in tree and not tree.keys().isdisjoint(("SourceTimestamp", *opcua.STATUS_KEYS)):
        return "Value"
    return next((key for key in opcua.VALUE_KEYS if key in tree and opcua.is_wrapper(tree)), None)


def _infer_record_sources(record: Any, list_path: str, cursor: _JsonCursor, now_us: int) -> Iterator[InferredSource]:
    """Infer the sources in `record`. Records may change order, so each is selected by its identifying fields."""
    if isinstance(record, dict):
        identifiers = {_quote_key(key): value for key, value in record.items() if NAME_KEY.fullmatch(key)}
        if isinstance(tags := record.get("tags"), dict):
            identifiers |= {f"tags.{_quote_key(key)}": value for key, value in tags.items() if key != "host"}
        identifiers = {path: value for path, value in identifiers.items() if isinstance(value, str | int)}
        condition = " && ".join(f"{path} == {_quote_literal(value)}" for path, value in identifiers.items())
        each = f"{list_path}[?{condition}]" if identifiers else list_path
        name_parts = (*cursor.name_parts, *map(str, identifiers.values()))
        data_fields = {key: value for key, value in record.items() if _quote_key(key) not in identifiers}
        yield from _infer_json_sources(data_fields, _JsonCursor(each, (), name_parts, "", cursor.depth), now_us)


def _is_number(value: object) -> bool:
    try:
        return math.isfinite(parse_value(value, {}))
    except ValueError:
        return False


def _quote_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z_]\w*", key, re.A) else json.dumps(key, ensure_ascii=False)


def _quote_literal(value: str | int) -> str:
    if isinstance(value, str) and not {"'", "\\"} & set(value):
        return f"'{value}'"
    return "`{}`".format(json.dumps(value).replace("`", "\\u0060"))
