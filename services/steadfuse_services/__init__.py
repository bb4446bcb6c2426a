"""The processes: MQTT, timers, Redis and the command line around the edge logic."""
