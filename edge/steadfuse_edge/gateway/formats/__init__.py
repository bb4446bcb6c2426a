"""One parser for each payload format that devices send."""
