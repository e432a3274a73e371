"""The parts of the `reasoning` context: a memory of each user's features, factors and reasoning paths."""
