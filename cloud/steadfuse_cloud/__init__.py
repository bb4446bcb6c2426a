"""Offline work on torch: fitting, training, export and evaluation."""
