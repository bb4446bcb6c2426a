"""MQTT clients that a command runs once: playback, recording, topic discovery and model commands."""
