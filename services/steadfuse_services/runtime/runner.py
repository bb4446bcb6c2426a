"""The event loop of a service: deliver its messages, step it when it is due, and publish what it returns."""

import gc
import time
from collections.abc import Callable

from paho.mqtt.client import MQTTMessage
from pydantic import ValidationError

from steadfuse import topics
from steadfuse.timestamps import SECOND_US, to_tick
from steadfuse.topics import Message
from steadfuse.validation import format_first_error
from steadfuse_services.runtime import shutdown
from steadfuse_services.runtime.asset_lease import AssetLease
from steadfuse_services.runtime.cache_warmup import CacheWarmup
from steadfuse_services.runtime.clock_steps import ClockStepDetector
from steadfuse_services.runtime.connection_setup import ConnectionSetup
from steadfuse_services.runtime.persistence import REPLICATOR_POLL_INTERVAL_US, ServicePersistence
from steadfuse_services.runtime.service import Service
from steadfuse_services.runtime.service_metrics import MetricsReporter

MAX_PAYLOAD_BYTES = 1 << 20  # except on the topics between the services of a group
HOUSEKEEPING_INTERVAL_US = SECOND_US // 10
# Saving and reporting run at this offset in each interval, at which no tick of a usual period is being processed.
HOUSEKEEPING_OFFSET_US = 70_000


def get_time_us() -> int:
    return time.time_ns() // 1000


class ServiceRunner:
    def __init__(self, service: Service, lease: AssetLease | None = None) -> None:
        self.service = service
        self.lease = lease
        self.error_log = service.context.error_log
        setup = ConnectionSetup(service)
        self._publishes_events = setup.publishes_events
        self._load_shedder = setup.create_load_shedder()
        on_message = self._load_shedder.add_message if self._load_shedder else self._deliver_message
        self.connection = setup.create_connection(on_message, self._publish_retained, self._prepare_connection)
        self._persistence = ServicePersistence(service, setup, self.connection, self._confirm_lease, get_time_us)
        self._has_connected = False
        self._clock_steps = ClockStepDetector()
        self._metrics_reporter = MetricsReporter(service.context, setup.name)
        self._warmup = CacheWarmup(service)
        self._next_housekeeping_us = 0
        self._watchdog: Callable[[bool], None] = lambda is_connected: None

    def run(self, watchdog: Callable[[bool], None] = lambda is_connected: None) -> None:
        """Run until a shutdown is requested. `watchdog` is called ten times a second with the connection's state."""
        self._watchdog = watchdog
        self._persistence.wait_for_redis(lambda: self._poll_lease(is_connected=True))
        # The objects that exist by now are permanent, and a garbage collection that scanned them would delay a tick.
        gc.freeze()
        try:
            while not shutdown.is_shutdown_requested():
                self.run_iteration()
            self._persistence.close_replicator()
            self.connection.close()
            self._step_service()  # for the messages that arrived while the connection was closing
            self.service.shut_down(get_time_us())
            self._persistence.save_state(is_forced=True)
        finally:
            self._persistence.close_store()

    def run_iteration(self) -> None:
        start_us = self._read_clock()
        wake_time_us = min(
            self.service.get_wake_time(start_us), self._next_housekeeping_us, self._warmup.get_due_time(start_us)
        )
        if self._persistence.is_busy:
            wake_time_us = min(wake_time_us, start_us + REPLICATOR_POLL_INTERVAL_US)
        self.connection.poll(max(wake_time_us - start_us, 0) / SECOND_US)
        # Actions are executed before the step, so that no command overtakes an interlock.
        self._persistence.poll_actions(self._has_connected)
        self._step_service()
        self._warmup.poll(get_time_us())
        if get_time_us() >= self._next_housekeeping_us:
            self._run_housekeeping()

    def _read_clock(self) -> int:
        """Return the time in µs, after notifying the service of any step of the host's clock."""
        if step_us := self._clock_steps.detect_step_us():
            self._next_housekeeping_us += step_us
            self.service.handle_clock_step(step_us, get_time_us())
        return get_time_us()

    def _step_service(self) -> None:
        for mqtt_message in self._load_shedder.take_messages(time.monotonic()) if self._load_shedder else ():
            self._deliver_message(mqtt_message)
        self.service.has_backlog = self.connection.has_backlog
        self.service.is_connected = self.connection.is_ready
        if messages := self.service.step(self._read_clock()):
            self.connection.publish_all(messages)
            self._metrics_reporter.record_published(messages, get_time_us())
            # Without this save, a crash would repeat an alarm or event that has already been published.
            if any(message.topic.qos for message in messages):
                self._persistence.save_state(is_forced=False)

    def _run_housekeeping(self) -> None:
        if self.connection.is_ready:
            self.connection.publish_all(self._metrics_reporter.build_report(get_time_us()))
        self._persistence.check_stores()
        self._persistence.save_state(is_forced=False)
        self._watchdog(self.connection.is_ready)
        self._poll_lease(self.connection.is_ready)
        next_interval = to_tick(get_time_us() + 1 - HOUSEKEEPING_OFFSET_US, HOUSEKEEPING_INTERVAL_US)
        self._next_housekeeping_us = next_interval * HOUSEKEEPING_INTERVAL_US + HOUSEKEEPING_OFFSET_US

    def _poll_lease(self, is_connected: bool) -> None:
        if self.lease:
            self.lease.poll(is_connected)

    def _confirm_lease(self) -> bool:
        return self.lease is None or self.lease.confirm_held()

    def _prepare_connection(self) -> bool:
        """Return whether to connect. The operator state is read first, so that nothing published contradicts it."""
        self._persistence.wait_for_actions()
        return self._confirm_lease()

    def _publish_retained(self) -> None:
        self._has_connected = True
        for message in self.service.get_retained_messages() + self._persistence.get_retained_messages():
            self.connection.publish(message)

    def _deliver_message(self, message: MQTTMessage) -> None:
        self._read_clock()
        dispatch_message(self.service, message.topic, bytes(message.payload), message.retain, self._handle_message)

    def _handle_message(self, message: Message, now_us: int) -> None:
        if message.topic is not topics.BRIDGE or not self._publishes_events:
            self.service.handle_message(message, now_us)
        elif not message.is_retained:
            self.connection.handle_bridge_change(is_up=message.payload.root == 1)


def dispatch_message(
    service: Service, topic_name: str, payload: bytes, is_retained: bool, on_message: Callable[[Message, int], None]
) -> None:
    """Decode `payload` for `on_message`. A topic that `service` does not read in the topic table is external."""
    if not payload:
        return  # an empty payload only clears a retained message
    topic, names = topics.match_topic(topic_name) or (None, ())
    try:
        if len(payload) > MAX_PAYLOAD_BYTES and not (topic and "<group>" in topic.levels):
            raise ValueError(f"the payload has over {MAX_PAYLOAD_BYTES >> 20} MiB")
        if topic is None or service.role not in topic.readers:
            service.handle_external_message(topic_name, payload, is_retained, get_time_us())
        else:
            on_message(Message(topic, names, topic.payload_type.decode(payload), is_retained), get_time_us())
    except ValueError as error:
        reason = format_first_error(error) if isinstance(error, ValidationError) else error
        service.context.error_log.record_error("bad message", f"refused a message on {topic_name}: {reason}")
    except Exception:  # a message that triggers a bug must not end the service
        service.context.error_log.record_error(
            "failed message", f"failed on a message on {topic_name}", has_traceback=True
        )
