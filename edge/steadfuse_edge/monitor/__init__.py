"""Severity, mode and alarms, computed from the diagnosis."""
