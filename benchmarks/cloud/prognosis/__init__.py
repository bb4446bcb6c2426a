"""Benchmarks of remaining-life prediction on public data sets."""
