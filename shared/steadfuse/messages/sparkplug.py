"""The part of Sparkplug B's Protobuf schema that steadfuse reads and writes. Other fields are skipped."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

REBIRTH_METRIC = "Node Control/Rebirth"
BOOLEAN_DATATYPE = 11  # a metric's `datatype`
SIGNED_BITS = {1: 8, 2: 16, 3: 32, 4: 64}  # by `datatype`; these are encoded in unsigned fields

# Each field's number and type. A list is a repeated field.
_SCHEMA: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Payload": {"timestamp": (1, "uint64"), "metrics": (2, ["Metric"]), "seq": (3, "uint64")},
    "Metric": {
        "name": (1, "string"),
        "alias": (2, "uint64"),
        "timestamp": (3, "uint64"),
        "datatype": (4, "uint32"),
        "is_historical": (5, "bool"),
        "is_null": (7, "bool"),
        "properties": (9, "PropertySet"),
        "int_value": (10, "uint32"),
        "long_value": (11, "uint64"),
        "float_value": (12, "float"),
        "double_value": (13, "double"),
        "boolean_value": (14, "bool"),
        "string_value": (15, "string"),
        "template_value": (18, "Template"),
    },
    "Template": {"metrics": (2, ["Metric"]), "is_definition": (5, "bool")},
    "PropertySet": {"keys": (1, ["string"]), "values": (2, ["PropertyValue"])},
    "PropertyValue": {"int_value": (3, "uint32"), "string_value": (8, "string")},
}


def _build_payload_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="sparkplug_b.proto", syntax="proto2")
    for message, fields in _SCHEMA.items():
        descriptor = file.message_type.add(name=message)
        for name, (number, field_type) in fields.items():
            field = descriptor.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if isinstance(field_type, list) else field.LABEL_OPTIONAL
            field_type = field_type[0] if isinstance(field_type, list) else field_type
            if field_type in _SCHEMA:
                field.type = field.TYPE_MESSAGE
                field.type_name = f".{field_type}"
            else:
                field.type = getattr(field, f"TYPE_{field_type.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Payload"))


ProtobufPayload = _build_payload_class()


def parse_payload(payload: bytes) -> Any:
    try:
        return ProtobufPayload.FromString(payload)
    except DecodeError:
        raise ValueError("the message is not a Sparkplug B payload") from None
