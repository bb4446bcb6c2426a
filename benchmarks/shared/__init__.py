"""Benchmarks of the `steadfuse` package."""
