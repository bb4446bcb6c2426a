"""The dashboard: its state, its event log, its pages and the web server that pushes them."""
