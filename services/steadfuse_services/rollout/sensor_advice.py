"""The advice to an operator about a sensor whose readings have shifted since training."""


def format_sensor_advice(sensor_name: str, remedy: str) -> str:
    """Return the advice for `sensor_name`. `remedy` says how to accept its readings, and has no full stop."""
    return f"Check {sensor_name}. If its readings are right, {remedy}."
