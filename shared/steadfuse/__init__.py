"""The code that every tier shares: config, messages, topics, recordings, faults and the simulated plant."""
