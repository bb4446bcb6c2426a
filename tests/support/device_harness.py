"""The demo's pump as an MQTT device with its own clock and link delay, beside the live services in one process."""

import heapq
import itertools
import json
from datetime import datetime

import numpy as np

from steadfuse import topics
from steadfuse.config.loader import load_config
from steadfuse.messages.samples import SampleBlock
from steadfuse.simulation.pump import PUMP_PERIOD_US, PUMP_SENSORS, Pump
from steadfuse.timestamps import SECOND_US, to_datetime, to_microseconds
from steadfuse_services.demo.tour import DEMO_CONFIG_FILE
from steadfuse_services.service_registry import EDGE_SERVICES
from tests.support.service_harness import START_US, ServiceHarness

DEMO_CONTROLLER = load_config(DEMO_CONFIG_FILE).controller
SOURCES = [
    {
        "sensor": name,
        "topic": f"plant/{{asset}}/{name}",
        "value": "v",
        "time": "t",
        "rate": SECOND_US / sensor.interval_us,
    }
    for name, sensor in PUMP_SENSORS.items()
]
STEP_US = PUMP_PERIOD_US // 4
MAX_READINGS_PER_TICK = 10  # On `in/`, each reading is one message. Faster sensors send blocks.


class DeviceHarness(ServiceHarness):
    """`offsets_s` and `delays_s` give each sensor's clock offset and link delay. The set point steps every 6 s."""

    def __init__(self, has_loop=False, route="blocks", jitter_s=0.0, extra_services=(), **config):
        config = ({"controller": DEMO_CONTROLLER} if has_loop else {}) | config
        config |= {"sources": SOURCES} if route == "sources" else {}
        super().__init__((*EDGE_SERVICES, *["controller"] * has_loop, *extra_services), **config)
        self.route = route
        self.jitter_s = jitter_s
        self.offsets_s = dict.fromkeys(PUMP_SENSORS, 0.0)
        self.delays_s = dict.fromkeys(PUMP_SENSORS, 0.0)
        self.batch_s = 0.0
        self.muted_sensors = set()
        self.punctual_assets = ()  # These get the same samples with a correct clock and no delay.
        self.pump = Pump(START_US, np.random.default_rng(1))
        self.tracking_errors = []
        self.status_ages_s = []
        self._rng = np.random.default_rng(2)
        self._true_us = START_US
        self._queue = []
        self._sequence = itertools.count()
        self._arrivals_us = dict.fromkeys(PUMP_SENSORS, 0)
        self._command = None
        self._drive = 0.0

    def set_clock(self, offset_s, sensors=PUMP_SENSORS):
        self.offsets_s |= dict.fromkeys(sensors, offset_s)
        return self

    def set_delay(self, delay_s, sensors=PUMP_SENSORS):
        self.delays_s |= dict.fromkeys(sensors, delay_s)
        return self

    def step_host_clock(self, step_s):
        self.now_us += round(step_s * SECOND_US)
        for service in self.services.values():
            service.handle_clock_step(round(step_s * SECOND_US), self.now_us)

    def publish(self, topic, payload, is_retained=False):
        if topic == "steadfuse/pump/command":
            self._command = json.loads(payload)
        elif topic == "steadfuse/pump/status":
            self.status_ages_s.append((self.now_us - get_time_us(json.loads(payload))) / SECOND_US)
        super().publish(topic, payload, is_retained)

    def run_for(self, duration_s):
        for _ in range(round(duration_s * SECOND_US / STEP_US)):
            self._true_us += STEP_US
            if self._true_us >= self.pump.time_us + PUMP_PERIOD_US:
                self._advance_pump()
            host_offset_us = self.now_us + STEP_US - self._true_us
            while self._queue and self._queue[0][0] <= self._true_us:
                arrival_us, _, topic, payload = heapq.heappop(self._queue)
                self.now_us = arrival_us + host_offset_us
                self.publish(topic, payload)
            self.now_us = self._true_us + host_offset_us
            self.advance_time()
        return self

    def get_alarms(self):
        return [(event["sensor"], event["state"]) for event in self.get_events("raise")]

    def get_clock_events(self):
        return [event for event in self.get_events("input") if event["state"] == "clock"]

    def get_faults(self):
        return {
            (name, status[f"{name}.fault"]) for status in self.get_json_payloads("status") for name in PUMP_SENSORS
        } - {(name, "ok") for name in PUMP_SENSORS}

    def clear_history(self):
        self.published.clear()
        self.status_ages_s.clear()
        self.tracking_errors.clear()
        return self

    def _advance_pump(self):
        if "controller" in self.services:
            elapsed_us = self.pump.time_us - START_US
            setpoint = (-1) ** (elapsed_us // (6 * SECOND_US))
            if elapsed_us % (6 * SECOND_US) == 0:
                self.publish("steadfuse/pump/setpoint", setpoint)
            samples = self.pump.step(self._drive)
            self._drive = self._command["value"] if self._command else 0.0
            self.tracking_errors.append(self.pump.load - setpoint)
        else:
            samples = self.pump.step(self.pump.sample_demand())
        for name, (times, values, _) in samples.items():
            if len(times) and name not in self.muted_sensors:
                self._enqueue_samples(name, int(times[0]), values.tolist())

    def _enqueue_samples(self, name, time_us, values):
        for asset in self.punctual_assets:
            block = SampleBlock(t=time_us, dt=PUMP_SENSORS[name].interval_us, values=values)
            message = topics.SENSOR.format_name(asset, name), block.encode()
            heapq.heappush(self._queue, (self._true_us, next(self._sequence), *message))
        time_us += round(self.offsets_s[name] * SECOND_US)
        sent_us = self._true_us + (-self._true_us % round(self.batch_s * SECOND_US) if self.batch_s else 0)
        arrival_us = sent_us + round((self.delays_s[name] + self._rng.uniform(0, self.jitter_s)) * SECOND_US)
        self._arrivals_us[name] = max(self._arrivals_us[name], arrival_us)
        if self.route == "sources":
            messages = [(f"plant/pump/{name}", {"t": time_us, "v": values})]
        elif self.route == "in" and len(values) <= MAX_READINGS_PER_TICK:
            times = (
                to_datetime(time_us + index * PUMP_SENSORS[name].interval_us).isoformat()
                for index in range(len(values))
            )
            readings = [{"value": value, "time": time} for value, time in zip(values, times, strict=True)]
            messages = [(topics.PLAIN_READING.format_name("pump", name), reading) for reading in readings]
        else:
            block = SampleBlock(t=time_us, dt=PUMP_SENSORS[name].interval_us, values=values)
            messages = [(topics.SENSOR.format_name("pump", name), block.encode())]
        for message in messages:
            heapq.heappush(self._queue, (self._arrivals_us[name], next(self._sequence), *message))


def get_time_us(payload):
    return to_microseconds(datetime.fromisoformat(payload["time"]))
