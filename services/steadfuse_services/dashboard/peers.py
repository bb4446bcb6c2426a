"""The state of the services that process a dashboard's assets."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from steadfuse.messages.service import Heartbeat, Presence, ServiceMetrics
from steadfuse.topics import Role
from steadfuse_services.runtime.service_metrics import REPORT_INTERVAL_US

SILENCE_TIMEOUT_US = 4 * REPORT_INTERVAL_US

ServiceState = Literal["online", "stopped", "offline", "silent", "cut off", "unknown"]


@dataclass
class ProcessState:
    assets: frozenset[str]
    presence: ServiceState = "unknown"
    metrics: ServiceMetrics | None = None
    received_at_us: int = 0
    has_run: bool = False

    def get_state(self, now_us: int) -> ServiceState:
        is_silent = self.presence == "online" and now_us - self.received_at_us > SILENCE_TIMEOUT_US
        return "silent" if is_silent else self.presence


class PeerService:
    """The processes that have one service name and some of the dashboard's assets. There is usually one."""

    def __init__(self, role: Role, is_required: bool, group_id: str, assets: Collection[str]) -> None:
        self.role = role
        self.group_id = group_id  # the group of a process that has the dashboard's own config
        self._is_required = is_required
        self._assets = frozenset(assets)
        self._processes_by_group = {group_id: ProcessState(self._assets)}
        # The topics without a group may come from any run, so they count only until a message with a group is seen.
        self._ungrouped_process: ProcessState | None = ProcessState(self._assets)

    @property
    def is_expected(self) -> bool:
        return self._is_required or any(process.has_run for process in self._get_processes())

    @property
    def metrics(self) -> ServiceMetrics | None:
        return self._get_processes()[0].metrics

    def get_state(self, now_us: int) -> ServiceState:
        states = (process.get_state(now_us) for process in self._get_processes())
        return next((state for state in states if state != "online"), "online")

    def handle_payload(self, payload: Presence | ServiceMetrics | Heartbeat, group_id: str | None, now_us: int) -> None:
        if group_id is not None:
            self._ungrouped_process = None
            if isinstance(payload, Heartbeat) and group_id not in self._processes_by_group:
                self._add_group(group_id, self._assets.intersection(payload.assets))
        process = self._ungrouped_process if group_id is None else self._processes_by_group.get(group_id)
        if process is None:
            return
        process.received_at_us = now_us
        if isinstance(payload, Heartbeat):
            process.presence = "online"
            process.metrics = payload.vitals
        elif isinstance(payload, ServiceMetrics):
            process.metrics = payload
        else:
            process.presence = payload.root
        # The retained last will of a simulator that once ran on this broker does not make it an expected service.
        process.has_run |= process.presence == "online" or (self.role, process.presence) == (Role.GATEWAY, "offline")

    def _add_group(self, group_id: str, assets: frozenset[str]) -> None:
        """Add a process whose `assets` differ from the dashboard's. It replaces the processes that it overlaps."""
        if assets:
            self._processes_by_group = {
                key: other for key, other in self._processes_by_group.items() if other.assets.isdisjoint(assets)
            }
            self._processes_by_group[group_id] = ProcessState(assets)

    def _get_processes(self) -> list[ProcessState]:
        return [self._ungrouped_process] if self._ungrouped_process else list(self._processes_by_group.values())
