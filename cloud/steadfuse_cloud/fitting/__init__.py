"""Statistics and regressions that are fitted to a healthy recording before the network is trained."""
