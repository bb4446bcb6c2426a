"""The published comparison on the simulated pump: six other methods, our two sizes, and the ablations."""
