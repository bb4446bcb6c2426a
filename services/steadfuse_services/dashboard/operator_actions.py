"""Converts the forms that an operator submits into MQTT messages."""

import asyncio
import secrets
from collections.abc import Mapping
from typing import get_args

from steadfuse import topics
from steadfuse.errors import SteadfuseError
from steadfuse.messages.alarms import Event, LoopAction, OperatorAction
from steadfuse.messages.model_rollout import ModelAction, ModelCommand
from steadfuse.messages.simulation import InjectionRequest, WearRequest
from steadfuse.topics import Message, Role
from steadfuse_services.dashboard.mqtt_client import DashboardMqttClient
from steadfuse_services.dashboard.state import DashboardState
from steadfuse_services.runtime.actions.action_processor import PROTECTIVE_ACTIONS

CONFIRMATION_TIMEOUT_S = 5


async def submit_model_command(
    dashboard: DashboardState, mqtt_client: DashboardMqttClient, fields: Mapping[str, str], now_us: int
) -> None:
    """Publish the model command in `fields` to each service that executes it. Errors are as for `submit_action`."""
    command = ModelCommand.model_validate(
        {name: [value] if name == "accept" else value for name, value in fields.items() if name != "asset"}
    )
    recorded_assets = dashboard.context.config.recorded_assets
    if not command.is_for_trainer:
        recipients = dashboard.rollout_view.find_recipients(command)
    elif (asset := fields.get("asset", recorded_assets[0] if command.action == "retrain" else "")) in recorded_assets:
        recipients = {dashboard.get_service_name(Role.TRAINER): asset}
    else:
        raise ValueError("no such asset is recorded")
    if not recipients:
        raise ValueError(
            "that version is not running" if command.action == "rollback" else "that version is already running"
        )
    # A shard that is down must not prevent the others from rolling back.
    states = {name: dashboard.get_service_state(name, now_us) for name in recipients if name in dashboard.peers}
    outages = [
        f"{name} is {state}".replace("unknown", "not running") for name, state in states.items() if state != "online"
    ]
    for name, asset in recipients.items():
        if states.get(name, "online") == "online" or not dashboard.is_broker_connected:
            await mqtt_client.publish(topics.MODEL_COMMAND.create_message(command, asset))
            if command.is_for_trainer:  # fusion logs its own commands
                dashboard.record_event(
                    dashboard.assets[asset],
                    Event.create_for_asset(asset, now_us, "operator", str(command), command.action),
                )
    if outages:
        raise SteadfuseError(f"{'; '.join(outages)}, so nothing was sent there")


async def submit_action(
    dashboard: DashboardState, mqtt_client: DashboardMqttClient, form: Mapping[str, str], user: str | None, now_us: int
) -> str:
    """Send the action in `form`, and return the reply for the operator.

    A ValueError says why it was refused, and a SteadfuseError why it was not sent or not confirmed.
    """
    fields = {name: value for name, value in form.items() if value != ""}
    author = user or "dashboard"
    if fields.get("action") in get_args(ModelAction):
        await submit_model_command(dashboard, mqtt_client, fields | {"by": author}, now_us)
        return "Sent. The events will show the outcome."
    if (asset := dashboard.assets.get(fields.pop("asset", ""))) is None:
        raise ValueError("there is no such asset")
    if any(fields[field] not in asset.sensor_names for field in ("sensor", "other") if field in fields):
        raise ValueError("there is no such sensor")
    message, role = _build_message(dashboard, asset.name, fields, author)
    state = dashboard.get_service_state(dashboard.get_service_name(role, asset.name), now_us)
    state_text = f"the {role} is {'not running' if state == 'unknown' else state}"
    # A protective action is always sent, since the broker queues it for the controller.
    if dashboard.is_broker_connected and form.get("action") not in PROTECTIVE_ACTIONS and state != "online":
        raise SteadfuseError(f"{state_text}, so nothing was sent")
    if not isinstance(message.payload, OperatorAction):
        await mqtt_client.publish(message)
        return "Sent."
    try:
        event = await _send_and_confirm(dashboard, mqtt_client, message)
    except TimeoutError as error:
        cause = f"the {role} has not confirmed it" if state == "online" else state_text
        raise SteadfuseError(f"{cause}. It waits at the broker; the events will show its outcome") from error
    if event.state == "refused":
        raise ValueError(event.text.removeprefix("refused: "))
    return "Done."


async def _send_and_confirm(dashboard: DashboardState, mqtt_client: DashboardMqttClient, message: Message) -> Event:
    """Publish the operator action in `message`, and return the event with which its service replies."""
    replies = asyncio.Queue[Event]()

    def collect_reply(_asset: str, event: Event) -> None:
        if event.action_id == message.payload.id:
            replies.put_nowait(event)

    dashboard.event_listeners.append(collect_reply)
    try:
        await mqtt_client.publish(message)
        async with asyncio.timeout(CONFIRMATION_TIMEOUT_S):
            return await replies.get()
    finally:
        dashboard.event_listeners.remove(collect_reply)


def _build_message(dashboard: DashboardState, asset: str, fields: dict[str, str], author: str) -> tuple[Message, Role]:
    """Return the message for the form's `fields`, and the role of the service that executes it."""
    action = fields.pop("action", "")
    config = dashboard.context.config
    if action == "inject":
        return topics.INJECT.create_message(InjectionRequest.model_validate(fields), asset), Role.SIMULATOR
    if action == "wear":
        return topics.WEAR.create_message(WearRequest.model_validate(fields), asset), Role.SIMULATOR
    role = Role.PROGNOSIS if action == "overhaul" else Role.MONITOR
    if action in get_args(LoopAction):
        role = Role.CONTROLLER
        if config.controller is None:
            raise ValueError("no controller is configured")
        if action == "setpoint":
            config.controller.validate_setpoint(fields.get("value", ""))
        if "output" in fields:
            config.controller.validate_output(fields["output"])
    operator_action = OperatorAction.model_validate(
        fields | {"action": action, "by": author, "id": secrets.token_hex(8)}
    )
    return topics.OPERATOR_BY_LOGIN.create_message(
        operator_action, asset, config.broker.username or Role.DASHBOARD
    ), role
