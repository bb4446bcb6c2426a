"""Training of the fusion network: batches, losses, the optimisation loop and calibration."""
