"""Runs the services on one host, with the servers that they need."""
