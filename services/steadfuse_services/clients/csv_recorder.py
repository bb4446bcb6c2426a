"""Writes one asset's samples to a CSV file, and flushes on every step so that a crash loses little data."""

from collections import Counter
from collections.abc import Sequence
from typing import TextIO

from steadfuse import topics
from steadfuse.files.long_format import LongCsvWriter
from steadfuse.messages.control import LoopStatus
from steadfuse.messages.samples import PlainReading, SampleBlock
from steadfuse.recording import Signal
from steadfuse.timestamps import to_microseconds
from steadfuse.topic_filters import check_name
from steadfuse.topics import Message, Role
from steadfuse_services.live.clock_correction import ClockCorrector
from steadfuse_services.live.gateway import MAX_SENSORS_PER_ASSET, GatewayService
from steadfuse_services.runtime.service import Service, ServiceContext


class CsvRecorder(Service):
    role = Role.OPERATOR

    def __init__(self, context: ServiceContext, file: TextIO) -> None:
        super().__init__(context)
        self.gateway = GatewayService(context)
        self.file = file
        self._csv_writer = LongCsvWriter(file)
        self._corrector = ClockCorrector(context.config)
        self.sample_counts: Counter[str] = Counter()
        self._units = {source.sensor: source.unit for source in context.config.sources if source.unit}
        self._units |= {name: sensor.unit for name, sensor in context.config.sensors.items() if sensor.unit}
        # The sensors that `gateway` decodes. Their blocks on the broker are duplicates from a running gateway service.
        self._decoded_sensors: set[str] = set()
        # The name under which the controller output is recorded, if prognosis uses it.
        self._output_name = context.config.prognosis and context.config.prognosis.output

    def get_external_filters(self) -> Sequence[str]:
        filters = [topic.format_name(*self.context.assets) for topic in (topics.SENSOR, topics.PLAIN_READING)]
        filters += [topics.LOOP.format_name(*self.context.assets)] if self._output_name else []
        return [*filters, *self.gateway.get_external_filters()]

    def handle_external_message(self, topic: str, payload: bytes, is_retained: bool, now_us: int) -> None:
        topic_spec, names = topics.match_topic(topic) or (None, ())
        if topic_spec is topics.PLAIN_READING:
            self.gateway.handle_message(Message(topic_spec, names, PlainReading(payload), is_retained), now_us)
        elif topic_spec is topics.LOOP and self._output_name:
            loop = LoopStatus.decode(payload)
            self._write_signal(
                self._output_name, SampleBlock(t=to_microseconds(loop.time), values=[loop.output]).to_signal()
            )
        elif topic_spec is not topics.SENSOR:
            self.gateway.handle_external_message(topic, payload, is_retained, now_us)
        elif names[0] in self.context.assets and names[1] not in self._decoded_sensors:
            self._write_block(names[1], SampleBlock.decode(payload), now_us, is_retained)

    def step(self, now_us: int) -> list[Message]:
        messages = self.gateway.step(now_us)
        for message in messages:
            if message.topic is topics.SENSOR and self._check_sensor(message.names[1]):
                self._decoded_sensors.add(message.names[1])
                self._write_block(message.names[1], message.payload, now_us, is_retained=False)
        self.file.flush()
        return [message for message in messages if message.topic is topics.REBIRTH]

    def get_wake_time(self, now_us: int) -> int:
        return self.gateway.get_wake_time(now_us)

    def handle_clock_step(self, step_us: int, now_us: int) -> None:
        self.gateway.handle_clock_step(step_us, now_us)
        self._corrector.handle_clock_step(step_us)

    def _check_sensor(self, sensor: str) -> bool:
        """Return whether `sensor` can be recorded. If not, log the reason."""
        if sensor not in self.sample_counts:
            try:
                check_name(sensor)
                if len(self.sample_counts) >= MAX_SENSORS_PER_ASSET:
                    raise ValueError(f"cannot record {sensor!r}: the limit is {MAX_SENSORS_PER_ASSET} sensors")
            except ValueError as error:
                self.context.error_log.record_error("bad message", str(error))
                return False
        return True

    def _write_block(self, sensor: str, block: SampleBlock, now_us: int, is_retained: bool) -> None:
        if self._check_sensor(sensor):
            signal = self._corrector.correct_signal(sensor, block.to_signal(), now_us, is_retained)
            if signal is not None:
                self._write_signal(sensor, signal)

    def _write_signal(self, sensor: str, signal: Signal) -> None:
        if self._check_sensor(sensor):
            self._csv_writer.write_signal(sensor, signal._replace(unit=self._units.get(sensor, "")))
            self.sample_counts[sensor] += len(signal.time)
