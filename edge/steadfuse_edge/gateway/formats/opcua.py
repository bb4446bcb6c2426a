"""OPC UA PubSub in JSON: Variants, DataValues, status codes and DataSetMessages.

Part 6 defines the encodings of version 1.05 in 5.4.2, and those of 1.04 in annex H. Part 14 defines the messages.
"""

import math
import re
from typing import Any

from steadfuse.quality import is_good_status_code

STATUS_CODE_TYPE = 19
STATUS_KEYS = ("Status", "StatusCode")  # Part 6 uses the first name, and Part 4 the second.
VALUE_KEYS = ("Value", "Body")
_VARIANT_KEYS = frozenset(("Type", "Body", "Dimensions"))  # Since 1.05, a Variant has the keys of a DataValue.
_TIME_KEYS = ("SourceTimestamp", "SourcePicoseconds", "ServerTimestamp", "ServerPicoseconds")
_DATA_VALUE_KEYS = frozenset(("UaType", "Value", "Dimensions", *STATUS_KEYS, *_TIME_KEYS))
_HEADER_KEYS = frozenset(("DataSetWriterId", "DataSetWriterName", "SequenceNumber", "MetaDataVersion", "MinorVersion"))
_MESSAGE_KEYS = _HEADER_KEYS | {"PublisherId", "WriterGroupName", "Timestamp", "Status", "MessageType", "Payload"}
_DATA_MESSAGE_TYPES = ("ua-data", "ua-keyframe", "ua-deltaframe", "ua-event")
_STATUS_CODE_VARIANT = re.compile(rb'Type"\s*:\s*%d\b' % STATUS_CODE_TYPE)
_BAD_SYMBOL = re.compile(r"bad|uncertain", re.I)


def may_hold_status(payload: bytes) -> bool:
    """Return False if `mask_bad_values` cannot change the parsed `payload`, so that plain JSON is not traversed."""
    return b'"Status' in payload or _STATUS_CODE_VARIANT.search(payload) is not None


def is_status_object(node: object) -> bool:
    return isinstance(node, dict) and bool(node) and node.keys() <= {"Code", "Symbol"}


def is_bad_status(status: object) -> bool:
    """Return whether `status` is Bad or Uncertain, as a number, a symbol or an object with either."""
    if isinstance(status, dict):
        return is_bad_status(status.get("Code")) or is_bad_status(status.get("Symbol"))
    if isinstance(status, str):
        try:
            status = int(status, 0)
        except ValueError:
            return bool(_BAD_SYMBOL.match(str(status)))
    return isinstance(status, int | float) and not is_good_status_code(status)


def has_bad_status(node: dict[str, Any]) -> bool:
    return any(key in node and is_bad_status(node[key]) for key in STATUS_KEYS)


def is_failure_report(record: object) -> bool:
    """Return whether `record` has a bad status and no fields, so that the status concerns every field."""
    return isinstance(record, dict) and has_bad_status(record) and not record.get("Payload")


def is_wrapper(node: dict[str, Any]) -> bool:
    """Return whether `node` has only the keys of a Variant or only those of a DataValue."""
    return node.keys() <= _DATA_VALUE_KEYS or node.keys() <= _VARIANT_KEYS


def is_dataset_message(node: dict[str, Any]) -> bool:
    if not node.keys() <= _MESSAGE_KEYS:
        return False
    return isinstance(node.get("Payload"), dict) or not _HEADER_KEYS.isdisjoint(node)


def is_message_without_data(node: dict[str, Any]) -> bool:
    """Return whether `node` is a keep-alive or a discovery message, such as `ua-metadata`."""
    message_type = node.get("MessageType")
    return isinstance(message_type, str) and message_type.startswith("ua-") and message_type not in _DATA_MESSAGE_TYPES


def unwrap_value(node: Any) -> Any:
    """Return the value inside any Variants and DataValues, or NaN where a status code or nothing replaces it."""
    while isinstance(node, dict) and is_wrapper(node):
        node = node.get("Value", node.get("Body", math.nan))
    return math.nan if is_status_object(node) else node


def mask_bad_values(node: Any) -> None:
    """Replace each value under a bad status with NaN, in place.

    The tree keeps its shape, so a source gets an invalid reading whichever path it takes to the value.
    """
    if isinstance(node, dict):
        if node.get("Type") == STATUS_CODE_TYPE and is_wrapper(node):
            node["Body"] = math.nan
        elif node.get("UaType") == STATUS_CODE_TYPE:
            node["Value"] = math.nan
        elif has_bad_status(node):
            if isinstance(fields := node.get("Payload"), dict):
                node["Payload"] = {name: _mask_value(field) for name, field in fields.items()}
            elif node.get("Value") is not None:
                node["Value"] = _mask_value(node["Value"])
            elif is_wrapper(node):
                # A bad DataValue omits its value. This one serves the paths `Value` and `Value.Body` alike.
                node["Value"] = {"Body": math.nan}
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        if isinstance(child, dict | list):
            mask_bad_values(child)


def _mask_value(node: Any) -> Any:
    if isinstance(node, list):
        return [_mask_value(item) for item in node]
    if not isinstance(node, dict):
        return math.nan
    has_metadata = is_wrapper(node) and not node.keys().isdisjoint(VALUE_KEYS)
    return {key: item if has_metadata and key not in VALUE_KEYS else _mask_value(item) for key, item in node.items()}
