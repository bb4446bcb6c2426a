"""The simulated pump, and fault injection for it and for recordings."""
