"""Simulated fault and mode-switching trials, and their metrics."""
