"""The long checks behind scripts/soak and scripts/kill-check."""
