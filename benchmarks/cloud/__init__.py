"""Benchmarks of the `steadfuse_cloud` package."""
