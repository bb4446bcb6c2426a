"""Prediction of remaining useful life and fault class."""
