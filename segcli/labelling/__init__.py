"""Where a person's time is best spent: which images to label next, and which labels to look at again."""
