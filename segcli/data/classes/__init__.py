"""Step two: decide what the labels mean."""
