"""A broker listener on which a login is also the client id, as on Compose's port 8883."""

from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from steadfuse_services.launcher import servers
from tests.support.live_servers import RecordingClient, wait_until


def test_gateway_falls_back_to_one_connection(site):
    site.broker.stop()
    settings = [f"listener {(device_port := servers.find_free_port(0))} {servers.LOOPBACK}"]
    command = servers.create_broker_child(
        site.directory, site.port, ["use_username_as_clientid true", *settings]
    ).command
    site.start_process(*command)
    client = RecordingClient(device_port)
    site.clients.append(client)
    config_path = site.directory / "plant.toml"
    config_path.write_text('[broker]\nusername = "gateway"\n')
    gateway = site.start_steadfuse("serve", "gateway", config_path, "--model", DEMO_MODEL_DIRECTORY, "--asset", "pump")
    wait_until(lambda: "only one connection" in gateway.log_text, "the fallback")

    def publish_and_check():
        client.publish("steadfuse/pump/in/pressure", "4.2")
        return len(client.get_payloads("steadfuse/pump/sensor/pressure")) >= 50

    wait_until(publish_and_check, "sensor blocks")
    client.wait_for_presence("online", "gateway")
    gateway.kill()
    client.wait_for_presence("offline", "gateway")
