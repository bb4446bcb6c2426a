"""Test harnesses and synthetic data, which the benchmarks use too."""
