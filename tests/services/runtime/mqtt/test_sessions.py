"""A client id is a stored format: a changed id loses the broker session of an existing installation."""

from steadfuse.config.servers import BrokerConfig
from steadfuse_services.runtime.mqtt import sessions


def test_service_client_id_is_stable():
    assert sessions.derive_service_client_id("fusion", BrokerConfig(), "fusion/1/persistent") == "fusion-09a13a7a56ff"


def test_action_client_id_is_stable():
    assert sessions.derive_action_client_id(BrokerConfig(), "monitor/1/actions") == "actions-0181b326151365d"


def test_dashboard_client_id_is_stable():
    assert sessions.derive_dashboard_client_id("dashboard", b"secret", "1") == "dashboard-bd28ee142ca5"
