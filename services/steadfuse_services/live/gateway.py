"""The gateway service: translates devices' own topics and payloads into sensor blocks."""

from collections import defaultdict
from collections.abc import Sequence

from steadfuse import topics
from steadfuse.config.sources import SourceConfig
from steadfuse.errors import SteadfuseError
from steadfuse.messages.samples import RebirthRequest
from steadfuse.topics import Message, Role
from steadfuse_edge.gateway.decoder import PayloadDecoder
from steadfuse_edge.gateway.formats.json_documents import JsonDocument, extract_json_readings
from steadfuse_edge.gateway.timestamps import Timestamper, find_clock_error, select_dated_readings
from steadfuse_edge.gateway.values import Reading
from steadfuse_edge.preprocess.tick_scheduler import NEVER_US
from steadfuse_services.live.clock_correction import counts_from_arrival
from steadfuse_services.live.input_warnings import InputWarnings
from steadfuse_services.runtime.service import ConnectionOptions, Service, ServiceContext

PLAIN_SOURCE = SourceConfig(sensor="any", topic="any")
MAX_SENSORS_PER_ASSET = 1000  # beyond this, the timestampers are discarded


class GatewayService(Service):
    role = Role.GATEWAY
    connection_options = ConnectionOptions(has_admission_control=True)

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        config = context.config
        try:
            self.decoder = PayloadDecoder(config.sources, config.assets, selected_assets=context.assets)
        except ValueError as error:
            raise SteadfuseError(str(error)) from error
        names = context.model.description.sensor_names if config.model else None
        if names and (unknown_sensors := {source.sensor for source in config.sources} - set(names)):
            context.error_log.record_error(
                "unused source", f"the model has {', '.join(names)}, but not {', '.join(sorted(unknown_sensors))}"
            )
        self._unused_sensors = unknown_sensors if names else set()
        self._timestampers: dict[tuple[str, str], Timestamper] = defaultdict(Timestamper)
        self._warnings = InputWarnings()
        self._outbox: list[Message] = []

    def get_external_filters(self) -> Sequence[str]:
        return self.decoder.topic_filters

    def handle_external_message(self, topic: str, payload: bytes, is_retained: bool, now_us: int) -> None:
        for asset, sensor, readings, problem in self.decoder.decode(topic, payload, now_us):
            if problem:
                self._report_unreadable(
                    asset, sensor, f"a message on {topic} gives no reading of {sensor}: {problem}", now_us
                )
            if readings and sensor not in self._unused_sensors:
                self._forward_readings(asset, sensor, readings, is_retained, now_us)

    def handle_message(self, message: Message, now_us: int) -> None:
        asset, sensor = message.names
        try:
            readings = extract_json_readings(JsonDocument(message.payload.raw_bytes), PLAIN_SOURCE, now_us)
        except ValueError as error:
            self._report_unreadable(
                asset,
                sensor,
                f"a message on {topics.PLAIN_READING.format_name(asset, sensor)} is no reading: {error}",
                now_us,
            )
        else:
            self._forward_readings(asset, sensor, readings, message.is_retained, now_us)

    def _report_unreadable(self, asset: str, sensor: str, text: str, now_us: int) -> None:
        self.context.error_log.record_error("bad message", text)
        self._outbox += self._warnings.warn_once(asset, sensor, "unreadable", text, now_us, is_logged=True)

    def _forward_readings(
        self, asset: str, sensor: str, readings: list[Reading], is_retained: bool, now_us: int
    ) -> None:
        if len(self._timestampers) > MAX_SENSORS_PER_ASSET * len(self.context.assets):
            self._timestampers.clear()
        timestamper = self._timestampers[asset, sensor]
        if is_retained and not self.context.clock.uses_host_time:
            readings = [reading for reading in readings if reading.time_us is not None]
        elif is_retained:  # a retained reading without a timestamp may have any age
            readings = (
                [] if counts_from_arrival(self.context.config, sensor) else select_dated_readings(readings, now_us)
            )
        elif self.context.clock.uses_host_time and (clock_error := find_clock_error(readings, now_us)):
            readings = timestamper.correct_unset_clock(readings, now_us)
            text = f"the clock of {sensor} is wrong ({clock_error}), so its readings count from their arrival"
            self._outbox += self._warnings.warn_once(asset, sensor, "clock", text, now_us)
        self._outbox += [
            topics.SENSOR.create_message(block, asset, sensor) for block in timestamper.create_blocks(readings, now_us)
        ]

    def handle_clock_step(self, step_us: int, now_us: int) -> None:
        for timestamper in self._timestampers.values():
            timestamper.handle_clock_step(step_us)
        for node in self.decoder.nodes.values():
            node.handle_clock_step(step_us)

    def step(self, now_us: int) -> list[Message]:
        messages = self._outbox
        self._outbox = []
        for names, node in self.decoder.nodes.items():
            if node.rebirth_due_us <= now_us:
                node.record_rebirth_request(now_us)
                self.context.error_log.record_error(
                    "rebirth", f"asking the Sparkplug node {'/'.join(names)} for its births"
                )
                messages.append(topics.REBIRTH.create_message(RebirthRequest(now_us), *names))
        return messages

    def get_wake_time(self, now_us: int) -> int:
        return min((node.rebirth_due_us for node in self.decoder.nodes.values()), default=NEVER_US)
