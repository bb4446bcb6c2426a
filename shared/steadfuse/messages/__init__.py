"""The MQTT payloads, by subject. This module imports nothing, so that each service loads only what it uses."""
