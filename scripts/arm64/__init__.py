"""What scripts/arm64-check runs."""
