"""Benchmarks of the `steadfuse_services` package."""
