"""From a split to a stream of batches."""
