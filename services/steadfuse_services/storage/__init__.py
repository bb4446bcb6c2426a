"""The layout of the state directory, and its model directories and state files."""
