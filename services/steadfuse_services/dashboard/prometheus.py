"""Prometheus metrics for every service and asset."""

from collections.abc import Iterator
from functools import partial

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from steadfuse.enums import AutoManualMode
from steadfuse.timestamps import SECOND_US
from steadfuse_services.dashboard.state import DashboardState

# Each metric name maps to its source (a status column or a message field) and its help text.
STATUS_METRICS = {
    "mode": ("mode_code", "0 nominal, 1 degraded, 2 safe."),
    "severity": ("severity", "From 0 to 1."),
    "anomaly": ("anomaly", "The distance of the process from its training range; 1 or more is an upset."),
    "estimate": ("estimate", "The fused value, in its own unit."),
    "estimate_sigma": ("sigma", "Its standard deviation."),
}
SENSOR_METRICS = {
    "sensor_reading": ("reading", "The raw reading, in the sensor's unit."),
    "sensor_value": ("value", "The reading, or the reconstructed value while the sensor is flagged."),
    "sensor_weight": ("weight", "The sensor's weight in the fusion."),
    "sensor_flag": ("fault_code", "This tick's fault code; 0 is ok."),
}
LOOP_METRICS = {
    "loop_setpoint": ("setpoint", "In the estimate's unit."),
    "loop_output": ("output", "In the actuator's unit."),
    "loop_interlock": ("interlock", "1 while interlocked."),
    "loop_not_following": ("not_following", "1 while the plant does not follow its commands."),
}
LIFE_METRICS = {
    "life_cycles": ("cycle", "Since the overhaul."),
    "life_remaining_cycles": ("rul", "The remaining life, up to the life model's cap."),
    "life_remaining_low_cycles": ("rul_low", "The low end of its interval."),
    "life_remaining_high_cycles": ("rul_high", "The high end of its interval."),
    "life_due": ("due", "1 while the end of its life is near."),
}
SERVICE_METRICS = {
    "service_delay_seconds": ("delay", "The median time from a tick to the service's output, over 2 s."),
    "service_worst_delay_seconds": ("worst_delay", "The longest such time, over 2 s."),
    "service_memory_bytes": ("memory", "Resident memory."),
    "service_cpu_seconds_total": ("cpu_seconds", "Processor time."),
    "service_sent_messages_total": ("sent", "Messages published."),
}


class PrometheusCollector:
    """A Prometheus collector that omits stale values, so that no graph shows them as current."""

    def __init__(self, dashboard: DashboardState, viewer_count: int, now_us: int) -> None:
        self.dashboard = dashboard
        self.viewer_count = viewer_count
        self.now_us = now_us
        self._families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}

    def collect(self) -> Iterator[Metric]:
        self._add_sample("dashboard_viewers", "Open pages.", self.viewer_count)
        self._collect_services()
        self._collect_assets()
        yield from self._families.values()

    def _collect_services(self) -> None:
        dashboard = self.dashboard
        self._add_sample("bridge_up", "1 while the broker's bridge to the cloud is up.", dashboard.is_bridge_up)
        for service in dashboard.list_expected_services():
            add_sample = partial(self._add_sample, service=service)
            metrics = dashboard.peers[service].metrics
            is_up = dashboard.get_service_state(service, self.now_us) == "online"
            add_sample("service_up", "1 while the service is online and reporting.", is_up)
            if metrics and (is_up or service == dashboard.name):
                for name, (field, help_text) in SERVICE_METRICS.items():
                    add_sample(name, help_text, getattr(metrics, field))
                for kind, error_count in metrics.troubles.items():
                    add_sample(
                        "service_troubles_total",
                        "Errors, such as invalid messages and lost connections.",
                        error_count,
                        kind=kind,
                    )

    def _collect_assets(self) -> None:
        stale_cutoff_us = self.dashboard.get_stale_cutoff(self.now_us)
        for asset in self.dashboard.assets.values():
            add_sample = partial(self._add_sample, asset=asset.name)
            is_fresh = asset.status_time_us >= stale_cutoff_us
            add_sample("asset_up", "1 while its statuses are current.", is_fresh)
            if asset.status:
                add_sample(
                    "status_age_seconds",
                    "The age of the newest status.",
                    (self.now_us - asset.status_time_us) / SECOND_US,
                )
            for sensor, alarm in asset.alarms.items():
                add_sample("alarm_fault", "The alarm's fault code; 0 is ok.", alarm.fault.code, sensor=sensor)
                add_sample("alarm_state", "The code of the alarm's ISA-18.2 state.", alarm.state.code, sensor=sensor)
            if is_fresh:
                for name, (column, help_text) in STATUS_METRICS.items():
                    add_sample(name, help_text, asset.status.get(column))
                for sensor in asset.sensor_names:
                    for name, (suffix, help_text) in SENSOR_METRICS.items():
                        add_sample(name, help_text, asset.status[f"{sensor}.{suffix}"], sensor=sensor)
            if self.dashboard.is_life_current(asset, self.now_us):
                for name, (field, help_text) in LIFE_METRICS.items():
                    add_sample(name, help_text, getattr(asset.life, field))
            if asset.loop and asset.loop_time_us >= stale_cutoff_us:
                add_sample(
                    "loop_automatic", "1 in automatic, 0 in manual.", asset.loop.station is AutoManualMode.AUTOMATIC
                )
                for name, (field, help_text) in LOOP_METRICS.items():
                    add_sample(name, help_text, getattr(asset.loop, field))

    def _add_sample(self, name: str, help_text: str, value: float | None, **labels: str) -> None:
        if isinstance(value, float | int):
            if name not in self._families:
                family_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                self._families[name] = family_class(f"steadfuse_{name}", help_text, labels=list(labels))
            self._families[name].add_metric(list(labels.values()), float(value))
