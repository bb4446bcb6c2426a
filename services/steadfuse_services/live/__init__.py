"""One thin module for each service. A service takes messages and the time, and returns messages."""
