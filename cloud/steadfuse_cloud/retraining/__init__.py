"""Adapts a model to recent data, without forgetting earlier data and without learning a sensor's fault."""
