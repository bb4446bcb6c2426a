"""Uploads recordings from the edge, and stores them in the cloud tier."""
