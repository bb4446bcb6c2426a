"""`steadfuse topics`: generates the topic reference from the topic table and the payload classes."""

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from steadfuse.topics import Topic

INTRODUCTION = """\
# Topics

Generated from the topic table by `make docs`; `steadfuse topics` prints the same.

What a person, a dashboard or an actuator reads is flat, strict JSON: `null` and never NaN, times in ISO 8601 and UTC.
A named state has its position in the list beside it, as `<field>_code`. In a topic level, `/`, `+`, `#` and `%` in a
name are percent-encoded: the alarm of `flow/in #2` is on `steadfuse/pump/fault/flow%2Fin %232`.

[Devices](devices.md) says how to use other topics and payloads, and [Alarms](alarms.md) what an alarm's fields mean.
"""


@click.command()
def topics() -> None:
    """Print the reference of all topics, as Markdown."""
    from steadfuse.topics import TOPICS

    lines = [INTRODUCTION, "| Topic | From | To | QoS | Retained |", "| --- | --- | --- | --- | --- |"]
    for topic in TOPICS:
        writers, readers = (", ".join(dict.fromkeys(roles)) for roles in (topic.writers, topic.readers))
        lines.append(
            f"| `{topic.pattern}` | {writers} | {readers} | {topic.qos} | {'yes' if topic.is_retained else 'no'} |"
        )
    for topic in TOPICS:
        lines += _format_topic_section(topic)
    click.echo("\n".join(lines))


def _format_topic_section(topic: "Topic") -> Iterator[str]:
    from pydantic import BaseModel

    from steadfuse.messages.codec import MsgpackPayload

    payload_type: type = topic.payload_type
    encoding_note = "msgpack. " if issubclass(payload_type, MsgpackPayload) else ""
    yield f"\n## `{topic.pattern}`\n\n{encoding_note}{inspect.getdoc(payload_type)}"
    if issubclass(payload_type, BaseModel) and "properties" in (
        schema := payload_type.model_json_schema(mode="serialization")
    ):
        yield "\n| Field | Values |\n| --- | --- |"
        for name, field in schema["properties"].items():
            yield f"| `{name}` | {_format_field_values(field, schema.get('$defs', {}))} |"


def _format_field_values(field: dict[str, Any], definitions: dict[str, Any]) -> str:
    if "$ref" in field:
        return _format_field_values(definitions[field["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in field:
        return ", or ".join(_format_field_values(option, definitions) for option in field["anyOf"])
    if "const" in field:
        return f"`{field['const']}`"
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if field.get("type") == "array":
        return f"a list of {_format_field_values(field['items'], definitions)}"
    return {"date-time": "time", "binary": "bytes"}.get(field.get("format", ""), field.get("type", "any"))
