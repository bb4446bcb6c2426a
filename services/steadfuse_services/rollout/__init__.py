"""Downloads a retrained model, runs it in shadow mode, and swaps it in or rolls it back."""
