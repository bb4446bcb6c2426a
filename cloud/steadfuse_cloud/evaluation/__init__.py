"""Evaluates a model on held-out healthy data, by injecting faults and running the edge code."""
