"""Injects a sequence of faults into the simulated pump while it wears out, and collects the services' output."""

from itertools import cycle
from pathlib import Path
from typing import Any

from steadfuse import topics
from steadfuse.messages.alarms import OperatorAction
from steadfuse.messages.control import LoopStatus, Setpoint
from steadfuse.messages.prognosis import LifePrediction
from steadfuse.messages.simulation import InjectionRequest, WearRequest
from steadfuse.timestamps import SECOND_US, to_datetime
from steadfuse.topics import Message, Role
from steadfuse_edge.preprocess.tick_scheduler import NEVER_US
from steadfuse_services.runtime.service import Service, ServiceContext

DEMO_ASSET = "pump"
DEMO_MODEL_DIRECTORY = Path(__file__).with_name("model")
DEMO_CONFIG_FILE = Path(__file__).with_name("plant.toml")
FIRST_PAUSE_US = 4 * SECOND_US
PAUSE_US = 14 * SECOND_US
SETPOINTS = (1.0, -0.5, 0.5, -1.2, 0.0, 1.3, -0.8)
SETPOINT_INTERVAL_US = 6 * SECOND_US
# Impulses and drifts are not conclusive, so they must outlast their detection time plus the alarm's extended on-delay.
INJECTION_SCRIPT = (
    InjectionRequest(sensor="pressure", kind="stuck", seconds=8),
    InjectionRequest(sensor="current", kind="bias", seconds=30),
    InjectionRequest(sensor="vibration", kind="impulse", seconds=25),
    InjectionRequest(sensor="pressure", kind="gain", seconds=20),
    InjectionRequest(sensor="current", kind="dropout", seconds=6),
    InjectionRequest(sensor="pressure", kind="sequential", other="current", seconds=30),
    InjectionRequest(sensor="temperature", kind="simultaneous", other="pressure", seconds=30),
    InjectionRequest(sensor="current", kind="noisy", seconds=30),
    InjectionRequest(sensor="vibration", kind="intermittent", seconds=20),
)
WEAR_SCRIPT = WearRequest(kind="friction"), WearRequest(kind="erosion")
OVERHAUL = OperatorAction(action="overhaul", by="the tour")
SCENARIO_TEXTS = {
    "bias": "{sensor} starts to drift",
    "gain": "{sensor} gets a gain error",
    "stuck": "{sensor} freezes",
    "impulse": "{sensor} starts to spike",
    "noise": "{sensor} turns noisy",
    "dropout": "{sensor} drops out",
    "sequential": "{sensor} starts to drift, and then {other} freezes",
    "simultaneous": "{sensor} starts to drift while {other} spikes",
    "noisy": "{sensor} starts to drift while every sensor is noisy",
    "intermittent": "{sensor} freezes and recovers in turn",
}


class DemoTour(Service):
    role = Role.VIEWER

    def __init__(self, context: ServiceContext, is_scripted: bool) -> None:
        super().__init__(context)
        self.status: dict[str, Any] = {}
        self.true_load: float | None = None
        self.loop: LoopStatus | None = None
        self.life: LifePrediction | None = None
        self.pending_lines: list[tuple[str, str]] = []  # (kind, line) pairs that the view has not printed yet
        self._injections = cycle(INJECTION_SCRIPT if is_scripted else ())
        self._setpoints = cycle(SETPOINTS if is_scripted else ())
        self._wear_requests = cycle(WEAR_SCRIPT if is_scripted else ())
        self._failure_time_us: int | None = None  # None while the pump is not wearing
        self._next_injection_us: int | None = None
        self._next_setpoint_us = 0
        # The last two set points that the tour sent, or None if the script is not running.
        self._sent_setpoints: list[float] | None = [] if is_scripted else None

    def handle_message(self, message: Message, now_us: int) -> None:
        payload = message.payload
        if message.topic is topics.STATUS:
            self.status = payload.columns
            if self._next_injection_us is None and self.status["mode"] == "nominal":
                self._next_injection_us = now_us + FIRST_PAUSE_US
        elif message.topic is topics.TRUTH:
            self.true_load = payload.value
        elif message.topic is topics.LOOP:
            self.loop = payload
            if self._sent_setpoints and self._sent_setpoints[1:] and payload.setpoint not in self._sent_setpoints:
                self._stop_script(now_us)
        elif message.topic is topics.LIFE:
            self.life = payload
        elif message.topic is topics.WEAR:
            self._queue_line(now_us, "wear", str(payload))
        elif message.topic is topics.INJECT:
            scenario_text = SCENARIO_TEXTS[payload.kind].format(sensor=payload.sensor, other=payload.other or "another")
            self._queue_line(now_us, "inject", f"{scenario_text}, for {payload.seconds:g} s")
            if self._sent_setpoints is not None and payload not in INJECTION_SCRIPT:
                self._stop_script(now_us)
        elif message.topic is topics.EVENT and payload.kind != "model" and self._next_injection_us is not None:
            self._queue_line(now_us, payload.kind, payload.text)
            if (payload.kind, payload.state) == ("life", "new"):
                self._failure_time_us = None

    def step(self, now_us: int) -> list[Message]:
        messages: list[Message] = []
        if self._next_injection_us is None:
            return messages
        if now_us >= self._next_setpoint_us and (setpoint := next(self._setpoints, None)) is not None:
            self._next_setpoint_us = now_us + SETPOINT_INTERVAL_US
            self._sent_setpoints = [*(self._sent_setpoints or [])[-1:], setpoint]
            messages.append(topics.SETPOINT.create_message(Setpoint(setpoint), DEMO_ASSET))
        if now_us >= self._next_injection_us and (request := next(self._injections, None)) is not None:
            self._next_injection_us = now_us + round(request.seconds * SECOND_US) + PAUSE_US
            messages.append(topics.INJECT.create_message(request, DEMO_ASSET))
        if self._failure_time_us is None and (wear := next(self._wear_requests, None)) is not None:
            self._failure_time_us = now_us + round(wear.seconds * SECOND_US)
            messages.append(topics.WEAR.create_message(wear, DEMO_ASSET))
        elif self._sent_setpoints is not None and self._failure_time_us and now_us >= self._failure_time_us:
            self._failure_time_us = NEVER_US
            messages.append(topics.OPERATOR.create_message(OVERHAUL, DEMO_ASSET))
        return messages

    def _stop_script(self, now_us: int) -> None:
        self._injections = cycle(())
        self._setpoints = cycle(())
        self._wear_requests = cycle(())
        self._sent_setpoints = None
        self._queue_line(now_us, "tour", "you have taken over, so the tour ends")

    def _queue_line(self, now_us: int, kind: str, text: str) -> None:
        self.pending_lines.append((kind, f"{to_datetime(now_us).astimezone():%H:%M:%S}  {kind:<7} {text}"))
