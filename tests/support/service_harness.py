"""The live services in one process, on a simulated clock, with every message encoded as on a broker."""

import json

import numpy as np

from steadfuse import topics
from steadfuse.config.root import Config
from steadfuse.messages.samples import SampleBlock
from steadfuse.simulation import pump
from steadfuse.timestamps import SECOND_US
from steadfuse.topic_filters import matches_filter
from steadfuse.topics import Message
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from steadfuse_services.runtime.error_log import ErrorLog
from steadfuse_services.runtime.service import ServiceContext
from steadfuse_services.service_registry import EDGE_SERVICES, load_service_class

START_US = 1_773_480_600 * SECOND_US  # 2026-03-14 09:30 UTC


class ServiceHarness:
    def __init__(self, services=EDGE_SERVICES, **config):
        self.context = ServiceContext(
            Config.model_validate({"model": DEMO_MODEL_DIRECTORY, "assets": ["pump"]} | config), ErrorLog()
        )
        self.services = {name: load_service_class(name)(self.context) for name in services}
        self.now_us = START_US
        self.published = []

    def publish(self, topic, payload, is_retained=False):
        if not isinstance(payload, bytes):
            payload = (payload if isinstance(payload, str) else json.dumps(payload)).encode()
        self.published.append((topic, payload))
        topic_spec, names = topics.match_topic(topic) or (None, ())
        for service in self.services.values():
            if topic_spec and service.role in topic_spec.readers:
                service.handle_message(
                    Message(topic_spec, names, topic_spec.payload_type.decode(payload), is_retained), self.now_us
                )
            elif any(matches_filter(name, topic) for name in service.get_external_filters()):
                service.handle_external_message(topic, payload, is_retained, self.now_us)

    def publish_messages(self, messages):
        for message in messages:
            self.publish(message.topic.format_name(*message.names), message.payload.encode())

    def advance_time(self, seconds=0):
        self.now_us += round(seconds * SECOND_US)
        for service in self.services.values():
            self.publish_messages(service.step(self.now_us))
            if service.get_wake_time(self.now_us) < self.now_us:  # The service has more messages to send.
                self.publish_messages(service.step(self.now_us))

    def get_json_payloads(self, topic):
        return [
            json.loads(payload)
            for published_topic, payload in self.published
            if published_topic == f"steadfuse/pump/{topic}"
        ]

    def get_samples(self, sensor):
        """Return the times and the values in the published blocks of `sensor`."""
        topic = topics.SENSOR.format_name("pump", sensor)
        signals = [
            SampleBlock.decode(payload).to_signal()
            for published_topic, payload in self.published
            if published_topic == topic
        ]
        return [np.concatenate([np.empty(0, int), *(signal[part] for signal in signals)]) for part in (0, 1)]

    def get_last_json(self, topic):
        return self.get_json_payloads(topic)[-1]

    def get_events(self, *kinds):
        return [event for event in self.get_json_payloads("event") if event["kind"] in kinds]


class PumpHarness(ServiceHarness):
    """Adds a healthy pump, whose readings a test may distort."""

    def __init__(self, **config):
        super().__init__(**config)
        self.pump = pump.Pump(START_US, np.random.default_rng(1))

    def run_pump(self, seconds, **distortions):
        """Run for `seconds`. Each of `distortions` maps a sensor's values to new ones, or to None for a dropout."""
        for _ in range(round(seconds * SECOND_US / pump.PUMP_PERIOD_US)):
            samples = self.pump.step(self.pump.sample_demand(), 1)
            self.now_us = self.pump.time_us
            for name, (time, value, _) in samples.items():
                if len(time) and (value := distortions.get(name, np.asarray)(value)) is not None:
                    block = SampleBlock(t=int(time[0]), dt=pump.PUMP_SENSORS[name].interval_us, values=value.tolist())
                    self.publish_messages([topics.SENSOR.create_message(block, "pump", name)])
            self.advance_time()

    def send_action(self, action, sensor=None, **fields):
        self.publish("steadfuse/pump/operator", {"action": action, "sensor": sensor} | fields)
        self.advance_time()
