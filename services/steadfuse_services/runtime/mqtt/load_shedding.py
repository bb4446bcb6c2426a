"""Sheds old ticks when a service cannot keep up with the preceding service.

After a stall, a service processes its whole backlog, and nothing is lost. An overloaded service would fall further
behind with each batch, until no asset had a timely result, so it receives only the newest tick of each asset.
"""

from contextlib import suppress

from paho.mqtt.client import MQTTMessage

from steadfuse.messages.samples import TickArrays
from steadfuse_services.runtime.error_log import ErrorLog

MAX_CATCH_UP_BATCHES = 2
MAX_BACKLOG_MESSAGES = 256  # with more outdated messages, the service does not try to catch up
SHEDDING_DURATION_S = 10  # after the last shed tick, before the service tries to catch up again


class LoadShedder:
    """Buffers the messages of one batch. Those on `topic` carry ticks. Times are seconds on a monotonic clock."""

    def __init__(self, topic: str, error_log: ErrorLog) -> None:
        self.topic = topic
        self.error_log = error_log
        self._pending_messages: list[MQTTMessage] = []
        self._late_batch_count = 0
        self._shedding_end_s = 0.0

    def add_message(self, message: MQTTMessage) -> None:
        self._pending_messages.append(message)

    def take_messages(self, now_s: float) -> list[MQTTMessage]:
        """Return the messages to deliver to the service, in their order of arrival."""
        messages = self._pending_messages
        self._pending_messages = []
        if not (tick_messages := [message for message in messages if message.topic == self.topic]):
            return messages
        outdated_ids = _find_outdated_ids(tick_messages) if len(tick_messages) > 1 else set()
        self._late_batch_count = self._late_batch_count + 1 if outdated_ids else 0
        may_catch_up = self._late_batch_count <= MAX_CATCH_UP_BATCHES and len(outdated_ids) <= MAX_BACKLOG_MESSAGES
        if not outdated_ids or (may_catch_up and now_s >= self._shedding_end_s):
            return messages
        self._shedding_end_s = now_s + SHEDDING_DURATION_S
        self.error_log.record_error(
            "shed tick", "the service is overloaded, and processes only the newest tick of each asset"
        )
        return [message for message in messages if id(message) not in outdated_ids]


def _find_outdated_ids(messages: list[MQTTMessage]) -> set[int]:
    """Return the `id` of each of `messages` whose assets all occur in later ones."""
    newer_assets = set[str]()
    outdated_ids = set[int]()
    for message in reversed(messages):
        with suppress(ValueError):  # the service refuses the message, and logs the reason
            assets = TickArrays.decode(bytes(message.payload)).assets
            if newer_assets.issuperset(assets):
                outdated_ids.add(id(message))
            newer_assets.update(assets)
    return outdated_ids
