"""Builds the MQTT discovery message that presents an asset as a device in Home Assistant."""

import hashlib
import math
import re
from typing import Any

from steadfuse import topics
from steadfuse.enums import Fault, Mode
from steadfuse.messages.alarms import OperatorAction
from steadfuse.messages.service import HomeAssistantDiscovery
from steadfuse.timestamps import SECOND_US
from steadfuse.topics import Message, Role
from steadfuse_edge.preprocess.frames import LEVEL
from steadfuse_services.runtime.service import ServiceContext

Entity = dict[str, Any]


def build_discovery_message(context: ServiceContext, asset: str) -> Message:
    description = context.model.description
    health_topic = topics.HEALTH.format_name(asset)
    device = _build_identifier(asset)

    def build_numeric_entity(name: str, column: str, unit: str, sigma: float) -> Entity:
        return _build_entity("sensor", name, topics.STATUS.format_name(asset), _format_field_expression(column)) | {
            "state_class": "measurement",
            "suggested_display_precision": max(2 - math.floor(math.log10(sigma)), 0),
            "expire_after": 5 + 3 * description.period_us // SECOND_US,
            # Home Assistant stores every change, and is not made for several a second.
            "enabled_by_default": description.period_us >= SECOND_US,
            **({"unit_of_measurement": unit} if unit else {}),
        }

    entities = {
        "mode": _build_enum_entity("Mode", health_topic, "mode", list(Mode)),
        "upset": _build_problem_entity("Plant upset", health_topic, "value_json.upset"),
        "alarm": _build_problem_entity("Unacknowledged alarm", health_topic, "value_json.unacknowledged_sensors"),
        "acknowledge": {
            "platform": "button",
            "name": "Acknowledge alarms",
            "command_topic": topics.OPERATOR.format_name(asset),
            "payload_press": OperatorAction(action="acknowledge", by="Home Assistant").model_dump_json(
                exclude_none=True
            ),
            "qos": topics.OPERATOR.qos,
        },
    }
    if target := description.target:
        entities["estimate"] = build_numeric_entity(f"{target.name} estimate", "estimate", target.unit, target.scale)
    if context.config.has_life_model:
        life_topic = topics.LIFE.format_name(asset)
        entities["life"] = _build_entity("sensor", "Remaining life", life_topic, _format_field_expression("rul")) | {
            "state_class": "measurement",
            "suggested_display_precision": 0,
            "unit_of_measurement": "cycles",
        }
        entities["worn"] = _build_problem_entity("Wearing out", life_topic, "value_json.due")
    for sensor, sigma in zip(description.sensors, context.model.tables.scale[:, LEVEL], strict=True):
        name = sensor.name
        key = _build_identifier(sensor.name)
        fault_topic = topics.FAULT.format_name(asset, sensor.name)
        entities[f"{key}_value"] = build_numeric_entity(name, f"{name}.value", sensor.unit, sigma)
        entities[f"{key}_fault"] = _build_enum_entity(f"{name} fault", fault_topic, "fault", list(Fault))
        entities[f"{key}_problem"] = _build_problem_entity(f"{name} problem", fault_topic, "value_json.fault != 'ok'")
    presence = {
        "topic": topics.GROUP_PRESENCE.format_name(context.config.get_service_name(Role.MONITOR), context.group_id),
        "value_template": "{{ 'online' if value == 'online' else 'offline' }}",
    }
    payload = HomeAssistantDiscovery(
        device={"identifiers": [f"steadfuse_{device}"], "name": asset, "manufacturer": "steadfuse"},
        origin={"name": "steadfuse"},
        availability=[presence],
        components={key: entity | {"unique_id": f"steadfuse_{device}_{key}"} for key, entity in entities.items()},
    )
    return topics.DISCOVERY.create_message(payload, device)


def _build_entity(platform: str, name: str, topic: str, expression: str) -> Entity:
    return {"platform": platform, "name": name, "state_topic": topic, "value_template": f"{{{{ {expression} }}}}"}


def _build_enum_entity(name: str, topic: str, field: str, options: list[str]) -> Entity:
    entity = _build_entity("sensor", name, topic, _format_field_expression(field))
    return entity | {"device_class": "enum", "options": options, "json_attributes_topic": topic}


def _build_problem_entity(name: str, topic: str, condition: str) -> Entity:
    return _build_entity("binary_sensor", name, topic, f"'ON' if {condition} else 'OFF'") | {"device_class": "problem"}


def _format_field_expression(name: str) -> str:
    """Return the template expression for the field `name`, escaped so that a sensor's name cannot inject code."""
    escaped = re.sub(r"[^A-Za-z0-9_.]", lambda match: f"\\U{ord(match[0]):08x}", name)
    return f"value_json['{escaped}']"


def _build_identifier(name: str) -> str:
    """Return an identifier that is unique to `name`, and has only letters, digits, _ and -."""
    sanitised_name = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return (
        sanitised_name
        if sanitised_name == name
        else f"{sanitised_name}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    )
