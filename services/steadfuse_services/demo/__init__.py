"""The demo: the models of the simulated pump, a scripted tour of faults, and its terminal view."""
