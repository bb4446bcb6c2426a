"""The fault detector: from frames to a diagnosis of each sensor. `FusionEngine` runs the stages in order."""
