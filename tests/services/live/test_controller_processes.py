"""The closed loop as real processes around a real broker."""

import signal
from datetime import UTC, datetime, timedelta
from functools import partial

from steadfuse_services.demo.tour import DEMO_CONFIG_FILE
from tests.support.live_servers import wait_until

COMMAND_TOPIC = "steadfuse/pump/command"
SERVICES = ("simulator", "preprocess", "fusion", "monitor", "controller")


def test_commands_continue_through_outages_and_are_never_stale(site):
    client = site.connect_client()
    processes = {name: site.start_steadfuse("serve", name, DEMO_CONFIG_FILE) for name in SERVICES}
    client.wait_for_presence("online", *SERVICES)

    def wait_for_commands(count):
        """Wait for `count` new commands, and return all the new ones."""
        received_count = len(client.get_payloads(COMMAND_TOPIC))
        wait_until(lambda: len(client.get_payloads(COMMAND_TOPIC)) >= received_count + count, "commands")
        return client.get_json_payloads(COMMAND_TOPIC)[received_count:]

    def wait_for_closed_loop():
        wait_until(lambda: wait_for_commands(1)[-1]["mode"] != "safe", "the loop to close")

    def wait_for_fallback():
        wait_until(
            lambda: {(command["mode"], command["value"]) for command in wait_for_commands(5)} == {("safe", 0)},
            "the fallback",
        )

    client.publish("steadfuse/pump/setpoint", "1", qos=1)
    wait_until(
        lambda: (
            wait_for_commands(1)
            and any(truth["value"] > 0.8 for truth in client.get_json_payloads("steadfuse/pump/truth"))
        ),
        "a load of 1",
    )
    wait_for_closed_loop()
    sensors = ("vibration", "temperature", "pressure", "current")
    for sensor in sensors:
        client.publish("steadfuse/pump/inject", {"sensor": sensor, "kind": "dropout", "seconds": 600}, qos=1)
    wait_for_fallback()
    for name in ("simulator", "fusion", "monitor"):
        processes[name].kill()
        wait_for_fallback()
        processes[name].start()
        wait_for_closed_loop()

    def create_pause_and_resume(process):
        return [partial(process.popen.send_signal, signal_number) for signal_number in (signal.SIGSTOP, signal.SIGCONT)]

    for pause, resume in (
        create_pause_and_resume(processes["controller"]),
        create_pause_and_resume(site.broker),
        (site.broker.kill, site.broker.start),
    ):
        pause()
        start_time = datetime.now(UTC)
        wait_until(
            lambda start_time=start_time: datetime.now(UTC) - start_time > timedelta(seconds=2), "the outage to last"
        )
        received_count = len(client.get_payloads(COMMAND_TOPIC))
        end_time = datetime.now(UTC)
        resume()
        wait_until(
            lambda end_time=end_time: datetime.fromisoformat(wait_for_commands(1)[-1]["time"]) > end_time,
            "a new command",
        )
        times = [
            datetime.fromisoformat(command["time"])
            for command in client.get_json_payloads(COMMAND_TOPIC)[received_count:]
        ]
        # Commands in flight at the start of the outage may still arrive, but no later ones.
        assert sum(start_time < time < end_time - timedelta(seconds=0.1) for time in times) <= 5
    wait_for_closed_loop()
    assert not any("Traceback" in process.log_text for process in processes.values())
