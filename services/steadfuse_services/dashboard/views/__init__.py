"""The pages. Each is a function of the dashboard's state, with no I/O."""
