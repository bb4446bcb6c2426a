"""Builds a service's broker connection from the topic table, the clock policy and its own `ConnectionOptions`."""

import math
from collections.abc import Callable

from paho.mqtt.client import MQTTMessage

from steadfuse import topics
from steadfuse.messages.samples import TickArrays
from steadfuse.timestamps import SECOND_US
from steadfuse.topics import Role, Topic
from steadfuse_services.runtime.actions.action_connection import ACTION_TOPICS
from steadfuse_services.runtime.mqtt.load_shedding import LoadShedder
from steadfuse_services.runtime.mqtt.service_connection import ServiceConnection
from steadfuse_services.runtime.mqtt.subscriptions import get_filters
from steadfuse_services.runtime.service import Service


class ConnectionSetup:
    def __init__(self, service: Service) -> None:
        self._service = service
        context = service.context
        # A command-line client has no name, and so no presence, no session and no metrics.
        self.name = context.config.get_service_name(service.role) if service.role in topics.SERVICE_ROLES else None
        self.identity = f"{self.name}/{context.group_id}"
        self.has_action_connection = service.actions is not None and context.clock.uses_sessions
        self.publishes_events = service.role in topics.EVENT.writers
        self._filters_by_topic = self._find_filters()

    def _find_filters(self) -> dict[Topic, list[str]]:
        """Return the filters of each topic that the service reads, unless the lease or action connection reads it."""
        excluded_topics = (topics.LEASE, topics.OPERATOR_STATE, *(ACTION_TOPICS if self.has_action_connection else ()))
        return {
            topic: get_filters(topic, self._service.context)
            for topic in topics.TOPICS
            if self._service.role in topic.readers and topic not in excluded_topics
        }

    def _select_filters(self, predicate: Callable[[Topic], bool]) -> list[str]:
        return [name for topic, filters in self._filters_by_topic.items() if predicate(topic) for name in filters]

    def create_load_shedder(self) -> LoadShedder | None:
        """Return a load shedder if the service reads ticks from another service, and may drop them."""
        context = self._service.context
        tick_filters = self._select_filters(lambda topic: topic.payload_type is TickArrays)
        return LoadShedder(tick_filters[0], context.error_log) if tick_filters and context.clock.sheds_load else None

    def create_connection(
        self,
        on_message: Callable[[MQTTMessage], None],
        on_ready: Callable[[], None],
        connect_condition: Callable[[], bool],
    ) -> ServiceConnection:
        context = self._service.context
        options = self._service.connection_options
        external_filters = self._service.get_external_filters()
        subscriptions = [(name, topic.qos) for topic, filters in self._filters_by_topic.items() for name in filters]
        subscriptions += [(name, 0) for name in external_filters]
        device_filters = self._select_filters(lambda topic: Role.DEVICE in topic.writers)
        device_filters += external_filters if self.name else ()
        reads_commands = any(topic.qos and not topic.is_retained for topic in self._filters_by_topic)
        has_admission_control = options.has_admission_control and context.config.model
        return ServiceConnection(
            context.config.broker,
            self.name,
            subscriptions,
            on_message,
            on_ready,
            context.error_log,
            group_id=context.group_id,
            session_name=self.identity if self.name and reads_commands and context.clock.uses_sessions else None,
            rate_limited_filters=device_filters if context.clock.sheds_load else [],
            period_s=context.model.description.period_us / SECOND_US if has_admission_control else math.inf,
            message_ttl_s=options.message_ttl_s,
            connect_condition=connect_condition,
        )
