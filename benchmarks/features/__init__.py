"""Benchmarks each feature through each interface, on a typical input and on one ten times its size: `make bench`."""
