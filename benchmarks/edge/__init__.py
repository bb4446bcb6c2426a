"""Benchmarks of the `steadfuse_edge` package."""
