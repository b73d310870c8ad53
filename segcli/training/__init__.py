"""Training. `job.train` runs one training; `sweep` and `launch` run several processes or settings."""
