"""Parsing and storage of readings, quality flags and labels."""
