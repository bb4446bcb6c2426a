"""`steadfuse demo`"""

import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from steadfuse_services.cli.options import port_option
from steadfuse_services.runtime import shutdown
from steadfuse_services.service_registry import EDGE_SERVICES


@click.command()
@click.option("--broker", metavar="URL", help="Use this broker instead of starting one.")
@click.option("--no-script", "is_manual", is_flag=True, help="Run no scripted faults, wear or set point changes.")
@port_option
def demo(broker: str | None, is_manual: bool, port: int | None) -> None:
    """Watch a control loop ride through sensor faults on a simulated pump that wears out."""
    shutdown.install_handlers()
    from steadfuse.config.loader import load_config
    from steadfuse_services.demo.tour import DEMO_CONFIG_FILE, DemoTour
    from steadfuse_services.demo.view import open_terminal_view
    from steadfuse_services.launcher import servers
    from steadfuse_services.launcher.launch import launch_services
    from steadfuse_services.runtime.actions.action_connection import forget_operator_state
    from steadfuse_services.runtime.error_log import ErrorLog, configure_logging
    from steadfuse_services.runtime.runner import ServiceRunner
    from steadfuse_services.runtime.service import ServiceContext

    configure_logging("demo")
    with suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(prefix="steadfuse-") as state_directory:
        overrides = {"broker.url": broker, "state": state_directory, "dashboard.port": port}
        config = load_config(DEMO_CONFIG_FILE, overrides)
        broker_port = servers.find_free_port(servers.DEFAULT_BROKER_PORT) or 0
        log_file = Path(state_directory, "services.log")
        services = ("simulator", *EDGE_SERVICES, "controller", "prognosis")
        with (
            log_file.open("wb") as log_stream,
            ExitStack() as cleanup_stack,
            launch_services(config, services, broker_port, log_stream, is_simulated=True) as (config, supervisor),
        ):
            if broker:  # The demo's state is temporary, so it must not stay retained on the user's broker.
                cleanup_stack.callback(forget_operator_state, ServiceContext(config, ErrorLog()))
            tour = DemoTour(ServiceContext(config, ErrorLog()), is_scripted=not is_manual)
            runner = ServiceRunner(tour)
            with open_terminal_view(tour, log_file) as refresh_view:
                while True:
                    runner.run_iteration()
                    supervisor.poll()
                    refresh_view()
