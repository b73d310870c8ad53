"""Training. `job.train` runs one training; `preparation` builds it, and `loop` steps it."""
