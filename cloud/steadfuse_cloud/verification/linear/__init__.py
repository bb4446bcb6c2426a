"""Linear analysis of the loop: plant identification, margins, tuning and stability certificates."""
