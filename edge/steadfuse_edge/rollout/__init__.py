"""Comparison of a candidate model with the active one, and the transition between their estimates."""
