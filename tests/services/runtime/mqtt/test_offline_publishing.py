"""Publishing on an MQTT connection that is not established."""

from steadfuse import topics
from steadfuse.config.servers import BrokerConfig
from steadfuse.messages.control import ActuatorCommand
from steadfuse.timestamps import to_datetime
from steadfuse_services.runtime.error_log import ErrorLog
from steadfuse_services.runtime.mqtt.connection import MqttConnection
from tests.support.live_servers import wait_until
from tests.support.service_harness import START_US


def test_offline_commands_are_counted_and_dropped(site):
    error_log = ErrorLog()
    client = site.connect_client()
    connection = MqttConnection(BrokerConfig(url=site.broker_url), None, [], print, lambda: None, error_log)

    def publish_command(value):
        message = ActuatorCommand(
            time=to_datetime(START_US), value=value, mode="nominal", valid_until=to_datetime(START_US)
        )
        connection.publish(topics.COMMAND.create_message(message, "pump"))

    for _ in range(36_000):  # The connection is not established yet.
        publish_command(1)
    assert error_log.error_counts["dropped message"] == 36_000
    wait_until(lambda: connection.poll(0.05) or connection.is_ready, "the connection")
    publish_command(2)
    client.wait_for_json("steadfuse/pump/command", value=2)
    connection.close()
    assert len(client.get_payloads("steadfuse/pump/command")) == 1
