"""One module for each command. A command imports heavy libraries in its body, to keep start-up fast."""
