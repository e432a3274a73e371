"""Running the probes: sampling, training, scoring and grading, into the run's outcomes."""
