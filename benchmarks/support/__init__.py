"""Simulated plants for the benchmarks."""
