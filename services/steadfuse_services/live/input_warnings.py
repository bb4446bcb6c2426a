"""Reports each problem with the input once, as an event and in the log."""

from collections import defaultdict

from steadfuse import topics
from steadfuse.formatting import replace_unprintable
from steadfuse.messages.alarms import Event
from steadfuse.topic_filters import MAX_NAME_LENGTH
from steadfuse.topics import Message
from steadfuse_services.runtime.error_log import MAX_LINE_LENGTH, log

MAX_WARNINGS_PER_ASSET = 200  # any client that may publish can invent sensor names


class InputWarnings:
    def __init__(self) -> None:
        self._reported_warnings: dict[str, set[tuple[str, str]]] = defaultdict(set)

    def warn_once(
        self, asset: str, sensor: str, subject: str, text: str, now_us: int, is_logged: bool = False
    ) -> list[Message]:
        reported = self._reported_warnings[asset]
        sensor = sensor[:MAX_NAME_LENGTH]
        if (sensor, subject) in reported or len(reported) >= MAX_WARNINGS_PER_ASSET:
            return []
        reported.add((sensor, subject))
        text = replace_unprintable(text, MAX_LINE_LENGTH)
        if not is_logged:
            log.warning("%s: %s", asset, text)
        return [
            topics.EVENT.create_message(Event.create_for_asset(asset, now_us, "input", text, subject, sensor), asset)
        ]
