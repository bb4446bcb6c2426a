"""A shutdown request interrupts every wait."""

import signal
import sys
from contextlib import closing

import pytest

from steadfuse_services.launcher.process_supervisor import ChildProcess, ProcessSupervisor
from steadfuse_services.runtime import shutdown
from steadfuse_services.runtime.asset_lease import AssetLease
from steadfuse_services.runtime.runner import ServiceRunner
from tests.support.service_harness import ServiceHarness


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM])
def request_shutdown(request, monkeypatch):
    previous_handlers = {
        signal_number: signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    monkeypatch.setattr(shutdown, "_is_requested", False)
    shutdown.install_handlers()
    yield lambda: signal.raise_signal(request.param)
    for signal_number, handler in previous_handlers.items():
        signal.signal(signal_number, handler)


def test_shutdown_interrupts_wait_for_broker_or_redis(request_shutdown, site):
    site.broker.kill()
    unreachable_servers = {"broker": {"url": site.broker_url}, "redis": {"url": f"unix://{site.directory}/none"}}
    monitor = ServiceHarness(["monitor"], **unreachable_servers).services["monitor"]
    with pytest.raises(KeyboardInterrupt):
        AssetLease(monitor).acquire(watchdog=lambda _: request_shutdown())
    with pytest.raises(KeyboardInterrupt):
        ServiceRunner(monitor).run()


def test_shutdown_starts_no_child_and_second_signal_does_not_interrupt_cleanup(request_shutdown):
    first, second = (ChildProcess(name, [sys.executable, "-c", "import time; time.sleep(100)"]) for name in "ab")
    with pytest.raises(KeyboardInterrupt), closing(ProcessSupervisor()) as supervisor, shutdown.allow_interrupt():
        supervisor.start_children(first)
        try:
            request_shutdown()
        finally:
            request_shutdown()
            supervisor.start_children(second)
    assert (first.process.returncode, second.process) == (-signal.SIGTERM, None)
