"""The I/O around one service: MQTT, timers, Redis and logging."""
