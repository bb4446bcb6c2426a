"""Readers that turn each file format into Arrow arrays."""
