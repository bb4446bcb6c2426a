"""Closed-loop simulation of the plant, its sensors and the controller."""
