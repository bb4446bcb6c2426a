"""Conversion of samples at any rates to one frame for each tick."""
