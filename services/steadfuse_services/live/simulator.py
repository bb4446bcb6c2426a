"""The simulator service: pumps with faults and wear on request, driven by the controller if there is one."""

from dataclasses import replace

import numpy as np

from steadfuse import topics
from steadfuse.messages.alarms import OperatorAction
from steadfuse.messages.control import ActuatorCommand
from steadfuse.messages.samples import SampleBlock
from steadfuse.messages.simulation import GroundTruth, InjectionRequest, WearRequest
from steadfuse.simulation import fault_scenarios
from steadfuse.simulation.fault_injection import FaultInjection, inject_faults
from steadfuse.simulation.pump import HEALTHY_MOMENTS, PUMP_PERIOD_US, PUMP_SENSORS, Pump, WearProfile
from steadfuse.timestamps import SECOND_US, to_datetime, to_microseconds
from steadfuse.topics import Message, Role
from steadfuse_edge.preprocess.tick_scheduler import to_tick_count
from steadfuse_services.runtime.retained_commands import refuse_retained
from steadfuse_services.runtime.service import Service, ServiceContext

MAX_INJECTIONS = 100  # active requests on one pump
MAX_DRIVE = 10.0
MAX_CATCH_UP_US = 2 * SECOND_US


class SimulatedAsset:
    """One pump, with its injected faults and its wear."""

    def __init__(self, asset: str, now_us: int, is_controlled: bool) -> None:
        self.asset = asset
        self.pump = Pump(now_us, np.random.default_rng())
        self.is_controlled = is_controlled
        self.command = 0.0
        self._drive = 0.0
        self._injections: list[list[FaultInjection]] = []
        self._noise_end_us = 0
        self.wear_profile: WearProfile | None = None

    def inject_fault(self, request: InjectionRequest) -> None:
        other_sensor = request.other or next(name for name in reversed(PUMP_SENSORS) if name != request.sensor)
        if unknown_sensors := {request.sensor, other_sensor} - PUMP_SENSORS.keys():
            raise ValueError(f"the pump has no sensor {unknown_sensors.pop()!r}; it has {', '.join(PUMP_SENSORS)}")
        if len(self._injections) >= MAX_INJECTIONS:
            raise ValueError(f"{MAX_INJECTIONS} faults are under way already")
        time_range_us = self.pump.time_us, self.pump.time_us + round(request.seconds * SECOND_US)
        self._injections.append(
            fault_scenarios.plan_injections(
                request.kind,
                [request.sensor, other_sensor],
                time_range_us,
                HEALTHY_MOMENTS,
                PUMP_PERIOD_US,
                self.pump.rng,
            )
        )
        if request.kind == "noisy":
            self._noise_end_us = max(self._noise_end_us, time_range_us[1])

    def start_wear(self, request: WearRequest, now_us: int) -> None:
        if self.wear_profile:
            raise ValueError("the pump is wearing out already; overhaul it first")
        self.wear_profile = WearProfile(request.kind, now_us, now_us + round(request.seconds * SECOND_US))

    def shift_times(self, shift_us: int) -> None:
        self.pump.time_us += shift_us
        self._noise_end_us += shift_us
        self._injections = [
            [replace(part, start_us=part.start_us + shift_us, end_us=part.end_us + shift_us) for part in parts]
            for parts in self._injections
        ]
        if self.wear_profile:
            self.wear_profile = self.wear_profile._replace(
                start_us=self.wear_profile.start_us + shift_us, end_us=self.wear_profile.end_us + shift_us
            )

    def step(self) -> list[Message]:
        pump = self.pump
        pump.wear_load = self.wear_profile.compute_load(pump.time_us) if self.wear_profile else 0
        drive = self._drive if self.is_controlled else pump.sample_demand()
        samples = pump.step(drive, fault_scenarios.NOISY_SCENARIO_SCALE if pump.time_us < self._noise_end_us else 1)
        self._drive = self.command  # a command from this period takes effect in the next
        active_injections = [part for parts in self._injections for part in parts if part.start_us < pump.time_us]
        self._injections = [
            remaining
            for parts in self._injections
            if (remaining := [part for part in parts if part.end_us > pump.time_us])
        ]
        messages = [
            topics.TRUTH.create_message(GroundTruth(time=to_datetime(pump.time_us), value=pump.load), self.asset)
        ]
        for name, signal in samples.items():
            times_us, values, _ = inject_faults(name, signal, active_injections)
            if len(times_us):
                block = SampleBlock(t=int(times_us[0]), dt=PUMP_SENSORS[name].interval_us, values=values.tolist())
                messages.append(topics.SENSOR.create_message(block, self.asset, name))
        return messages


class SimulatorService(Service):
    role = Role.SIMULATOR

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        self.simulated_assets = {
            asset: SimulatedAsset(asset, 0, context.config.controller is not None) for asset in context.assets
        }

    def handle_message(self, message: Message, now_us: int) -> None:
        simulated_asset = self.simulated_assets[message.names[0]]
        payload = message.payload
        if isinstance(payload, OperatorAction) and payload.action != "overhaul":
            return
        refuse_retained(message.is_retained, "request")
        if isinstance(payload, OperatorAction):
            simulated_asset.wear_profile = None
        elif isinstance(payload, WearRequest):
            simulated_asset.start_wear(payload, now_us)
        elif not isinstance(payload, ActuatorCommand):
            simulated_asset.inject_fault(payload)
        elif now_us > to_microseconds(payload.valid_until):
            raise ValueError("the command has expired")
        else:
            simulated_asset.command = min(max(payload.value, -MAX_DRIVE), MAX_DRIVE)

    def handle_clock_step(self, step_us: int, now_us: int) -> None:
        for simulated_asset in self.simulated_assets.values():
            simulated_asset.shift_times(to_tick_count(step_us, PUMP_PERIOD_US) * PUMP_PERIOD_US)

    def step(self, now_us: int) -> list[Message]:
        messages = []
        for simulated_asset in self.simulated_assets.values():
            if abs(now_us - simulated_asset.pump.time_us) > MAX_CATCH_UP_US:
                simulated_asset.pump.time_us = now_us // PUMP_PERIOD_US * PUMP_PERIOD_US
            while simulated_asset.pump.time_us + PUMP_PERIOD_US <= now_us:
                messages += simulated_asset.step()
        return messages

    def get_wake_time(self, now_us: int) -> int:
        return min(simulated_asset.pump.time_us for simulated_asset in self.simulated_assets.values()) + PUMP_PERIOD_US
