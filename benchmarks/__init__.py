"""The benchmarks. Run each from the repository's root, as `python -m benchmarks.edge.inference`."""
