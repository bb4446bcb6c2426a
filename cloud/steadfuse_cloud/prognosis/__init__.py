"""Trains the prognosis network."""
