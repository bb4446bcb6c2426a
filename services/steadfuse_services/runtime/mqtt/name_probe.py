"""Checks at start-up that the broker preserves the characters in the config's names.

RabbitMQ turns a dot into a level separator, and NATS closes the connection on a space. Brokers do not identify
themselves, and their versions differ, so each unusual character is sent through the broker in a topic level.
"""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing

from steadfuse import topics
from steadfuse.errors import SteadfuseError
from steadfuse.messages.service import NameProbePayload
from steadfuse_services.runtime import shutdown
from steadfuse_services.runtime.error_log import ErrorLog, log
from steadfuse_services.runtime.mqtt.connection import MqttConnection
from steadfuse_services.runtime.service import ServiceContext

TIMEOUT_S = 3
ATTEMPT_COUNT = 3  # so that a connection that happens to break is not blamed on a name
SAFE_PUNCTUATION = "_-/+#%"  # the last four are percent-encoded in a name
SPARKPLUG_PREFIX = "spBv1.0/"  # RabbitMQ makes an exception for it


def check_names(context: ServiceContext, watchdog: Callable[[bool], None] | None = None) -> None:
    """Raise SteadfuseError for a name that the broker cannot carry.

    With a `watchdog`, wait for a broker that is unreachable. Without one, skip the check.
    """
    descriptions: dict[str, str] = {}  # by character: the first name that contains it
    for description, text in _list_names(context):
        for character in text:
            if not character.isalnum() and character not in SAFE_PUNCTUATION:
                descriptions.setdefault(character, description)
    if not descriptions:
        return
    with closing(NameProbe(context, watchdog)) as probe:
        for character, description in descriptions.items():
            if symptom := probe.find_symptom(character):
                raise SteadfuseError(
                    f"the broker at {context.config.broker.url} {symptom} that contains {character!r}, so it cannot "
                    f"carry {description}: rename that, or use a broker that allows the character, such as Mosquitto"
                )


def _list_names(context: ServiceContext) -> Iterator[tuple[str, str]]:
    """Yield a description of each name, and the text that it puts into topics."""
    config = context.config
    for asset in context.assets:
        yield f"the asset {asset!r}", asset
    for sensor in context.model.description.sensor_names if config.model else ():
        yield f"the sensor {sensor!r}", sensor
    if config.instance:
        yield f"the instance {config.instance!r}", config.instance
    for source in config.sources:
        for _, bound_source in source.bind_assets(config.assets):
            yield f"the source topic {bound_source.topic!r}", bound_source.topic_filter.removeprefix(SPARKPLUG_PREFIX)


class NameProbe:
    def __init__(self, context: ServiceContext, watchdog: Callable[[bool], None] | None) -> None:
        self._id = secrets.token_hex(8)
        self._watchdog = watchdog
        self._received_topics: set[str] = set()
        self._is_usable = True
        self._error_log = context.error_log
        self._connection = MqttConnection(
            context.config.broker,
            None,
            [(topics.PROBE.format_name(self._id), 0)],
            lambda message: self._received_topics.add(message.topic),
            lambda: None,
            context.error_log,
        )

    def close(self) -> None:
        self._connection.close()

    def find_symptom(self, character: str) -> str | None:
        """Return what the broker does to a topic with `character`; None if it is preserved, or cannot be tested."""
        text = f"a{character}b"
        for _ in range(ATTEMPT_COUNT):
            if not self._wait_until_usable():
                return None
            self._connection.error_log = ErrorLog(is_silent=True)  # a lost connection is a result here, not a warning
            is_connected = self._send_and_confirm(text)
            self._connection.error_log = self._error_log
            if topics.PROBE.format_name(self._id, text) in self._received_topics:
                return None
        return "alters or drops a topic" if is_connected else "closes the connection on a topic"

    def _wait_until_usable(self) -> bool:
        """Return whether the broker returns a probe without unusual characters."""
        deadline_s = time.monotonic() + TIMEOUT_S
        while self._is_usable and not self._connection.is_ready:
            self._poll()
            self._is_usable = self._connection.is_ready or self._watchdog is not None or time.monotonic() < deadline_s
        if self._is_usable and not self._send_and_confirm("control"):
            log.warning(
                "the names in topics are not checked: the broker does not pass on %s", topics.PROBE.format_name()
            )
            self._is_usable = False
        return self._is_usable

    def _send_and_confirm(self, text: str) -> bool:
        """Send a probe with `text`, then a marker. Return whether the marker came back on the same connection."""
        marker = secrets.token_hex(4)
        for level in (text, marker):
            self._connection.publish(topics.PROBE.create_message(NameProbePayload(), self._id, level))
        deadline_s = time.monotonic() + TIMEOUT_S
        while self._connection.is_ready and time.monotonic() < deadline_s:
            self._poll()
            if topics.PROBE.format_name(self._id, marker) in self._received_topics:
                return True
        return False

    def _poll(self) -> None:
        shutdown.raise_if_requested()
        self._connection.poll(0.05)
        if self._watchdog:
            self._watchdog(False)
