"""The client ids and expiry of persistent broker sessions, for the paho connections and the dashboard's aiomqtt client.

Anyone who knows a client id can take its session over, so each id is derived from a secret. The ids are a stored
format: a changed id loses the session, and the messages that are queued in it.
"""

import hashlib
import hmac
from typing import Any

from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from steadfuse.config.servers import BrokerConfig
from steadfuse_services.runtime.clock_policy import ClockPolicy

# How long the broker queues QoS 1 messages for a client that is disconnected.
COMMAND_SESSION_EXPIRY_S = 30  # bare set points, model commands and simulator requests
EVENT_SESSION_EXPIRY_S = 24 * 3600  # the dashboard's events
ACTION_SESSION_EXPIRY_S = 14 * 86400  # operator actions
PBKDF2_ITERATION_COUNT = 10_000


def can_use_expiring_session(broker: BrokerConfig, clock: ClockPolicy) -> bool:
    """Return whether a client may ask `broker` for a session with an expiry, which MQTT 3.1.1 does not have."""
    return broker.mqtt5 and clock.uses_sessions


def build_session_options(expiry_s: int) -> dict[str, Any]:
    """Return the MQTT 5 connect options that resume a session, and keep it for `expiry_s` after a disconnection."""
    properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
    properties.SessionExpiryInterval = expiry_s
    return {"clean_start": False, "properties": properties}


def derive_service_client_id(name: str, broker: BrokerConfig, session_name: str) -> str:
    return f"{name}-{_hash_password(broker, session_name)[:12]}"


def derive_action_client_id(broker: BrokerConfig, session_name: str) -> str:
    """Return an id of 23 characters, the longest that every MQTT 3.1.1 broker must accept."""
    return f"actions-{_hash_password(broker, session_name)[:15]}"


def derive_dashboard_client_id(name: str, secret: bytes, session_name: str) -> str:
    return f"{name}-{hmac.digest(secret, session_name.encode(), 'sha256').hex()[:12]}"


def _hash_password(broker: BrokerConfig, salt: str) -> str:
    password = (broker.get_password() or "").encode()
    return hashlib.pbkdf2_hmac("sha256", password, salt.encode(), PBKDF2_ITERATION_COUNT).hex()
