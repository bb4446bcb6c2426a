"""The controller: a PID with a supervisor, which computes the output from the estimate and the mode."""
